"""Writes records in every format with the format's own tools, and reads them back as `prepare` does."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from array_record.python.array_record_module import ArrayRecordWriter

from oneshape import Pipeline, readers
from oneshape.config import SourceConfig
from oneshape.core.errors import DataError
from oneshape.readers import tf_example

COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
_CASTAGNOLI = [functools.reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), n) for n in range(256)]


def numbered(path, target=2**21, **options):
    """Each record with its place. Chunks are pickled, and read only once all are cut."""
    source, found = SourceConfig(path=str(path), **options), []
    for file in readers.list_files(source.paths, "", source):
        before = 0
        for chunk in [pickle.dumps(chunk) for chunk in readers.chunks(file, source, target)]:
            number = 0
            for number, value in pickle.loads(chunk):
                if value is not None:
                    found.append((readers.place(file, before + number).rpartition(", ")[2], plain(value)))
            before += number
    return found


def read(path, target=2**21, **options):
    return [value for _, value in numbered(path, target, **options)]


def plain(value):
    """A record that can be compared; an error as its text."""
    if isinstance(value, DataError):
        return str(value)
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in value.items() if k != "__key__"}


def pipeline(path, source=(), **keys):
    config = {"tokenizer": "bytes", "collator": {"name": "causal_lm", "length": 64}, "batch_size": 4} | keys
    return Pipeline.from_config(config, sources=[{"path": path, **dict(source)}], cache=path.parent / ".oneshape")


def batches(pipe):
    return [{key: array.tolist() for key, array in batch.items()} for batch in pipe]


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table_text(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet(records, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue()


def arrow(records, new=pa.ipc.new_stream, rows=None):
    sink, table = io.BytesIO(), pa.Table.from_pylist(records) if isinstance(records, list) else records
    with new(sink, table.schema) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def shard(records):
    return tar((f"{index:04}.json", json.dumps(record).encode()) for index, record in enumerate(records))


def array_record(path, raws, group_size=1):
    writer = ArrayRecordWriter(str(path), f"group_size:{group_size}")
    for raw in raws:
        writer.write(raw)
    writer.close()
    return path


def tfrecord(raws):
    def checksum(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc = crc >> 8 ^ _CASTAGNOLI[(crc ^ byte) & 255]
        crc ^= 0xFFFFFFFF
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(part + checksum(part) for raw in raws for part in (struct.pack("<Q", len(raw)), raw))


def npy(array):
    sink = io.BytesIO()
    np.save(sink, array)
    return sink.getvalue()


def megatron(path, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences)], dtype="<i8")[:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(sequences), len(firsts))
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    saved(path.with_suffix(".idx"), header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    return saved(path, b"".join(sequence.tobytes() for sequence in sequences))


_CONTENTS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "array.json": json.dumps,
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "objects.json": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    "a.csv": lambda records: table_text(records, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda records: table_text(records, delimiter="\t"),
    "a.parquet": parquet,
    "groups.parquet": lambda records: parquet(records, row_group_size=3),
    "stream.arrow": lambda records: arrow(records, rows=3),
    "file.arrow": lambda records: arrow(records, pa.ipc.new_file),
    "a.tar": shard,
    "a.tfrecord": lambda records: tfrecord(map(tf_example.encode, records)),
    "wrapped.json": lambda records: json.dumps({"version": 2, "data": records, "license": "free to use"}),
}
_PACKED = ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.bz2", "a.jsonl.xz", "array.json.gz", "a.csv.zst", "a.tar.gz"]
NAMES = [*_CONTENTS, *_PACKED, "json.array_record", "tf.array_record-00000-of-00001"]


def write(folder, name, records):
    """Records in the format that one of NAMES stands for."""
    if "array_record" in name:
        encode = tf_example.encode if name.startswith("tf") else lambda record: json.dumps(record).encode()
        return array_record(folder / name, map(encode, records))
    inner, _, suffix = name.rpartition(".")
    if suffix in COMPRESS:
        return saved(folder / name, COMPRESS[suffix](write(folder, inner, records).read_bytes()))
    return saved(folder / name, _CONTENTS[name](records))
