"""Reads the examples of a family that has an objective, each piece with the seed of its noise."""

import numba
import numpy as np

from oneshape.collators.objectives.objective import SEED, Objective
from oneshape.core.examples import Rows
from oneshape.planning.permutation import derive
from oneshape.schedule.schedule import Schedule, SourceRows


def read_seeded(schedule: Schedule, part: SourceRows, objective: Objective, whole: bool) -> Rows:
    """One source's rows of a step. With `whole`, the examples have all that they keep."""
    source, spans = schedule.sources[part.source], part.spans
    read = source.table.examples if whole else source.table.holding(part.words).read
    # Under loose bounds a planned piece may not exist. With a row for each, it is known which do.
    alone = read(spans._replace(offsets=np.arange(len(spans.example) + 1)), source.truncates)
    found = np.flatnonzero(np.diff(alone.offsets))
    objective.check(alone.examples, lambda index: source.table.place(int(spans.example[found[index]])))
    return Rows(alone.examples.with_values(SEED, _seeds(schedule, part)[found]), alone.offsets[spans.offsets])


def noised_loss_tokens(schedule: Schedule, part: SourceRows, objective: Objective) -> int:
    """The loss tokens of those rows. No token is read if the lengths and the seeds decide them."""
    table = schedule.sources[part.source].table
    lengths = None if objective.keeps_places else table.piece_lengths(part.spans)
    if lengths is not None and (counts := objective.labelled(lengths, _seeds(schedule, part))) is not None:
        return int(counts.sum()) - len(counts) * (not table.needs.trains_first_token)
    examples = read_seeded(schedule, part, objective, False).examples
    return int(schedule.collator.measure(examples)["loss_tokens"].sum()) if examples.count else 0


def noise_key(schedule: Schedule, part: SourceRows) -> int:
    """The key of a source's seeds. It differs from that of its permutations, and is there with `shuffle: false` too."""
    return derive(derive(schedule.options.seed, schedule.sources[part.source].cursor.slot), -1)


def _seeds(schedule: Schedule, part: SourceRows) -> np.ndarray:
    source, spans = schedule.sources[part.source], part.spans
    passes = np.repeat(np.array([*map(source.pass_of, part.rows.tolist())], np.int64), np.diff(spans.offsets))
    return _derive_each(noise_key(schedule, part), passes, spans.example, spans.start)


@numba.njit(cache=True, nogil=True)
def _derive_each(key: int, passes: np.ndarray, examples: np.ndarray, starts: np.ndarray) -> np.ndarray:
    seeds = np.empty(len(examples), np.int64)
    for at in range(len(seeds)):
        seeds[at] = derive(derive(derive(key, passes[at]), examples[at]), starts[at])
    return seeds
