"""Keeps plans beside their store, so that a host starts without reading every size."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.planning.build import KINDS, PLANNING, Planned
from oneshape.planning.overflow import Counts
from oneshape.store.array_file import ArrayInfo, write_array
from oneshape.store.reader import Store
from oneshape.store.remote_array import RemoteArray, open_array


def stored_plan(store: Store, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
    """The plan for this recipe, which is built and written if it is not there. A read-only store's stays in memory."""
    recipe, omitted = {**recipe, "store": store.folder.name, "planning": PLANNING}, store.manifest.get("plans_omit", {})
    recipe = {key: value for key, value in recipe.items() if (key, value) not in omitted.items()}
    folder = store.folder / "plans" / fingerprint(recipe)
    if folder.read_json(MANIFEST) is None and not folder.accepts_files():
        return build()
    manifest = folder.manifest(recipe, lambda: _write(folder, build()))
    arrays = {
        name: open_array(folder, [f"{name}.npy"], [ArrayInfo(*info)]) for name, info in manifest["arrays"].items()
    }
    if shelf := store.shelf:
        arrays |= {name: each.cached(shelf.gigabytes) for name, each in arrays.items() if isinstance(each, RemoteArray)}
    plan = KINDS[manifest["kind"]](arrays, manifest["numbers"])
    return Planned(plan, Counts(**manifest["counts"]), manifest["digest"])


def for_all_hosts(planned: Planned) -> Planned:
    """The same plan, for a host that looks at every host's rows."""
    plan = planned.plan
    remote = {name: each.for_all_hosts() for name, each in plan.arrays.items() if isinstance(each, RemoteArray)}
    return planned._replace(plan=type(plan)(plan.arrays | remote, plan.numbers)) if remote else planned


def _write(folder: Folder, planned: Planned) -> dict[str, Any]:
    plan, counts, digest = planned
    arrays = {name: list(write_array(folder, f"{name}.npy", np.asarray(array))) for name, array in plan.arrays.items()}
    return {"kind": plan.kind, "numbers": plan.numbers, "arrays": arrays, "counts": asdict(counts), "digest": digest}
