"""The names and the label convention of each kind of batch, for the losses and the tools."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from oneshape.core.errors import DataError

LOSS_WEIGHTS = "loss_weights"
"""The array that multiplies the loss of each target, in any layout. It is aligned with the targets."""
WEIGHT = "weight"
"""The column with one factor for the loss weights of a whole example."""
MLM_MASK = "mlm_mask"
"""The array that is true at the tokens that `masked_lm` has chosen. It tells those labels from a causal model's."""
SHIFTED = "shifted_labels"
"""The array, with a value for each row, whose presence says that `labels` stand at the logits that predict them."""
SEQUENCE_IDS = "sequence_ids"
"""In a batch of trees, the number of the sequence that a token was written for. Others may attend to it too."""
SUBTREE_ENDS = "subtree_ends"
"""In a batch of trees, the place after the last token that attends to each token."""
PLACES = "places"
"""In a batch whose tokens are in the zigzag order, the place that each had in its row."""
ANSWER_MASK = "answer_mask"
"""The array `[slots, max_answers]` that is true at a record's first slot, for each of its answers."""
ANSWER_LABELS = "answer_labels"
"""The labels of every answer, where `labels` leaves out the wrong ones."""
RIGHT_ANSWER = "right_answer"
"""The index of a record's right answer, or -1."""


@dataclass(frozen=True)
class Layout:
    """The keys of a batch's arrays.

    Attributes:
        shifted: Whether each target already stands at the logits that predict it. If not, it stands one place later.
        weights: The array that is 0 where a target has no loss. Without one, such a target is -100.
        binary: Whether only 0 or not 0 counts in `weights`.
        decoder_mask: The mask of targets that are a sequence of their own, apart from `ids`.
        encoder: The ids, positions and segments of an encoder, where the keys above are those of its decoder.
        masked: Whether a target is the token at its own place, and not the next one.
        marks: More keys that a batch of this layout has.
        ends: Where sequences share their first tokens, the array that says what attends, which `segments` then does
            not: a query q sees the key k if k <= q < ends[k].
    """

    ids: str = "input_ids"
    positions: str = "position_ids"
    segments: str = "segment_ids"
    targets: str = "labels"
    shifted: bool = False
    weights: str | None = None
    binary: bool = False
    decoder_mask: str | None = None
    encoder: tuple[str, ...] = ()
    masked: bool = False
    marks: tuple[str, ...] = ()
    ends: str | None = None

    @property
    def telling(self) -> list[str]:
        """The keys by which a batch is known to have this layout."""
        return [key for key in (*self.marks, *self.encoder[2:], self.targets, self.weights, self.decoder_mask) if key]

    @property
    def predicts_next(self) -> bool:
        """Whether the targets are the next of the very tokens that the model reads, so that it must not look ahead."""
        return not (self.masked or self.encoder or self.decoder_mask)


_T5X = Layout(
    "decoder_input_tokens",
    "decoder_positions",
    "decoder_segment_ids",
    "decoder_target_tokens",
    shifted=True,
    weights="decoder_loss_weights",
)

LAYOUTS = {
    "t5x_seq2seq": replace(_T5X, encoder=("encoder_input_tokens", "encoder_positions", "encoder_segment_ids")),
    "seq2seq": Layout(
        "decoder_input_ids",
        "decoder_position_ids",
        "decoder_segment_ids",
        shifted=True,
        encoder=("input_ids", "position_ids", "segment_ids"),
        marks=("decoder_segment_ids",),
    ),
    "t5x": _T5X,
    "maxtext": Layout(
        "inputs",
        "inputs_position",
        "inputs_segmentation",
        "targets",
        shifted=True,
        weights="targets_segmentation",
        binary=True,
    ),
    "bagel": Layout(shifted=True, weights="ce_weights"),
    "decoder": Layout(shifted=True, decoder_mask="decoder_attention_mask"),
    "masked": Layout(shifted=True, masked=True, marks=(MLM_MASK,)),
    "shifted": Layout(shifted=True, marks=(SHIFTED,)),
    "tree": Layout(segments=SEQUENCE_IDS, marks=(SUBTREE_ENDS,), ends=SUBTREE_ENDS),
    "transformers": Layout(),
}
"""A batch has the first of these that fits its keys."""


def layout_of(keys: Container[str]) -> Layout:
    """The layout of a batch with these keys. One that has no targets goes by the name of its segment ids."""
    fitting = [layout for layout in LAYOUTS.values() if all(key in keys for key in layout.telling)]
    segmented = [layout for layout in LAYOUTS.values() if (layout.ends or layout.segments) in keys]
    return [*fitting, *segmented[::-1], LAYOUTS["transformers"]][0]


def layout_with_targets(keys: Iterable[str], error: type[Exception] = DataError) -> Layout:
    """`layout_of` a batch that must have targets."""
    layout = layout_of(keys := sorted(keys))
    if not all(key in keys for key in layout.telling):
        raise error(
            f"batch: found the keys {keys}, expected labels, or targets and targets_segmentation, "
            "or decoder_target_tokens and decoder_loss_weights. Pass the whole batch, as the loader gave it."
        )
    return layout
