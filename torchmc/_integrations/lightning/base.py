"""What it takes to work with both Lightning packages."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from pytorch_lightning.utilities import CombinedLoader

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """The two packages' classes are unrelated, and each Trainer looks for its own."""


def is_lightnings(value: object, class_name: str) -> bool:
    """``isinstance`` by name, since each Lightning package has a class of its own."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def flattened(loaders: Any) -> list[Any]:
    """The Trainer's loaders for a stage as a list, in the order of ``dataloader_idx``."""
    return [] if loaders is None else CombinedLoader(loaders).flattened
