"""A teacher's likeliest tokens, and the loss of a student against them."""

import math
from abc import abstractmethod

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS, layout_of
from oneshape.core.errors import DataError
from oneshape.core.options import Positive, convert
from oneshape.sharding.packed.framework import Array, Arrays
from oneshape.sharding.packed.losses import Losses


class Distillation(Losses):
    """Each public method is a function of `oneshape.sharding.jax` and of `oneshape.sharding.xla`."""

    @abstractmethod
    def _top(self, logits: Array, count: int) -> tuple[Array, Array]:
        """The largest values along the last axis, and their indices."""

    @abstractmethod
    def _log_probs(self, logits: Array, ids: Array | None = None) -> Array:
        """The log-softmax along the last axis, or only its values at these indices."""

    def top_logits(self, logits: Array, batch: Arrays, k: int) -> tuple[Array, Array]:
        """The ids and the logits of the `k` likeliest tokens, each `[B, L, k]`, at the place of the label in question.

        The largest logit is moved to 0, which spares precision in bfloat16. Places with no loss have 0.

        Args:
            logits: A teacher's output, as for `packed_loss`.
            batch: Of any family that has labels.
            k: At least 2.
        """
        values, ids = self._top(self.array(logits, self.xp.float32), convert(Positive, k, "k"))
        found = self.array(ids, self.xp.int32), values - values[..., :1]
        trained = (self.loss_targets(batch) != IGNORE)[..., None]
        ids, values = (self._vectors_moved(batch, self.keep(each, trained), back=True) for each in found)
        return ids, values

    def distillation_loss(
        self,
        logits: Array,
        batch: Arrays,
        teacher_ids: Array,
        teacher_logits: Array,
        *,
        temperature: float = 1.0,
        loss_tokens: Array | float | None = None,
    ) -> Array:
        """The mean KL divergence from a teacher over a batch's loss tokens, times the square of the temperature.

        The teacher's distribution is the softmax of its listed logits, and the student's is over its whole vocabulary.
        A token whose listed ids are all the same has no teacher, and adds 0.

        Args:
            logits: The student's output, as for `packed_loss`.
            batch: Its `loss_weights` count as they do there.
            teacher_ids: `[B, L, k]`, as `top_logits` gives them, or a token field of those.
            teacher_logits: Likewise.
            temperature: Divides the logits of both.
            loss_tokens: As for `packed_loss`.
        """
        targets, logits = self.loss_targets(batch), self.array(logits, self.xp.float32)
        ids, teacher = self.array(teacher_ids, self.xp.int32), self.array(teacher_logits, self.xp.float32)
        if not (
            logits.shape[:-1] == ids.shape[:-1] == targets.shape and ids.shape == teacher.shape and ids.shape[-1] > 1
        ):
            raise DataError(
                f"found logits {list(logits.shape)}, teacher_ids {list(ids.shape)} and teacher_logits "
                f"{list(teacher.shape)}, expected {list(targets.shape)} and then the vocabulary, or a k of 2 or more."
            )
        ids, teacher = (
            self._vectors_moved(batch, ids),
            self._log_probs(self._vectors_moved(batch, teacher) / temperature),
        )
        taught = (targets != IGNORE) & (ids != ids[..., :1]).any(-1)
        student = self._log_probs(self.keep(logits, taught[..., None]) / temperature, ids.clip(0, logits.shape[-1] - 1))
        known = self.xp.where((ids < logits.shape[-1]).all(-1) & (targets < logits.shape[-1]), 1.0, math.nan)
        losses = self.keep((self.xp.exp(teacher) * (teacher - student)).sum(-1) * known, taught) * temperature**2
        if LOSS_WEIGHTS in batch:
            losses = losses * self._moved(batch, self.array(batch[LOSS_WEIGHTS]), 0)
        count = self._divisor(total := losses.sum(), (targets != IGNORE).sum(), batch, loss_tokens)
        return total / self.keep(count, count > 0, 1)

    def _vectors_moved(self, batch: Arrays, vectors: Array, back: bool = False) -> Array:
        """`_moved` for a vector at each place."""
        if layout_of(batch).shifted:
            return vectors
        zeros = self.xp.zeros_like(self.array(batch[layout_of(batch).targets]), dtype=self.xp.float32)
        self._require_whole_rows(batch, zeros, "is to move a vector for each token")
        places = self._moved(batch, zeros + self.arange(zeros.shape[-1], zeros), -1, back)
        found = (places >= 0) & (places < zeros.shape[-1])
        return self.keep(self.take(vectors, self.array(self.keep(places, found), self.xp.int32)), found[..., None])
