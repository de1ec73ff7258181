"""Keeps plans beside their store, so that a host starts without reading every size."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.planning.build import KINDS, Planned
from oneshape.planning.overflow import Counts
from oneshape.store.array_file import ArrayInfo, write_array
from oneshape.store.remote_array import open_array


def stored_plan(store: Folder, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
    """The plan for this recipe, which is built and written if it is not there. A read-only store's stays in memory."""
    recipe = {**recipe, "store": store.name}
    folder = store / "plans" / fingerprint(recipe)
    if folder.read_json(MANIFEST) is None and not folder.accepts_files():
        return build()
    manifest = folder.manifest(recipe, lambda: _write(folder, build()))
    arrays = {
        name: open_array(folder, [f"{name}.npy"], [ArrayInfo(*info)]) for name, info in manifest["arrays"].items()
    }
    plan = KINDS[manifest["kind"]](arrays, manifest["numbers"])
    return Planned(plan, Counts(**manifest["counts"]), manifest["digest"])


def _write(folder: Folder, planned: Planned) -> dict[str, Any]:
    plan, counts, digest = planned
    arrays = {name: list(write_array(folder, f"{name}.npy", np.asarray(array))) for name, array in plan.arrays.items()}
    return {"kind": plan.kind, "numbers": plan.numbers, "arrays": arrays, "counts": asdict(counts), "digest": digest}
