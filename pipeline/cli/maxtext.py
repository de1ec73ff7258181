"""`oneshape maxtext`."""

import argparse

from oneshape.adapters.maxtext import train


def run(arguments: argparse.Namespace) -> None:
    """Runs MaxText's trainer in this process."""
    train(arguments.config, arguments.settings)
