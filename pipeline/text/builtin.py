"""The tokenizers that need no download. They answer to the same few names as those of transformers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from oneshape.text.template import PLAIN_TEMPLATE

# A template writes these for BOS and EOS. Each is half of a character, which no record may hold.
_BOS, _EOS = "\ud800", "\ud801"


class BuiltinTokenizer(ABC):
    """One token for each byte or character. No text spells a special token."""

    name_or_path: ClassVar[str]
    bos_token_id: ClassVar[int]
    eos_token_id: ClassVar[int]
    pad_token_id: ClassVar[int]
    special_tokens_map: ClassVar[dict[str, str]] = {"bos_token": _BOS, "eos_token": _EOS}
    _PIECES: ClassVar[list[bytes]]
    _SPECIAL: ClassVar[range]

    def __init__(self) -> None:
        self.chat_template = PLAIN_TEMPLATE

    def __len__(self) -> int:
        return len(self._PIECES)

    @property
    def vocab_size(self) -> int:
        """The number of ids."""
        return len(self)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text. As with GPT-2's tokenizer, there is no special token to add."""
        return self.ids(text).tolist()

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids."""
        kept = [index for index in map(int, ids) if not (skip_special_tokens and index in self._SPECIAL)]
        if wrong := [index for index in kept if not 0 <= index < len(self)]:
            raise ValueError(f"found the id {wrong[0]}, expected ids from 0 to {len(self) - 1}.")
        return b"".join(self._PIECES[index] for index in kept).decode(errors="replace")

    def pieces(self) -> list[bytes]:
        """The bytes of each id, with a space for a special one."""
        return [b" " if index in self._SPECIAL else piece for index, piece in enumerate(self._PIECES)]

    def ids(self, text: str) -> np.ndarray:
        """The ids of a text, which may be a rendered chat."""
        for mark, special in ((_BOS, self.bos_token_id), (_EOS, self.eos_token_id)):
            if mark in text:
                between = np.array([special], np.int32)
                return np.concatenate([ids for piece in text.split(mark) for ids in (between, self.ids(piece))][1:])
        return self._plain(text)

    def with_ranges(self, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """The same, and the range of ids that each span of characters has."""
        if len(ids := self.ids(text)) == len(text):
            return ids, list(spans)
        stretches = pairwise([0, *(edge for span in spans for edge in span)])
        edges = list(accumulate(len(self.ids(text[start:stop])) for start, stop in stretches))
        return ids, list(zip(edges[::2], edges[1::2], strict=True))

    @abstractmethod
    def _plain(self, text: str) -> np.ndarray:
        """The int32 ids of a text with no special token."""


class ByteTokenizer(BuiltinTokenizer):
    """The bytes of UTF-8 are the ids 0 to 255."""

    name_or_path = "bytes"
    bos_token_id, eos_token_id, pad_token_id = 256, 257, 258
    _PIECES: ClassVar[list[bytes]] = [*(bytes([byte]) for byte in range(256)), b"<bos>", b"<eos>", b"<pad>"]
    _SPECIAL = range(256, 259)

    def _plain(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


class Text8Tokenizer(BuiltinTokenizer):
    """Text is put in lower case; then a to z are 8 to 33, the space is 34 and any other character is 7."""

    name_or_path = "text8"
    cls_token_id, sep_token_id, bos_token_id, eos_token_id, mask_token_id, pad_token_id = 0, 1, 2, 3, 4, 5
    unk_token_id = 7
    _PIECES: ClassVar[list[bytes]] = [
        *(b"[CLS]", b"[SEP]", b"[BOS]", b"[EOS]", b"[MASK]", b"[PAD]", b"[RESERVED]", b"[UNK]"),
        *(bytes([byte]) for byte in b"abcdefghijklmnopqrstuvwxyz "),
    ]
    _SPECIAL = range(8)
    _IDS = np.full(128, unk_token_id, np.int32)
    _IDS[list(b"".join(_PIECES[8:]))] = range(8, 35)

    def _plain(self, text: str) -> np.ndarray:
        return self._IDS[np.frombuffer(text.lower().encode("ascii", errors="replace"), np.uint8)]


BUILTINS = {kind.name_or_path: kind for kind in (ByteTokenizer, Text8Tokenizer)}
