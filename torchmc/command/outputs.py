"""Check where a command will write before it works, and name the file if writing fails."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def refuse_overwriting(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse an output that is an input or another output, under any name or link."""
    # The shell may have opened a file as standard input.
    taken = [Path("/dev/stdin") if str(path) == "-" else path for path in filter(None, inputs)]
    for output in filter(None, outputs):
        if str(output) == "-":
            raise ValueError("results are not written to standard output; name a file")
        if output.exists() and not output.is_file():
            raise ValueError(f"{output}: this is not an ordinary file; give the name of one")
        for other in taken:
            linked = output.exists() and other.exists() and output.samefile(other)
            if linked or output.resolve() == other.resolve():
                raise ValueError(f"{output}: writing this would replace {other}; use another name")
            if other.is_dir() and output.resolve().is_relative_to(other.resolve()):
                raise ValueError(f"{output}: this would become part of {other}; write it elsewhere")
        taken.append(output)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure under the name the user gave, not that of a draft."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"{path}: not written ({reason})") from error
