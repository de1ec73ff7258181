"""Cloud Storage's JSON API on loopback, as far as gcsfs uses it. It records requests and can spoil them.

The emulator on PyPI, gcp-storage-emulator, ignores `ifGenerationMatch`, and Google's testbench is not packaged.
test_emulator.py checks this one against the rules that the other tests rely on.
"""

import base64
import collections
import datetime
import gzip
import hashlib
import ipaddress
import itertools
import json
import re
import socket
import ssl
import sys
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

ENVIRONMENT = {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1", "NO_PROXY": "*", "no_proxy": "*"}
ENVIRONMENT["FETCH_RAW_TOKEN_EXPIRY"] = "false"  # Otherwise gcsfs shows any access token to Google.
SPEED = 20
"""How many times faster than in earnest the waits of gcsfs, oneshape and the emulator pass."""

_MESSAGES = {
    401: "Anonymous caller does not have storage.objects.get access to the Google Cloud Storage object.",
    403: "trainer@example.iam.gserviceaccount.com does not have storage.objects.get access to the object.",
    404: "No such object.",
    412: "At least one of the pre-conditions you specified did not hold.",
    416: "The requested range cannot be satisfied.",
    429: "The object exceeded the rate limit for object mutation operations.",
}


def require_isolation():
    """gcsfs and google-auth call Google and a metadata address by default, so there must be no way out."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        sys.exit(f"These tests need a network with only loopback, but found {others}. Run `make test-cloud`.")


def _is_up(interface):
    """The kernel may put idle tunnel devices into a new namespace."""
    import fcntl
    import struct

    with socket.socket() as probe:
        answer = fcntl.ioctl(probe, 0x8913, struct.pack("16s24x", interface.encode()))  # SIOCGIFFLAGS
    return struct.unpack_from("16xH", answer)[0] & 1


def hurry(patch=setattr):
    """Shortens the waits between tries in this process, by `SPEED`. The tries themselves stay as they are."""
    import asyncio
    import types

    import gcsfs.retry

    from oneshape.fs import lease, storage

    patch(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(seconds / SPEED)))
    patch(storage, "RETRY_WAITS", tuple(wait / SPEED for wait in storage.RETRY_WAITS))
    patch(lease, "PAUSE", lease.PAUSE / SPEED)


class Request(NamedTuple):
    """`kind` is list, stat, read, write or delete. `url` is the object's, or for a listing, the prefix's."""

    kind: str
    url: str
    range: str | None = None


class Stored(NamedTuple):
    data: bytes
    info: dict


class Refused(Exception):
    """Has the status to answer with."""


class Emulator(ThreadingHTTPServer):
    """`requests` has every request since `reset`, and `sent` the bytes of each answer to a read.

    `fault(request)` gives None, a status to answer with, "cut" for half an answer, "flip" for an altered one, or "lost"
    for a request that takes effect and yet is answered with 503. It may also wait, to hold the request back.

    With `certificate`, it speaks TLS and writes there the certificate to trust. Only then does gcsfs try gRPC, which is
    counted in `grpc_connections` and turned away.
    """

    request_queue_size = 1024

    def __init__(self, certificate=None):
        require_isolation()
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.grpc_connections = 0
        if certificate:
            context = _self_signed(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.options = {"token": "anon", "endpoint_url": self.url}
        self.buckets, self.zonal, self.objects, self.uploads = set(), set(), {}, {}
        self.lock, self._written, self._generations = threading.RLock(), {}, itertools.count(10**15)
        self.reset()

    def reset(self):
        self.requests, self.sent, self.fault = [], [], lambda request: None
        # The service takes one write a second to a name.
        self.write_interval = 1 / SPEED
        # Whether an object with `Content-Encoding: gzip` is sent in part to a client that accepts gzip.
        self.ranges_of_gzip = True

    def counts(self):
        return collections.Counter(request.kind for request in self.requests)

    def new_bucket(self, zonal=False):
        """A zonal bucket only says that it is one. The service would take its writes through gRPC alone."""
        self.buckets.add(name := uuid.uuid4().hex)
        self.zonal |= {name} if zonal else set()
        return f"gs://{name}"

    def put(self, url, data, composite=False, **more):
        """Stores an object without a request. A composite one has no MD5. `more` is further metadata."""
        bucket, _, name = url.removeprefix("gs://").partition("/")
        generation, now = str(next(self._generations)), time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        info = {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(data))}
        info |= {"generation": generation, "metageneration": "1", "timeCreated": now, "updated": now}
        info |= {"etag": _base64(generation.encode()), "crc32c": _base64(google_crc32c.value(data).to_bytes(4))}
        info |= {"componentCount": 2} if composite else {"md5Hash": _base64(hashlib.md5(data).digest())}
        with self.lock:
            self.objects[url] = Stored(data, info | more)
        return info | more

    def get(self, url):
        return self.objects[url].data

    def delete(self, url):
        with self.lock:
            del self.objects[url]

    def below(self, url):
        """The bytes of every object in a folder, by its path from there."""
        with self.lock:
            return {n[len(url) + 1 :]: each.data for n, each in self.objects.items() if n.startswith(f"{url}/")}

    def find(self, url, generation=None):
        found = self.objects.get(url)
        if found is None or generation not in (None, found.info["generation"]):
            raise Refused(404)
        return found

    @contextmanager
    def changing(self, url, query):
        """Lets a write or a delete through if the name has rested and the precondition holds."""
        with self.lock:
            if url.split("/")[2] not in self.buckets:
                raise Refused(404)
            if time.monotonic() - self._written.get(url, -1e9) < self.write_interval:
                raise Refused(429)
            now = self.objects[url].info["generation"] if url in self.objects else "0"
            if query.get("ifGenerationMatch", now) != now:
                raise Refused(412)
            yield
            self._written[url] = time.monotonic()

    def page(self, bucket, query):
        """A page of a listing, of at most a thousand entries."""
        if bucket not in self.buckets:
            raise Refused(404)
        root, prefix, entries = f"gs://{bucket}/", query.get("prefix", ""), {}
        with self.lock:
            found = {url[len(root) :]: each for url, each in self.objects.items() if url.startswith(root + prefix)}
        for name, each in found.items():
            if query.get("delimiter") and "/" in name[len(prefix) :]:
                entries[name[: name.index("/", len(prefix)) + 1]] = None
            else:
                entries[name] = each.info
        first, end = query.get("pageToken") or query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        names, most = sorted(n for n in entries if first <= n < end), min(int(query.get("maxResults", 1000)), 1000)
        page = {"kind": "storage#objects", "items": [entries[n] for n in names[:most] if entries[n]]}
        page |= {"prefixes": [n for n in names[:most] if not entries[n]]}
        return page | ({"nextPageToken": names[most]} if len(names) > most else {})

    def handle_error(self, request, address):
        # Clients hang up on requests that they no longer need, and some are killed.
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        if isinstance(self.connection, ssl.SSLSocket):
            self.connection.do_handshake()
            if self.connection.selected_alpn_protocol() == "h2":
                self.server.grpc_connections += 1
                return
        super().handle()

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        request, act = self.route(body)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        try:
            if isinstance(fault, int):
                raise Refused(fault)
            status, headers, data = act()
            if fault == "lost":
                raise Refused(503)
        except Refused as refusal:
            status, headers = refusal.args[0], {}
            data = {"error": {"code": status, "message": _MESSAGES.get(status, "We encountered an internal error.")}}
        if isinstance(data, dict):
            headers, data = headers | {"Content-Type": "application/json"}, json.dumps(data).encode()
        elif request.kind == "read":
            data = bytes(byte ^ 1 for byte in data) if fault == "flip" else data
            self.server.sent.append(len(data))
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection |= fault == "cut"

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def route(self, body):
        """The request, and a function that gives its answer's status, headers and body."""
        server, address = self.server, urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        bucket, objects, name = re.search(r"/storage/v1/b/([^/]+)(/o)?(?:/(.+))?$", address.path).groups()
        url = f"gs://{bucket}/{unquote(name or '')}"
        if upload := query.get("upload_id"):
            return Request("write", server.uploads[upload][0]), lambda: self.resume(upload, body)
        if query.get("uploadType") == "resumable":
            url += json.loads(body)["name"]
            return Request("write", url), lambda: self.begin(url, bucket, query)
        if query.get("uploadType") == "multipart":
            boundary = b"\n--" + self.headers["Content-Type"].split('"')[1].encode()
            described, content = (part.partition(b"\n\n")[2] for part in body.split(boundary)[:2])
            url += json.loads(described)["name"]
            return Request("write", url), lambda: self.write(url, query, content)
        if self.command == "DELETE":
            return Request("delete", url), lambda: self.remove(url, query)
        if query.get("alt") == "media":
            return Request("read", url, self.headers["Range"]), lambda: self.read(url, query)
        if name == "storageLayout" and not objects:
            layout = {"locationType": "zone" if bucket in server.zonal else "region"}
            return Request("stat", f"gs://{bucket}/"), lambda: (200, {}, server.page(bucket, {}) and layout)
        if name:
            return Request("stat", url), lambda: (200, {}, server.find(url, query.get("generation")).info)
        if objects:
            return Request("list", url + query.get("prefix", "")), lambda: (200, {}, server.page(bucket, query))
        return Request("stat", url), lambda: (200, {}, server.page(bucket, {}) and {"name": bucket})

    def read(self, url, query):
        data, info = self.server.find(url, query.get("generation"))
        headers = {"Content-Encoding": "gzip"} if info.get("contentEncoding") == "gzip" else {}
        if headers and "gzip" not in self.headers.get("Accept-Encoding", ""):
            return 200, {}, gzip.decompress(data)
        if not self.headers["Range"] or (headers and not self.server.ranges_of_gzip):
            return 200, headers, data
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = (int(first), int(last or len(data)) + 1) if first else (max(0, len(data) - int(last)), len(data))
        if start >= len(data):
            raise Refused(416)
        headers["Content-Range"] = f"bytes {start}-{min(end, len(data)) - 1}/{len(data)}"
        return 206, headers, data[start:end]

    def write(self, url, query, content):
        with self.server.changing(url, query):
            return 200, {}, self.server.put(url, content)

    def begin(self, url, bucket, query):
        self.server.uploads[upload := uuid.uuid4().hex] = url, query, bytearray()
        return 200, {"Location": f"{self.server.url}/upload/storage/v1/b/{bucket}/o?upload_id={upload}"}, b""

    def resume(self, upload, body):
        url, query, content = self.server.uploads[upload]
        if self.command == "DELETE":
            return 499, {}, b""
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\S+)", self.headers["Content-Range"]).groups()
        content[int(start or len(content)) :] = body
        if str(len(content)) != total:
            return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
        return self.write(url, query, bytes(content))

    def remove(self, url, query):
        with self.server.changing(url, query):
            self.server.find(url, query.get("generation"))
            self.server.delete(url)
        return 204, {}, b""

    def log_message(self, *arguments):
        pass


def _base64(raw):
    return base64.b64encode(raw).decode()


def _self_signed(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=emulator")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    path.write_bytes(unsigned.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem))
    secret = path.with_suffix(".key")
    secret.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(path, secret)
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


@contextmanager
def running(certificate=None):
    with Emulator(certificate) as emulator:
        threading.Thread(target=emulator.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield emulator
        finally:
            emulator.shutdown()
