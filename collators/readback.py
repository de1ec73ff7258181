"""Reads an example back for people: its token sequences, and pictures of its media as the model gets it."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import Layout, layout_of
from oneshape.collators.needs import MediaNeeds
from oneshape.collators.trees import unshared
from oneshape.core.examples import Example, starts_of

_PICTURES = ("images", "doclm_images", "pixel_values", "image_tensor_list")
_POSITIONS = {"pixel_values": "image_position_ids", "pixel_values_videos": "video_position_ids"}
_SPECTRA = ("input_features", "audios")


def sequences(collator: Collator, example: Example) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """The token sequences of an example, each as ids and whether they are predicted, read from the arrays it fills."""
    needs = collator.needs
    if needs.gathers and needs.gathers in example:
        bounds = itertools.pairwise(starts_of(example[needs.gathers]).tolist())
        for number, (start, stop) in enumerate(bounds, 1):
            yield from ((str(number), found) for _, found in sequences(collator, collator.piece(example, start, stop)))
        return
    if needs.cuttable and not needs.objective:
        loss = example.get("labels", example["input_ids"]) != IGNORE
        loss[0] &= needs.trains_first_token
        yield "", (example["input_ids"], loss)
        return
    batch = collator.fill([[example]])
    row = {key: array[0] for key, array in (unshared(batch, values=()) if needs.trees else batch).items()}
    layout = layout_of(row)
    if needs.objective or layout.encoder:
        yield from _with_noise_or_target(row, layout)
        return
    apart = layout.decoder_mask is not None
    if layout.ids in row and layout.segments in row:
        if layout.targets in row and not apart:
            loss = np.roll(row[layout.targets] != IGNORE, int(layout.shifted))
        else:
            # A family with loss tokens but no labels trains on every token.
            loss = np.full(row[layout.ids].shape, not apart and collator.loss_tokens(example) > 0)
        sides = zip(*(np.atleast_2d(array) for array in (row[layout.ids], loss, row[layout.segments])), strict=True)
        found = [(ids[at == s], has[at == s]) for ids, has, at in sides for s in range(1, at.max() + 1)]
        names: Sequence[str] = [""] if len(found) == 1 else [str(number + 1) for number in range(len(found))]
        if needs.pairs and len(found) == 2:
            names = ["chosen", "rejected"] if layout.targets in row else ["A", "B"]
        yield from zip(names, found, strict=True)
    if apart:
        target = row[layout.targets][row[layout.targets] != IGNORE]
        yield "target", (target, np.ones(len(target), bool))
    for key in needs.clips.captions if needs.clips else ():
        if row[key].dtype.kind == "i":
            ids = row[key][row[key.replace("_ids", "_mask")]]
            yield key, (ids, np.zeros(len(ids), bool))


def _with_noise_or_target(row: Example, layout: Layout) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """The sequences of a row that holds one example."""
    real = row[layout.segments] > 0
    loss = row[layout.weights] != 0 if layout.weights else row[layout.targets] != IGNORE
    if layout.encoder:
        ids, _, segments = (row[key] for key in layout.encoder)
        yield "", (ids[segments > 0], np.zeros(np.count_nonzero(segments), bool))
        yield "target", (row[layout.targets][loss], loss[loss])
    elif layout.weights and not layout.binary:
        yield "", (row[layout.targets][real], loss[real])
    else:
        yield "", (row[layout.ids][real], np.roll(loss, int(layout.shifted and not layout.masked))[real])


def pictures(collator: Collator, example: Example) -> Iterator[np.ndarray]:
    """Images and tiles, the first frame of each video, and the features of each sound, as [channels, height, width]."""
    for key, value in example.items():
        grids = key.replace("pixel_values_videos", "video_grid_thw").replace("pixel_values", "image_grid_thw")
        if not isinstance(value, np.ndarray | list):
            continue
        if grids != key and grids in example:
            yield from _from_patches(value, example[grids], collator.needs.media)
        elif (positions := _POSITIONS.get(key, "")) in example:
            yield from map(_from_positions, value, example[positions])
        elif key in _PICTURES:
            yield from (item for item in value if np.ndim(item) == 3)
        elif key == "video" and np.ndim(value) == 4:
            yield np.asarray(value)[:3, 0]
        elif key in _SPECTRA:
            clips = [value] if isinstance(value, np.ndarray) and value.ndim == 2 else value
            yield from ((clip.T if key == "audios" else clip)[None, ::-1] for clip in clips if np.ndim(clip) == 2)


def _from_positions(patches: np.ndarray, positions: np.ndarray) -> np.ndarray:
    (across, down), side = positions.max(axis=0) + 1, math.isqrt(patches.shape[1] // 3)
    cells = patches[: across * down].reshape(down, across, side, side, 3)
    return cells.transpose(4, 0, 2, 1, 3).reshape(3, down * side, across * side)


def _from_patches(patches: np.ndarray | list, grids: np.ndarray, media: MediaNeeds) -> Iterator[np.ndarray]:
    area, merge = np.shape(patches)[-1] // 3 // media.frame_multiple, media.merge
    side = max((side for side in range(1, math.isqrt(area) + 1) if area % side**2 == 0), default=1)
    start = 0
    for slices, height, width in grids.tolist():
        first = np.reshape(
            patches[start : start + height * width], (height // merge, width // merge, merge, merge, 3, -1, side, side)
        )
        yield first[:, :, :, :, :, 0].transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, height * side, width * side)
        start += slices * height * width
