"""A Callback that the Trainers of both Lightning packages accept."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning

if TYPE_CHECKING or find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """The two packages' classes are unrelated, and each Trainer looks for its own."""
