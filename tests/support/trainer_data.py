"""Small files for the trainers' tests."""

import json

import numpy as np


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def documents(count, seed=0):
    """Token ids of 3 to 30 tokens each. None is 0, which the trainers pad with."""
    random = np.random.default_rng(seed)
    return [random.integers(1, 250, random.integers(3, 31)).tolist() for _ in range(count)]


def ids_config(folder, count, **keys):
    source = write(folder / "ids.jsonl", [{"input_ids": ids} for ids in documents(count)])
    return {"sources": [source], "cache": str(folder / "cache"), **keys}


def chats_config(folder, answers, **keys):
    chats = [
        {"messages": [{"role": "user", "content": f"Q{index}?"}, {"role": "assistant", "content": answer}]}
        for index, answer in enumerate(answers)
    ]
    source = write(folder / "chats.jsonl", chats)
    return {"sources": [source], "tokenizer": "bytes", "cache": str(folder / "cache"), **keys}
