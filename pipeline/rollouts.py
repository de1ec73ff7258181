"""Batches of one shape for reinforcement learning, where the prompts and their completions are new at each step."""

import functools
import itertools
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oneshape import collators
from oneshape.collators.inputs import IGNORE, as_array
from oneshape.collators.layouts import LAYOUTS, layout_of
from oneshape.collators.trees import as_trees
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Examples, Ragged, Rows, ranges, starts_of
from oneshape.core.options import Positive, TokenId, convert
from oneshape.core.spec import Batch
from oneshape.planning.even import even_rows

_RESERVED = {"attention_mask", "pair_mask", *(layout.segments for layout in LAYOUTS.values())}


@dataclass(frozen=True)
class _Given:
    """How the caller holds `count` prompts or completions: in turn, or in `groups` of these sizes, one a prompt."""

    count: int
    groups: np.ndarray | None = None
    noun: str = "completion"

    def place(self, index: Any) -> str:
        if self.groups is None:
            return f"{self.noun} {index}"
        group, member = _locate(self.groups, index)
        return f"completion {member} of prompt {group}"

    def each(self, values: Any, name: str, depth: int) -> Any:
        """A list or an array with an item for each. One with more than `depth` axes may be grouped as they are."""
        values, groups = _listed(values, name), self.groups
        if groups is not None and len(values) == len(groups) and (len(values) != self.count or _depth(values) > depth):
            if not np.array_equal(found := _group_sizes(values, name), groups):
                at = int((found != groups).argmax())
                raise DataError(f"{name}: found {found[at]} items for prompt {at}, expected {groups[at]}. Correct it.")
            if isinstance(values, np.ndarray):
                return values.reshape(self.count, *values.shape[2:])
            return [item for group in values for item in _listed(group, name)]
        if len(values) != self.count:
            raise DataError(f"{name}: found {len(values)} items, expected one for each of {self.count} {self.noun}s.")
        return values

    def ragged(self, values: Any, name: str) -> Ragged:
        """A value for each token, padding included."""
        each = self.each(values, name, 2)
        if isinstance(each, np.ndarray) and each.ndim > 1:
            return Ragged(each.reshape(-1, *each.shape[2:]), np.full(len(each), each.shape[1]))
        arrays = [item if type(item) is np.ndarray else _array(item, name) for item in each]
        like = next((array for array in arrays if array.ndim and len(array)), np.empty(0, np.int32))
        for index, array in enumerate(arrays):
            if not array.ndim or (len(array) and array.shape[1:] != like.shape[1:]):
                found = f"found {reprlib.repr(array.tolist())} for {self.place(index)}"
                raise DataError(f"{name}: {found}, expected a list with a value of one shape for each token.")
        joined = np.concatenate([like[:0], *filter(len, arrays)])
        return Ragged(_array(joined, name), np.fromiter(map(len, arrays), np.int64, len(arrays)))

    def require(self, sound: np.ndarray, values: Ragged, name: str, expected: str) -> None:
        """Raises for the first of the values that is not sound."""
        if not sound.all():
            at = tuple(np.argwhere(~sound)[0])
            place = self.place(_locate(values.lengths, at[0])[0])
            raise DataError(f"{name}: found {values.values[at]} in {place}, expected {expected}. Correct it.")

    def floats(self, values: Ragged, name: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            cast = values.values.astype(np.float32, copy=False)
        sound = np.isfinite(cast) if values.values.dtype.kind == "f" else cast == values.values
        self.require(sound, values, name, "a finite number that float32 holds")
        return cast

    def flags(self, values: Ragged, name: str) -> np.ndarray:
        if values.values.ndim > 1:
            raise DataError(f"{name}: found several values for each token, expected one. Give it the shape of the ids.")
        flags = values.values.astype(bool, copy=False)
        self.require(flags == values.values, values, name, "0 or 1")
        return flags


class _Sequences:
    """The ids of the prompts or of the completions, and which of the caller's tokens are `real`, if not all."""

    def __init__(self, given: _Given, ids: Any, mask: Any, lengths: Any, pad_id: int | None) -> None:
        self.given, name = given, f"{given.noun}s"
        self.real: np.ndarray | None = None
        self.shape, self.ids = getattr(ids, "shape", None), given.ragged(ids, name)
        self.widths, values = self.ids.lengths, self.ids.values
        if values.ndim > 1 or (values.size and values.dtype.kind not in "iu"):
            raise DataError(f"{name}: found {reprlib.repr(ids)}, expected a flat list of token ids for each.")
        if mask is not None and lengths is not None:
            raise ConfigError(f"found both {given.noun}_mask and {given.noun}_lengths. Give one of them.")
        if mask is not None:
            self._keep_masked(mask, f"{given.noun}_mask")
        elif lengths is not None:
            self._keep_lengths(lengths, f"{given.noun}_lengths", pad_id or 0)
        elif pad_id is not None:
            self._require_no_padding(pad_id)
        if (values := self.ids.values).size and (values.min() < 0 or values.max() >= 2**31):
            given.require((values >= 0) & (values < 2**31), self.ids, name, "a token id from 0 to 2**31 - 1")
        self.ids.values = values.astype(np.int32, copy=False)

    def beside(self, values: Any, name: str) -> Ragged:
        """A value for each real token, from values that are padded as the ids are, or not at all."""
        found, lengths = self.given.ragged(values, name), self.ids.lengths
        if np.array_equal(found.lengths, lengths):
            return found
        self._require_widths(found, name)
        return Ragged(found.values[self.real], lengths)

    def _require_widths(self, found: Ragged, name: str) -> None:
        if (wrong := found.lengths != self.widths).any():
            at = int((wrong & (found.lengths != self.ids.lengths)).argmax() or wrong.argmax())
            raise DataError(
                f"{name}: found {found.lengths[at]} values for {self.given.place(at)}, expected one for each of its "
                f"{self.widths[at]} tokens. Give them the shape of the {self.given.noun}s."
            )

    def _keep_masked(self, mask: Any, name: str) -> None:
        self._require_widths(mask := self.given.ragged(mask, name), name)
        self.real = self.given.flags(mask, name)
        kept = np.flatnonzero(self.real)
        bounds = np.searchsorted(kept, starts_of(self.widths))
        self.ids = Ragged(self.ids.values[self.real], counts := np.diff(bounds))
        some = np.flatnonzero(counts)
        gaps = some[kept[bounds[some + 1] - 1] - kept[bounds[some]] >= counts[some]]
        if len(gaps) and self.given.noun == "completion":
            raise DataError(
                f"{name}: found a 0 between the tokens of {self.given.place(gaps[0])}, expected only padding at its "
                "ends. Tokens that the model sees but does not learn, such as a tool's, need 1 here and 0 in loss_mask."
            )

    def _keep_lengths(self, lengths: Any, name: str, pad_id: int) -> None:
        found = _array(self.given.each(lengths, name, 1), name)
        if found.ndim > 1:
            raise DataError(f"{name}: found the shape {list(found.shape)}, expected one number for each.")
        sound = (found >= 0) & (found <= self.widths) & (found == found // 1)
        self.given.require(sound, Ragged(found, np.ones_like(self.widths)), name, "a length that is within its ids")
        counts, values = found.astype(np.int64), self.ids.values
        spare = self.widths - counts
        sides = [np.repeat(np.tile([True, False], len(counts)), np.stack([counts, spare], axis=1).ravel())]
        # A sampler pads completions on the right, but prompts on either side.
        if self.given.noun == "prompt" and (spare * counts).any():
            sides.append(np.repeat(np.tile([False, True], len(counts)), np.stack([spare, counts], axis=1).ravel()))
            if len(sides := [real for real in sides if (values[~real] == pad_id).all()]) != 1:
                raise DataError(
                    f"{name}: found the pad_id {pad_id} on {'both sides' if sides else 'neither side'} of the prompts, "
                    "expected it on the one that is padded. Set pad_id, or give prompt_mask."
                )
        self.real, self.ids = sides[0], Ragged(values[sides[0]], counts)

    def _require_no_padding(self, pad_id: int) -> None:
        if len(self.widths) > 1 and self.widths.min() == self.widths.max() > 2:
            ends = self.ids.values.reshape(len(self.widths), -1)[:, [[0, 1], [-2, -1]]]
            if (padded := (ends == pad_id).all(-1).any(-1)).any():
                raise DataError(
                    f"{self.given.place(padded.argmax())}: found padding with the pad_id {pad_id}, which would be "
                    f"taken for text. Give {self.given.noun}_mask or {self.given.noun}_lengths."
                )


class Rollouts(Sequence[Batch]):
    """What `pack_rollouts` returns: a sequence of batches, each a dict of NumPy arrays.

    Attributes:
        stacked: All batches as one dict, with a first axis over the batches.
        loss_tokens: The tokens with a loss in all batches.
    """

    def __init__(self, stacked: Batch, loss_tokens: int, completions: _Sequences, slots: Any, tokens: Any) -> None:
        self.stacked, self.loss_tokens = stacked, loss_tokens
        self._completions, self._slots, self._tokens = completions, slots, tokens

    def __len__(self) -> int:
        return len(self.stacked["row_mask"])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return {key: array[index] for key, array in self.stacked.items()}

    def __repr__(self) -> str:
        return f"Rollouts(batches={len(self)}, completions={len(self._slots)}, loss_tokens={self.loss_tokens})"

    def per_token(self, values: Any) -> Any:
        """The values at the completions' tokens, in the order and the form of `completions`, with 0 for its padding.

        Args:
            values: For each batch, an array `[batch_size, length, ...]` that is aligned with its `labels`.
        """
        found, completions = self._picked(values, "labels", self._tokens), self._completions
        if completions.real is not None:
            found, real = np.zeros((len(completions.real), *found.shape[1:]), found.dtype), found
            found[completions.real] = real
        if completions.shape:
            return found.reshape(*completions.shape, *found.shape[1:])
        return self._grouped(_split(found, completions.widths))

    def per_completion(self, values: Any) -> Any:
        """The value of each completion, in the order of `completions`, and grouped as they are.

        Args:
            values: For each batch, an array `[batch_size, max_segments, ...]`.
        """
        found, shape = self._picked(values, "example_mask", self._slots), self._completions.shape
        return found.reshape(*shape[:-1], *found.shape[1:]) if shape else self._grouped(found)

    def _picked(self, values: Any, like: str, places: np.ndarray) -> np.ndarray:
        arrays, shape = [_array(each, "values") for each in _listed(values, "values")], self.stacked[like].shape
        if len(arrays) != len(self) or any(array.shape[:2] != shape[1:] for array in arrays):
            raise DataError(
                f"values: found {len(arrays)} arrays of the shapes {sorted({array.shape for array in arrays})}, "
                f"expected {len(self)} that begin with {shape[1:]}. Pass a list with one for each batch."
            )
        return np.concatenate(arrays).reshape(-1, *arrays[0].shape[2:])[places] if arrays else np.empty(0, np.float32)

    def _grouped(self, each: Any) -> Any:
        return each if (groups := self._completions.given.groups) is None else _split(each, groups)


def pack_rollouts(
    prompts: Any,
    completions: Any,
    *,
    length: int,
    batch_size: int,
    share_prefixes: bool = False,
    example_fields: Mapping[str, Any] | None = None,
    token_fields: Mapping[str, Any] | None = None,
    prompt_mask: Any = None,
    completion_mask: Any = None,
    prompt_lengths: Any = None,
    completion_lengths: Any = None,
    loss_mask: Any = None,
    max_segments: int | None = None,
    batches: int | None = None,
    pad_id: int | None = None,
) -> Rollouts:
    """Packs every rollout into `causal_lm` batches of one shape, with the tokens spread evenly over all their rows.

    Each completion is a segment, and its tokens have the loss. The same arguments give the same batches on any host.

    A prompt needs at least one token. Groups may differ in size, a completion may be empty, and no EOS is added.
    Without a mask or lengths, every token counts as real.

    Args:
        prompts: The ids of each prompt: lists, or arrays of NumPy, JAX or torch, or one padded array.
        completions: Likewise, with either one completion for each prompt, or a group of them.
        length: Tokens in a row.
        batch_size: Rows in a batch.
        share_prefixes: Whether equal prompts stand once in a row. The batches are then trees.
        example_fields: By name, a value for each completion, such as its advantage. All fields become float32.
        token_fields: By name, a value for each token of each completion, such as its old log-probability.
        prompt_mask: 0 at the prompts' padding.
        completion_mask: 0 at the completions' padding.
        prompt_lengths: In place of the mask. The padding is on the side that holds `pad_id`.
        completion_lengths: In place of the mask. The padding is on the right.
        loss_mask: 0 at tokens of a completion that the model sees but does not learn, such as a tool's output.
        max_segments: The most completions in a row. By default it is `length // 16`, and at least 16.
        batches: The number of batches. By default it is as few as will do.
        pad_id: The id of padding, in the arguments and in the batches. The batches have 0 by default.
    """
    length, batch_size = convert(Positive, length, "length"), convert(Positive, batch_size, "batch_size")
    slots = convert(Positive | None, max_segments, "max_segments") or max(16, length // 16)
    batches, pad_id = convert(Positive | None, batches, "batches"), convert(TokenId | None, pad_id, "pad_id")
    prompts, completions = _listed(prompts, "prompts"), _listed(completions, "completions")
    given = _completions_of(len(prompts), completions)
    asked = _Sequences(_Given(len(prompts), noun="prompt"), prompts, prompt_mask, prompt_lengths, pad_id).ids
    answers = _Sequences(given, completions, completion_mask, completion_lengths, pad_id)
    owner = np.repeat(np.arange(len(prompts)), 1 if given.groups is None else given.groups)
    heads, tails = asked.lengths[owner], answers.ids.lengths
    _require_fit(heads, tails, length, given)

    # A prompt's last token predicts a completion's first, so every completion has a copy of it.
    if convert(bool, share_prefixes, "share_prefixes"):
        groups, common = _first_equal(asked)[owner], asked.lengths - 1
    else:
        groups, common = np.arange(given.count), np.zeros_like(heads)
    rows, count = even_rows(heads + tails - common[groups], groups, common, length, slots, batch_size, batches or 0)
    if count > (batches or count):
        raise DataError(
            f"the {given.count:,} completions need {count:,} batches of {batch_size:,} rows, each of {length:,} tokens "
            f"and {slots:,} completions, but batches is {batches:,}. Raise one of those, or leave batches out."
        )

    order, offsets = np.lexsort((groups, rows)), starts_of(np.bincount(rows, minlength=count * batch_size))
    rows, groups = rows[order], groups[order]
    shared = np.where((np.diff(rows, prepend=-1) == 0) & (np.diff(groups, prepend=-1) == 0), common[groups], 0)
    ids = _end_to_end(asked, answers.ids, owner[order], order, shared)
    arrays = _causal_lm(length, slots, pad_id or 0).fill(Rows(Examples(given.count, {"input_ids": ids}), offsets))

    at_slot, ends, before = np.empty_like(order), np.empty_like(order), starts_of(ids.lengths)
    at_slot[order] = rows * slots + np.arange(given.count) - offsets[rows]
    ends[order] = rows * length + before[1:] - before[offsets[rows]]
    at_token = ranges(ends - tails, tails)

    def placed(values: np.ndarray, places: np.ndarray, width: int, pad: int = 0) -> np.ndarray:
        array = np.full((count * batch_size * width, *values.shape[1:]), pad, values.dtype)
        array[places] = values
        return array.reshape(count * batch_size, width, *values.shape[1:])

    labels, trained = answers.ids.values, None
    if loss_mask is not None:
        trained = given.flags(answers.beside(loss_mask, "loss_mask"), "loss_mask")
        labels = np.where(trained, labels, np.int32(IGNORE))
    arrays["labels"] = placed(labels, at_token, length, IGNORE)
    arrays = as_trees(arrays, shared) if share_prefixes else arrays
    arrays["completion_index"] = placed(np.arange(given.count, dtype=np.int32), at_slot, slots, -1)
    arrays["example_mask"] = arrays["completion_index"] >= 0
    for key, values in _fields(example_fields, "example_fields", arrays):
        column = Ragged(_array(given.each(values, key, 1), key), np.ones_like(tails))
        arrays[key] = placed(given.floats(column, key), at_slot, slots)
    for key, values in _fields(token_fields, "token_fields", arrays):
        column = answers.beside(values, key)
        if trained is not None:
            column = Ragged(np.where(trained, column.values.T, 0).T, tails)
        arrays[key] = placed(given.floats(column, key), at_token, length)
    stacked = {key: array.reshape(count, batch_size, *array.shape[1:]) for key, array in arrays.items()}
    return Rollouts(stacked, len(labels) if trained is None else int(trained.sum()), answers, at_slot, at_token)


@functools.lru_cache(maxsize=16)
def _causal_lm(length: int, slots: int, pad_id: int) -> collators.Collator:
    return collators.get("causal_lm", length=length, max_segments=slots, pad_id=pad_id)


def _completions_of(prompts: int, completions: Any) -> _Given:
    if len(completions) != prompts:
        raise DataError(
            f"found {prompts:,} prompts and {len(completions):,} completions, expected a completion or a group of them "
            "for each prompt. Group them as [prompts, group, tokens], or repeat each prompt for its completions."
        )
    groups = _group_sizes(completions, "completions") if _depth(completions) > 2 else None
    return _Given(prompts if groups is None else int(groups.sum()), groups)


def _require_fit(heads: np.ndarray, tails: np.ndarray, length: int, given: _Given) -> None:
    if not heads.all():
        raise DataError(
            f"{given.place(heads.argmin())}: found an empty prompt, expected a token from which to predict the "
            "completion's first. Begin the prompt with the BOS token."
        )
    if len(over := np.flatnonzero(heads + tails > length)):
        raise DataError(
            f"{given.place(over[0])}: found {heads[over[0]]:,} tokens of prompt and {tails[over[0]]:,} of completion, "
            f"but a row holds {length:,}. Raise length to {(heads + tails).max():,} or more, or sample fewer tokens."
        )


def _first_equal(prompts: Ragged) -> np.ndarray:
    """For each prompt, the first that has the same ids."""
    seen: dict[bytes, int] = {}
    each = enumerate(_split(prompts.values, prompts.lengths))
    return np.array([seen.setdefault(ids.tobytes(), index) for index, ids in each], np.int64)


def _end_to_end(prompts: Ragged, completions: Ragged, heads: Any, tails: Any, shared: np.ndarray) -> Ragged:
    """For each pair of numbers, that prompt without its first `shared` tokens, and then that completion."""
    both = Ragged(np.append(prompts.values, completions.values), np.append(prompts.lengths, completions.lengths))
    which, start = np.stack([heads, len(prompts.lengths) + tails], axis=1), shared[:, None] * [1, 0]
    counts = both.lengths[which] - start
    return Ragged(both.pieces(which.ravel(), start.ravel(), counts.ravel()).values, counts.sum(axis=1))


def _fields(fields: Any, option: str, arrays: Batch) -> Any:
    for key in (fields := convert(dict[str, Any] | None, fields, option) or {}):
        if key in arrays or key in _RESERVED or layout_of({*arrays, key}) != layout_of(arrays):
            raise ConfigError(f"{option}: the field {key!r} has a name that is in use already. Rename it.")
    return fields.items()


def _array(value: Any, name: str) -> np.ndarray:
    if "bfloat16" in str(getattr(value, "dtype", "")) and not hasattr(value, "detach"):
        value = np.asarray(value, np.float32)
    return as_array(value, name)


def _listed(values: Any, name: str) -> Any:
    """A list, or else a NumPy array of numbers."""
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise DataError(f"{name}: found {reprlib.repr(values)}, expected a list or an array.")
    if getattr(values, "is_nested", False):
        return list(values.unbind())
    return _array(values, name) if getattr(values, "dtype", object) != object else list(values)  # noqa: E721


def _group_sizes(values: Any, name: str) -> np.ndarray:
    return np.array([len(group if type(group) is list else _listed(group, name)) for group in values], np.int64)


def _depth(values: Any) -> int:
    """The number of axes, by the first item that is not empty."""
    if getattr(values, "dtype", object) != object:  # noqa: E721
        return values.ndim
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        return 0
    for item in values:
        if (depth := _depth(item)) != 1 or len(item):
            return 1 + depth
    return 2 if len(values) else 1


def _locate(lengths: np.ndarray, index: Any) -> tuple[int, int]:
    """The run that holds an index, of runs that stand end to end, and the place within it."""
    starts = starts_of(lengths)
    run = int(np.searchsorted(starts, index, side="right")) - 1
    return run, int(index - starts[run])


def _split(values: Any, lengths: np.ndarray) -> list[Any]:
    return [values[start:stop] for start, stop in itertools.pairwise(starts_of(lengths).tolist())]
