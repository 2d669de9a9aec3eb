"""Run the Trainer's validation loop over held-out rows without leaving a trace of them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers.logger import DummyLogger

from torchmc._integrations.lightning import ranks
from torchmc._integrations.lightning.base import is_lightnings
from torchmc._integrations.lightning.epoch import flattened
from torchmc._integrations.lightning.shadow import Shadow
from torchmc._integrations.lightning.training_rows import count_trained_on


def is_datamodule(source: Any) -> bool:
    return hasattr(source, "val_dataloader")


@dataclass
class Holdout:
    """One pass, over the calibration rows or over the validation rows that select a head."""

    selecting: bool
    weights: str = ""  # fingerprint of the model that scored the first batch
    callbacks: list[Any] | None = None
    loggers: list[Any] | None = None

    def run(
        self, trainer: Trainer, model: LightningModule, source: Any, ckpt_path: Any, owner: Callback
    ) -> None:
        with _monitors_kept(trainer), _attached(trainer, owner), ExitStack() as cleanup:
            loader, datamodule = source, None
            if is_datamodule(source):
                loader, datamodule = None, None if source is model else source
                if not self.selecting:
                    cleanup.callback(_CalibrationLoader(source).shadow.remove)
            trainer.validate(model, loader, ckpt_path, verbose=False, datamodule=datamodule)

    def mute(self, trainer: Any) -> None:
        """Send what is logged about these rows nowhere, and let nothing swap the weights."""
        self.callbacks = trainer.callbacks
        trainer.callbacks = [
            other for other in self.callbacks or () if not is_lightnings(other, "WeightAveraging")
        ]
        self.loggers, trainer.loggers = trainer.loggers, [DummyLogger()]

    def unmute(self, trainer: Any) -> None:
        if self.loggers is not None:
            trainer.callbacks, self.callbacks = self.callbacks, None
            trainer.loggers, self.loggers = self.loggers, None

    def check_unseen(self, trainer: Trainer, model: LightningModule) -> None:
        """Refuse, on every rank, rows that the model was trained on."""
        if shared := max(ranks.share(count_trained_on(model, trainer.val_dataloaders))):
            raise ValueError(
                f"{shared:,} of these examples were in the loader given to fit(). A model is surer "
                "of its training rows than of new ones, so calibrate() needs held-out rows."
            )

    def check_complete(self, trainer: Trainer) -> None:
        """Refuse, on every rank, to let ``limit_val_batches`` leave calibration rows out."""
        if self.selecting or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        lengths = [sized_len(loader) for loader in flattened(trainer.val_dataloaders)]
        cut = trainer.limit_val_batches == 0 or any(
            limit < (math.inf if length is None else length)
            for limit, length in zip(trainer.num_val_batches, lengths, strict=False)
        )
        if any(ranks.share(cut)):
            raise ValueError(
                f"limit_val_batches={trainer.limit_val_batches} would leave calibration rows out. "
                "Set trainer.limit_val_batches = 1.0 before calibrate()."
            )


class _CalibrationLoader:
    """Answers for ``val_dataloader``, so Lightning asks for it after each rank's ``setup``."""

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.shadow = Shadow(datamodule, "val_dataloader", self)

    def __call__(self) -> Any:
        self.shadow.remove()  # first, in case `calibration_dataloader` calls the real one
        return self.datamodule.calibration_dataloader()


@contextmanager
def _monitors_kept(trainer: Trainer) -> Iterator[None]:
    names = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
    before = {name: dict(getattr(trainer, name)) for name in names}
    try:
        yield
    finally:
        for name, metrics in before.items():
            getattr(trainer, name).clear()
            getattr(trainer, name).update(metrics)


@contextmanager
def _attached(trainer: Any, callback: Callback) -> Iterator[None]:
    visiting = callback not in trainer.callbacks
    if visiting:
        trainer.callbacks.insert(0, callback)
    try:
        yield
    finally:
        if visiting and callback in trainer.callbacks:
            trainer.callbacks.remove(callback)
