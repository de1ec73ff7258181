"""Collators turn the examples of a row into NumPy arrays of one shape. There is one for each model family."""

from oneshape.collators.base import Collator
from oneshape.collators.needs import Limit, Needs
from oneshape.collators.registry import family, get, names
from oneshape.core.spec import ArraySpec

__all__ = ["ArraySpec", "Collator", "Limit", "Needs", "family", "get", "names"]
