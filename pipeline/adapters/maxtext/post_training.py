"""MaxText's fine-tuning, DPO and distillation, each of which runs one of Tunix's trainers."""

from contextlib import ExitStack
from typing import Any

from oneshape.adapters.maxtext.forms import Form, Pairs, Taught
from oneshape.adapters.maxtext.job import Job
from oneshape.adapters.maxtext.seams import Seams
from oneshape.adapters.maxtext.settings import Data
from oneshape.adapters.seams import MAXTEXT, TUNIX
from oneshape.adapters.tunix import pair_losses, restored, saving


class PostTraining(Job):
    """The position is in the custom metadata of Tunix's checkpoints."""

    def __init__(self, data: Data, seams: Seams, stack: ExitStack) -> None:
        super().__init__(data, seams, stack)
        if "hooks_iterators" in seams:
            self._replace("hooks_iterators", self._iterators)
        self._replace("loop", lambda trainer, *given, **named: self._train(trainer, *given, **named))

    def _form(self, settings: Any) -> Form:
        if self._data.program == "dpo":
            return Pairs(settings)
        return Taught(settings) if self._data.program == "distill" and settings.offline_data_dir else Form(settings)

    def _microbatches(self, settings: Any) -> tuple[int, int]:
        return 1, settings.gradient_accumulation_steps

    def _has_failed(self) -> bool:
        """Tunix asks for one batch more than it trains on, so the feed's end is no failure."""
        return False

    def _train(self, trainer: Any, *given: Any, **named: Any) -> None:
        if self._settings is None:
            raise MAXTEXT.lacks("a call of create_data_iterator")
        saved = restored(trainer)
        self._begin(trainer.train_steps, saved and saved["position"])
        # Distillation saves its last checkpoint after the loop.
        self._stack.enter_context(saving(trainer, lambda step: {"position": self._position(step)}))
        if self._data.program == "dpo":
            vars(trainer).update(pair_losses(trainer))
        if self._data.program == "distill":
            # It would leave out the targets that equal the pad token, which may be the EOS.
            TUNIX.require(trainer, "strategy").pad_id = -1
        self._seams["loop"](trainer, *given, **named)
