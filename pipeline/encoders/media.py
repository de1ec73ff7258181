"""What the encoders of chats with images, videos and audio share: a record's sequences, each with its files."""

import re
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError
from oneshape.encoders.base import Draft, Drafts, Record, attempt
from oneshape.encoders.chats import ChatEncoder, prompt_key, prompt_length
from oneshape.encoders.joins import QUESTION
from oneshape.media.files import File, frames_of, members_of_kind, note_file_keys, note_part_keys, references
from oneshape.media.items import Item, ItemCodec
from oneshape.media.markers import Markers, Slot
from oneshape.records import payload
from oneshape.records.cells import plain_name
from oneshape.records.content import Chat, Completion, Document, Pair
from oneshape.records.conversation import MEDIA_KEYS, Conversation, Message, media_of, texts_of
from oneshape.records.marks import MARKS, PIECES, weight_of
from oneshape.records.notes import KEY, Notes, note_keys
from oneshape.records.record_types import Match
from oneshape.records.unused import beside_media
from oneshape.text.codec import Rendered

_HTML_IMAGE = re.compile(r"""<img\s[^<>]*?src=["']?([^\s"'<>]+)""")
_FILE_KEYS = {KEY + key for key in MEDIA_KEYS}
"""The keys under which a message names its files, which no template needs to write."""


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
    _generates: ClassVar[bool] = False
    """Whether a caption is the prompt of its image, and not the other way round."""

    def references(self, record: Record) -> list[Any]:
        slots = [slot for side in self._sides(record, set()) for slot in side.slots]
        named = [each for slot in slots for each in (*(frames_of(slot.reference) or [slot.reference]), slot.sound)]
        return [reference for reference in named if reference is not None]

    def encode_record(self, record: Record, path: str) -> Drafts:
        notes: Notes = set()
        sides = self._sides(record, notes)
        keys, chats = zip(*(self._escaped(side.chat, notes, side.templated) for side in sides), strict=True)
        slots = sides[0].slots if self._shares_media else [slot for side in sides for slot in side.slots]
        items = [self._item(slot, record, path) for slot in slots]
        if not items:
            self._refuse_html_images(sides[0], record, path)
        data = [item["data"] for item in items]
        hashes: dict[str, Any] = {"key": payload.key_of(keys, data), "prompt": self._prompt_key(sides[0], data)}
        sides = [side._replace(chat=chat) for side, chat in zip(sides, chats, strict=True)]
        drafts = self._lay_out(record, sides, items, notes)
        return [draft._replace(notes=notes - _FILE_KEYS, **hashes) for draft in drafts]

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> list[Draft]:
        """The drafts of a record, but for their hashes and their notes."""
        raise NotImplementedError

    def _prompt_key(self, side: Side, data: list[Any]) -> int | None:
        """The hash of the prompt with its files."""
        messages, text = side.chat.conversation.messages, prompt_key(side.chat)
        if side.templated or len(messages) > 1:
            data = data[: _count_media(messages[: prompt_length(side.chat)])]
        elif data and self._generates:
            return text
        else:
            text = None
        return payload.key_of(text, data) if data else text

    def _refuse_html_images(self, side: Side, record: Record, path: str) -> None:
        """Raises for a tag whose file is at hand, which may be meant to be seen. Any other is text about HTML."""
        asked = [message for message in side.chat.conversation.messages if message["role"] == "user"]
        names = [name for each in asked for text in texts_of(each) for name in _HTML_IMAGE.findall(text)]
        for name in names if self.source.markers.get("image", True) else ():
            if isinstance(attempt(self.files.read, name, record, path), File):
                raise DataError(
                    f"found <img src=...> with the file {name[:60]!r}, which would stay text. To show the image, write "
                    "<img>PATH</img>; if it is text, set markers: {image: null}."
                )

    def _join(self, record: Record, match: Match) -> str | None:
        """A model that takes media is a chat model, so only strings that are rendered already escape its template."""
        look = self._joins.look(record, match) or QUESTION
        return self._joins.between(record, match, look, continuations=self._format is None)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.source, sound_in_video=self.needs.media.sound_in_video)

    def _sides(self, record: Record, notes: Notes, markers: Markers | None = None) -> list[Side]:
        """The one sequence of a record, or the two of a pair."""
        match, markers = self._recognise(record), markers or self._markers
        content = self._content(record, match, notes, self._join(record, match))
        cells = {role: record[column] for role, column in match.columns.items()}
        left_out = {plain_name(role).removesuffix("s") for role, name in self.source.columns.items() if name is None}
        columns: dict[Kind, list[Any]] = {kind: references(cells.get(f"{kind}s"), f"{kind}s") for kind in KINDS}
        members = {kind: [] if kind in left_out else members_of_kind(record, kind) for kind in KINDS}
        sides = []
        for each in content if isinstance(content, Pair) else [content]:
            chat = _as_chat(each)
            note_part_keys(media_of(chat.conversation.messages), notes)
            messages, slots = markers.attach(chat.conversation.messages, columns, members)
            conversation = chat.conversation._replace(messages=messages)
            sides.append(Side(chat._replace(conversation=conversation), slots, chat is each))
        if sides[0].slots:
            notes |= beside_media(record, match.columns.values())
        for kind, listed in columns.items():
            for reference in listed:
                if isinstance(reference, dict):
                    note_file_keys(reference, kind, match.columns[f"{kind}s"], notes)
        if sides[0].slots != sides[-1].slots:
            raise DataError("found media where the sides differ, expected all of it in the prompt that they share.")
        return sides

    def _item(self, slot: Slot, record: Record, path: str) -> Item:
        if slot.kind == "video" and (frames := frames_of(slot.reference)):
            return self._items.read_frames([self.files.read(frame, record, path) for frame in frames])
        read = self.files.read_sound if slot.kind == "audio" else self.files.read
        return self._items.read(slot.kind, read(slot.reference, record, path))

    def _sequences(self, side: Side, items: list[Item], notes: Notes) -> list[tuple[Rendered, list[Item]]]:
        """The sequences of a side, each with the items of the messages that it holds."""
        messages = side.chat.conversation.messages
        rendered = self._render_side(side, notes)
        return [(each, items[: _count_media(messages[: each.messages or None])]) for each in rendered]

    def _render_side(self, side: Side, notes: Notes) -> list[Rendered]:
        if side.templated:
            return self._render(side.chat, notes)
        (messages, _, _), first_answer = side.chat
        texts = [self._plain(each["content"]) for each in messages[: 1 if self.source.generation_prompt else None]]
        start = 0 if self.source.loss_on == "all" else len("".join(texts[:first_answer]))
        return [Rendered("".join(texts), [(start, len("".join(texts)))], messages=len(texts))]

    def _require_plain(self, side: Side, notes: Notes) -> None:
        """For a format that has a place for nothing but the text and the files of messages, each learned or not."""
        messages, tools, variables = side.chat.conversation
        if tools or "documents" in variables or any("tool_calls" in each for each in messages):
            raise DataError(f"found tools or documents, for which {self._family} has no place. Remove them.")
        for message in messages:
            if weight_of(message) not in (0, 1) or PIECES in message:
                raise DataError(f"found a weight, but {self._family} learns a message wholly or not at all. Remove it.")
            note_keys({key: message[key] for key in message.keys() - {"role", "content", *MARKS}}, notes)

    def _plain(self, content: Any) -> str:
        """A message's content as text that no template formats."""
        return content


def _count_media(messages: list[Message]) -> int:
    return sum(1 for _ in media_of(messages))


def _as_chat(content: Any) -> Chat:
    if isinstance(content, Document):
        return Chat(Conversation([{"role": "user", "content": content.text}], [], {}))
    if isinstance(content, Completion):
        texts = {"user": content.prompt, "assistant": content.completion or ""}
        return Chat(Conversation([{"role": role, "content": text} for role, text in texts.items()], [], {}), 1)
    if not isinstance(content, Chat):
        raise DataError("found token ids, expected text. Call that column input_ids, and leave `columns` out.")
    return content
