"""A faster engine for a tokenizer's ids: fastokens. The tokenizer itself is the reference, and checks it.

The engine runs only when it is given a `Trial`, which lasts for one shard. Whoever makes that must throw away what was
encoded if it ends with a `mismatch`.
"""

import itertools
import random
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

Encode = Callable[[list[str]], list[np.ndarray]]

CHECKED_SHARE = 1 / 1024
"""Of a shard's text, beyond its first sample. The reference is a hundred times slower, so this costs a tenth."""
_SAMPLE = 2048
_MODEL = ',"model":{'
_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_TO_SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}

_SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()] + list("\u180e\u200b\u2060\ufeff")
"""What any version of Unicode or any library takes for white space. The engine has PCRE2, the reference Oniguruma."""
_VOWEL_SEPARATOR = "\u180e"
"""Only PCRE2 takes it for white space. A probe shows that only if the vocabulary happens to have the right merges."""

_PROBE = (
    "",
    " ",
    "<0x41>",
    "It's 12345.678 o'clock; they'LL say I'M \"late\"...  Twice!\r\n\r\n\tdef f(x):\n        return x**2  \n\n\n",
    " a  b   c\u00a0d\u3000e\u2028f\x85g\0h \u2581i\u2581\u2581 <a> </a>",
    "Ame\u0301lie \u212b \ufb01 İǅ ΣΑΣ привет 你好。こんにちは",
    "한국어 \u1112\u1161\u11ab مرحبا ٣٤٥ नमस्ते สวัสดี 👩\u200d👩\u200d👧 ½²",
    "=" * 200 + " " * 200 + "a" * 200 + "\n" * 40 + "7" * 40,
    *(
        " a".join(chr(code) for code in range(first, 0x20000, 509) if not 0xD800 <= code < 0xE000)
        for first in (0x80, 0x17F)
    ),
)


@dataclass
class Trial:
    """What became of the engine in one shard.

    Attributes:
        refusal: Why some text went to the reference instead. No id is in doubt for that.
        mismatch: A text for which the engine gave other ids than the reference.
    """

    refusal: str | None = None
    mismatch: str | None = None
    owed: float = 1
    """The characters that are yet to be checked."""
    choices: random.Random = field(default_factory=lambda: random.Random(0))


class Engine:
    """The engine for one tokenizer. It is loaded when first used, which takes a second or more, and is never pickled.

    Args:
        describe: Gives the tokenizer.json, and what must be put before each text. It may raise.
        words: The tokenizer's added tokens, for the probe.
        split_special: Whether special tokens that a text spells out are plain text.
        wait: The characters that are left to the reference before it is loaded.
    """

    def __init__(
        self, describe: Callable[[], tuple[str, str]], words: Sequence[str], split_special: bool, wait: int = 0
    ) -> None:
        self._arguments = self._describe, self._words, self._split_special = describe, words, split_special
        self._wait = wait
        self._loaded: Any = None
        self._lead, self._avoided = "", [_VOWEL_SEPARATOR]
        self._refusal: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._arguments

    def encode(self, texts: list[str], reference: Encode, trial: Trial | None) -> list[np.ndarray]:
        """The ids of each text."""
        if trial is None or trial.mismatch or not texts:
            return reference(texts)
        if self._wait > 0:
            self._wait -= sum(map(len, texts))
            if self._wait > 0:
                return reference(texts)
        if self._refusal is None:
            self._refusal = self._load(reference)
        if self._refusal:
            trial.refusal = self._refusal
            return reference(texts)
        if avoided := {at for each in self._avoided for at, text in enumerate(texts) if each in text}:
            rest = iter(self.encode([text for at, text in enumerate(texts) if at not in avoided], reference, trial))
            return [reference([text])[0] if at in avoided else next(rest) for at, text in enumerate(texts)]
        try:
            found = self._ids(texts)
            self._sample(texts, found, reference, trial)
        except BaseException as error:
            # SmolLM2's vocabulary lacks some bytes, which its tokenizer leaves out and the engine refuses.
            trial.refusal = f"fastokens fails on some of it ({_reason(error)})"
            if len(texts) == 1:
                return reference(texts)
            half = len(texts) // 2
            return self.encode(texts[:half], reference, trial) + self.encode(texts[half:], reference, trial)
        return found

    def _load(self, reference: Encode) -> str:
        """Returns why the engine cannot serve, or nothing."""
        try:
            import fastokens
        except ImportError:
            return "fastokens is not installed"
        try:
            serialized, self._lead = self._describe()
            self._loaded = fastokens.Tokenizer.from_json_str(with_real_spaces(serialized))
        except BaseException as error:
            return f"fastokens does not take this tokenizer ({_reason(error)})"
        probes = [*_PROBE, *(f"{word}a {word} \n{word}{word}b" for word in self._words)]
        for text in itertools.compress(probes, self._differ(probes, reference)):
            self._loaded = None
            return f"fastokens gives other ids than this tokenizer for {reprlib.repr(text)}"
        probes = ["a_b _c  _ d__e.\n_\n_1 _\u1821'_s _".replace("_", space) for space in _SPACES]
        self._avoided = sorted({*self._avoided, *itertools.compress(_SPACES, self._differ(probes, reference))})
        return ""

    def _differ(self, texts: list[str], reference: Encode) -> list[bool]:
        try:
            found = self._ids(texts)
        except BaseException as error:
            # Such a text goes to the reference, and only wrong ids do harm.
            _reason(error)
            half = len(texts) // 2
            return self._differ(texts[:half], reference) + self._differ(texts[half:], reference) if half else [False]
        return [not np.array_equal(*pair) for pair in zip(found, reference(texts), strict=True)]

    def _ids(self, texts: list[str]) -> list[np.ndarray]:
        texts = [text and self._lead + text for text in texts] if self._lead else texts
        flat, bounds = self._loaded.encode_batch_flat(texts, False, self._split_special)
        ids = np.frombuffer(bytearray(flat), np.int32)
        return [ids[start:stop] for start, stop in itertools.pairwise(np.frombuffer(bounds, np.uint64).tolist())]

    def _sample(self, texts: list[str], found: list[np.ndarray], reference: Encode, trial: Trial) -> None:
        trial.owed += sum(map(len, texts)) * CHECKED_SHARE
        while trial.owed > 0:
            at = trial.choices.randrange(len(texts))
            text, ids = texts[at], found[at]
            if len(text) > 2 * _SAMPLE:
                start = trial.choices.randrange(len(text) - _SAMPLE)
                (ids,) = self._ids([text := text[start : start + _SAMPLE]])
            trial.owed -= len(text) + 16
            if not np.array_equal(ids, reference([text])[0]):
                trial.mismatch = reprlib.repr(text)
                return


def with_real_spaces(serialized: str) -> str:
    """A tokenizer.json with a space for each `▁`, which gives the same ids about twice as fast.

    The engine finds the ends of words by pairs of bytes that no token has, and `▁` begins with the same byte as a curly
    quote, so it would find few. `serialized` has its model last, as tokenizers writes it.
    """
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


def _reason(error: BaseException) -> str:
    """What the engine says of its failure. Anything else, such as an interrupt, is raised again."""
    # A panic in Rust is no Exception.
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
    return " ".join(str(error).split())[:200]
