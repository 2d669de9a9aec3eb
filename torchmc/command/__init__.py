"""The ``torchmc`` command. Nothing heavy is imported until the arguments have been read."""

import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from torchmc.command.arguments import build_parser

__all__ = ["main", "one_line_errors"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if ``audit --check`` fails, or 2 after a one-line error."""
    options = build_parser().parse_args(argv)
    try:
        with one_line_errors("torchmc"):
            return import_module(f"torchmc.command.{options.command}").run(options)
    except SystemExit as stop:
        return int(stop.code or 0)


@contextmanager
def one_line_errors(command: str) -> Iterator[None]:
    """Print each warning and error of the block as one line, after the name ``command``.

    Raises ``SystemExit``: 2 after an error, 130 after Ctrl-C and 141 after a closed pipe.
    """

    def say(kind: str, message: object) -> None:
        print(f"{command}: {kind}:", *str(message).splitlines(), file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter of a group's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say("warning", message)
            yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except MemoryError:
        say("error", "out of memory; use fewer groups or fewer rows")
        sys.exit(2)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        say("error", error)
        sys.exit(2)
