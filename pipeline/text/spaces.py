"""Restates a SentencePiece-style tokenizer with real spaces, which the engine encodes about twice as fast.

Such a tokenizer writes a space as `▁`. The engine finds the ends of words by pairs of bytes that no token has, and `▁`
begins with the same byte as a curly quote, so it finds few and remembers few words. Renaming that one letter in both
the text and the vocabulary changes no id.
"""

import orjson

_MODEL = ',"model":{'
_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_TO_SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}


def with_real_spaces(serialized: str) -> str:
    """A tokenizer.json that gives the same ids. `serialized` has its model last, as tokenizers writes it."""
    head, _, model = serialized.partition(_MODEL)
    if " " in model or '"▁":' not in model:
        return serialized
    rules = orjson.loads(head + "}")
    normalizer, split = rules["normalizer"] or {}, rules["pre_tokenizer"]
    steps = normalizer.get("normalizers", [normalizer])
    # Gemma's files split at spaces, of which the normalizer has left none.
    splits = split and (split.get("pattern") != _TO_MARK["pattern"] or split["invert"])
    strips = any(token["normalized"] and (token["lstrip"] or token["rstrip"]) for token in rules["added_tokens"])
    if steps[-1:] != [_TO_MARK] or splits or strips:
        return serialized
    rules |= {"normalizer": {"type": "Sequence", "normalizers": [*steps[:-1], _TO_SPACE]}, "pre_tokenizer": None}
    return orjson.dumps(rules).decode()[:-1] + _MODEL + model.replace("▁", " ")
