"""What the encoders of chats with images, videos and audio share: a record's sequences, each with its files."""

import re
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError
from oneshape.encoders.base import Draft, Record
from oneshape.encoders.chats import ChatEncoder
from oneshape.media.files import frames_of, members_of_kind, references
from oneshape.media.items import Item, ItemCodec
from oneshape.media.markers import Markers, Slot
from oneshape.records import payload
from oneshape.records.cells import plain_name
from oneshape.records.content import Chat, Completion, Document, Pair
from oneshape.records.conversation import Conversation, texts_of
from oneshape.records.notes import Notes
from oneshape.text.chat import Rendered

_HTML_IMAGE = re.compile(r"<img\s[^<>]*src=")


class Side(NamedTuple):
    """One sequence. Unless `templated`, its messages are only joined, and those before `first_answer` have no loss."""

    chat: Chat
    slots: list[Slot]
    templated: bool = True


class MediaEncoder(ChatEncoder):
    """Reads records in the layouts of text, with their files. A subclass lays out the tokens and makes the pixels."""

    takes_files = True
    _items: ItemCodec
    _shares_media: ClassVar[bool] = True
    """Whether the sides of a pair have one group of items between them."""

    def references(self, record: Record) -> list[Any]:
        slots = [slot for side in self._sides(record, set()) for slot in side.slots]
        named = [each for slot in slots for each in (*(frames_of(slot.reference) or [slot.reference]), slot.sound)]
        return [reference for reference in named if reference is not None]

    def encode_record(self, record: Record, path: str) -> Draft:
        notes: Notes = set()
        sides = self._sides(record, notes)
        keys, chats = zip(*(self._escaped(side.chat, notes) for side in sides), strict=True)
        slots = sides[0].slots if self._shares_media else [slot for side in sides for slot in side.slots]
        items = [self._item(slot, record, path) for slot in slots]
        sides = [side._replace(chat=chat) for side, chat in zip(sides, chats, strict=True)]
        key = payload.key_of(keys, [item["data"] for item in items])
        return self._lay_out(record, sides, items, notes)._replace(key=key, notes=notes)

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> Draft:
        """The draft of a record, but for its key and its notes."""
        raise NotImplementedError

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.source, sound_in_video=self.needs.media.sound_in_video)

    def _sides(self, record: Record, notes: Notes, markers: Markers | None = None) -> list[Side]:
        """The one sequence of a record, or the two of a pair."""
        match, markers = self._recognise(record), markers or self._markers
        content = self._content(record, match, notes)
        cells = {role: record[column] for role, column in match.columns.items()}
        left_out = {plain_name(role).removesuffix("s") for role, name in self.source.columns.items() if name is None}
        columns: dict[Kind, list[Any]] = {kind: references(cells.get(f"{kind}s"), f"{kind}s") for kind in KINDS}
        members = {kind: [] if kind in left_out else members_of_kind(record, kind) for kind in KINDS}
        sides = []
        for each in content if isinstance(content, Pair) else [content]:
            chat = _as_chat(each)
            messages, slots = markers.attach(chat.conversation.messages, columns, members)
            conversation = chat.conversation._replace(messages=messages)
            sides.append(Side(chat._replace(conversation=conversation), slots, chat is each))
        asked = [each for each in sides[0].chat.conversation.messages if each["role"] == "user" and not sides[0].slots]
        if any(_HTML_IMAGE.search(text) for message in asked for text in texts_of(message)):
            notes.add("a prompt has an HTML <img src=...>, which stays text. To show the image, write <img>PATH</img>.")
        if sides[0].slots != sides[-1].slots:
            raise DataError("found media where the sides differ, expected all of it in the prompt that they share.")
        return sides

    def _item(self, slot: Slot, record: Record, path: str) -> Item:
        if slot.kind == "video" and (frames := frames_of(slot.reference)):
            return self._items.read_frames([self.files.read(frame, record, path) for frame in frames])
        read = self.files.read_sound if slot.kind == "audio" else self.files.read
        return self._items.read(slot.kind, read(slot.reference, record, path))

    def _render_side(self, side: Side, notes: Notes) -> Rendered:
        if side.templated:
            return self._render(side.chat, notes)
        (messages, _, _), first_answer = side.chat
        texts = [self._plain(each["content"]) for each in messages[: 1 if self.source.generation_prompt else None]]
        start = 0 if self.source.loss_on == "all" else len("".join(texts[:first_answer]))
        return Rendered("".join(texts), [(start, len("".join(texts)))])

    def _plain(self, content: Any) -> str:
        """A message's content as text that no template formats."""
        return content


def _as_chat(content: Any) -> Chat:
    if isinstance(content, Document):
        return Chat(Conversation([{"role": "user", "content": content.text}], [], {}))
    if isinstance(content, Completion):
        texts = {"user": content.prompt, "assistant": content.completion or ""}
        return Chat(Conversation([{"role": role, "content": text} for role, text in texts.items()], [], {}), 1)
    if not isinstance(content, Chat):
        raise DataError("found token ids, expected text. Call that column input_ids, and leave `columns` out.")
    return content
