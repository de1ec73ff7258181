"""oneshape turns training data into tightly packed batches of exactly one shape."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from oneshape.core.printable import printable_record
from oneshape.sharding import leave_launch_barrier_off

if TYPE_CHECKING:
    from oneshape import collators
    from oneshape.adapters.stream import PackIterDataset, PackOperation
    from oneshape.batches.grain_parts import Collate, ReadRows, StepSource
    from oneshape.core.errors import ConfigError, DataError, OneshapeError, PositionError, StoreError
    from oneshape.pipeline import Pipeline
    from oneshape.planning.pack import pack
    from oneshape.results import ResultWriter
    from oneshape.rollouts import pack_rollouts

__all__ = [
    "Collate",
    "ConfigError",
    "DataError",
    "OneshapeError",
    "PackIterDataset",
    "PackOperation",
    "Pipeline",
    "PositionError",
    "ReadRows",
    "ResultWriter",
    "StepSource",
    "StoreError",
    "collators",
    "pack",
    "pack_rollouts",
]

logging.getLogger("oneshape").addFilter(printable_record)
leave_launch_barrier_off()

# Grain and Numba take seconds to import, which `oneshape --help` and the processes of `prepare` should not wait for.
_HOMES = {
    "core.errors": ("ConfigError", "DataError", "OneshapeError", "PositionError", "StoreError"),
    "batches.grain_parts": ("Collate", "ReadRows", "StepSource"),
    "pipeline": ("Pipeline",),
    "planning.pack": ("pack",),
    "results": ("ResultWriter",),
    "rollouts": ("pack_rollouts",),
    "adapters.stream": ("PackIterDataset", "PackOperation"),
}


def __getattr__(name: str) -> Any:
    if name == "collators":
        return importlib.import_module("oneshape.collators")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"oneshape.{module}"), name)
    raise AttributeError(f"module 'oneshape' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
