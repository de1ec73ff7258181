"""Recognises what a record is from its columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from oneshape.collators.inputs import DOCUMENT_BOUNDS, TOKEN_MASKS
from oneshape.config.roles import ALIASES, KNOWN_COLUMNS, MEDIA_ROLES, PAIR_IDS, SPLIT_PAIR_IDS
from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.records.cells import is_blank, plain_name
from oneshape.records.marks import MARKS, is_mark
from oneshape.records.notes import COLUMN


class RecordType(NamedTuple):
    """The roles that a kind of record must have, and those that it may have."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Match(NamedTuple):
    """How the records with one set of columns are read.

    Attributes:
        layout: Its name.
        columns: The column of each role that is filled.
        unused: A note for each other column.
        doubtful: Those of them whose names say that they may bear on what is learned, each with how to leave it out.
        chat: Whether it has a column, even an empty one, that only a chat has a place for.
        group: Records of one group are all chats, or none is.
    """

    layout: str
    columns: dict[str, str]
    unused: frozenset[str]
    doubtful: dict[str, str]
    chat: bool
    group: str


_OF_CHATS = ("instruction", "system", "history", "tools")
_CONTEXT = ("system", "history", "tools", "chat_template_kwargs", *MEDIA_ROLES)
_LAYOUTS = (
    RecordType("pair", ("chosen", "rejected"), ("prompt", "instruction", "input", "messages", *_CONTEXT)),
    RecordType("messages", ("messages",), ("loss_mask", "label", *_CONTEXT)),
    RecordType("alpaca", ("instruction", "completion"), ("input", "label", *_CONTEXT)),
    RecordType("completion", ("prompt", "completion"), ("input", "label", *_CONTEXT)),
    RecordType("completion", ("input", "completion"), ("label", *_CONTEXT)),
    RecordType("text", ("text",), MEDIA_ROLES),
    RecordType("tokens", ("input_ids",), ("labels", "attention_mask", *TOKEN_MASKS, *DOCUMENT_BOUNDS, *MEDIA_ROLES)),
    RecordType("token_pair", PAIR_IDS[:2], (*PAIR_IDS[2:], *MEDIA_ROLES)),
    RecordType("token_pair", SPLIT_PAIR_IDS, MEDIA_ROLES),
)
# With no column `chosen`, the record's own answer is the chosen one.
_OWN_CHOSEN = (
    RecordType("pair", ("messages", "rejected"), _CONTEXT),
    RecordType("pair", ("completion", "rejected"), ("prompt", "instruction", "input", *_CONTEXT)),
)
_ANSWERED = RecordType("completion", ("messages", "completion"), ("input", "label", *_CONTEXT))
_RIVALS = ("text", "prompt", "instruction", "completion", "messages", "chosen", "rejected", "input_ids")
_TELLING = {"reasoning", "reasoning_content", "thinking", "thought", "cot", "rationale", "tool_calls", "system_message"}
_TELLING |= {"documents", "weights", "cu_seqlens", "prompt_len", "prompt_length", "is_correct", "correct", *MARKS} - {
    "weight"
}
_TELLING_ENDS = ("tools", "functions", "mask", "masks")
_REMEMBERED = 256


class Recogniser:
    """Finds the layout of each record of a source.

    Args:
        columns: The source's `columns`.
        prompts: Whether a prompt needs no completion.
        pairs: Whether the family takes pairs.
        prefer_ids: Whether token ids win over the text beside them, as they do when there is no tokenizer.
    """

    def __init__(
        self, columns: Mapping[str, str | None], *, prompts: bool = False, pairs: bool = False, prefer_ids: bool = False
    ) -> None:
        self._named = {_role(key): column for key, column in columns.items()}
        self._prefer_ids, self._prompts = prefer_ids, prompts
        wanted = {role for role, column in self._named.items() if column is not None}
        extra = (*(_OWN_CHOSEN if pairs else ()), *([_ANSWERED] if {*_ANSWERED.required} <= wanted else ()))
        self._layouts = [
            _without_completion(layout) if prompts else layout
            for layout in (*_LAYOUTS, *extra)
            if wanted <= {*layout.required, *layout.optional}
        ]
        if len(self._named) < len(columns) or not self._layouts:
            raise ConfigError(
                f"columns: no record type has the roles {', '.join(columns)} together. Name those of one: {_usual()}."
            )
        self._known: dict[Any, Match] = {}

    def __call__(self, record: Mapping[str, Any]) -> Match:
        """How a record is to be read."""
        try:
            return self.by_names(record)
        except _AmbiguousError as error:
            # A CSV file has an empty cell where other formats have no value.
            try:
                return self._match(tuple(key for key in record if not is_blank(record[key])), record)
            except DataError:
                raise DataError(str(error)) from None

    def by_names(self, record: Mapping[str, Any]) -> Match:
        """The same, where the names of the columns that are not null suffice to tell."""
        return self._match(tuple([key for key, value in record.items() if value is not None]), record)

    def _match(self, present: tuple[str, ...], record: Mapping[str, Any]) -> Match:
        shape = present if len(present) == len(record) else (present, tuple(record))
        if (known := self._known.get(shape)) is not None:
            return known
        candidates = self._candidates(present)
        if [*map(plain_name, candidates.get("messages", ()))] == ["contents"] and "messages" not in self._named:
            # Gemini's name for messages is a common one for other things.
            rest = {role: found for role, found in candidates.items() if role != "messages"}
            candidates = rest if any(rest.keys() >= {*each.required} for each in self._layouts) else candidates
        missing = [role for role, column in self._named.items() if column is not None and role not in candidates]
        layouts = [layout for layout in self._layouts if all(role in candidates for role in layout.required)]
        for role in missing:
            # JSON leaves out an optional field where it has no value, but a near miss is more likely a typing error.
            column = str(self._named[role])
            hint = suggest(column, map(str, record))
            unknown = plain_name(column) not in map(plain_name, record)
            if unknown and (not layouts or hint.startswith("Did you mean")):
                raise DataError(f"there is no column {column!r}, which `columns` names as {role}. {hint}")
        layout = self._choose(layouts, candidates, record)
        columns = {}
        for role in (*layout.required, *layout.optional):
            if len(found := candidates.get(role, [])) > 1:
                choices = " or ".join(f"{{{role}: {column}}}" for column in found)
                raise _AmbiguousError(f"several columns could be the {role}. Set `columns` to {choices}.")
            if found:
                columns[role] = found[0]
        if layout.name == "messages" and not self._prompts and len(candidates.get("completion", ())) == 1:
            columns["completion"] = candidates["completion"][0]
        others = [key for key in present if key not in columns.values()]
        match = Match(
            layout.name,
            columns,
            frozenset(COLUMN + key for key in others),
            {key: way_out for key in others if (way_out := self._doubt(key, layout))},
            any(self._named.get(role) or role in self._candidates(tuple(record)) for role in _OF_CHATS),
            "pair" if layout.name == "pair" else "prompt" if "prompt" in columns else "input",
        )
        if len(self._known) < _REMEMBERED:
            self._known[shape] = match
        return match

    def _doubt(self, column: str, layout: RecordType) -> str | None:
        """How to say that an unused column is not wanted, if the user may expect it to be used."""
        name = plain_name(column).rpartition(".")[2]
        if is_mark(name) and self._named.get("loss_mask", "") is None:
            return None
        if name not in KNOWN_COLUMNS:
            telling = name in _TELLING or name.rpartition("_")[2] in _TELLING_ENDS or name.startswith("rejected_")
            return f"keep_columns: [{column}]" if telling and not name.startswith("special_tokens") else None
        role = _role(name)
        settled = role in self._named or (role in _RIVALS and any(self._named.values()))
        # Ids were made from the text beside them, and a label beside a text is its class.
        harmless = role == "label" or name == "contents" or (self._prompts and role == "completion")
        if settled or harmless or (layout.name.startswith("token") and role in (*_RIVALS, *_CONTEXT, "input")):
            return None
        return f"columns: {{{role}: {'...' if role in (*layout.required, *layout.optional) else 'null'}}}"

    def _candidates(self, present: tuple[str, ...]) -> dict[str, list[str]]:
        """The columns that could play each role."""
        named = {role: _called(column, present) for role, column in self._named.items() if column is not None}
        free = tuple(key for key in present if not any(key in columns for columns in named.values()))
        usual = {
            role: _called(role, free) or [key for key in free if plain_name(key) in aliases]
            for role, aliases in ALIASES.items()
            if role not in self._named
        }
        return {role: columns for role, columns in (usual | named).items() if columns}

    def _choose(
        self, layouts: list[RecordType], candidates: dict[str, list[str]], record: Mapping[str, Any]
    ) -> RecordType:
        if self._prefer_ids:
            layouts = [layout for layout in layouts if layout.name.startswith("token")] or layouts
        # A layout that only reads a part of a fuller one, as a pair's messages are, is no rival to it.
        layouts = [
            layout for layout in layouts if not any(other is not layout and _covers(other, layout) for other in layouts)
        ]
        if not layouts:
            listed = ", ".join(f"{key!r}{' (null)' if value is None else ''}" for key, value in record.items())
            prompt = " For prompts alone, set generation_prompt: true." if "prompt" in candidates else ""
            raise DataError(
                f"found the columns {listed or '(none)'}, expected {_usual(self._layouts)}. "
                f"Name yours in `columns`, as in {{text: body}} or {{prompt: ask, completion: reply}}.{prompt}"
            )
        if len(layouts) > 1:
            choices = [", ".join(f"{role}: {candidates[role][0]}" for role in each.required) for each in layouts]
            listed = " or ".join(f"{{{choice}}}" for choice in choices)
            raise _AmbiguousError(f"the columns fit more than one record type. Set `columns` to {listed}.")
        return layouts[0]


class _AmbiguousError(DataError):
    """A record can be read in more than one way."""


def _role(key: str) -> str:
    name = plain_name(key)
    role = next((role for role, aliases in ALIASES.items() if name == role or name in aliases), None)
    if role is None:
        raise ConfigError(
            f"columns: unknown role {key!r}; the keys are roles and the values your columns. {suggest(key, ALIASES)}"
        )
    return role


def _called(name: str, keys: tuple[str, ...]) -> list[str]:
    return [name] if name in keys else [key for key in keys if plain_name(key) == plain_name(name)]


def _covers(fuller: RecordType, layout: RecordType) -> bool:
    if fuller.name == "pair":
        if layout in _OWN_CHOSEN:
            return fuller not in _OWN_CHOSEN
        return layout.name in ("messages", "alpaca", "completion")
    if fuller.name == "messages" and layout.required == ("prompt",):
        return True
    return set(layout.required) <= {*fuller.required, *fuller.optional}


def _without_completion(layout: RecordType) -> RecordType:
    if "completion" not in layout.required:
        return layout
    return RecordType(layout.name, layout.required[:-1], (*layout.optional, "completion"))


def _usual(layouts: list[RecordType] | tuple[RecordType, ...] = _LAYOUTS) -> str:
    common = [each for each in layouts if each.name != "token_pair" and each.required[0] != "input"]
    common = [each for each in common if each not in _OWN_CHOSEN]
    return "; or ".join(" and ".join(layout.required) for layout in common or layouts)
