"""Tokenizers from a SentencePiece model or a tiktoken file, which give the ids that MaxText gets from them."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from oneshape.text.patterns import splitter

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_RANKS, _LLAMA3_SPECIAL = 128_000, 256
_LLAMA3_NAMES = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_NORMAL, _USER_DEFINED = 1, 4
_BPE = 2


def kind_of(path: str) -> str | None:
    """`tiktoken` or `sentencepiece`, by the first bytes. Names do not tell: Llama 3's is a `tokenizer.model`."""
    head = b""
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(64)
    if re.match(rb"[A-Za-z0-9+/]+=* \d+\r?\n", head):
        return "tiktoken"
    # Most models begin with their pieces, but Gemma 4's begins with the settings of its normalizer and trainer.
    begins_as_model = re.match(rb"\n.\n|[\x12\x1a]", head, re.DOTALL)
    return "sentencepiece" if begins_as_model and not head.lstrip().startswith(b"{") else None


def from_tiktoken(path: str, pattern: str | None, special: tuple[str, ...], spelled: bool) -> Any:
    """`special` are the tokens after the file's, and `spelled` says whether text that spells one stands for it."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    with open(path, "rb") as file:
        rows = [line.split() for line in file if line.strip()]
    ranks = {base64.b64decode(word).decode("latin-1").translate(letters): int(rank) for word, rank in rows}
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks have gaps or repeats")
    roles = {}
    if len(ranks) == _LLAMA3_RANKS and not special:
        reserved = (f"reserved_special_token_{number}" for number in range(_LLAMA3_SPECIAL))
        special = tuple(f"<|{_LLAMA3_NAMES.get(at) or next(reserved)}|>" for at in range(_LLAMA3_SPECIAL))
        roles = {"bos_token": special[0], "eos_token": special[1]}
    if len(ranks) != _LLAMA3_RANKS and not (pattern and special):
        raise ValueError(
            f"it has {len(ranks):,} tokens, so it is not Llama 3's, and such a file holds neither the pattern that "
            "splits text nor the special tokens. Set tokenizer.pattern, special_tokens and eos_token"
        )
    backend = tokenizers.Tokenizer(models.BPE(ranks, _merges(ranks, ranks), ignore_merges=True))
    split = splitter(pattern or LLAMA3_PATTERN)
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, to_letters]), decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    if roles:
        backend.post_processor = processors.TemplateProcessing(
            f"{special[0]} $A", special_tokens=[(special[0], len(ranks))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, split_special_tokens=not spelled, **roles)


def from_sentencepiece(path: str, spelled: bool) -> Any:
    """`spelled` says whether text that spells a control token stands for it."""
    from sentencepiece import SentencePieceProcessor
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    model = SentencePieceProcessor(model_file=path)
    ids = {role: getattr(model, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    controls = [model.id_to_piece(at) for at in range(len(model)) if model.is_control(at) and at not in ids.values()]
    tokenizer = SentencePieceBackend(
        vocab_file=path,
        extra_special_tokens=controls,
        special_tokens_pattern="bos" if ids["bos"] >= 0 else "none",
        split_special_tokens=not spelled,
        **{f"{role}_token": model.id_to_piece(index) for role, index in ids.items() if index >= 0},
    )
    tokenizer.is_plain_sentencepiece = not spelled
    return tokenizer


def is_bpe(serialized: bytes) -> bool:
    """Whether a SentencePiece model merges pairs."""
    return _proto(serialized).trainer_spec.model_type == _BPE


def sentencepiece_as_json(serialized: bytes) -> tuple[str, str]:
    """A SentencePiece model as a tokenizer.json for the engine, and what must be put before each text."""
    model = _proto(serialized)
    rules, trained = model.normalizer_spec, model.trainer_spec
    plain = rules.escape_whitespaces and not (rules.precompiled_charsmap or rules.remove_extra_whitespaces)
    if trained.model_type != _BPE or not trained.byte_fallback or trained.treat_whitespace_as_suffix or not plain:
        raise ValueError("it is not BPE with byte fallback on unchanged text")
    own = [piece.piece for piece in model.pieces if piece.type == _USER_DEFINED]
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: -piece.score for piece in model.pieces if piece.type == _NORMAL}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(scores, vocabulary), byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_tokens([AddedToken(token, normalized="▁" in token) for token in own])
    return backend.to_str(), " " * rules.add_dummy_prefix


def _proto(serialized: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]


def _merges(ranks: Mapping[str, float], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, in the order of the third's rank."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        halves = [
            (token[:at], token[at:]) for at in range(1, len(token)) if token[:at] in ranks and token[at:] in ranks
        ]
        merges += sorted(halves, key=lambda pair: (ids[pair[0]], ids[pair[1]]))
    return merges
