"""The one or two sequences in a record with media, each as messages with their files."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from oneshape.collators.needs import Needs
from oneshape.config import SourceConfig
from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError, located
from oneshape.media.columns import Columns
from oneshape.media.files import members_of_kind, references
from oneshape.media.markers import Markers, Slot
from oneshape.records.cells import as_structure, is_blank, plain_name
from oneshape.records.content import Chat, Completion, Document, Pair
from oneshape.records.conversation import Conversation, read_messages, texts_of
from oneshape.records.layouts import Recogniser
from oneshape.records.notes import LAYOUT, Notes
from oneshape.records.reader import layout_note, read_content

_HTML_IMAGE = re.compile(r"<img\s[^<>]*src=")
_RATED = {
    "prompt": (),
    "a_data": (),
    "b_data": (),
    "video_a": ("path_a",),
    "video_b": ("path_b",),
    "chosen_label": (),
    "a_scores": (),
    "b_scores": (),
}


class Side(NamedTuple):
    """One sequence. Unless `templated`, its messages are only joined, and those before `first_answer` have no loss."""

    chat: Chat
    slots: list[Slot]
    templated: bool = True


class Sides:
    """Reads chats, prompts, documents and preference pairs, in the layouts of text."""

    def __init__(self, source: SourceConfig, needs: Needs, family: str) -> None:
        self._source, self._family, self._takes_pairs = source, family, needs.pairs
        self._recognise = Recogniser(source.columns, prompts=source.generation_prompt, pairs=needs.pairs)
        self._markers = Markers(source, sound_in_video=needs.media.sound_in_video)
        self._left_out = {plain_name(role).removesuffix("s") for role, name in source.columns.items() if name is None}

    def read(self, record: Mapping[str, Any], notes: Notes) -> tuple[list[Side], dict[str, Any]]:
        """The sides, and the fields that belong to the record as a whole."""
        match = self._recognise(record)
        if ("pair" in match.layout) != self._takes_pairs:
            needs = "chosen and rejected" if self._takes_pairs else "one sequence"
            raise DataError(
                f"found the columns {list(record)}, but {self._family} takes {needs}. Name yours in `columns`, "
                "or choose another family."
            )
        # A model that takes media is a chat model, so a prompt goes through its template unless the user says not to.
        as_chat, prompts = self._source.as_chat is not False, self._source.generation_prompt
        content = read_content(record, match, notes, as_chat=as_chat, prompts=prompts)
        notes.add(layout_note(match, content))
        fields = {role: record[column] for role, column in match.columns.items()}
        columns = {kind: references(fields.get(f"{kind}s"), f"{kind}s") for kind in KINDS}
        members = {kind: [] if kind in self._left_out else members_of_kind(record, kind) for kind in KINDS}
        sides = [self._side(each, columns, members) for each in (content if isinstance(content, Pair) else [content])]
        asked = [each for each in sides[0].chat.conversation.messages if each["role"] == "user" and not sides[0].slots]
        if any(_HTML_IMAGE.search(text) for message in asked for text in texts_of(message)):
            notes.add("a prompt has an HTML <img src=...>, which stays text. To show the image, write <img>PATH</img>.")
        if sides[0].slots != sides[-1].slots:
            raise DataError("found media where the sides differ, expected all of it in the prompt that they share.")
        return sides, {}

    def _side(self, content: Any, columns: dict[Kind, list[Any]], members: dict[Kind, list[Any]]) -> Side:
        if isinstance(content, Document):
            chat = Chat(Conversation([{"role": "user", "content": content.text}], [], {}))
        elif isinstance(content, Completion):
            texts = {"user": content.prompt, "assistant": content.completion or ""}
            chat = Chat(Conversation([{"role": role, "content": text} for role, text in texts.items()], [], {}), 1)
        elif isinstance(content, Chat):
            chat = content
        else:
            raise DataError("found token ids, expected text. Call that column input_ids, and leave `columns` out.")
        messages, slots = self._markers.attach(chat.conversation.messages, columns, members)
        return Side(chat._replace(conversation=chat.conversation._replace(messages=messages)), slots, chat is content)


class RatedSides:
    """Reads VideoAlign's pairs: the messages `A_data` and `B_data`, or one `prompt` for `video_A` and `video_B`."""

    def __init__(self, source: SourceConfig) -> None:
        self._columns, self._markers = Columns(_RATED, source.columns), Markers(source)

    def read(self, record: Mapping[str, Any], notes: Notes) -> tuple[list[Side], dict[str, Any]]:
        """The sides, and the ratings."""
        notes |= {LAYOUT + "rated pair", *self._columns.unused(record)}
        sides = []
        for name in "AB":
            with located(f"side {name}"):
                sides.append(self._side(record, name.lower()))
        cells = {key: self._columns.get(record, key.lower()) for key in ("chosen_label", "A_scores", "B_scores")}
        return sides, {key: as_structure(cell, key, "a list of numbers") for key, cell in cells.items()}

    def _side(self, record: Mapping[str, Any], name: str) -> Side:
        nothing: dict[Kind, list[Any]] = {kind: [] for kind in KINDS}
        videos = references(self._columns.get(record, f"video_{name}"), f"video_{name}")
        if is_blank(data := self._columns.get(record, f"{name}_data")):
            self._columns.require(record, f"video_{name}")
            prompt = self._columns.require(record, "prompt")
            front = [] if self._markers.marks(prompt) else [{"type": "video"}]
            data = [{"role": "user", "content": [*front, {"type": "text", "text": prompt}]}]
        messages, slots = self._markers.attach(read_messages(data, "messages"), nothing | {"video": videos}, nothing)
        if [slot.kind for slot in slots] != ["video"]:
            raise DataError(f"found {[slot.kind for slot in slots]}, expected one video. Correct the record.")
        return Side(Chat(Conversation(messages, [], {})), slots)
