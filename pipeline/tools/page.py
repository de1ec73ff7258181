"""The page of `oneshape inspect --html`. The template escapes everything, and the page runs no script."""

import base64
import itertools
import struct
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.objectives.objective import sizes_after
from oneshape.collators.readback import pictures
from oneshape.core.examples import Example
from oneshape.core.printable import printable
from oneshape.pipeline import Pipeline
from oneshape.tools.showing import describe, shortened, show

_ROWS_DRAWN, _ROWS_DECODED = 32, 8
_BINS = 48
_THUMBNAIL_SIDE, _MOST_THUMBNAILS = 160, 12


def page(
    pipe: Pipeline, figures: Mapping[str, Any], samples: Sequence[np.ndarray], step: int | None, tokenizer: Any
) -> str:
    """The whole page. `figures` has the inspection's `headline`, `tables` and `report`."""
    budget = pipe.collator.budget
    batch = show(pipe, step, rows=range(min(len(pipe._places), _ROWS_DRAWN)), tokenizer=tokenizer)
    sizes = sizes_after(pipe.collator.needs.objective, budget, np.concatenate(samples))
    histograms = [
        _histogram(name, limit, sizes[:, axis])
        for axis, (name, limit) in enumerate(budget.items())
        if sizes[:, axis].max() > 1
    ]
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.filters |= {"describe": describe, "shortened": shortened}
    template = environment.from_string(resources.files("oneshape.tools").joinpath("page.html").read_text("utf-8"))
    drawn = "tokens" if "tokens" in budget else next(iter(budget))
    return template.render(
        figures,
        hues={source.name: (215 + 137 * index) % 360 for index, source in enumerate(figures["report"].sources)},
        histograms=histograms,
        batch=batch,
        drawn=drawn,
        limit=budget[drawn],
        decoded=_ROWS_DECODED,
        thumbnails=lambda segment: _thumbnails(pipe.collator, segment.example or {}),
    )


def _histogram(name: str, limit: int, sizes: np.ndarray) -> dict[str, Any]:
    """Bars with one edge on the budget. The longest examples share the last bar, so that the rest can be seen."""
    reach = max(int(np.quantile(sizes, 0.995, method="higher")), min(limit, 4 * int(sizes.max())))
    per_limit = max(1, min(limit, round(_BINS * limit / reach)))
    count = min(2 * _BINS, max(1, -(-reach * per_limit // limit)) + int(sizes.max() > reach))
    edges = np.arange(count + 1) * limit // per_limit
    counts = np.bincount(np.searchsorted(edges[1:-1], sizes[sizes > 0]), minlength=count)
    bars = [
        {"low": int(edges[i]) + 1, "high": int(edges[i + 1]), "count": int(n), "height": float(100 * n / counts.max())}
        for i, n in enumerate(counts)
    ]
    bars[-1]["high"] = max(bars[-1]["high"], int(sizes.max()))
    facts = {"median": int(np.median(sizes[sizes > 0])), "largest": int(sizes.max()), "end": int(edges[-1])}
    return {"name": name, "limit": limit, "bars": bars, **facts}


def _thumbnails(collator: Collator, example: Example) -> list[str]:
    """PNG data URLs of the arrays that the model gets: images, tiles, videos' first frames and sounds' features."""
    found = (picture for picture in pictures(collator, example) if picture.size)
    return [_data_url(picture) for picture in itertools.islice(found, _MOST_THUMBNAILS)]


def _data_url(picture: np.ndarray) -> str:
    steps = [-(-size // _THUMBNAIL_SIDE) for size in picture.shape[1:]]
    # A spectrum is squeezed along time alone; a picture keeps its shape.
    down, across = steps if len(picture) == 1 else (max(steps),) * 2
    pixels = np.nan_to_num(picture[[0, 1, 2] if len(picture) >= 3 else [0, 0, 0], ::down, ::across].astype(np.float32))
    # Normalised values are stretched over the whole range of a byte.
    levels = ((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    lines = b"".join(b"\0" + line.tobytes() for line in levels)
    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
