"""The rule for what is left of a record: every value is used, or known to be harmless, or an error."""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from oneshape.config.roles import COLUMN_ROLES, KINDS
from oneshape.core.errors import DataError
from oneshape.records.cells import as_structure, is_blank, is_harmless, key_name, plain_name
from oneshape.records.notes import COLUMN, UNREAD, Notes
from oneshape.records.record_types import Match

# Which values of a cell count. Each level includes those before it.
_PROSE, _STRINGS, _ALL = range(3)
_CHOICE = re.compile(
    r"(?!tool_|stream_|n_|num_)"
    r"((op|answer_?)?[a-e]|(ans|answer|sol)_?\d|(.+_)?(choice|option|distractor|ending)s?(_?\w)?)"
)
_STRING_LIST = re.compile(r"""\[\s*['"].*['"],?\s+['"]""", re.DOTALL)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_LETTER = re.compile(r"[^\W\d_]")
SWITCHES = ("on", "off", "true", "false", "none")
_UNDESIRABLE = ("false", "no", "bad", "undesirable", "rejected", "0", "0.0", "-1", "-1.0")
_OF_TOKENIZERS = ("special_tokens_mask", "offset_mapping", "word_ids", "__index_level_0__", "weight")
_PART_OF_FILE = {"start", "begin", "end", "stop", "offset", "cut", "crop", "roi", "box", "bbox", "boxes", "bboxes"}
_PART_OF_FILE |= {"span", "range", "indices", "timestamps", "segments", "supervisions"}


class UnreadError(DataError):
    """Values that are neither used nor harmless. The fault is the source's, so no record is skipped for it.

    Args:
        places: For each column, or key as `messages.KEY`, what was found and the role that it could have, if any.
    """

    def __init__(self, places: dict[str, tuple[str, str]]) -> None:
        super().__init__()
        self.places = places

    def __reduce__(self) -> tuple[Any, ...]:
        return UnreadError, (self.places,)

    def add(self, other: "UnreadError") -> None:
        """Takes in those of a later record, up to as many as a message can list."""
        if len(self.places) < 50:
            self.places |= {name: place for name, place in other.places.items() if name not in self.places}

    def __str__(self) -> str:
        names = {name: name if re.fullmatch(r"[\w.]+", name) else json.dumps(name) for name in self.places}
        roles = {role: names[name] for name, (_, role) in reversed(self.places.items()) if role}
        uses = {
            f"columns: {{{', '.join(f'{role}: {name}' for role, name in roles.items())}}}": bool(roles),
            "the collator's loss_weights: true": any(name.lower().endswith(("weight", "weights")) for name in names),
            "the collator's max_answers, to score the choices or to learn the right one": any(
                COLUMN_ROLES.get(plain_name(name)) == "choices" for name in names
            ),
            "a chat template that writes it": any(re.match(r"messages\.(?!weight$)", name) for name in names),
            "transform: module:function to write it into the record": True,
        }
        return (
            f"found {'; '.join(found for found, _ in self.places.values())}, which may bear on what is learned but "
            f"would not be in the example. To use it, set {', or '.join(use for use in uses if uses[use])}. To leave "
            f"it out, set columns: {{{', '.join(f'{name}: null' for name in names.values())}}}."
        )


def with_verdicts(record: Mapping[str, Any], match: Match) -> Match:
    """The match, with a column that takes the loss from some messages as its `loss_mask`.

    Raises for any other column that says that something is not to be learned.
    """
    for column, role in match.watched.items():
        if role == "label" and (word := word_of(record[column])) in _UNDESIRABLE:
            raise DataError(
                f"found {column}: {word}, which marks the answer as undesirable. To keep only the others, set `where`; "
                "to give the label to your loss, list it in the collator's example_fields; to learn the answer all "
                f"the same, set columns: {{{column}: null}}."
            )
        if role != "loss_mask":
            continue
        cell, watched = record[column], {key: each for key, each in match.watched.items() if key != column}
        try:
            marks = np.asarray(as_structure(cell.lower() if isinstance(cell, str) else cell, column, "marks"))
        except ValueError:
            marks = np.asarray("")
        # One number under `loss` is more likely a score.
        score = not marks.ndim and marks.dtype.kind == "f" and plain_name(column) == "loss"
        if marks.dtype.kind not in "biuf":
            watched[column] = ""
        elif marks.ndim and match.type == "messages" and "loss_mask" not in match.columns:
            if (marks != 1).any():
                columns = match.columns | {"loss_mask": column}
                match = match._replace(columns=columns, unused=match.unused - {COLUMN + column})
        elif not (score or (marks == 1).all()):
            raise DataError(
                f"the column {column!r} marks what is to be learned, which cannot be followed here. If it has a value "
                f"for each token id, set columns: {{loss_mask: {column}}}; to ignore it, columns: {{{column}: null}}."
            )
        match = match._replace(watched=watched)
    return match


def beside_content(cells: Mapping[str, Any], watched: Mapping[str, str], match: Match, content: Any) -> Notes:
    """What is unread beside a prompt, an answer, a pair or a chat: prose and lists of strings that it does not hold.

    A column with the name of a role or of a choice counts however short it is.
    """
    notes, held = set(), None
    for column, role in watched.items():
        cell, name = cells[column], key_name(column.rpartition(".")[2])
        choice = _CHOICE.fullmatch(name)
        strict = _rivals_the_answer(cells, match, column) if role == "completion" else role not in ("", "label")
        # Beside a request to an API, `reasoning` says how much of it is wanted.
        setting = role == "reasoning" and (isinstance(cell, dict) or word_of(cell) in SWITCHES)
        level = _ALL if choice or (strict and not setting) else _PROSE
        if name.endswith(("mask", "masks", "weights")) and (_numbers(cell) != 1).any():
            notes.add(f"{UNREAD}{column}\t{'loss_mask' if match.type == 'messages' else ''}")
        if not (texts := list(_texts(cell, level))):
            continue
        held = _spaced(" ".join(_texts(content, _STRINGS))) if held is None else held
        if _holds(held, texts):
            continue
        if role in ("text", "prompt") and isinstance(cell, str):
            # The whole example once more, as some template wrote it.
            used = [cells[each] for each in match.columns.values() if each not in watched]
            if all(
                _holds(whole := _spaced(cell), [str(each)]) or _holds(whole, _texts(each, _STRINGS)) for each in used
            ):
                continue
        if not role and "reasoning" in map(COLUMN_ROLES.get, plain_name(column).split("_")):
            role = "reasoning"
        elif role in ("", "text", "prompt", "instruction", "input") and (
            role not in match.roles or role in match.columns
        ):
            free = (each for each in ("input", "system") if each in match.roles and each not in match.columns)
            role = next(free, role) if isinstance(cell, str) and not choice else ""
        usable = (role in match.roles or role.endswith("ids")) and match.columns.get(role) != column
        notes.add(f"{UNREAD}{column}\t{role * usable}")
    return notes


def beside_answers(record: Mapping[str, Any], watched: Mapping[str, str], count: int) -> Notes:
    """What is unread beside several answers: a number for each, such as a reward or a verdict."""
    return {UNREAD + column for column in watched if _is_list(cell := record[column]) and _numbers(cell).size == count}


def beside_text(record: Mapping[str, Any], watched: Mapping[str, str], text: str) -> Notes:
    """What is unread beside a plain document: token ids, an answer to it, and what makes the record a message."""
    notes = set()
    for column, role in watched.items():
        if role == "completion":
            if has_prose(cell := record[column]) and not _holds(_spaced(text), _texts(cell, _PROSE)):
                notes.add(UNREAD + column)
        elif word_of(record[column]) in KINDS if plain_name(column) in ("role", "from") else _is_list(record[column]):
            notes.add(f"{UNREAD}{column}\t{role}")
    return notes


def beside_ids(record: Mapping[str, Any], used: Collection[str], length: int) -> Notes:
    """The notes of the other columns beside `length` token ids. Lists of numbers and places in the ids are unread."""
    notes = set()
    for column, cell in record.items():
        if column in used or cell is None:
            continue
        notes.add(COLUMN + column)
        if (name := plain_name(column)) in _OF_TOKENIZERS or name.endswith("loss_weights") or is_harmless(column):
            continue
        if (numbers := _numbers(cell)).size > 1 and not (numbers == (name != "token_type_ids")).all():
            notes.add(f"{UNREAD}{column}\t{'loss_mask' if numbers.size == length and numbers.max() <= 1 else ''}")
        elif numbers.size == 1 and name != "label" and 0 < abs(place := numbers.item()) < length and place % 1 == 0:
            notes.add(UNREAD + column)
    return notes


def beside_media(record: Mapping[str, Any], used: Collection[str]) -> Notes:
    """The notes of the other columns beside a media file. Those that say which part of it is meant are unread."""
    others = [column for column, cell in record.items() if column not in used and cell is not None]
    return {COLUMN + each for each in others} | {UNREAD + each for each in others if _picks_part(each, record[each])}


def require_no_prose(record: Mapping[str, Any], match: Match) -> None:
    """Raises if a record that seems to be empty has its content under another name."""
    for column in () if match.type == "text" else match.watched:
        if has_prose(record[column]):
            raise DataError(
                f"found nothing in {', '.join(match.columns.values())}, but {reprlib.repr(record[column])} in "
                f"{column!r}. Name it in `columns`, or leave it out with columns: {{{column}: null}}."
            )


def has_prose(cell: Any) -> bool:
    """Whether there is prose at any depth of a value."""
    return any(map(is_prose, _texts(cell, _PROSE)))


def strings_of(cell: Any) -> Iterator[str]:
    """The strings at any depth of a value, but for roles, types and ids."""
    return _texts(cell, _STRINGS)


def is_prose(text: str) -> bool:
    """Whether a text is more than a name, a label or an address: six words, a sentence of three, or a long string."""
    if len(words := text.split(maxsplit=40)) < 3 and text.isascii():
        return len(text) > 256 and "://" not in text
    if len(_UNSPACED.findall(text, 0, 200)) >= (4 if text.rstrip()[-1:] in "。？！" else 12):  # noqa: RUF001
        return True
    if len(words) < 3:
        return len(text) > 256
    sentence = len(text) > 80 or "\n" in text.strip() or words[-1][-1] in ".?!:"
    title = sum(word.istitle() for word in words) > 0.7 * len(words)
    return sentence or (not title and sum(bool(_LETTER.search(word)) for word in words) >= 6)


def word_of(cell: Any) -> str:
    """A single value as a CSV file would have it, in lower case."""
    cell = _single(cell.tolist() if hasattr(cell, "tolist") else cell)
    return str(cell).strip().lower()


def _rivals_the_answer(cells: Mapping[str, Any], match: Match, column: str) -> bool:
    """A short answer beside a worked one is its result. Beside another short one, it leaves open which is meant."""
    own = match.columns.get("completion", column)
    return own != column and match.type != "messages" and not any(_texts(cells[own], _PROSE))


def _picks_part(name: str, cell: Any) -> bool:
    words = key_name(name).split("_")
    if not _PART_OF_FILE.isdisjoint(words) and "date" not in words:
        return not is_blank(cell) and word_of(cell) not in ("0", "0.0", "false")
    return name != "files" and isinstance(cell, dict) and any(_picks_part(*item) for item in cell.items())


def _single(cell: Any) -> Any:
    """A value out of the list of one, and out of the bytes, in which tf.Example holds it."""
    if isinstance(cell, list) and len(cell) == 1 and not isinstance(cell[0], list | dict):
        cell = cell[0]
    if isinstance(cell, bytes):
        with suppress(UnicodeDecodeError):
            return cell.decode()
    return cell


def _parsed(cell: Any) -> Any:
    """The same, parsed if it is a list or an object as JSON."""
    if isinstance(cell := _single(cell), str) and cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _is_list(cell: Any) -> bool:
    return isinstance(cell := _parsed(cell), list | dict | np.ndarray) and len(cell) > 0


def _numbers(cell: Any) -> np.ndarray:
    """All the numbers of a cell, at any depth. A lone float or truth value counts and marks nothing."""
    if isinstance(cell := _parsed(cell), dict):
        return np.concatenate([np.empty(0), *(_numbers(item) for key, item in cell.items() if not is_harmless(key))])
    if isinstance(cell, list) and not all(isinstance(item, int | float) for item in cell):
        return np.concatenate([np.empty(0), *(_numbers(item) for item in cell if not isinstance(item, str))])
    if isinstance(cell, str) and cell.isdecimal():
        cell = float(cell)
    elif isinstance(cell, str | bytes | float | bool):
        return np.empty(0)
    numbers = np.asarray(cell).ravel()
    return numbers if numbers.dtype.kind in "biuf" else np.empty(0)


def _texts(value: Any, level: int) -> Iterator[str]:
    """The values in a cell or a content that count at this level. Every string of a list counts."""
    if isinstance(value, np.ndarray) and (level == _ALL or value.dtype.kind in "OSU"):
        value = value.tolist()
    if isinstance(value := _parsed(value), str):
        if value.strip() and (level or is_prose(value) or _STRING_LIST.match(value)):
            yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            plain = key in ("role", "from", "type") or is_harmless(key)
            own = max(level, _STRINGS) if _CHOICE.fullmatch(key_name(key)) else min(level, _STRINGS)
            yield from _texts(item, _PROSE if plain else own)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, max(level, _STRINGS))
    elif level == _ALL and value is not None and value is not False:
        yield str(value)


def _holds(whole: str, texts: Iterable[str]) -> bool:
    return all(_spaced(text) in whole for text in texts)


def _spaced(text: str) -> str:
    return " ".join(text.split())
