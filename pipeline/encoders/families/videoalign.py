"""Two videos that people have rated, for VideoAlign."""

from functools import cached_property
from typing import Any

from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError, located
from oneshape.encoders.base import Context, Draft, Record
from oneshape.encoders.chats import prompt_key
from oneshape.encoders.media import Side
from oneshape.encoders.processor import ProcessorEncoder
from oneshape.media.columns import Columns
from oneshape.media.expansion import Arrays
from oneshape.media.files import note_part_keys, references
from oneshape.media.items import Item
from oneshape.media.markers import Markers
from oneshape.records import payload
from oneshape.records.cells import as_structure, is_blank
from oneshape.records.content import Chat
from oneshape.records.conversation import Conversation, media_of, read_messages
from oneshape.records.notes import TYPE, Notes
from oneshape.text.codec import Rendered
from oneshape.text.spelled import SpelledTokens

_COLUMNS = {
    "prompt": (),
    "a_data": (),
    "b_data": (),
    "video_a": ("path_a",),
    "video_b": ("path_b",),
    "chosen_label": (),
    "a_scores": (),
    "b_scores": (),
}


class VideoAlignEncoder(ProcessorEncoder):
    """Reads the messages `A_data` and `B_data`, or one `prompt` for `video_A` and `video_B`. No side has an answer."""

    _shares_media = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if self.source.special_tokens == "auto":
            # The prompt spells the reward tokens, whose names are the user's.
            rewards = self.needs.media.preparation["reward_token_ids"]
            self._spelled = SpelledTokens(context.tokenizer, self._codec, meant=rewards)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(_COLUMNS, self.source.columns)

    def _sides(self, record: Record, notes: Notes, markers: Markers | None = None) -> list[Side]:
        notes |= {TYPE + "rated pair", *self._columns.unused(record)}
        sides = []
        for name in "AB":
            with located(f"side {name}"):
                sides.append(self._side(record, name.lower(), notes))
        return sides

    def _side(self, record: Record, name: str, notes: Notes) -> Side:
        nothing: dict[Kind, list[Any]] = {kind: [] for kind in KINDS}
        videos = references(self._columns.get(record, f"video_{name}"), f"video_{name}")
        if is_blank(data := self._columns.get(record, f"{name}_data")):
            self._columns.require(record, f"video_{name}")
            prompt = self._columns.require(record, "prompt")
            front = [] if self._markers.marks(prompt) else [{"type": "video"}]
            data = [{"role": "user", "content": [*front, {"type": "text", "text": prompt}]}]
        note_part_keys(media_of(messages := read_messages(data, "messages", notes)), notes)
        messages, slots = self._markers.attach(messages, nothing | {"video": videos}, nothing)
        if [slot.kind for slot in slots] != ["video"]:
            raise DataError(f"found {[slot.kind for slot in slots]}, expected one video. Correct the record.")
        return Side(Chat(Conversation(messages, [], {})), slots)

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> list[Draft]:
        cells = {key: self._columns.get(record, key.lower()) for key in ("chosen_label", "A_scores", "B_scores")}
        fields = {key: as_structure(cell, key, "a list of numbers") for key, cell in cells.items()}
        fields |= self._fields(record)
        columns, arrays = {}, []
        for name, side, item in zip("AB", sides, items, strict=True):
            texts, own = self._stand_ins([item])
            prompt = Rendered(self._format.prompt(side.chat.conversation, notes), [])  # type: ignore[union-attr]
            columns[f"input_ids_{name}"] = self._encode(prompt, [item], texts, True)[0]
            arrays.append(own)
        stored = {"groups": [[item] for item in items], "fields": fields}
        return [Draft(columns, stored, columns | fields | self._named(arrays), "pair")]

    def _prompt_key(self, side: Side, data: list[Any]) -> int:
        """A pair of videos is the same question in either order."""
        return payload.key_of(prompt_key(side.chat), sorted(map(payload.key_of, data)))

    def _named(self, arrays: list[Arrays]) -> Arrays:
        return {f"{key}_{name}": group[key] for name, group in zip("AB", arrays, strict=True) for key in group}
