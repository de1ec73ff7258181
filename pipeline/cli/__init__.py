"""The command line. A command's module is imported only when it runs, so that `--help` answers at once."""

import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from oneshape.cli.arguments import make_parser
from oneshape.core.errors import OneshapeError
from oneshape.core.printable import PrintableStream, printable

# A progress bar begins a write by going back, and `show`, which escapes its texts itself, has one colour.
_PROGRESS_BAR = r"\A\r|\A(?:\x1b\[A)+\Z"
_COLOUR = r"\x1b\[(?:32|0)m"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    parser = make_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}")

    # Users' text may not fit the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            redirect_stdout(PrintableStream(sys.stdout, _COLOUR if arguments.command == "show" else None)),
            redirect_stderr(PrintableStream(sys.stderr, _PROGRESS_BAR)),
        ):
            module = arguments.command if arguments.command in ("prepare", "cache") else "commands"
            return getattr(importlib.import_module(f"oneshape.cli.{module}"), arguments.command)(arguments) or 0
    except OneshapeError as error:
        print(f"oneshape: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception:
        # A library's error may quote a file too.
        sys.excepthook = lambda *error: print(printable("".join(traceback.format_exception(*error))), file=sys.stderr)
        raise
