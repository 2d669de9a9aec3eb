"""Check where a command will write before it works, and name the file if writing fails."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def refuse_overwriting(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse an output that is an input or another output, under any name or link."""
    taken = [path for path in inputs if path is not None]
    for output in filter(None, outputs):
        if output.exists() and not output.is_file():
            raise ValueError(f"{output}: this is not an ordinary file; give the name of one")
        for other in taken:
            linked = output.exists() and other.exists() and output.samefile(other)
            if linked or output.resolve() == other.resolve():
                raise ValueError(f"{output}: writing this would replace {other}; use another name")
        taken.append(output)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure under the name the user gave, not that of a draft."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"{path}: not written ({reason})") from error
