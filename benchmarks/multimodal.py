"""Rows, token fill and patch fill of a mixed qwen2vl set, beside one example a row and Grain's first-fit.

python benchmarks/multimodal.py [--examples N] [--length L] [--patches P] [--video-patches V]
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import grain
import numpy as np

import oneshape
from oneshape.collators import Collator

# Heights and widths in pixels: thumbnails, photos, screenshots and pages.
IMAGES = [(224, 224), (375, 500), (500, 375), (480, 640), (640, 480), (427, 640), (600, 800), (720, 1280), (1100, 850)]
FRAMES = [(224, 224), (240, 320), (252, 448)]
KINDS = {"text": 0.25, "one image": 0.55, "several images": 0.12, "video": 0.08}
IMAGE, VIDEO, WORD = 1, 2, 3
TOKEN_SIDE = 28


def example(rng: np.random.Generator) -> dict[str, Any]:
    """A chat with the grids that Qwen2-VL gives these sizes. Only sizes matter, so a patch has 3 values."""
    kind = rng.choice(list(KINDS), p=list(KINDS.values()))
    words = int(np.clip(rng.lognormal(6.0 if kind == "text" else 5.0, 0.8), 16, 2000))
    if kind == "text":
        return {"input_ids": np.full(words, WORD)}
    if kind == "video":
        items = [(rng.integers(2, 13), *rng.choice(FRAMES))]
    else:
        items = [(1, *size) for size in (rng.choice(IMAGES, 1) if kind == "one image" else rng.choice(IMAGES[:6], 3))]
    grids = np.array([(t, 2 * round(h / TOKEN_SIDE), 2 * round(w / TOKEN_SIDE)) for t, h, w in items])
    patches = grids.prod(axis=1).sum()
    pixels, grid = ("pixel_values_videos", "video_grid_thw") if kind == "video" else ("pixel_values", "image_grid_thw")
    ids = np.repeat([VIDEO if kind == "video" else IMAGE, WORD], [patches // 4, words])
    return {"input_ids": ids, grid: grids, pixels: np.broadcast_to(np.float32(0), (patches, 3))}


def with_oneshape(examples: Sequence[Any], collator: Collator, sizes: Sequence[Mapping[str, int]]) -> int:
    columns = {name: [size[name] for size in sizes] for name in collator.budget}
    return len(oneshape.Pipeline.from_source(examples, collator, batch_size=1, sizes=columns))


def with_grain(budget: Mapping[str, int], sizes: Sequence[Mapping[str, int]], bins: int) -> int:
    """Each budget is a feature of that length, and of one byte an element."""
    features = grain.MapDataset.source(sizes).map(lambda size: {name: np.ones(size[name], np.int8) for name in budget})
    stream = features.to_iter_dataset(grain.ReadOptions(0, 0))
    rows = grain.experimental.FirstFitPackIterDataset(stream, length_struct=dict(budget), num_packing_bins=bins)
    return sum(1 for _ in rows)


def main(argv: Sequence[str] | None = None) -> dict[str, int]:
    """Prints a table, and gives each packer's rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=20_000)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--patches", type=int, default=8192)
    parser.add_argument("--video-patches", type=int, default=7168)
    args = parser.parse_args(argv)
    collator = oneshape.collators.get(
        "qwen2vl",
        length=args.length,
        max_patches=args.patches,
        max_video_patches=args.video_patches,
        patch_size=1,
        temporal_patch_size=1,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    rng, budget = np.random.default_rng(0), collator.budget
    drawn = (collator.convert(example(rng)) for _ in range(args.examples))
    examples = [one for one in drawn if all(collator.size(one)[name] <= limit for name, limit in budget.items())]
    sizes = [collator.size(one) for one in examples]
    needed = {name: sum(size[name] for size in sizes) / limit for name, limit in budget.items()}
    packers: dict[str, Callable[[], int]] = {
        "One example a row": partial(len, examples),
        **{
            f"Grain, first-fit with {bins:,} bins": partial(with_grain, budget, sizes, bins) for bins in (32, 256, 2048)
        },
        "oneshape": partial(with_oneshape, examples, collator, sizes),
    }
    print(f"{len(examples)} of {args.examples} examples fit {budget}.")
    print(f"No packing has fewer than {int(np.ceil(max(needed.values())))} rows.\n")
    print("| Packer | Rows | Token fill | Patch fill | Video patch fill |\n|---|--:|--:|--:|--:|")
    rows = {}
    for name, packer in packers.items():
        rows[name] = packer()
        fills = " | ".join(f"{needed[key] / rows[name]:.1%}" for key in ("tokens", "patches", "video_patches"))
        print(f"| {name} | {rows[name]:,} | {fills} |")
    return rows


if __name__ == "__main__":
    main()
