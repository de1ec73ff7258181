"""Fields that are joined to a store's examples. They are kept as a store of their own, in the order of the examples."""

import copy
import itertools
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE, as_array, cell_array, exactly
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Field
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Ragged, ranges, starts_of
from oneshape.encoders.carried import as_words, words_each
from oneshape.fs.folder import Folder, fingerprint
from oneshape.planning.plan import WHOLE
from oneshape.prepare.stores import READING
from oneshape.records.cells import as_structure, is_blank
from oneshape.selection.lists import FIRST_TOKEN, Entry, Join, Listed, whole_number
from oneshape.selection.marks import SELECTING
from oneshape.store import origin
from oneshape.store.digest import Digest, example_hash
from oneshape.store.reader import Store
from oneshape.store.shard import Encoded, ShardWriter

_BLOCK_WORDS, _SHARD_WORDS = 2**22, 2**26
_LACKS = "lacks"
Words = dict[str, np.ndarray | None]


class Joined(NamedTuple):
    """One field.

    Attributes:
        field: As it is stored, in the dtype of its array in a batch.
        held: The dtype that an example has it in.
        ids: For a field of tokens, the column of those.
    """

    field: Field
    held: np.dtype
    ids: str | None

    @classmethod
    def of(cls, name: str, collator: Collator) -> "Joined":
        """A field of this collator."""
        needs, key, ids = collator.needs, name, None
        if (field := needs.fields[name]).per_token:
            for before, after in (each.split("input_ids") for each in needs.tokens if "input_ids" in each):
                if name.startswith(before) and name.endswith(after):
                    key, ids = name.removeprefix(before).removesuffix(after), f"{before}input_ids{after}"
        spec = collator.spec(1).get(key)
        return cls(field._replace(dtype=spec.dtype) if spec and spec.dtype.itemsize == 2 else field, field.dtype, ids)


class Attachment:
    """The fields that one list gives to the examples of a store.

    Attributes:
        digest: That of the values.
        counts: As `Join` has them.
        lacking: How many examples have no values, which is right for those that are never read.
    """

    def __init__(
        self, listed: Listed, join: Join, recipe: Any, store: Store, fields: Mapping[str, Joined], cache: Folder
    ) -> None:
        self.label, self.fields, self._examples = listed.label, fields, store
        for name, each in fields.items():
            if each.field.per_token and each.ids not in store.columns:
                raise ConfigError(f"attach: the token field {name!r} needs stored tokens, which this family has not.")
        described = {name: [each.field.dtype.name, each.field.shape, each.ids] for name, each in fields.items()}
        recipe = {"reading": READING, "selecting": SELECTING, "attached": recipe, "fields": described}
        folder = cache / "stores" / fingerprint(recipe)

        def write() -> dict[str, Any]:
            origin.record(folder, listed.label, listed.files)
            return self._write(folder, join)

        manifest = folder.manifest(recipe, write)
        self.store, self.digest = Store(folder, manifest), manifest["digest"]
        self.counts, self.lacking = manifest["counts"], manifest["lacking"]

    def with_stores(self, own: Store, examples: Store) -> Self:
        """The same, read through these."""
        other = copy.copy(self)
        other.store, other._examples = own, examples
        return other

    def lacks(self, examples: np.ndarray) -> np.ndarray:
        """Whether each has no value for some field."""
        return self.store.numbers(f"size.{_LACKS}", examples) > 0

    def pieces(self, name: str, examples: np.ndarray, start: np.ndarray, stop: np.ndarray) -> Ragged:
        """The words of a field as a store would hold them: those of an example, or of its tokens in a range."""
        (field, held, ids), width, zeros = self.fields[name], words_each(self.fields[name].field), np.zeros_like(start)
        if ids is None:
            words = self.store.pieces(name, examples, zeros, zeros + WHOLE)
        else:
            places = _loss_places(self._examples, ids, examples, stop)
            tokens = self._examples.spans(ids, *self._examples.locate(examples))[1]
            dense = self.store.spans(name, *self.store.locate(examples))[1] == tokens * width
            has, firsts = places.values | np.repeat(dense, places.lengths), starts_of(places.lengths)
            before, counts = starts_of(has), places.lengths - start
            low, high = (before[at] - before[firsts[:-1]] for at in (firsts[:-1] + start, firsts[1:]))
            values = np.zeros((counts.sum(), width), np.int32)
            found = self.store.pieces(name, examples, low * width, high * width).values
            values[has[ranges(firsts[:-1] + start, counts)]] = found.reshape(-1, width)
            words = Ragged(values.ravel(), counts * width)
        if held != field.dtype:
            words.values = words.values.astype(np.uint16).view(field.dtype).astype(held).view(np.int32)
        return words

    def _write(self, folder: Folder, join: Join) -> dict[str, Any]:
        """The entries are stored as they come, in a temporary folder, and then in the order of the examples."""
        starts, lacking = array("q"), list[int]()

        def parsed(entry: Entry) -> Words:
            with located(entry.place):
                starts.append(whole_number(entry.cells, FIRST_TOKEN, -1))
                return {name: _words(entry.cells.get(name), name, each.field) for name, each in self.fields.items()}

        with tempfile.TemporaryDirectory() as path:
            shards = _stored(Folder(path), map(parsed, join.entries()), self.fields)
            entries = Store(Folder(path), {"shards": shards})
            shards = _stored(folder, self._in_order(entries, starts, join, lacking), self.fields)
        digest = Digest()
        for shard in shards:
            digest = digest.then(Digest(int(shard["digest"]), shard["examples"]))
        facts = {"digest": f"{digest.value:023x}"[-16:], "counts": join.counts, "lacking": sum(lacking)}
        return {"data": f"the fields of {digest}", "shards": shards} | facts

    def _in_order(self, entries: Store, starts: array, join: Join, lacking: list[int]) -> Iterator[Words]:
        for run, examples, numbers in join.pairs():
            sizes = np.ones(len(run), np.int64)
            for name in entries.columns:
                np.add.at(sizes, examples - run.start, entries.spans(name, *entries.locate(numbers))[1])
            cuts = np.flatnonzero(np.diff(np.cumsum(sizes + 1024) // _BLOCK_WORDS, prepend=-1)) + run.start
            for first, stop in itertools.pairwise([*cuts.tolist(), run.stop]):
                bounds = np.searchsorted(examples, np.arange(first, stop + 1))
                own, bounds = numbers[bounds[0] : bounds[-1]], (bounds - bounds[0]).tolist()
                merged = {
                    name: self._merged(name, range(first, stop), entries, own, bounds, starts) for name in self.fields
                }
                block = [dict(zip(merged, each, strict=True)) for each in zip(*merged.values(), strict=True)]
                lacking.append(sum(any(words is None for words in each.values()) for each in block))
                yield from block

    def _merged(
        self, name: str, run: range, entries: Store, numbers: np.ndarray, bounds: list[int], starts: array
    ) -> list[np.ndarray | None]:
        """The words of each example, from its entries, which are `numbers` between two of the `bounds`."""
        (field, _, ids), examples, zeros = self.fields[name], np.arange(run.start, run.stop), np.zeros_like(numbers)
        found = list(
            zip(
                map(starts.__getitem__, numbers.tolist()),
                entries.pieces(name, numbers, zeros, zeros + WHOLE),
                strict=True,
            )
        )
        counts: Iterable[Any] = [None] * len(run)
        if ids:
            places = _loss_places(self._examples, ids, examples, np.full_like(examples, WHOLE))
            counts = zip(
                places.lengths.tolist(),
                np.diff(starts_of(places.values)[starts_of(places.lengths)]).tolist(),
                strict=True,
            )
        merged = []
        for example, (low, high), count in zip(run, itertools.pairwise(bounds), counts, strict=True):
            try:
                merged.append(_one([each for each in found[low:high] if each[1] is not None], words_each(field), count))
            except DataError as error:
                raise DataError(f"{self.label}: {name!r} of {self._examples.place(example)}: {error}") from None
        return merged


def _one(found: list[tuple[int, Any]], width: int, counts: tuple[int, int] | None) -> np.ndarray | None:
    """An example's words from those of its entries, each with its first token or -1. It has tokens, and loss tokens."""
    if not found:
        return np.empty(0, np.int32) if counts and not counts[1] else None
    distinct: dict[int, np.ndarray] = {}
    for start, words in found:
        if (other := distinct.setdefault(start if counts else -1, words)) is not words and not np.array_equal(
            other, words
        ):
            raise DataError(
                "found two entries with other values, expected one. Remove the results of an earlier pass; and score "
                "long documents under overflow: truncate, if a value is for a whole example."
            )
    if counts is None or (-1 in distinct and len(distinct[-1]) // width in counts):
        return distinct[-1]
    dense = np.zeros(counts[0] * width, np.int32)
    for start, words in sorted(distinct.items()):
        if start < 0 or start * width + len(words) > len(dense):
            raise DataError(
                f"found values for {len(words) // width + max(start, 0):,} tokens, expected one for each of its "
                f"{counts[0]:,} tokens or of the {counts[1]:,} with a loss. Make them with the same tokenizer and keys."
            )
        dense[start * width :][: len(words)] = words
    return dense


def _words(cell: Any, name: str, field: Field) -> np.ndarray | None:
    if is_blank(cell):
        return None
    if field.per_token:
        values = as_array(as_structure(cell, name, "a list of numbers"), name)
        if not values.ndim or values.size % np.prod(field.shape, dtype=int):
            raise DataError(f"{name!r} has {values.size} numbers, expected {list(field.shape) or 1} for each token.")
    else:
        values = cell_array(cell, name, field.shape)
    cast = exactly(values, field.dtype, name)
    if (wrong := ~np.isfinite(cast) | ((values < 0) & (name == WEIGHT or name.endswith(LOSS_WEIGHTS)))).any():
        raise DataError(f"{name!r} holds {values[wrong].flat[0]}, expected a finite number, and no weight below 0.")
    return as_words(cast, field)


def _loss_places(store: Store, ids: str, examples: np.ndarray, stop: np.ndarray) -> Ragged:
    """For each token of these examples before `stop`, whether it has a loss."""
    tokens, key = store.spans(ids, *store.locate(examples))[1], ids.replace("input_ids", "labels")
    lengths = np.minimum(tokens, stop)
    places = Ragged(np.ones(lengths.sum(), bool), lengths)
    if key in store.columns:
        aligned = store.spans(key, *store.locate(examples))[1] == tokens
        labels = store.pieces(key, examples, np.zeros_like(lengths), lengths * aligned)
        places.values = Ragged(labels.values != IGNORE, labels.lengths).over(places)
    places.values[starts_of(lengths)[:-1][lengths > 0]] = False
    return places


def _stored(folder: Folder, examples: Iterable[Words], names: Iterable[str]) -> list[dict[str, Any]]:
    """Writes the shards of a store, and returns their descriptions."""
    shards: list[dict[str, Any]] = []
    blocks = _blocks(examples)
    for first in blocks:
        with ExitStack() as cleanup:
            shard, words = ShardWriter(folder, len(shards), cleanup), 0
            for block in itertools.chain([first], blocks):
                nothing = np.zeros(len(block), np.int64)
                columns = {
                    name: Ragged.of([np.empty(0, np.int32) if each[name] is None else each[name] for each in block])
                    for name in names
                }
                lacks = {_LACKS: np.array([any(words is None for words in each.values()) for each in block], np.int64)}
                shard.add(
                    0, nothing.tolist(), Encoded(nothing, list(map(example_hash, block)), columns, lacks, [], set(), {})
                )
                if (words := words + sum(len(column.values) for column in columns.values())) > _SHARD_WORDS:
                    break
            shards.append(shard.finish() | {"base": [0, 0], "end": [0, 0]})
    return shards


def _blocks(examples: Iterable[Words]) -> Iterator[list[Words]]:
    block, size = [], 0
    for each in examples:
        block.append(each)
        if (size := size + 1024 + sum(len(words) for words in each.values() if words is not None)) > _BLOCK_WORDS:
            yield block
            block, size = [], 0
    if block:
        yield block
