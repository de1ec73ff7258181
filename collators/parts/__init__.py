"""The parts that the families are made of. A family of your own lists them in a subclass of `Composite`."""

from oneshape.collators.parts.composite import Composite
from oneshape.collators.parts.fields import Values
from oneshape.collators.parts.media import Media, Placeholders, Slots
from oneshape.collators.parts.pairs import Pairs, PreferencePairs
from oneshape.collators.parts.part import Part
from oneshape.collators.parts.patches import MRope, Patches
from oneshape.collators.parts.pixel_format import PixelDtype
from oneshape.collators.parts.tiles import Tiles
from oneshape.collators.parts.tokens import Tokens
from oneshape.collators.pixels import Normalization

__all__ = [
    "Composite",
    "MRope",
    "Media",
    "Normalization",
    "Pairs",
    "Part",
    "Patches",
    "PixelDtype",
    "Placeholders",
    "PreferencePairs",
    "Slots",
    "Tiles",
    "Tokens",
    "Values",
]
