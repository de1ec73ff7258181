"""`oneshape verify`."""

import argparse

from oneshape.pipeline import Pipeline
from oneshape.tools import verify


def run(arguments: argparse.Namespace) -> int:
    """Prints each check, and returns 1 if any has failed."""
    result = verify(
        Pipeline.from_config(arguments.config, arguments.split), hosts=arguments.hosts, steps=arguments.steps
    )
    print(result)
    return 0 if result else 1
