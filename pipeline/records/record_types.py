"""Recognises the type of a record from its columns."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from oneshape.collators.inputs import DOCUMENT_BOUNDS, TOKEN_MASKS
from oneshape.config.roles import COLUMN_ROLES, KEYS, MEDIA_ROLES, PAIR_IDS, SETTINGS, SPLIT_PAIR_IDS
from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.records.answers import OF_RIGHT, SEVERAL
from oneshape.records.cells import is_blank, is_harmless, key_name, plain_name
from oneshape.records.marks import is_mark
from oneshape.records.notes import COLUMN, NO_CONTENT, EmptyError

OF_MESSAGES = "messages."
"""With this before it, a key of `columns` is a key of messages, of their parts and of their calls."""


class RecordType(NamedTuple):
    """The roles that a kind of record must have, and those that it may have."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Match(NamedTuple):
    """How the records with one set of columns are read.

    Attributes:
        type: The name of their type.
        columns: The column of each role that is filled.
        unused: A note for each other column.
        watched: Those of them whose values may not be harmless, each with the role that its name has, if any.
        roles: All that the type has a place for.
        left_out: The keys of messages that `columns` leaves out.
        chat: Whether it has a column, even an empty one, that only a chat has a place for.
        contested: Whether other columns could have been read instead.
    """

    type: str
    columns: dict[str, str]
    unused: frozenset[str]
    watched: dict[str, str]
    roles: tuple[str, ...]
    left_out: frozenset[str]
    chat: bool
    contested: bool


OF_CHATS = ("system", "history", "tools", "documents", "reasoning")
"""The roles that only a chat has a place for."""
_CONTEXT = (*OF_CHATS[:-1], "chat_template_kwargs", *MEDIA_ROLES)
_OF_ANSWERS = ("reasoning", "label", *_CONTEXT)
_ASKING = ("prompt", "instruction")
# The more structured types come first.
_TYPES = (
    RecordType("pair", ("chosen", "rejected"), ("prompt", "instruction", "input", "messages", *_CONTEXT)),
    RecordType("messages", ("messages",), ("loss_mask", *_OF_ANSWERS)),
    RecordType("alpaca", ("instruction", "completion"), ("input", *_OF_ANSWERS)),
    RecordType("completion", ("prompt", "completion"), ("input", *_OF_ANSWERS)),
    RecordType("completion", ("input", "completion"), _OF_ANSWERS),
    *(RecordType("completions", (role, "completions"), ("input", *_CONTEXT)) for role in _ASKING),
    *(RecordType("choices", (role, "choices"), ("input", *OF_RIGHT, *_CONTEXT)) for role in _ASKING),
    _TEXT := RecordType("text", ("text",), MEDIA_ROLES),
    RecordType("tokens", ("input_ids",), ("labels", "attention_mask", *TOKEN_MASKS, *DOCUMENT_BOUNDS, *MEDIA_ROLES)),
    RecordType("token_pair", PAIR_IDS[:2], (*PAIR_IDS[2:], *MEDIA_ROLES)),
    RecordType("token_pair", SPLIT_PAIR_IDS, MEDIA_ROLES),
)
# With no column `chosen`, the record's own answer is the chosen one.
_OWN_CHOSEN = (
    RecordType("pair", ("messages", "rejected"), _CONTEXT),
    RecordType("pair", ("completion", "rejected"), ("prompt", "instruction", "input", *_CONTEXT)),
)
_ANSWERED = RecordType("completion", ("messages", "completion"), ("input", *_OF_ANSWERS))
_IDS = {role for each in _TYPES if each.name.startswith("token") for role in each.required}
_OF_IDS = {role for each in _TYPES if each.name.startswith("token") for role in each.optional} - {*MEDIA_ROLES}
_MESSAGE_SHAPE = ("role", "from", "replies", "tool_calls")
_ORDER = {name: place for place, name in enumerate(COLUMN_ROLES)}
_VERDICT = re.compile("score|rating|judge|grade|verdict|label|correct")
_REMEMBERED = 256


class Recogniser:
    """Finds the type of each record of a source.

    Args:
        columns: The source's `columns`.
        prompts: Whether a prompt needs no completion.
        pairs: Whether the family takes pairs.
        compares: Whether it compares the answers of a record.
        prefer_ids: Whether token ids win over the text beside them, as they do when there is no tokenizer.
        reasons: Whether the chat template has a place for reasoning.
    """

    def __init__(
        self,
        columns: Mapping[str, str | None],
        *,
        prompts: bool,
        pairs: bool,
        prefer_ids: bool,
        reasons: bool,
        compares: bool = False,
    ) -> None:
        self._reasons = reasons and not prompts
        self._left_out = {plain_name(key) for key, column in columns.items() if column is None}
        self._keys = left_out_keys(columns)
        given = [(_role(key), column) for key, column in columns.items() if column is not None]
        self._named = dict.fromkeys(self._left_out & {*COLUMN_ROLES.values()}) | dict(given)
        self._prompts, wanted = prompts, {role for role, _ in given}
        types = [_TYPES[0], *(_OWN_CHOSEN if pairs else ()), *_TYPES[1:]]
        types.sort(key=lambda each: compares and each.name != "choices")
        types += [_ANSWERED] if {*_ANSWERED.required} <= wanted else []
        self._types = [
            _without_completion(each) if prompts else each
            for each in sorted(types, key=lambda each: prefer_ids and not each.name.startswith("token"))
            if wanted <= {*each.required, *each.optional}
        ]
        if len(wanted) < len(given) or not self._types:
            raise ConfigError(
                f"columns: no record type has the roles {', '.join(columns)} together. "
                f"Name those of one: {_usual(_TYPES)}."
            )
        self._known: dict[Any, Match] = {}

    def __call__(self, record: Mapping[str, Any]) -> Match:
        """How a record is to be read."""
        try:
            match = self.by_names(record)
        except DataError:
            if all(map(is_blank, record.values())):
                raise EmptyError(NO_CONTENT) from None
            with suppress(DataError):
                match = self._match(record, tuple(record))
                if is_empty(record, match):
                    return match
            raise
        if not match.contested:
            return match
        # A CSV file has an empty cell where other formats have no value.
        blank = tuple(key for key, value in record.items() if is_blank(value))
        return self._match(record, tuple(key for key in record if record[key] is not None), blank) if blank else match

    def by_names(self, record: Mapping[str, Any]) -> Match:
        """The same, by the names of the columns that are not null. It holds unless it is `contested`."""
        return self._match(record, tuple([key for key, value in record.items() if value is not None]))

    def _match(self, record: Mapping[str, Any], present: tuple[str, ...], blank: tuple[str, ...] = ()) -> Match:
        shape = present if len(present) == len(record) and not blank else (present, tuple(record), blank)
        if (known := self._known.get(shape)) is not None:
            return known
        candidates = self._candidates(present, blank)
        types = self._fitting(candidates, record)
        kind = next((t for t in types if any(candidates[role][0] not in blank for role in t.required)), types[0])
        roles = (*kind.required, *kind.optional, *(["completion"] if kind.name == "messages" else []))
        columns = {role: candidates[role][0] for role in roles if role in candidates}
        if kind.name != "choices":
            columns.pop("label", None)
        if self._prompts and kind.name == "messages":
            columns.pop("completion", None)
        others = [key for key in present if key not in columns.values()]
        by_name = self._candidates(tuple(record))
        match = Match(
            kind.name,
            columns,
            frozenset(COLUMN + key for key in others),
            {key: role for key in others if (role := self._watch(key, kind, candidates)) is not None},
            roles,
            self._keys,
            any(self._named.get(role) or role in by_name for role in ("instruction", *OF_CHATS)),
            any({*each.required} - {*roles} for each in types) or any(len(candidates[role]) > 1 for role in columns),
        )
        if len(self._known) < _REMEMBERED:
            self._known[shape] = match
        return match

    def _candidates(self, present: tuple[str, ...], blank: tuple[str, ...] = ()) -> dict[str, list[str]]:
        """The columns that could play each role, the likeliest first."""
        named = {role: _called(column, present) for role, column in self._named.items() if column is not None}
        found = {role: columns for role, columns in named.items() if columns}
        free = [key for key in present if not any(key in columns for columns in named.values())]
        for key in sorted(free, key=lambda key: (key in blank, _ORDER.get(plain_name(key), 0))):
            role = COLUMN_ROLES.get(plain_name(key))
            if role == "reasoning" and not (self._reasons and _is_the_answers(plain_name(key), present)):
                continue
            if role and role not in self._named and plain_name(key) not in self._left_out:
                found.setdefault(role, []).append(key)
        return found

    def _fitting(self, candidates: dict[str, list[str]], record: Mapping[str, Any]) -> list[RecordType]:
        """The types whose roles the columns can fill, which are at least one."""
        types = [each for each in self._types if candidates.keys() >= {*each.required}]
        # Gemini's name for messages is a common one for other things.
        is_common = [*map(plain_name, candidates.get("messages", ()))] == ["contents"] and "messages" not in self._named
        if is_common and (rest := [each for each in types if "messages" not in each.required]):
            types = rest
            del candidates["messages"]
        for role, column in self._named.items():
            if column is None or plain_name(column) in map(plain_name, record):
                continue
            # JSON leaves out an optional field where it has no value, but a near miss is more likely a typing error.
            if (hint := suggest(column, map(str, record))).startswith("Did you mean") or not types:
                raise DataError(f"there is no column {column!r}, which `columns` names as {role}. {hint}")
        if types:
            return types
        said = [key for key in record if not is_harmless(key) and plain_name(key) not in self._left_out]
        if [*map(plain_name, said)] == ["response"] and "completion" in candidates and _TEXT in self._types:
            candidates["text"] = said
            return [_TEXT]
        listed = ", ".join(f"{key!r}{' (null)' if value is None else ''}" for key, value in record.items())
        prompt = " For prompts alone, set generation_prompt: true." if "prompt" in candidates else ""
        raise DataError(
            f"found the columns {listed or '(none)'}, expected {_usual(self._types)}. Name yours in `columns`, as in "
            "{text: body} or {prompt: ask, completion: reply}; or rewrite the records with transform: module:function."
            + prompt
        )

    def _watch(self, column: str, kind: RecordType, candidates: dict[str, list[str]]) -> str | None:
        """The role that the name of an unused column has, or "". None if it is harmless whatever it holds."""
        name, named = plain_name(column), self._named
        role = COLUMN_ROLES.get(name.rpartition(".")[2], "")
        if column in candidates.get("label", ()) and "label" in kind.optional:
            return None if self._prompts else "label"
        if name in self._left_out or role in named or key_name(column) in SETTINGS:
            return None
        if is_mark(name):
            return None if self._prompts or named.get("loss_mask", "") is None else "loss_mask"
        chosen = {COLUMN_ROLES.get(plain_name(each)) for each in named.values() if each}
        if (role in _IDS and chosen) or (role in ("chosen", "rejected") and {"chosen", "rejected"} & chosen):
            return None
        if kind.name == "text":
            return role if role in _IDS or role == "completion" or name in _MESSAGE_SHAPE else None
        if role == "label" or (self._prompts and role in ("completion", "completions", "reasoning")):
            return None if self._prompts or kind.name.startswith("token") else ""
        return "" if role in (*_OF_IDS, "right_answer") or name == "contents" else role


def is_empty(record: Mapping[str, Any], match: Match) -> bool:
    """Whether there is no text, no id and no file in the columns that would make the example."""
    for role, column in match.columns.items():
        if role not in ("system", "tools", "chat_template_kwargs") and not is_blank(record[column]):
            return False
    if match.type == "text" and isinstance(text := record[match.columns["text"]], str) and text.strip():
        return False
    return not ("__key__" in record and record.get("files"))


def left_out_keys(columns: Mapping[str, str | None]) -> frozenset[str]:
    """The keys of messages that a source's `columns` leaves out."""
    keys = (key for key, column in columns.items() if column is None and key.startswith(OF_MESSAGES))
    return frozenset(key_name(key.removeprefix(OF_MESSAGES)) for key in keys)


def _role(key: str) -> str:
    if (role := COLUMN_ROLES.get(plain_name(key))) is None:
        hint = suggest(key, dict.fromkeys(COLUMN_ROLES.values()))
        raise ConfigError(f"columns: unknown role {key!r}; the keys are roles and the values your columns. {hint}")
    return role


def _is_the_answers(name: str, present: tuple[str, ...]) -> bool:
    """Whether a column of reasoning has a name that it has in messages, and cannot as well be a judge's."""
    judged = any(_VERDICT.search(plain_name(key)) for key in present)
    return name == "reasoning_content" or (name in KEYS and not judged)


def _called(name: str, keys: tuple[str, ...]) -> list[str]:
    return [name] if name in keys else [key for key in keys if plain_name(key) == plain_name(name)]


def _without_completion(kind: RecordType) -> RecordType:
    if kind.required[-1] != "completion":
        return kind
    return RecordType(kind.name, kind.required[:-1], (*kind.optional, "completion"))


def _usual(types: Sequence[RecordType]) -> str:
    rare = ("token_pair", *SEVERAL)
    common = [t for t in types if t.name not in rare and t.required[0] != "input" and t not in _OWN_CHOSEN]
    return "; or ".join(" and ".join(each.required) for each in common or types)
