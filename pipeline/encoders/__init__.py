"""Encoders turn records into examples. A family names its own in `Needs.encoder`, and `source.py` runs it."""

from oneshape.encoders.base import Context, Draft, Encoder

__all__ = ["Context", "Draft", "Encoder"]
