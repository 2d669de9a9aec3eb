"""What the two commands do to keep the terminal readable."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def one_line_errors(command: str) -> Iterator[None]:
    """Exit with the message of a missing file, a missing extra or a bad value."""
    try:
        yield
    except (OSError, ModuleNotFoundError, ValueError) as error:
        raise SystemExit(f"{command}: {error}") from error


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Leave out Lightning's announcements, and advice that does not apply to these modules."""
    # Importing the `lightning` package sends the other one's messages through its own loggers.
    names = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for advice in ("does not have many workers", "LeafSpec", "smaller than the logging"):
                warnings.filterwarnings("ignore", f".*{advice}")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
