"""A copy of a processor that gives the same pixels sooner. The processor still decides every size, and resizes.

A stock processor moves the channels to the front, resizes, makes floats, normalises them and then cuts patches, each in
a pass of its own, and it tokenizes the placeholders. The copy keeps the channels last, in which torch resizes twice as
fast, and does all that follows in one pass. It relies on the names of some methods, so its user must try it against the
original first.
"""

import copy
import multiprocessing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow

from oneshape.media.pixel_kernels import as_patches, as_planes

_WITH_PATCHES = ("Qwen2VL", "Qwen3VL", "Glm4v")


def quickened(processor: Any, part_name: str) -> Any:
    """The copy, or None if that part of the processor does not work in torchvision."""
    part = getattr(processor, part_name)
    if getattr(part, "backend", None) != "torchvision" or not type(part).__module__.startswith("transformers."):
        return None
    import torch

    if multiprocessing.current_process().daemon:
        # The loader's workers share the cores, and threads of torch would only wait for each other.
        torch.set_num_threads(1)
    steps, quick, own = _Steps(part), copy.copy(processor), copy.copy(part)
    own.process_image, own._prepare_input_videos = steps.image, steps.videos
    own.rescale_and_normalize = steps.planes
    if type(part).__name__.removesuffix("ImageProcessor").removesuffix("VideoProcessor") in _WITH_PATCHES:
        own.rescale_and_normalize, own.patchify, own.resize = steps.later, steps.patches, steps.resize
    setattr(quick, part_name, own)
    quick.get_text_with_replacements = lambda text, *_, **__: (text, [])
    if part_name == "image_processor" and hasattr(processor, "_merge_kwargs"):
        quick._merge_kwargs = _remembering(processor._merge_kwargs)

    def direct(**arguments: Any) -> Any:
        """After the first image has shown what the part resizes and cuts with, the others pass by all the rest."""
        if not (steps.resized_with and steps.cut_with):
            quick(**arguments)
        ((image,),) = arguments["images"]
        return steps.outputs(image)

    return direct if part_name == "image_processor" and "patchify" in vars(own) else quick


def _remembering(merge: Callable[..., Any]) -> Callable[..., Any]:
    """Checking its settings takes a processor as long as decoding an image, and they are the same for each."""
    known: dict[str, Any] = {}

    def merged(*arguments: Any, tokenizer_init_kwargs: Any = None, **settings: Any) -> dict[str, Any]:
        if (key := repr(settings)) not in known:
            known[key] = merge(*arguments, tokenizer_init_kwargs=tokenizer_init_kwargs, **settings)
        return {name: copy.copy(value) for name, value in known[key].items()}

    return merged


class _Steps:
    """What takes the place of a part's methods. The part is always called with the same settings."""

    def __init__(self, part: Any) -> None:
        import torch

        self._part, self._torch = part, torch
        self._table: Any = None
        self._learned = False
        self.resized_with: dict[str, Any] = {}
        self.cut_with: tuple[int, ...] = ()

    def image(self, image: Any, **_: Any) -> Any:
        return self._torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def outputs(self, image: Any) -> dict[str, np.ndarray]:
        frames = self._part.resize(images=self._spaced(image), **self.resized_with).numpy().transpose(0, 2, 3, 1)
        grid = [1, frames.shape[1] // self.cut_with[0], frames.shape[2] // self.cut_with[0]]
        return {"pixel_values": as_patches(frames, self._table, *self.cut_with), "image_grid_thw": np.array([grid])}

    def _spaced(self, image: Any) -> Any:
        """`[1, 4, H, W]`. Pillow holds a pixel in four bytes, and so does torch while it resizes."""
        try:
            owner = pyarrow.array(image).buffers()[-1]
        except ValueError:  # Pillow holds a large image in several blocks.
            owner = pyarrow.py_buffer(image.tobytes("raw", "RGBX"))
        height, width = image.height, image.width
        if owner.size != 4 * height * width:
            raise ValueError(f"found {owner.size} bytes for {width} x {height} pixels")
        # Nothing writes to it, but torch warns of an array that says so.
        layout = {"shape": (1, 4, height, width), "strides": (owner.size, 1, 4 * width, 4), "typestr": "|u1"}
        view = SimpleNamespace(owner=owner, __array_interface__=layout | {"data": (owner.address, False), "version": 3})
        return self._torch.from_numpy(np.asarray(view))

    def resize(self, **arguments: Any) -> Any:
        self.resized_with = {name: value for name, value in arguments.items() if name not in ("images", "videos")}
        return self._part.resize(**arguments)

    def videos(self, videos: Any, **_: Any) -> list[Any]:
        return [self._torch.from_numpy(video).permute(0, 3, 1, 2) for video in videos]

    def later(self, images: Any, *settings: Any, **named: Any) -> Any:
        """Leaves the pixels as they are, and learns from the part's own method what each byte becomes."""
        if not self._learned:
            ramp = self._torch.arange(256, dtype=self._torch.uint8).repeat(1, 3, 1, 1)
            table = self._part.rescale_and_normalize(ramp, *settings, **named).reshape(3, 256)
            self._table, self._learned = table.float().numpy() if table.is_floating_point() else None, True
        return images

    def planes(self, images: Any, *settings: Any, **named: Any) -> Any:
        if images.dtype != self._torch.uint8 or images.stride(-3) != 1:
            return self._part.rescale_and_normalize(images, *settings, **named)
        frames = self.later(images, *settings, **named).movedim(-3, -1).numpy()
        planes = as_planes(frames.reshape(-1, *frames.shape[-3:]), self._table)
        return self._torch.from_numpy(planes).reshape(images.shape)

    def patches(self, pixels: Any, patch_size: int, merge_size: int, temporal_patch_size: int) -> tuple[Any, ...]:
        self.cut_with = patch_size, merge_size, temporal_patch_size
        frames = pixels.movedim(-3, -1).numpy()
        (clip,) = frames if pixels.ndim == 5 else frames[:, None]
        patches = as_patches(clip, self._table, *self.cut_with)
        grid = -(-len(clip) // temporal_patch_size), clip.shape[1] // patch_size, clip.shape[2] // patch_size
        return self._torch.from_numpy(patches)[None], *grid[5 - pixels.ndim :]
