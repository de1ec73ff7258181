"""Keeps plans beside their store, so that a host starts without reading every size."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from oneshape.planning.build import KINDS, Planned
from oneshape.planning.overflow import Counts
from oneshape.store.array_file import ArrayInfo, write_array
from oneshape.store.column import Column
from oneshape.store.folder import Folder, fingerprint


def stored_plan(store: Folder, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
    """The plan for this recipe, which is built and written if it is not there."""
    folder = store / "plans" / fingerprint(recipe)
    if (manifest := folder.read_json("manifest.json")) is None:
        if not store.writable:
            return build()
        with folder.locked():
            if (manifest := folder.read_json("manifest.json")) is None:
                manifest = _write(folder, build()) | {"recipe": recipe}
                folder.write_json("manifest.json", manifest)
    arrays = {name: Column(folder, [f"{name}.npy"], [ArrayInfo(*info)]) for name, info in manifest["arrays"].items()}
    plan = KINDS[manifest["kind"]](arrays, manifest["numbers"])
    return Planned(plan, Counts(**manifest["counts"]), manifest["digest"])


def _write(folder: Folder, planned: Planned) -> dict[str, Any]:
    plan, counts, digest = planned
    arrays = {name: list(write_array(folder, f"{name}.npy", np.asarray(array))) for name, array in plan.arrays.items()}
    return {"kind": plan.kind, "numbers": plan.numbers, "arrays": arrays, "counts": asdict(counts), "digest": digest}
