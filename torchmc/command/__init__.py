"""The ``torchmc`` command. Nothing heavy is imported until the arguments have been read."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from torchmc.command.arguments import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if ``audit --check`` fails, or 2 after a one-line error."""
    options = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter of a group's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            status: int = import_module(f"torchmc.command.{options.command}").run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        _say("error", "out of memory; use fewer groups or fewer rows")
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        _say("error", error)
    return 2


def _say(kind: str, message: object) -> None:
    print(f"torchmc: {kind}:", *str(message).splitlines(), file=sys.stderr)
