"""`oneshape demo`."""

import argparse


def run(arguments: argparse.Namespace) -> None:
    """Runs the demo of text, or of one family."""
    from oneshape.demo import family, text

    if arguments.collator:
        family.run(arguments.collator)
    else:
        text.run()
