"""`oneshape demo`."""

import argparse


def run(arguments: argparse.Namespace) -> None:
    """Runs the demo."""
    from oneshape.demo import text

    text.run()
