"""Run the Trainer's validation loop over held-out rows without leaving a trace of them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers.logger import DummyLogger

from torchmc._integrations.lightning.base import flattened, is_lightnings
from torchmc._integrations.lightning.overriding import Override
from torchmc._integrations.lightning.sharding import keep_wrapper, whole_model
from torchmc._workflow import ranks
from torchmc._workflow.leaks.training_rows import TrainingRows
from torchmc._workflow.leaks.witnesses import Lookout
from torchmc.heads import provenance


def is_datamodule(source: Any) -> bool:
    return hasattr(source, "val_dataloader")


class Phase(Enum):
    """What the Trainer's validation loop is reading."""

    WATCHING = auto()  # the user's own validation rows, to report on
    SELECTING = auto()  # rows on which a list of heads is compared
    CALIBRATING = auto()  # rows that heads are fitted to


@dataclass
class Holdout:
    """One pass, over the calibration rows or over the validation rows that select a head."""

    phase: Phase
    trained: TrainingRows
    lookout: Lookout | None = None
    begun: bool = False
    weights: str = ""  # fingerprint of the model that scored the first batch
    last_weights: str = ""  # and of a sharded model when the pass ended
    ending: Override | None = None
    callbacks: list[Any] | None = None
    loggers: list[Any] | None = None

    def run(
        self, trainer: Trainer, model: LightningModule, source: Any, ckpt_path: Any, owner: Callback
    ) -> None:
        if ranks.world_size() == 1 and not is_datamodule(source):
            self._check_listed(source)  # here too, since a spawned worker has only copies
        keep_wrapper(trainer)  # the owner may have had no part in the fit
        with _monitors_kept(trainer), _attached(trainer, owner), ExitStack() as cleanup:
            loader, datamodule = source, None
            if is_datamodule(source):
                loader, datamodule = None, None if source is model else source
                if self.phase is Phase.CALIBRATING:
                    cleanup.callback(_CalibrationLoader(source).override.remove)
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
        if self.ending is not None:
            self.ending.remove()
            self.ending = None

    def note_batch(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        if self.lookout is not None:
            self.lookout.add(batch)
            if self.phase is Phase.CALIBRATING and not self.begun:
                self._note_weights(trainer, module)

    def steady_weights(self, module: LightningModule) -> str:
        """The hash of the weights that scored the rows, which must be those left in the model."""
        weights = self.last_weights or provenance.fingerprint(module)
        if self.weights not in ("", weights):
            raise RuntimeError(
                "The rows were scored with other weights than the model has now, so the head would "
                "not suit it. Take out the callback or hook that changes them during validation."
            )
        return weights

    def _note_weights(self, trainer: Trainer, module: LightningModule) -> None:
        """Hash the model that scores the first batch, and a sharded one again at the pass's end."""
        self.begun = True
        model, end = whole_model(module), trainer.strategy.on_validation_end

        def hash_and_end() -> None:
            self.last_weights = provenance.fingerprint(model)
            end()

        # This comes after every hook of the user's, and before the shards leave their devices.
        if sharded := provenance.is_sharded(model):
            self.ending = Override(trainer.strategy, "on_validation_end", hash_and_end)
        self.weights = provenance.fingerprint(model) if sharded or trainer.is_global_zero else ""

    def check_unseen(self, trainer: Trainer) -> None:
        """Refuse, on every rank, examples of the last fit, and start to watch for its rows."""
        self._check_listed(trainer.val_dataloaders)
        drops_rows = any(getattr(e, "drop_last", False) for e in flattened(trainer.val_dataloaders))
        self.lookout = Lookout(self.trained.witnesses.rows, drops_rows)

    def check_rows_unseen(self) -> None:
        if self.lookout is not None and self.lookout.saw_training_rows():
            raise _trained_on("Some")

    def _check_listed(self, loaders: Any) -> None:
        if shared := max(ranks.share(self.trained.count_in(flattened(loaders)))):
            raise _trained_on(f"{shared:,}")
        if any(ranks.share(self.trained.surely_meet(flattened(loaders)))):
            raise _trained_on("Some")

    def check_complete(self, trainer: Trainer) -> None:
        """Refuse, on every rank, to let ``limit_val_batches`` leave calibration rows out."""
        if self.phase is Phase.SELECTING or trainer.fast_dev_run:  # type: ignore[attr-defined]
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


def _trained_on(how_many: str) -> ValueError:
    return ValueError(
        f"{how_many} of these examples were in the loader given to fit(). A model is surer "
        "of its training rows than of new ones, so calibrate() needs held-out rows."
    )


class _CalibrationLoader:
    """Answers for ``val_dataloader``, so Lightning asks for it after each rank's ``setup``."""

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.override = Override(datamodule, "val_dataloader", self)

    def __call__(self) -> Any:
        self.override.remove()  # first, in case `calibration_dataloader` calls the real one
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
