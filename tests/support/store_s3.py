"""moto's S3 server on loopback, behind a proxy that records requests and can spoil them."""

import http.client
import logging
import threading
import uuid
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from moto.server import ThreadedMotoServer

SECRET = "dummy-secret-key"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "",
    "AWS_SHARED_CREDENTIALS_FILE": "",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None, a status to answer with, "cut" for half an answer or "flip" for an altered one."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        # With no retries by boto, those that the tests see are oneshape's.
        self.options = {
            "key": "dummy-access-key",
            "secret": SECRET,
            "client_kwargs": {"endpoint_url": self.url, "region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        self.reset()

    def reset(self):
        self.requests, self.sent, self.fault = [], [], lambda request: None

    def direct(self, method, path, body=None, headers=None):
        """Asks the server itself. Returns the status, the headers and the body."""
        signed = {"Authorization": "AWS4-HMAC-SHA256 Credential=dummy/20200101/us-east-1/s3/aws4_request"}
        with closing(http.client.HTTPConnection(*self.upstream)) as connection:
            connection.request(method, path, body, headers or signed | {"Content-Type": "application/octet-stream"})
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def put(self, url, data):
        assert self.direct("PUT", url.removeprefix("s3:/"), data)[0] == 200

    def get(self, url):
        status, _, data = self.direct("GET", url.removeprefix("s3:/"))
        assert status == 200
        return data

    def delete(self, url):
        assert self.direct("DELETE", url.removeprefix("s3:/"))[0] == 204

    def new_bucket(self):
        url = f"s3://{uuid.uuid4().hex}"
        self.put(url, None)
        return url


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        proxy, request = self.server, Request(self.command, self.path, self.headers["Range"])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request)
        if isinstance(fault := proxy.fault(request), int):
            code = "AccessDenied" if fault == 403 else "BadGateway"
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", len(data))]
        else:
            passed = {name: value for name, value in self.headers.items() if name != "Expect"}
            status, headers, data = proxy.direct(self.command, self.path, body, passed)
        if fault == "cut":
            data = data[: len(data) // 2]
        elif fault == "flip":
            data = bytes(byte ^ 1 for byte in data)
        proxy.sent.append(len(data))
        self.send_response_only(status)
        for name, value in headers:
            if name != "Connection":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@contextmanager
def running():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with Proxy(server.get_host_and_port()) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            server.stop()
