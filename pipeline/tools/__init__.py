"""See a pipeline's batches, and prove them right, before training. The command line prints what these return."""

from oneshape.tools.inspection import inspect
from oneshape.tools.showing import find, show
from oneshape.tools.verification import verify

__all__ = ["find", "inspect", "show", "verify"]
