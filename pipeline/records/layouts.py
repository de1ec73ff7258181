"""Recognises what a record is from its columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from oneshape.collators.errors import ConfigError, DataError, suggest
from oneshape.config.roles import ALIASES, MEDIA_ROLES, PAIR_IDS, SPLIT_PAIR_IDS
from oneshape.records.cells import is_blank, plain_name


class Layout(NamedTuple):
    """The roles that a kind of record must have, and those that it may have."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_CONTEXT = ("system", "history", "tools", "chat_template_kwargs", *MEDIA_ROLES)
_LAYOUTS = (
    Layout("pair", ("chosen", "rejected"), ("prompt", "instruction", "input", "messages", *_CONTEXT)),
    Layout("messages", ("messages",), _CONTEXT),
    Layout("alpaca", ("instruction", "completion"), ("input", *_CONTEXT)),
    Layout("completion", ("prompt", "completion"), ("input", *_CONTEXT)),
    Layout("completion", ("input", "completion"), _CONTEXT),
    Layout("text", ("text",), MEDIA_ROLES),
    Layout("tokens", ("input_ids",), ("labels", "attention_mask", *MEDIA_ROLES)),
    Layout("token_pair", PAIR_IDS[:2], (*PAIR_IDS[2:], *MEDIA_ROLES)),
    Layout("token_pair", SPLIT_PAIR_IDS, MEDIA_ROLES),
)
_REMEMBERED = 256


class Recogniser:
    """Finds the layout of each record of a source.

    Args:
        columns: The source's `columns`.
        prompts: Whether a prompt needs no completion.
        prefer_ids: Whether token ids win over the text beside them, as they do when there is no tokenizer.
    """

    def __init__(self, columns: Mapping[str, str | None], *, prompts: bool = False, prefer_ids: bool = False) -> None:
        self._named = {_role(key): column for key, column in columns.items()}
        self._prefer_ids = prefer_ids
        wanted = {role for role, column in self._named.items() if column is not None}
        self._layouts = [
            _without_completion(layout) if prompts else layout
            for layout in _LAYOUTS
            if wanted <= {*layout.required, *layout.optional}
        ]
        if len(self._named) < len(columns) or not self._layouts:
            raise ConfigError(
                f"columns: no layout has the roles {', '.join(columns)} together. Name those of one: {_usual()}."
            )
        self._known: dict[tuple[str, ...], tuple[str, dict[str, str]]] = {}

    def __call__(self, record: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The name of the record's layout, and its value for each role that it fills."""
        try:
            name, columns = self._match(tuple([key for key, value in record.items() if value is not None]), record)
        except _AmbiguousError as error:
            # A CSV file has an empty cell where other formats have no value.
            try:
                name, columns = self._match(tuple(key for key in record if not is_blank(record[key])), record)
            except DataError:
                raise DataError(str(error)) from None
        return name, {role: record[column] for role, column in columns.items()}

    def _match(self, present: tuple[str, ...], record: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        if (known := self._known.get(present)) is not None:
            return known
        candidates = self._candidates(present)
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
        if len(self._known) < _REMEMBERED:
            self._known[present] = layout.name, columns
        return layout.name, columns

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

    def _choose(self, layouts: list[Layout], candidates: dict[str, list[str]], record: Mapping[str, Any]) -> Layout:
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
            raise _AmbiguousError(f"the columns fit more than one layout. Set `columns` to {listed}.")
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


def _covers(fuller: Layout, layout: Layout) -> bool:
    if fuller.name == "pair":
        return layout.name in ("messages", "alpaca", "completion")
    if fuller.name == "messages" and layout.required == ("prompt",):
        return True
    return set(layout.required) <= {*fuller.required, *fuller.optional}


def _without_completion(layout: Layout) -> Layout:
    if "completion" not in layout.required:
        return layout
    return Layout(layout.name, layout.required[:-1], (*layout.optional, "completion"))


def _usual(layouts: list[Layout] | tuple[Layout, ...] = _LAYOUTS) -> str:
    common = [layout for layout in layouts if layout.name != "token_pair" and layout.required[0] != "input"]
    return "; or ".join(" and ".join(layout.required) for layout in common or layouts)
