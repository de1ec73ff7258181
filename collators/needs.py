"""What a family declares of itself. Outside `collators`, only this and its methods are known of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.objectives.objective import Objective
from oneshape.collators.pixels import Normalization

TEXT = "oneshape.encoders.text:TextEncoder"
CHATS = "oneshape.encoders.chats:ChatEncoder"


class Field(NamedTuple):
    """A column with one value for each example, or for each token, in the dtype that a converted example has it."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    per_token: bool = False


class MediaNeeds(NamedTuple):
    """How the media of a chat is to be read.

    Attributes:
        frame_multiple: The frames of a video that the model takes together.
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
    max_audio_frames: int = 0
    sound_in_video: bool = False
    processor_options: Mapping[str, Any] = {}
    pixel_key: str = "pixel_values"
    as_bytes: bool = False
    normalization: Mapping[str, Normalization | None] = {}
    placeholder: int | None = None
    preparation: Mapping[str, Any] = {}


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
        encoder: Its `module:Class`. With any but `TEXT`, a record may also be an example that is processed already.
        limits: Its options that say how much a row holds, and so may change under `allow_changes: [length]`.
        text_alone: Whether a tokenizer with no processor can make its examples.
        pairs: Whether an example is two sequences that are compared.
        target: Whether `labels` is a sequence of its own, for a decoder.
        wrapped: Whether a row is one segment between a BOS and an EOS, so that documents bring no BOS.
        cuttable: Whether an example is a run of `input_ids` that may be cut anywhere. Its size is then its length and
            one segment, and its loss tokens are the labels after the first that are not -100.
        trains_first_token: Whether the first label of a cuttable example, or of a piece of one, has a loss too.
        objective: The noise that it draws from the `seed` of each cuttable example, or piece, to fill a row.
        columnar: Whether converted examples are nothing but int32 tokens and `fields`, and are the same for rows of
            any size. A store then holds them converted, and hands them over in columns.
        fields: The columns that reach its arrays.
        columns: Columns that its `convert` gets as they are. Unless this is None, it also gets a source's kept ones.
        arrays: The names of a row's arrays.
        token_ids: Its options that must be ids of the tokenizer.
    """

    encoder: str = CHATS
    limits: tuple[str, ...] = ()
    text_alone: bool = True
    pairs: bool = False
    target: bool = False
    wrapped: bool = False
    cuttable: bool = False
    trains_first_token: bool = False
    objective: Objective | None = None
    columnar: bool = False
    fields: Mapping[str, Field] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    arrays: frozenset[str] = frozenset()
    token_ids: Mapping[str, int] = field(default_factory=dict)
    media: MediaNeeds = field(default_factory=MediaNeeds)
    clips: ClipNeeds | None = None


def usual_needs(family: Any) -> Needs:
    """What follows from options and arrays that have their usual names. A family refines this."""
    arrays = frozenset(family.row_spec)
    options = {name: getattr(family, name, None) for name in ("pad_id", "bos_id", "eos_id")}
    shared = [name for name in ("position_id_per_seconds", "n_window") if hasattr(family, name)]
    images = getattr(family, "normalization", None)
    return Needs(
        encoder=TEXT if family._text_only else CHATS,
        limits=tuple(name for name in vars(family) if name in ("length", "target_length") or name.startswith("max_")),
        text_alone="modality" not in arrays and not family.random,
        pairs="pair_mask" in arrays,
        target=bool(getattr(family, "target_length", None)),
        wrapped=bool(getattr(family, "wrap", False)),
        fields=dict.fromkeys(getattr(family, "pair_fields", ()), Field(np.dtype(np.float32))),
        columns=None if is_stock(family, "convert") else (),
        arrays=arrays,
        token_ids={name: value for name, value in options.items() if isinstance(value, int)},
        media=MediaNeeds(
            frame_multiple=getattr(family, "temporal_patch_size", 1),
            max_audio_frames=getattr(family, "max_audio_frames", 0),
            sound_in_video=getattr(family, "use_audio_in_video", False),
            processor_options={name: getattr(family, name) for name in shared},
            pixel_key="images" if "images" in arrays and "pixel_values" not in arrays else "pixel_values",
            as_bytes=hasattr(family, "normalization") and getattr(family, "pixel_dtype", None) == "uint8",
            normalization={"image": images, "video": getattr(family, "video_normalization", images)},
        ),
    )


def prepared(needs: Needs, encoder: str, **preparation: Any) -> Needs:
    """`needs` for a model that has no processor in transformers, so that the encoder of its task does that work."""
    return replace(needs, encoder=encoder, media=needs.media._replace(preparation=preparation))


def is_stock(instance: object, *members: str) -> bool:
    """Whether these methods and properties are all oneshape's own, so that a faster way may stand in for them."""
    found = (getattr(type(instance), name) for name in members)
    return all(getattr(getattr(each, "fget", each), "__module__", "").startswith("oneshape.") for each in found)


def unused_weights(record: Mapping[str, Any], needs: Needs) -> str | None:
    """A warning about a record that weights its loss, if the family does not take those weights."""
    for key in (LOSS_WEIGHTS, WEIGHT):
        value = record.get(key)
        if value is not None and key not in needs.fields and not (np.isscalar(value) and value in (1, "1", "")):
            return f"the column {key!r} is not used. To weight the loss by it, set the collator's loss_weights: true."
    return None
