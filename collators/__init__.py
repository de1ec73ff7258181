"""Collators turn the examples of a row into NumPy arrays of one shape. There is one for each model family."""

from oneshape.collators.base import Collator
from oneshape.collators.registry import get, names
from oneshape.core.spec import ArraySpec

__all__ = ["ArraySpec", "Collator", "get", "names"]
