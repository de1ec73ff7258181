"""The command line. A command's module is imported only when it runs, so that `--help` answers at once."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from oneshape.cli.arguments import make_parser
from oneshape.printable import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = make_parser().parse_args(argv)
    from oneshape.collators.errors import OneshapeError

    # Users' text may not fit the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return importlib.import_module(f"oneshape.cli.{arguments.command}").run(arguments) or 0
    except OneshapeError as error:
        print(f"oneshape: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
