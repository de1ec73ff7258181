"""To be deleted once tools, adapters and the command line use `Schedule`."""

from oneshape.schedule.schedule import PlannedStep, SourceRows
from oneshape.schedule.schedule import Schedule as Run

__all__ = ["PlannedStep", "Run", "SourceRows"]
