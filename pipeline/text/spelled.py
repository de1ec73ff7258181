"""Special tokens that users' text spells out: finds them and, for `special_tokens: text`, encodes them as text.

Each is swapped for a stand-in before a template sees the text. What spells a special token after that is the
template's. Those get private names, which a copy of the tokenizer knows in place of the usual ones, and the stand-ins
become text again. So the text is still tokenized as a whole:

    record      Hi <eos>
    rendered    <user>Hi STAND-IN<eos>
    tokenized   NAME-1 Hi <eos> NAME-2
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from oneshape.core.errors import ConfigError, DataError
from oneshape.records.notes import COUNTED, Notes
from oneshape.text.chat import Rendered
from oneshape.text.codec import Codec
from oneshape.text.engine import Trial
from oneshape.text.ranges import Ranges

_STAND_IN = "zq0spelled"
# Unicode keeps these two for a program's own use.
_NAME = "\ufdd0{}\ufdd1"
_NOTE = COUNTED + "the text spells a special token, which is encoded as that token. For text, set special_tokens: text."


class SpelledTokens:
    """Encodes as the codec does, but for the special tokens that `escaped` has taken out of a text.

    Args:
        tokenizer: One of transformers, or a built-in one, whose special tokens no text spells.
        codec: Its codec.
        as_text: Whether the source has `special_tokens: text`.
    """

    def __init__(self, tokenizer: Any, codec: Codec, *, as_text: bool) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        named = set(getattr(tokenizer, "all_special_tokens", ()))
        self._ids = {str(token): index for index, token in added.items() if token.special or str(token) in named}
        self._tokens = sorted(self._ids, key=lambda token: (-len(token), token))
        self._firsts = sorted({token[0] for token in self._tokens})
        self._codec, self._as_text, self._unknown = codec, as_text and bool(self._ids), None
        if not as_text and getattr(tokenizer, "split_special_tokens", False):
            # Such a tokenizer takes them for text by itself, so there is nothing to note.
            self._firsts = []
        if self._as_text:
            try:
                self._serialized = tokenizer.backend_tokenizer.to_str()
            except Exception:  # As in `make_codec`.
                raise ConfigError("special_tokens: text needs a tokenizer with a Rust backend. Leave it out.") from None
            self._unknown = tokenizer.unk_token_id

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_renamed"}

    def escaped(self, content: Any, text: str, notes: Notes) -> Any:
        """A record's content as it is to be rendered. `text` is all of it in one string."""
        for first in self._firsts:
            if first in text and self._pattern.search(text):
                break
        else:
            if not (self._as_text and _STAND_IN in text):
                return content
        if not self._as_text:
            notes.add(_NOTE)
            return content
        if _NAME[0] in text:
            raise DataError(f"found {_NAME[0]!a}, which is no character, beside a special token. Remove it.")
        return self._swapped(content)

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The ids of each text."""
        return self._each(texts, self._codec.encode, trial)

    def encode_targets(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The same for a decoder."""
        return self._each(texts, self._codec.encode_targets, trial)

    def encode_spans(self, rendered: Sequence[Rendered], trial: Trial | None = None) -> list[tuple[np.ndarray, Ranges]]:
        """The ids of each text, and the tokens of its spans."""
        if not self._as_text:
            return self._codec.encode_spans(rendered, trial)
        usual = iter(self._codec.encode_spans([each for each in rendered if _STAND_IN not in each.text], trial))
        return [self._encode(*each[:2]) if _STAND_IN in each.text else next(usual) for each in rendered]

    def _each(self, texts: list[str], encode: Any, trial: Trial | None) -> list[np.ndarray]:
        if not self._as_text:
            return encode(texts, trial)
        plain = [text for text in texts if _STAND_IN not in text]
        usual = iter(encode(plain, trial) if plain else ())
        return [self._encode(text, [])[0] if _STAND_IN in text else next(usual) for text in texts]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._tokens)))

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """The copy, and for the id of each private name that of its token."""
        backend = tokenizers.Tokenizer.from_str(self._serialized)
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        backend.encode_special_tokens = True
        added, ids = backend.get_added_tokens_decoder(), list(self._ids.values())
        backend.add_special_tokens([added[index].content for index in ids if not added[index].special])
        strips = [{"lstrip": added[index].lstrip, "rstrip": added[index].rstrip} for index in ids]
        names = [_NAME.format(index) for index in ids]
        backend.add_tokens(
            [tokenizers.AddedToken(n, normalized=False, **s) for n, s in zip(names, strips, strict=True)]
        )
        return backend, {backend.token_to_id(name): index for name, index in zip(names, ids, strict=True)}

    def _swapped(self, value: Any) -> Any:
        if isinstance(value, str):
            value = value.replace(_STAND_IN, f"{_STAND_IN}xj")
            return self._pattern.sub(lambda match: f"{_STAND_IN}{self._tokens.index(match[0])}xj", value)
        if isinstance(value, dict):
            return {self._swapped(key): self._swapped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = list(map(self._swapped, value))
            return value._make(items) if hasattr(value, "_make") else items
        return value

    def _encode(self, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, Ranges]:
        backend, originals = self._renamed
        pieces = re.split(rf"({_STAND_IN}\d*xj|{self._pattern.pattern})", text)
        before = list(itertools.accumulate(map(len, pieces), initial=0))
        for at in range(1, len(pieces), 2):
            number = pieces[at][len(_STAND_IN) : -2]
            if pieces[at] in self._ids:
                pieces[at] = _NAME.format(self._ids[pieces[at]])
            else:
                pieces[at] = self._tokens[int(number)] if number else _STAND_IN
        after = list(itertools.accumulate(map(len, pieces), initial=0))

        def moved(edge: int) -> int:
            at = bisect.bisect_right(before, edge) - 1
            return after[at] + (0 if at % 2 else edge - before[at])

        text, ids, offsets = "".join(pieces), [], []
        encoding, special = backend.encode(text, add_special_tokens=False), set(originals.values())
        for index, offset in zip(encoding.ids, encoding.offsets, strict=True):
            own = [originals.get(index, index)]
            if index in special and (index != self._unknown or text[slice(*offset)].strip() in self._ids):
                # The model's own vocabulary has the token too, as T5's does.
                own = [each.id for letter in str(backend.id_to_token(index)) for each in backend.model.tokenize(letter)]
            ids += own
            offsets += [offset] * len(own)
        starts, stops = ([offset[side] for offset in offsets] for side in (0, 1))
        ranges = [(bisect.bisect_right(stops, moved(a)), bisect.bisect_left(starts, moved(b))) for a, b in spans]
        return np.array(ids, np.int32), ranges
