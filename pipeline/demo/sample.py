"""Made-up examples of a family, for `oneshape demo --collator NAME`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Sample:
    """Small options for `collators.get`, and a maker of varied examples that each fit a row under them."""

    options: dict[str, Any]
    example: Callable[[np.random.Generator], dict[str, Any]]
