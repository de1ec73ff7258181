"""The parts that the families are made of. A family of your own lists them in a subclass of `Composite`."""

from oneshape.collators.parts.composite import Composite
from oneshape.collators.parts.part import Part
from oneshape.collators.parts.placeholders import Placeholders
from oneshape.collators.parts.slots import Media, PixelDtype, Slots, Values
from oneshape.collators.parts.tokens import Tokens

__all__ = ["Composite", "Media", "Part", "PixelDtype", "Placeholders", "Slots", "Tokens", "Values"]
