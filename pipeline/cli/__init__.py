"""The command line. A command's module is imported only when it runs, so that `--help` answers at once."""

import argparse
import importlib
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    from oneshape.collators.errors import OneshapeError

    try:
        return importlib.import_module(f"oneshape.cli.{arguments.command}").run(arguments) or 0
    except OneshapeError as error:
        print(f"oneshape: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="oneshape", description="Tightly packed training batches of exactly one shape."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    command("demo", "pack some text and train a small model on it, with no download")

    prepare = command("prepare", "encode the sources and plan their rows, ahead of training")
    prepare.add_argument("config", help="a YAML configuration")
    prepare.add_argument("--workers", type=int, metavar="N", help="processes to use (default: one for each core)")
    return parser
