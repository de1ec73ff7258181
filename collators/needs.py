"""What a family declares of itself. Outside `collators`, only this and its methods are known of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from oneshape.collators.objectives.objective import Objective
from oneshape.collators.pixels import Normalization
from oneshape.core.options import Between

TEXT = "oneshape.encoders.text:TextEncoder"
CHATS = "oneshape.encoders.processor:ProcessorEncoder"
SEQUENCES = "sequences"
"""The key under which an example lists the examples of one record, for a family that `gathers` them."""

Limit = Annotated[int, Between(1), "limit"]
"""The type of an option that says how much a row holds, and so may change under `allow_changes: [length]`."""
LimitOrZero = Annotated[int, Between(0), "limit"]


class Field(NamedTuple):
    """A column with one value for each example, or for each token, in the dtype that a converted example has it."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    per_token: bool = False


class MediaNeeds(NamedTuple):
    """How the media of a chat is to be read.

    Attributes:
        frame_multiple: The frames of a video that the model takes together.
        merge: The side of the block of patches that makes one token.
        max_audio_frames: The mel frames that a slot holds, or 0 for no limit.
        sound_in_video: Whether a video's sound is heard with it.
        processor_options: Settings that the processor must share with the family, if it has them.
        pixel_key: What the family calls the processor's `pixel_values`.
        as_bytes: Whether it takes pixels from 0 to 255, which are normalised on the device.
        normalization: That of each kind of media, where the family knows it.
        placeholder: The token whose count it wants for each image, as `tokens_per_image`.
        preparation: The sizes and ids with which its task's encoder does the work of a processor.
    """

    frame_multiple: int = 1
    merge: int = 2
    max_audio_frames: int = 0
    sound_in_video: bool = False
    processor_options: Mapping[str, Any] = {}
    pixel_key: str = "pixel_values"
    as_bytes: bool = False
    normalization: Mapping[str, Normalization | None] = {}
    placeholder: int | None = None
    preparation: Mapping[str, Any] = {}


class ProcessorFacts(NamedTuple):
    """What a processor tells of the examples that it makes, under the names of the families' options.

    Attributes:
        name: That of its class.
        options: Token ids and the like, which mean the same to every family.
        patches: The sizes of its patches, which mean something else to a family that takes no grids.
        layout: How it gives images: as `tiles`, or as patches with `grids` or with `positions`. None if it takes none.
        tiles: Works out the size and the tokens of a tile.
        tiling: Works out all options of `auto`, or refuses.
        pixels: The means and the standard deviations by which it normalises.
    """

    name: str
    options: Mapping[str, Any]
    patches: Mapping[str, Any]
    layout: str | None
    tiles: Callable[[], Mapping[str, Any]]
    tiling: Callable[[], Mapping[str, Any]]
    pixels: Mapping[str, Any]


class ClipNeeds(NamedTuple):
    """The slot of a captioned clip.

    Attributes:
        captions: The key of the caption's ids, for each text encoder.
        latents: Whether the family takes what a model has made of the clip or the caption, rather than those.
    """

    max_frames: int
    max_height: int
    max_width: int
    captions: tuple[str, ...]
    image_to_video: bool
    latents: bool


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a family takes from records, and what the pipeline may do with its examples.

    Attributes:
        encoder: A class, or its `module:Class`. With any but `TEXT`, a record may also be a processed example.
        limits: Its options that say how much a row holds, and so may change under `allow_changes: [length]`.
        text_alone: Whether a tokenizer with no processor can make its examples.
        pairs: Whether an example is two sequences that are compared.
        trees: Whether the sequences of an example share their first tokens, so that a row has no `segment_ids`.
        shareable: Whether they do not, but `share_prefixes: true` goes with its other options.
        gathers: If the examples of a record become one, the array of that with an entry for each. Such an example is
            cut only where `divide` says, and by `piece`.
        max_answers: If it compares the answers of a record, the most that one may have.
        target: Whether `labels` is a sequence of its own, for a decoder.
        wrapped: Whether a row is one segment between a BOS and an EOS, so that documents bring no BOS.
        cuttable: Whether an example is a run of `input_ids` that may be cut anywhere. Its size is then its length and
            one segment, and its loss tokens are the labels after the first that are not -100.
        labelled: Whether an example has a value as a whole, such as a class, which a piece of it does not have.
        trains_first_token: Whether the first label of a cuttable example, or of a piece of one, has a loss too.
        objective: The noise that it draws from the `seed` of each cuttable example, or piece, to fill a row.
        columnar: Whether a batch is filled from nothing but the `tokens` and `fields` of converted examples. A store
            then holds them converted, and hands them over in columns.
        tokens: The int32 arrays, beside `fields`, that such an example may have.
        fields: The columns that reach its arrays.
        columns: Columns that its `convert` gets as they are, with a source's kept ones. None if it reads only the
            above, and a columnar family's examples are the same for rows of any size.
        arrays: The names of a row's arrays.
        token_ids: Its options that are token ids.
    """

    encoder: str | type = CHATS
    limits: tuple[str, ...] = ()
    text_alone: bool = True
    pairs: bool = False
    trees: bool = False
    shareable: bool = False
    gathers: str | None = None
    max_answers: int | None = None
    target: bool = False
    wrapped: bool = False
    cuttable: bool = False
    labelled: bool = False
    trains_first_token: bool = False
    objective: Objective | None = None
    columnar: bool = False
    tokens: tuple[str, ...] = ("input_ids", "labels", "segment_ids", "position_ids")
    fields: Mapping[str, Field] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    arrays: frozenset[str] = frozenset()
    token_ids: Mapping[str, int] = field(default_factory=dict)
    media: MediaNeeds = field(default_factory=MediaNeeds)
    clips: ClipNeeds | None = None

    def with_media(self, **changes: Any) -> "Needs":
        """The same, with these changes to `media`."""
        return replace(self, media=self.media._replace(**changes))


def prepared(needs: Needs, encoder: str, **preparation: Any) -> Needs:
    """`needs` for a model that has no processor in transformers, so that the family's encoder does that work."""
    return replace(needs.with_media(preparation=preparation), encoder=encoder)
