"""Text to ids, and characters to tokens, for each kind of tokenizer."""

import copy
import json
import pathlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
import tokenizers
import xxhash

from oneshape.text.builtin import BuiltinTokenizer
from oneshape.text.engine import Engine, Trial
from oneshape.text.model_files import is_bpe, sentencepiece_as_json
from oneshape.text.pieces import in_pieces
from oneshape.text.ranges import Landmarks, Ranges, range_by_offsets, ranges_after, ranges_by_heads
from oneshape.text.tokenizer import token_options

BREAK = "\udffe"
"""Marks a place in a text that no token may reach across. It is half of a character, which no record may hold."""
_REACH, _REMEMBERED = 48, 2**14


class Rendered(NamedTuple):
    """A text, and the ranges of its characters that have a loss.

    Attributes:
        weights: One for each range, unless all are 1.
        messages: How many messages of its chat it holds, or 0 for all.
    """

    text: str
    spans: Ranges
    weights: tuple[float, ...] = ()
    messages: int = 0


class Codec(ABC):
    """A tokenizer that never truncates, pads or adds a token.

    Attributes:
        size: One more than the largest id.
        bos_id: BOS or what stands in for it, if anything does.
        eos_id: Likewise for EOS.
        prefix: The ids that the tokenizer would put before a text.
        suffix: Those that it would put after.
    """

    def __init__(self, tokenizer: Any, description: str, bare: list[int], full: list[int]) -> None:
        """`bare` and `full` are the ids of one text without and with special tokens."""
        ids = token_options(tokenizer)
        self.bos_id, self.eos_id = ids.get("bos_id"), ids.get("eos_id")
        self.size = len(tokenizer)
        self.prefix, self.suffix = _around(bare, full)
        self.target_prefix, self.target_suffix = self.prefix, self.suffix
        if getattr(tokenizer, "tgt_lang", None):
            self.target_prefix, self.target_suffix = _around(bare, tokenizer(text_target="a")["input_ids"])
        added = [self.bos_id, self.eos_id, self.prefix, self.suffix, self.target_prefix, self.target_suffix]
        self.fingerprint = xxhash.xxh3_64_hexdigest(f"{description}{added}".encode())
        self._joined: dict[tuple[str, str], bool] = {}

    @abstractmethod
    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The int32 ids of each text. With a `trial`, the fast engine may give them."""

    def encode_targets(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The same for a decoder, for which a translation model may have another vocabulary."""
        return self.encode(texts, trial)

    def encode_spans(self, rendered: Sequence[Rendered], trial: Trial | None = None) -> list[tuple[np.ndarray, Ranges]]:
        """The ids of each whole text, and the range of tokens that each of its spans touches."""
        wholes = self.encode([each.text for each in rendered], trial)
        return [
            (ids, ranges_by_heads(partial(self.encode, trial=trial), text, ids, spans))
            for ids, (text, spans, *_) in zip(wholes, rendered, strict=True)
        ]

    def joins(self, text: str, at: int) -> bool:
        """Whether what follows this place changes the tokens before it."""
        if text[at - 1 : at] == "\n" and text[at : at + 1].isalnum() and not text[at - 2 : at - 1].isspace():
            return False
        reach = max(at - _REACH, 0)
        marker = max(text.rfind("<", reach, at), text.rfind("[", reach, at))
        key = before, after = text[marker if marker >= 0 else max(at - 8, 0) : at], text[at : at + 4]
        if (joined := self._joined.get(key)) is None:
            if len(self._joined) >= _REMEMBERED:
                self._joined.clear()
            alone, both = self.encode([before, before + after])
            joined = self._joined[key] = not np.array_equal(both[: len(alone)], alone)
        return joined

    def renamed(self, names: Mapping[str, str]) -> "Codec | None":
        """A copy that knows these special tokens only by these other names, if the tokenizer allows that."""
        return None


def make_codec(tokenizer: Any) -> Codec:
    """The fastest codec that gives the tokenizer's ids."""
    if isinstance(tokenizer, BuiltinTokenizer):
        return _BuiltinCodec(tokenizer)
    if getattr(tokenizer, "is_plain_sentencepiece", False):
        return _SentencePieceCodec(tokenizer)
    try:
        serialized = tokenizer.backend_tokenizer.to_str()
    except Exception:  # It has no such backend, or one with a step in Python, for which nothing narrower is raised.
        return _PythonCodec(tokenizer)
    return _RustCodec(tokenizer, serialized)


class _BuiltinCodec(Codec):
    def __init__(self, tokenizer: BuiltinTokenizer) -> None:
        super().__init__(tokenizer, tokenizer.name_or_path, [], [])
        self._tokenizer = tokenizer

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        return [self._tokenizer.ids(text) for text in texts]

    def encode_spans(self, rendered: Sequence[Rendered], trial: Trial | None = None) -> list[tuple[np.ndarray, Ranges]]:
        return [self._tokenizer.with_ranges(each.text, each.spans) for each in rendered]

    def joins(self, text: str, at: int) -> bool:
        return False


class _RustCodec(Codec):
    """Holds nothing of transformers, whose import would cost every worker seconds."""

    def __init__(self, tokenizer: Any, serialized: str) -> None:
        backend = tokenizer.backend_tokenizer
        if backend.truncation or backend.padding or getattr(backend.model, "dropout", None):
            backend = tokenizers.Tokenizer.from_str(serialized)
            backend.no_truncation()
            backend.no_padding()
            if getattr(backend.model, "dropout", None):
                backend.model.dropout = None
            serialized = backend.to_str()
        self._own: tokenizers.Tokenizer | None = backend
        self._serialized, self._split_special = serialized, bool(tokenizer.split_special_tokens)
        bare, full = (backend.encode("a", add_special_tokens=special).ids for special in (False, True))
        super().__init__(tokenizer, f"{serialized}{self._split_special}", bare, full)
        if backend.id_to_token(self.size - 1) is None or backend.id_to_token(self.size) is not None:
            self.size = max(backend.get_vocab().values()) + 1
        words = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._engine = Engine(partial(_as_it_is, serialized), words, self._split_special)
        self._landmarks: Landmarks | None = None
        self._words, self._bpe = words, isinstance(backend.model, tokenizers.models.BPE)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_own": None, "_landmarks": None}

    @property
    def _backend(self) -> tokenizers.Tokenizer:
        own = self._own
        # Any call of the user's tokenizer may switch these on, and then a copy has to serve.
        if own is None or own.truncation or own.padding or own.encode_special_tokens != self._split_special:
            own = self._own = tokenizers.Tokenizer.from_str(self._serialized)
            own.encode_special_tokens, self._landmarks = self._split_special, None
        return own

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        return in_pieces(
            partial(self._engine.encode, reference=self._reference, trial=trial), texts, within_words=self._bpe
        )

    def _reference(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_spans(self, rendered: Sequence[Rendered], trial: Trial | None = None) -> list[tuple[np.ndarray, Ranges]]:
        backend = self._backend
        landmarks = self._landmarks = self._landmarks or Landmarks(backend)
        marked = {index: marks for index, item in enumerate(rendered) if (marks := landmarks.before(*item[:2]))}
        results = {}
        wholes = self.encode([rendered[index].text for index in marked], trial)
        for (index, marks), ids in zip(marked.items(), wholes, strict=True):
            if ranges := ranges_after(marks, ids):
                results[index] = ids, ranges
        rest = [index for index in range(len(rendered)) if index not in results]
        results.update(zip(rest, self._by_offsets([rendered[index] for index in rest]), strict=True))
        return [results[index] for index in range(len(rendered))]

    def renamed(self, names: Mapping[str, str]) -> Codec:
        twin, backend = copy.copy(self), self._backend
        twin._split_special, twin._joined, twin._landmarks = False, {}, None
        words = [names.get(word, word) for word in self._words]
        twin._own = _sharing_model(backend, names) or tokenizers.Tokenizer.from_str(
            _with_names(self._serialized, names)
        )
        # Few texts need the copy, and the tokenizer encodes about so many characters while its engine would load.
        twin._engine = Engine(partial(_described, twin._own), words, False, wait=len(self._serialized) // 4)
        return twin

    def _by_offsets(self, rendered: Sequence[Rendered]) -> list[tuple[np.ndarray, Ranges]]:
        encodings = self._backend.encode_batch([each.text for each in rendered], add_special_tokens=False)
        return [
            (np.array(encoding.ids, np.int32), [range_by_offsets(encoding, text, *span) for span in spans])
            for encoding, (text, spans, *_) in zip(encodings, rendered, strict=True)
        ]


class _SentencePieceCodec(Codec):
    """A model file as the library sentencepiece reads it."""

    def __init__(self, tokenizer: Any) -> None:
        model = self._model = tokenizer.sp_model
        serialized, bare = model.serialized_model_proto(), model.encode("a")
        super().__init__(tokenizer, xxhash.xxh3_128_hexdigest(serialized), bare, tokenizer("a")["input_ids"])
        self._engine = Engine(partial(sentencepiece_as_json, serialized), tokenizer.all_special_tokens, False)
        self._bpe = is_bpe(serialized)

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        return in_pieces(
            partial(self._engine.encode, reference=self._reference, trial=trial), texts, within_words=self._bpe
        )

    def _reference(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(self._model.encode(text), np.int32) for text in texts]


class _PythonCodec(Codec):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bare, full = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
        super().__init__(tokenizer, _describe(tokenizer), bare, full)

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        return self._call(text=texts)

    def encode_targets(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        return self._call(text_target=texts)

    def _call(self, **texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer(**texts, add_special_tokens=False, truncation=False, padding=False, verbose=False)
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]


def _as_it_is(serialized: str) -> tuple[str, str]:
    return serialized, ""


def _described(backend: tokenizers.Tokenizer) -> tuple[str, str]:
    return backend.to_str(), ""


def _sharing_model(backend: tokenizers.Tokenizer, names: Mapping[str, str]) -> tokenizers.Tokenizer | None:
    """`_with_names` without a second copy of the model, if that has none of the tokens."""
    if any(backend.model.token_to_id(name) is not None for name in names):
        return None
    twin, added = tokenizers.Tokenizer(backend.model), backend.get_added_tokens_decoder()
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(twin, step, getattr(backend, step))
    for _, token in sorted(added.items()):
        kept = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special, "normalized": False}
        twin.add_tokens([tokenizers.AddedToken(names[token.content], **kept) if token.content in names else token])
    return twin if twin.get_added_tokens_decoder().keys() == added.keys() else None


def _with_names(serialized: str, names: Mapping[str, str]) -> str:
    """The model's own vocabulary may have the tokens too, as those of T5 and GPT-2 do."""
    described = orjson.loads(serialized)
    model, described["post_processor"] = described["model"], None
    for token in described["added_tokens"]:
        if token["content"] in names:
            token |= {"content": names[token["content"]], "normalized": False, "single_word": False}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(word, word): index for word, index in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(word, word), score) for word, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [(a, b) for a, b in model["merges"] if not (a in names or b in names or a + b in names)]
    return orjson.dumps(described).decode()


def _around(bare: list[int], full: list[int]) -> tuple[list[int], list[int]]:
    start = next((at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare), None)
    return ([], []) if start is None else (full[:start], full[start + len(bare) :])


def _describe(tokenizer: Any) -> str:
    """All that decides the ids of a tokenizer written in Python, and nothing about where it was loaded from."""
    settings = {
        key: value
        for key, value in tokenizer.init_kwargs.items()
        if isinstance(value, bool | int | float | str | dict)
        and not any(word in key for word in ("file", "path", "spm", "local", "template", "added_tokens", "revision"))
    }
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        vocabularies = sorted(set(tokenizer.vocab_files_names.values()) - {"tokenizer_config.json"})
        paths = [pathlib.Path(folder, name) for name in vocabularies]
        files = [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths if path.exists()]
    added = {index: repr(token) for index, token in tokenizer.added_tokens_decoder.items()}
    described = [type(tokenizer).__name__, tokenizer.get_vocab(), added, settings, files]
    return json.dumps(described, sort_keys=True, default=str)
