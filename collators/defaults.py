"""Two names, until their users import them from where they are."""

from oneshape.collators.needs import ProcessorFacts
from oneshape.collators.registry import configured

__all__ = ["ProcessorFacts", "configured"]
