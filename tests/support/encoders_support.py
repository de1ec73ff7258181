"""What the tests of the encoders share."""

import json

import numpy as np

import oneshape
from oneshape.config import SourceConfig
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.core.errors import DataError
from oneshape.encoders import Context
from oneshape.encoders.text import TextEncoder
from oneshape.text.tokenizer import load_tokenizer

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": SCHEMA}}]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*ports):
    made = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for index, port in enumerate(ports)
    ]
    return assistant("", tool_calls=made)


def reply(text, index=0):
    return {"role": "tool", "content": text, "name": "tide", "tool_call_id": f"call{index:05}"}


def tokenizer_of(name, **options):
    return load_tokenizer(TokenizerOptions(name=name, **options), "")


BYTES = tokenizer_of("bytes")


def encoder_of(tokenizer=BYTES, collator=None, **options):
    family = {"name": "causal_lm", "length": 64} | (collator or {})
    made = oneshape.collators.get(family.pop("name"), **family)
    return TextEncoder(
        Context(SourceConfig(path="data.jsonl", **options), made, [] if tokenizer is None else [tokenizer])
    )


def encode_all(record, tokenizer=BYTES, collator=None, **options):
    """The drafts of one record."""
    (result,) = encoder_of(tokenizer, collator, **options).encode([record], "data.jsonl")
    if isinstance(result, DataError):
        raise result
    return result if isinstance(result, list) else [result]


def encode(record, tokenizer=BYTES, collator=None, **options):
    (draft,) = encode_all(record, tokenizer, collator, **options)
    return draft


def runs(ids, mask):
    edges = np.flatnonzero(np.diff(np.r_[0, mask, 0]))
    return [ids[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def learned(encoded, tokenizer=BYTES, side=""):
    """The text of each run of tokens with a loss."""
    ids, labels = encoded.columns[f"{side}input_ids"], encoded.columns[f"{side}labels"]
    np.testing.assert_array_equal(labels[labels != -100], ids[labels != -100])
    return [tokenizer.decode(run) for run in runs(ids, labels != -100)]


def written(encoded, tokenizer=BYTES, side=""):
    return tokenizer.decode(encoded.columns[f"{side}input_ids"])


def pipeline_of(folder, records, source=None, **keys):
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    usual = {"tokenizer": "bytes", "collator": {"length": 64}, "batch_size": 1, "shuffle": False}
    sources = [{"path": str(path), **(source or {})}]
    return oneshape.Pipeline.from_config(usual | {"sources": sources, "cache": str(folder / "cache")} | keys)
