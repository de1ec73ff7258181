"""A model's outputs: the loss of a batch, and a value for each of its examples or pairs.

The value of segment `n` stands at `[row, n - 1]`, as in `example_fields`. An unused slot has 0. A row with more
examples than slots has NaN, so that none is left out unseen.

A label that is not shifted stands one place after the logits that predict it. Context parallelism cuts and reorders
rows, so it is the positions that say which place that is.

In a tree, each sequence is a segment that lacks the first tokens of its example. None of those is a target of its own.
"""

import math
from abc import abstractmethod
from typing import Any, Literal, NamedTuple

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import ANSWER_LABELS, ANSWER_MASK, LOSS_WEIGHTS, layout_of, layout_with_targets
from oneshape.core.errors import DataError
from oneshape.core.options import Positive, convert
from oneshape.sharding.packed.framework import Array, Arrays, Framework

Pooling = Literal["first", "last", "mean"]
LAST = 2**30
"""Beyond any segment and any token. Padding is sorted as this segment, and a target that is lost is this token."""


class Order(NamedTuple):
    """What says which token follows which.

    Attributes:
        segments: LAST for padding.
        positions: Within each example.
        labelled: True at the targets, each of which needs the token before it.
    """

    segments: Array
    positions: Array
    labelled: Array


class Losses(Framework):
    """Each public method but `loss_targets` is a function of `oneshape.sharding.jax` and of `oneshape.sharding.xla`."""

    _without_labels: type[Exception] = DataError

    @abstractmethod
    def _divisor(self, total: Array, own: Array, batch: Arrays, loss_tokens: Any) -> Array:
        """What to divide the summed loss by, as a float32 scalar. `own` is the weight of this batch's loss tokens."""

    def packed_loss(self, logits: Array, batch: Arrays, *, loss_tokens: Array | float | None = None) -> Array:
        """The mean cross-entropy of a batch's loss tokens, in float32. Filler gives 0, and gradients of 0.

        Args:
            logits: The model's output, `[..., L, vocabulary]`, unshifted.
            batch: Of any family that has labels. Its `loss_weights`, if it has them, multiply each token's loss, and
                leave the divisor as it is. The tokens of `bagel` are weighted by its `ce_weights`.
            loss_tokens: What to divide the summed loss by. By default it is the loss tokens of `batch`; on several
                replicas, or within `shard_map`, it is an equal share of the global batch's, so that the mean of
                their losses is that batch's loss. Give the count of the whole optimiser step, and the losses of its
                microbatches add up to that of one large batch. A new value compiles nothing.
        """
        targets, layout = self.loss_targets(batch), layout_of(batch)
        losses = self._token_losses(logits, targets)
        weights = targets != IGNORE if layout.weights is None or layout.binary else self.array(batch[layout.weights])
        if LOSS_WEIGHTS in batch:
            losses = losses * self._moved(batch, self.array(batch[LOSS_WEIGHTS]), 0)
        total = (losses * weights).sum()
        count = self._divisor(total, weights.sum(), batch, loss_tokens)
        return total / self.keep(count, count > 0, 1)

    def count_loss_tokens(self, batch: Arrays) -> Array:
        """The loss tokens of a batch, over its microbatches. Unlike the plan's count, it leaves out skipped records."""
        return (self.loss_targets(batch) != IGNORE).sum()

    def loss_targets(self, batch: Arrays) -> Array:
        """The token that each place's logits predict, or IGNORE."""
        layout = layout_with_targets(batch, self._without_labels)
        targets = self._moved(batch, self.array(batch[layout.targets]), IGNORE)
        if self.is_at_hand(targets) and (targets == LAST).any():
            raise DataError(
                "batch: found a label that does not follow the token before it, as in a piece of a row. Pass whole "
                "rows, or use labels that are shifted already, as with the collator's layout: maxtext."
            )
        return targets if layout.weights is None else self.keep(targets, self.array(batch[layout.weights]) != 0, IGNORE)

    def token_log_probs(self, logits: Array, batch: Arrays) -> Array:
        """The log-probability of each loss token, as float32 `[B, L]`, and 0 elsewhere. No loss weight enters it.

        Each stands at the place of its label, as the values of `token_fields` do.

        Args:
            logits: As for `packed_loss`.
            batch: Of any family that has labels.
        """
        return self._moved(batch, -self._token_losses(logits, self.loss_targets(batch)), 0, back=True)

    def spread_examples(self, values: Array, batch: Arrays) -> Array:
        """Gives each token the value of its example, as float32 `[B, L]`. Padding gets 0.

        Args:
            values: `[B, slots]`, such as one of the `example_fields`. A value for each pair goes to both its sides.
            batch: As the loader gave it. A shared token counts as one of the first sequence that has it.
        """
        values, segments = self.array(values, self.xp.float32), self._segment_ids(batch)
        mask = batch.get("pair_mask", batch.get("example_mask"))
        if "pair_mask" in batch and segments.ndim > values.ndim:
            values = self.xp.stack([values, values], -2)
        elif "pair_mask" in batch and values.shape == batch["pair_mask"].shape:
            segments = (segments + 1) // 2
        elif mask is not None and values.shape[-1:] != (slots := self._slots(batch, segments),):
            raise DataError(f"values: found the shape {list(values.shape)}, expected {slots} slots for each row.")
        if values.shape[:-1] != segments.shape[:-1]:
            raise DataError(
                f"values: found the shape {list(values.shape)}, expected {list(segments.shape[:-1])}, then the slots."
            )
        own = segments[..., None] == self.arange(values.shape[-1], values) + 1
        spread = self.xp.where(own, values[..., None, :], 0).sum(-1)
        return self.keep(spread, segments <= values.shape[-1], math.nan)

    def example_sums(self, values: Array, batch: Arrays, *, slots: int | None = None) -> Array:
        """Sums a value of each token over each example, as float32 `[B, slots]`.

        With `preference`, chosen sides are in the even slots and rejected sides in the odd ones.

        Args:
            values: `[B, L]`. With `seq2seq`, these are of the decoder's tokens.
            batch: As the loader gave it. A shared token counts only for the first sequence that has it, which is the
                only one in which it can have a loss.
            slots: The collator's `max_segments`. It is needed only where the batch has no `example_mask`.
        """
        values, (segments, slots) = self.array(values, self.xp.float32), self._segments(batch, slots)
        _require_shape("values", values.shape, segments.shape)
        sums = self.xp.where(segments[..., None] == self.arange(slots, values) + 1, values[..., None], 0).sum(-2)
        return self.keep(sums, (segments <= slots).all(-1)[..., None], math.nan)

    def example_log_probs(
        self, logits: Array, batch: Arrays, *, average: bool = False, slots: int | None = None
    ) -> Array:
        """The log-probability of each example's loss tokens, as float32 `[B, slots]`. No loss weight enters it.

        Args:
            logits: As for `packed_loss`.
            batch: Of any family that has labels.
            average: Divide by the number of those tokens.
            slots: As for `example_sums`.
        """
        targets = self.loss_targets(batch)
        sums = self.example_sums(-self._token_losses(logits, targets), batch, slots=slots)
        return sums / self.example_sums(targets != IGNORE, batch, slots=slots).clip(min=1) if average else sums

    def answer_log_probs(self, logits: Array, batch: Arrays, *, eos: bool = True, average: bool = False) -> Array:
        """The log-probability of each answer in its record's order, as float32 `[B, slots, max_answers]`.

        A record stands at its first slot. Where the batch's `answer_mask` is false, the result is minus infinity.

        Args:
            logits: As for `packed_loss`.
            batch: Of `causal_lm` with `max_answers`.
            eos: Whether to count an answer's last token, which is the EOS or the template's end of a turn.
            average: Divide by the number of tokens that are counted.
        """
        if ANSWER_MASK not in batch or ANSWER_LABELS not in batch:
            raise DataError(
                f"batch: found the keys {sorted(batch)}, expected {ANSWER_MASK} and {ANSWER_LABELS}. Set the "
                "collator's max_answers, and pass the whole batch."
            )
        layout, mask, labels = layout_of(batch), self.array(batch[ANSWER_MASK]), self.array(batch[ANSWER_LABELS])
        (segments, count), slots = self._segments(batch, mask.shape[-2]), self.arange(mask.shape[-2], mask)
        if not eos:
            own = (segments[..., None] == slots + 1) & (labels != IGNORE)[..., None]
            positions = self.array(batch[layout.positions])[..., None]
            last = self.xp.amax(self.xp.where(own, positions, -1), -2)[..., None, :]
            labels = self.keep(labels, ~(own & (positions == last)).any(-1), IGNORE)
        sums = self.example_log_probs(logits, {**batch, layout.targets: labels}, average=average, slots=count)
        chosen = (slots[:, None] + self.arange(mask.shape[-1], mask))[..., None] == slots
        return self.keep(self.xp.where(chosen, sums[..., None, None, :], 0).sum(-1), mask, -math.inf)

    def pool_examples(
        self, states: Array, batch: Arrays, by: Pooling, *, slots: int | None = None, encoder: bool = False
    ) -> Array:
        """One vector for each example, `[B, slots, H]`, in the dtype of the states.

        Args:
            states: `[B, L, H]`, such as a model's last hidden state.
            batch: As the loader gave it.
            by: `first` or `last` takes that token of an example, and `mean` averages all of them. Shared tokens count
                for every sequence that has them.
            slots: As for `example_sums`.
            encoder: With `seq2seq`, whether the states are the encoder's and not the decoder's.
        """
        by, (segments, slots) = convert(Pooling, by, "by"), self._segments(batch, slots, encoder)
        states, segments = self.array(states), self.whole_rows(segments)
        _require_shape("states", states.shape[:-1], segments.shape, " before the last axis")
        chosen = segments[..., None, :] == self.arange(slots, states)[:, None] + 1
        if key := layout_of(batch).ends:
            # An earlier token is one of this sequence if its subtree holds the sequence's last token.
            ends = self.whole_rows(self.array(batch[key]))[..., None, :]
            last = self.xp.amin(self.xp.where(chosen, ends, LAST), -1)[..., None]
            earlier = (segments[..., None, :] > 0) & (segments[..., None, :] <= self.arange(slots, states)[:, None])
            chosen = chosen | (earlier & (ends >= last))
        if by != "mean":
            if (positions := self._positions(batch, segments, encoder)) is not None:
                scores = self.whole_rows(positions if by == "last" else -positions)[..., None, :]
                chosen = chosen & (scores == self.xp.amax(self.xp.where(chosen, scores, -LAST), -1)[..., None])
            counts = chosen.cumsum(-1)
            chosen = chosen & (counts == (1 if by == "first" else counts[..., -1:]))
        real = self.keep(self.whole_rows(states.swapaxes(-1, -2)), segments[..., None, :] > 0)
        means = self.sum_chosen(chosen, real) / chosen.sum(-1)[..., None].clip(min=1)
        return self.array(self.keep(means, (segments <= slots).all(-1)[..., None, None], math.nan), states.dtype)

    def pair_log_probs(self, logits: Array, batch: Arrays, *, average: bool = False) -> tuple[Array, Array]:
        """The log-probabilities of the chosen and of the rejected answers, float32 `[B, max_pairs]`; 0 in unused slots.

        Args:
            logits: Unshifted, with the shape of the batch's `input_ids` and then the vocabulary.
            batch: Of `preference` or `qwen2vl_dpo`.
            average: Divide by each answer's length, as IPO, SimPO and ORPO do.
        """
        return _sides(_pair_mask(batch), self.example_log_probs(logits, batch, average=average))

    def pair_sums(self, values: Array, batch: Arrays) -> tuple[Array, Array]:
        """Sums a value of each token over each side of each pair. Gives two float32 arrays `[B, max_pairs]`."""
        return _sides(_pair_mask(batch), self.example_sums(values, batch))

    def _token_losses(self, logits: Array, targets: Array) -> Array:
        logits = self.array(logits, self.xp.float32)
        if logits.shape[:-1] != targets.shape:
            raise DataError(
                f"logits: found the shape {list(logits.shape)}, expected {list(targets.shape)} and then the "
                "vocabulary. Pass the logits of every place, unshifted."
            )
        # A factor, so that the gradients are NaN too.
        known = self.xp.where(targets < logits.shape[-1], 1.0, math.nan)
        return self.cross_entropy(logits, targets) * known

    def _moved(self, batch: Arrays, values: Array, pad: float, back: bool = False) -> Array:
        """A value of each target, at the logits that predict it; or with `back`, the reverse.

        Moving these costs far less than moving the logits.
        """
        layout = layout_of(batch)
        if layout.shifted:
            return values
        positions = self._positions(batch, values)
        if positions is None or layout.segments not in batch:
            self._require_whole_rows(batch, values, "has no positions")
            return (self.preceding if back else self.following)(values, pad)
        segments = self.array(batch[layout.segments], self.xp.int32)
        labelled = (self.array(batch[layout.targets]) != IGNORE) & (positions > 0)
        order = Order(self.keep(segments, segments > 0, LAST), positions, labelled)
        return self._of_neighbour(batch, order, values, pad, back)

    def _of_neighbour(self, batch: Arrays, order: Order, values: Array, pad: float, back: bool) -> Array:
        """Each place gets the value of the next token, or the one before, wherever in the row that is.

        If a target lacks the token before it, the row gets LAST, or with `back`, NaN.
        """
        segments, positions, labelled, values = map(self.whole_rows, (*order, values))
        shift, places = self.preceding if back else self.following, self.arange(segments.shape[-1], segments)
        *ordered, origins, moved = self.sort(
            segments, positions, labelled, self.xp.zeros_like(segments) + places, values
        )
        moved = self.sort(origins, origins, shift(moved, pad))[-1]
        # Positions that do not count the tokens, such as M-RoPE's, cannot mend the order. They can only refute it.
        elsewhere = (self.following(segments, LAST) != segments) | (self.following(positions, 0) < positions)
        lost = labelled[..., 0] | (self.following(labelled, False) & elsewhere).any(-1) | bool(layout_of(batch).ends)
        adjacent = self.keep(shift(values, pad), ~lost[..., None], math.nan if back else LAST)
        return self.xp.where(self._counts_tokens(batch, Order(*ordered))[..., None], moved, adjacent)

    def _counts_tokens(self, batch: Arrays, order: Order) -> Array:
        """For each row, whether the positions of each example are 0, 1, 2 and so on.

        In a tree they may start anew at any token that is no target.
        """
        (segments, positions, labelled), after = order, self.following(order.segments, LAST)
        steps = (after == segments) & (self.following(positions, 0) == positions + 1)
        if layout_of(batch).ends:
            return (steps | ~self.following(labelled, False)).all(-1) & ~labelled[..., 0]
        starts = (after != segments) & (self.following(positions, 0) == 0)
        return (steps | starts | (after == LAST)).all(-1) & ((positions[..., 0] == 0) | (segments[..., 0] == LAST))

    def _positions(self, batch: Arrays, like: Array, encoder: bool = False) -> Array | None:
        """A position for each token, if the batch has one. Of M-RoPE's several, it is the first."""
        layout = layout_of(batch)
        key = layout.encoder[1] if encoder and layout.encoder else layout.positions
        if key not in batch:
            return None
        positions = self.array(batch[key], self.xp.int32)
        positions = positions[..., 0, :] if positions.ndim > like.ndim else positions
        return positions if positions.shape == like.shape else None

    def _require_whole_rows(self, batch: Arrays, tokens: Array, reason: str) -> None:
        """Raises where the framework shows that these may be pieces of rows."""

    def _of_whole_examples(self, batch: Arrays, segments: Array, positions: Array | None) -> Array:
        """The segments. Where other devices hold parts of the examples, an error or else LAST."""
        return segments

    def _segments(self, batch: Arrays, slots: int | None, encoder: bool = False) -> tuple[Array, int]:
        """The segment ids of whole examples, and the most that a row has."""
        segments = self._segment_ids(batch, encoder)
        segments = self._of_whole_examples(batch, segments, self._positions(batch, segments, encoder))
        return segments, self._slots(batch, segments) if slots is None else convert(Positive, slots, "slots")

    def _segment_ids(self, batch: Arrays, encoder: bool = False) -> Array:
        """The array that numbers the examples along the logits, or along the encoder."""
        layout = layout_of(batch)
        key = layout.encoder[2] if encoder and layout.encoder else layout.segments
        key = layout.decoder_mask if layout.decoder_mask and not encoder else key
        if key not in batch:
            raise DataError(f"batch: found the keys {sorted(batch)}, expected {key}. Pass the whole batch.")
        return self.array(batch[key], self.xp.int32)

    def _slots(self, batch: Arrays, segments: Array) -> int:
        mask = batch.get("pair_mask", batch.get("example_mask"))
        if mask is None:
            raise DataError(
                "batch: found no example_mask, so the most examples in a row are not known. Set the collator's "
                "max_segments, and either give it example_fields or pass that number as slots."
            )
        return mask.shape[-1] * (2 if "pair_mask" in batch and segments.ndim == mask.ndim else 1)


def _require_shape(name: str, found: Any, expected: Any, more: str = "") -> None:
    if tuple(found) != tuple(expected):
        raise DataError(f"{name}: found the shape {list(found)}{more}, expected {list(expected)}, as the tokens have.")


def _pair_mask(batch: Arrays) -> Array:
    if "pair_mask" not in batch:
        raise DataError(f"batch: found the keys {sorted(batch)}, expected pair_mask. Use a collator of pairs.")
    return batch["pair_mask"]


def _sides(pair_mask: Array, values: Array) -> tuple[Array, Array]:
    if values.ndim == pair_mask.ndim:
        return values[..., 0::2], values[..., 1::2]
    return values[..., 0, :], values[..., 1, :]
