"""Text, captions and chats for UniDisc. The user's own function turns each image into codes, once, while preparing.

input_ids    BOS    a  <image>   x    y   EOS
modality       0    0     0      1    1    0
"""

import importlib
import inspect
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.inputs import as_array
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.encoders.base import Context, Draft, Record
from oneshape.encoders.media import Side
from oneshape.encoders.unprocessed import CaptionEncoder
from oneshape.media.items import Item
from oneshape.records.notes import Notes
from oneshape.text.codec import Rendered


class UniDiscEncoder(CaptionEncoder):
    """Stores ids alone. Every sample lies between BOS and EOS, and every token may be masked and learned."""

    def __init__(self, context: Context) -> None:
        super().__init__(context._replace(source=replace(context.source, loss_on="all", split_chats=False)))
        offset = self._sizes["image_vocab_offset"]
        self._offset = self._codec.size if offset is None else offset
        if name := self._sizes["image_tokenizer"]:
            # An edit of the module makes a new store. The weights that it loads cannot be seen from here.
            with suppress(OSError, TypeError):
                _function(name)
                code = inspect.getsource(importlib.import_module(name.partition(":")[0]))
                self.identity["image_tokenizer"] = xxhash.xxh3_64_hexdigest(code.encode())

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> list[Draft]:
        # Every token is learned, so one sequence holds the whole chat.
        ((rendered, items),) = self._sequences(sides[0], items, notes)
        ids: list[int] = []
        modality: list[int] = []
        for content, _ in self._pieces(Rendered(rendered.text, []), items):
            text, codes = (content.tolist(), []) if isinstance(content, np.ndarray) else self._image(content)
            ids, modality = ids + text + codes, modality + [0] * len(text) + [1] * len(codes)
        bos, eos = (self.needs.token_ids.get(name) for name in ("bos_id", "eos_id"))
        if bos is not None and self.source.add_bos is not False and ids[:1] != [bos]:
            ids, modality = [bos, *ids], [0, *modality]
        if eos is not None and not self.source.generation_prompt and ids[-1:] != [eos]:
            ids, modality = [*ids, eos], [*modality, 0]
        return [Draft({"input_ids": np.array(ids, np.int32), "modality": np.array(modality, np.int32)}, kind="chat")]

    def _image(self, item: Item) -> tuple[list[int], list[int]]:
        """The marker and the codes."""
        name, marker = self._sizes["image_tokenizer"], self._sizes["image_token_id"]
        if name is None:
            raise DataError("found an image, but nothing to make codes of it. Set the collator's image_tokenizer.")
        if marker is None and (marker := self._special.get("<image>")) is None:
            raise DataError("the tokenizer has no <image> to mark an image. Set the collator's image_token_id.")
        image = self._items.decode(item)[0]
        with located(item["file"]):
            codes = as_array(_function(name)(image), name).ravel()
            if not codes.size or codes.dtype.kind not in "iu" or not 0 <= codes.min() <= codes.max() < 2**30:
                raise DataError(f"{name} gives {reprlib.repr(codes.tolist())}, expected whole numbers from 0 up.")
        return [marker], [code + self._offset for code in codes.tolist()]


def _function(name: str) -> Callable[[Any], Any]:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"collator.image_tokenizer: cannot import {name!r}: {error}. Write module:function, and put the module "
            "on PYTHONPATH."
        ) from error
