"""On one core: how fast rollouts are packed, and the CPU time of a small model's epoch with and without sharing.

python benchmarks/prefixes.py [--only rollouts|epoch]
"""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from filling import consume, in_turns

import oneshape

PROMPTS, GROUP = 64, 8
# The median tokens of a prompt and of a completion, the tokens of a row, and the rows of a batch.
ROLLOUTS = {
    "short": (60, 100, 2048, 8),
    "long prompts": (1000, 200, 8192, 4),
    "long completions": (150, 1500, 8192, 8),
}
EPOCHS = {
    "Pairs, with prompts of 100 tokens and answers of 100": (100, 100, 2),
    "Groups of 8, 200 and 40": (200, 40, 8),
}
VOCABULARY, LENGTH, ROWS = 1024, 1024, 2


def draw(count: int, prompt: int, completion: int, group: int, length: int) -> tuple[list[Any], list[list[Any]]]:
    """Prompts, and a group of completions for each. Their lengths are log-normal about these medians."""
    random = np.random.default_rng(0)

    def ids(median: int, most: int) -> np.ndarray:
        return random.integers(1, VOCABULARY, int(np.clip(random.lognormal(np.log(median), 0.5), 2, most)), np.int32)

    prompts = [ids(prompt, length // 2) for _ in range(count)]
    return prompts, [[ids(completion, length // 2 - len(each) // 2) for _ in range(group)] for each in prompts]


def packing(prompt: int, completion: int, length: int, rows: int) -> list[str]:
    prompts, groups = draw(PROMPTS, prompt, completion, GROUP, length)
    pairs = [(each, answer) for each, group in zip(prompts, groups, strict=True) for answer in group]
    advantages, old = np.ones(len(pairs), np.float32), [-np.ones(len(answer), np.float32) for _, answer in pairs]
    examples = [{"input_ids": np.append(p, c), "labels": np.append(np.full_like(p, -100), c)} for p, c in pairs]
    collator = oneshape.collators.get("causal_lm", length=length)
    fields = {"example_fields": {"advantages": advantages}, "token_fields": {"old_log_probs": old}}
    pack = partial(oneshape.pack_rollouts, prompts, groups, length=length, batch_size=rows, **fields)
    works = {
        "from_source": lambda: consume(oneshape.Pipeline.from_source(examples, collator, batch_size=rows)),
        "unshared": lambda: consume(pack()),
        "shared": lambda: consume(pack(share_prefixes=True)),
    }
    seconds, tokens = in_turns(works, 20), sum(len(example["input_ids"]) for example in examples)
    cells = [f"{tokens / seconds['from_source'] / 1e6:.0f}"]
    cells += [f"{seconds['from_source'] / seconds[name]:.2f}" for name in ("unshared", "shared")]
    for packed, key in ((pack(), "segment_ids"), (pack(share_prefixes=True), "sequence_ids")):
        used = (packed.stacked[key] > 0).sum(-1)
        cells.append(f"{len(packed)} ({used.max() / used.mean() - 1:.1%})")
    return cells


def epoch(prompt: int, completion: int, group: int) -> list[str]:
    import jax
    import optax
    from flax import nnx

    from oneshape.demo.model import Transformer
    from oneshape.sharding.jax import packed_loss

    model = Transformer(vocabulary=VOCABULARY, length=LENGTH, width=128, layers=2, rngs=nnx.Rngs(0))
    (graph, params), optimizer = nnx.split(model), optax.adam(1e-3)

    def loss(params: Any, batch: Any) -> Any:
        return packed_loss(nnx.merge(graph, params)(batch), batch)

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    def train(batches: Any) -> None:
        both = params, optimizer.init(params)
        for batch in batches:
            both = step(*both, batch)
        jax.block_until_ready(both)

    prompts, groups = draw(160 // group, prompt, completion, group, LENGTH)
    sequences = [
        [{"input_ids": np.append(p, c), "labels": np.append(np.full_like(p, -100), c)} for c in each]
        for p, each in zip(prompts, groups, strict=True)
    ]
    if group == 2:
        family, plain = (
            "preference",
            [{"prompt_ids": p, "chosen_ids": a, "rejected_ids": b} for p, (a, b) in zip(prompts, groups, strict=True)],
        )
        sources = plain, plain
    else:
        family = "causal_lm"
        sources = [one for each in sequences for one in each], [{"sequences": each} for each in sequences]
    pipes = {}
    for share, source in zip((False, True), sources, strict=True):
        collator = oneshape.collators.get(family, length=LENGTH, share_prefixes=share)
        pipes[share] = oneshape.Pipeline.from_source(source, collator, batch_size=ROWS)
        train([pipes[share][0]])
    plain, shared = in_turns({share: partial(train, pipe) for share, pipe in pipes.items()}, 2).values()
    return [f"{len(pipes[False])}", f"{len(pipes[True])}", f"{plain:.1f} s", f"{shared:.1f} s", f"{plain / shared:.2f}"]


def print_table(titles: Sequence[str], rows: dict[str, list[str]]) -> None:
    print(f"| {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) - 1)}")
    print("".join(f"| {name} | {' | '.join(cells)} |\n" for name, cells in rows.items()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rollouts", "epoch"])
    only = parser.parse_args(argv).only
    # XLA's threads keep the cores that the process has when they start.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if only != "epoch":
        titles = ["Rollouts", "`from_source`", "Unshared ÷ that", "Shared ÷ that", "Batches, unshared", "Shared"]
        print_table(titles, {name: packing(*sizes) for name, sizes in ROLLOUTS.items()})
    if only != "rollouts":
        titles = ["Records", "Steps, unshared", "Shared", "CPU time, unshared", "Shared", "Ratio"]
        print_table(titles, {name: epoch(*sizes) for name, sizes in EPOCHS.items()})


if __name__ == "__main__":
    main()
