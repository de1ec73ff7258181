"""Trains MaxText, unmodified, on oneshape's batches."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal

from oneshape.adapters.maxtext.job import no_position
from oneshape.adapters.maxtext.post_training import PostTraining
from oneshape.adapters.maxtext.pre_training import PreTraining
from oneshape.adapters.maxtext.seams import Seams
from oneshape.adapters.maxtext.settings import Data, with_own_data
from oneshape.core.errors import ConfigError
from oneshape.core.options import convert

__all__ = ["train"]

Program = Literal["pre_train", "sft", "dpo", "distill"]


def train(
    config: str | os.PathLike[str] | Mapping[str, Any], arguments: Sequence[str], *, trainer: Program = "pre_train"
) -> None:
    """Runs one of MaxText's trainers with a configuration's batches for its input.

    It returns once MaxText has taken all its steps or reached its `target_eval_loss`, and raises otherwise.

    Args:
        config: A YAML file or a dict, as for `Pipeline.from_config`. It may leave out `batch_size` and `collator`.
        arguments: MaxText's own, without the program's name: a YAML file if any, then settings such as `steps=1000`.
        trainer: `pre_train` is `maxtext.trainers.pre_train.train`. The others are the programs in `post_train`.
    """
    if isinstance(arguments, str):
        raise ConfigError("arguments: found a string, expected a list such as ['run_name=first', 'steps=1000'].")
    data, arguments = Data(config, arguments, convert(Program, trainer, "trainer")), with_own_data(arguments)
    seams = Seams(trainer)
    # A target that the last evaluation reaches is noticed after MaxText has stopped catching that.
    with ExitStack() as stack, suppress(seams["stop"]):
        job = (PreTraining if trainer == "pre_train" else PostTraining)(data, seams, stack)
        try:
            _launch(seams["main"], [seams.file, *seams.with_base_file(arguments)])
        except Exception as error:
            # MaxText looks for the position's file, where its own pipeline has written one for each host.
            if "process_0.json does not exist" in str(error.__cause__):
                raise no_position() from error
            raise
    job.finish()


def _launch(main: Any, argv: list[str]) -> None:
    """Calls `main` under absl, which MaxText needs for its flags and its log, unless the caller runs under it."""
    from absl import app, flags

    if flags.FLAGS.is_parsed():
        main(argv)
        return
    try:
        app.run(main, argv)
    except SystemExit as stop:
        if stop.code:
            raise
