"""Name the extra to install when an optional package is missing."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, which the install extra ``extra`` provides."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with torchmc's '{extra}' extra: "
            f'run pip install ".[{extra}]" in the torchmc checkout.'
        ) from error
