"""The callback: to watching it adds fitting the head, keeping it, and predicting with it."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from torchmc._audit.auditing import check_settings
from torchmc._integrations.lightning import ranks
from torchmc._integrations.lightning.collecting import Collector
from torchmc._integrations.lightning.fitting import Fit, fit
from torchmc._integrations.lightning.holdout import Holdout, is_datamodule
from torchmc._integrations.lightning.predicting import calibrate_predictions
from torchmc._integrations.lightning.reading import Extract
from torchmc._integrations.lightning.reporting import stage_of
from torchmc._integrations.lightning.shadow import Shadow
from torchmc._integrations.lightning.sharding import whole_model
from torchmc._integrations.lightning.table import join
from torchmc._integrations.lightning.training_rows import TrainingRows, last_fit
from torchmc._integrations.lightning.watching import Watcher
from torchmc.heads import Head, pack, provenance, unpack
from torchmc.heads.storage import metadata_of

STATE_VERSION = 1


class CalibrationCallback(Watcher):
    """Logs each group's calibration error, fits a head on held-out rows, and audits both at test.

    The model is read, never changed. If its step returns ``{"logits", "target", "groups"}`` (and
    perhaps ``"weight"``), those are used; otherwise it runs again on a batch ``(x, y, groups)``.
    ``"count"`` and ``"cluster"`` may be keys of the batch or of what the step returns.
    ``logits`` are ``(N,)``, ``(N, 1)`` or ``(N, K)``, and ``groups`` is ``(N, G)`` membership or
    ``(N,)`` integer ids. With K > 2 all figures are about the confidence in the predicted class.

    Args:
        head: What :meth:`calibrate` fits a copy of, or a list to select from on validation rows.
            The default is ``GroupSplines()``, inside ``TopLabel`` for K > 2. A head that is
            fitted already is used as it is until then.
        group_names: One name for each of the G groups.
        extract: ``(module, batch, outputs) -> (logits, target, groups[, weight])``, for other
            batches.
        name: Goes in front of every tag, to tell several callbacks apart.
        predict: Whether ``trainer.predict`` returns calibrated probabilities.
        alpha, tolerance, simulations, seed: For the audits, as in :func:`torchmc.audit`.

    >>> import torch
    >>> class Overconfident(LightningModule):
    ...     def forward(self, x):
    ...         return 2 * x
    ...     def validation_step(self, batch):
    ...         pass
    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(4000)
    >>> holdout = [(x, x.sigmoid().bernoulli(), torch.rand(4000, 1) < 0.3)]
    >>> from torchmc import TemperatureScaling
    >>> calibration = CalibrationCallback(TemperatureScaling(), group_names=["rural"])
    >>> trainer = Trainer(callbacks=[calibration], logger=False, enable_progress_bar=False)
    >>> head = calibration.calibrate(trainer, Overconfident(), torch.utils.data.DataLoader(
    ...     holdout, batch_size=None))
    >>> round(head(torch.tensor([2.0])).logit().item())
    1
    """

    def __init__(
        self,
        head: Head | Sequence[Head] | None = None,
        *,
        group_names: Sequence[str],
        extract: Extract | None = None,
        name: str | None = None,
        predict: bool = False,
        alpha: float = 0.05,
        tolerance: float | None = None,
        simulations: int = 1000,
        seed: int = 0,
    ) -> None:
        check_settings(alpha, tolerance, simulations)
        settings = {
            "alpha": alpha,
            "tolerance": tolerance,
            "simulations": simulations,
            "seed": seed,
        }
        self._heads = _candidates(head)
        super().__init__(
            group_names, extract, name, any(h.multiclass for h in self._heads), settings
        )
        self.predict = predict
        self._calibrated_step: Shadow | None = None
        self._trained_since = False
        identity = repr((self._heads, self.group_names)).encode()
        self._state_key = f"CalibrationCallback[{name or hashlib.sha256(identity).hexdigest()[:8]}]"
        if len(self._heads) == 1 and self._heads[0].is_fitted:
            self._results.set("head", self._heads[0])

    @property
    def selection(self) -> Any:
        """After selecting from a list, a data frame of each head's validation scores."""
        return self._results.get("selection")

    def calibrate(
        self,
        trainer: Trainer,
        model: LightningModule,
        dataloader: Any,
        ckpt_path: str | Path | None = None,
        *,
        validation: Any = None,
    ) -> Head:
        """Fit the head on the model's device and return it. Call it on every rank.

        Args:
            trainer: Its validation loop reads the rows, with its loggers muted meanwhile.
            model: The trained module.
            dataloader: Rows that the model was not trained on: a loader, several, or a data
                module with ``calibration_dataloader()``.
            ckpt_path: Weights to load into ``model`` first, such as ``"best"``.
            validation: The loader on which a list of heads is compared. The default is the first
                of the data module's ``val_dataloader()``.
        """
        if dataloader is None or (
            is_datamodule(dataloader) and not hasattr(dataloader, "calibration_dataloader")
        ):
            raise TypeError(
                "calibrate() needs a loader of held-out rows, or a data module with a "
                f"calibration_dataloader() method; got {type(dataloader).__name__}."
            )
        trained = self._training_rows(model)
        passes = [(Holdout(selecting=False, trained=trained), dataloader)]
        if len(self._heads) > 1:
            if (validation is None or validation is dataloader) and not is_datamodule(dataloader):
                raise ValueError(
                    "Selecting from a list of heads needs rows that they were not fitted on: "
                    "pass validation=your_validation_loader, never the test loader."
                )
            source = dataloader if validation is None else validation
            passes.insert(0, (Holdout(selecting=True, trained=trained), source))
        try:
            for self._holdout, source in passes:
                self._holdout.run(trainer, model, source, ckpt_path, self)
                self._results.pick_up()  # forked workers know only what the launcher has in memory
        finally:
            self._holdout = None
            self._results.pop("validation")
        if (loaded := self._results.pop("loaded")) is not None:
            trainer.lightning_module.load_state_dict(loaded, strict=False)
        head, scalars = self.head, self._results.pop("scalars")
        assert head is not None
        self._trained_since = False
        trainer.callback_metrics.update(scalars)
        return head

    def _training_rows(self, model: LightningModule) -> TrainingRows:
        module = getattr(model, "_orig_mod", model)  # hooks see what `torch.compile` wraps
        # A fit in other processes left its weights in the model, and they tell which model it was.
        weights, rows = self._results.get("trained") or (None, None)
        if rows is not None and weights == provenance.fingerprint(module):
            last_fit[module] = rows
            self._results.pop("trained")
        return last_fit.get(module, TrainingRows())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._holdout is not None:
            self._holdout.mute(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._holdout is None:
            super().on_validation_epoch_start(trainer, pl_module)
            return
        self._holdout.check_complete(trainer)
        self._holdout.check_unseen(trainer)
        self._start(trainer, trainer.val_dataloaders, Collector)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *place: int, **named: int
    ) -> None:
        if (holdout := self._holdout) is None or holdout.lookout is None:
            return
        holdout.lookout.add(batch)
        if not (holdout.selecting or holdout.begun):
            holdout.note_weights(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo(trainer)
        if self._holdout is None:
            super().teardown(trainer, pl_module, stage)
        else:
            self._end_holdout(trainer, pl_module, self._holdout)
            self._leave(trainer)
        if stage == "fit" and self._results.in_worker and pl_module in last_fit:
            self._keep(trainer, "trained", (provenance.fingerprint(pl_module), last_fit[pl_module]))
        ranks.let_exchanges_end()

    def _end_holdout(self, trainer: Trainer, pl_module: LightningModule, holdout: Holdout) -> None:
        # Not at the epoch's end, which an idle rank skips and which runs in inference mode.
        if self._epoch is None:
            self.on_validation_epoch_start(trainer, pl_module)
        collectors = self._finish()
        holdout.check_rows_unseen()
        if holdout.selecting:
            if 0 not in collectors:
                raise ValueError("The validation loader gave no rows to select a head on.")
            if shards := collectors[0].gather():
                self._keep(trainer, "validation", collectors[0].merge(shards))
        elif not collectors:
            raise ValueError("The calibration loader gave no rows.")
        else:
            gathered = [(collector, collector.gather()) for collector in collectors.values()]
            self._adopt(trainer, ranks.on_rank_zero(partial(self._fit, pl_module, gathered)))

    def _fit(self, model: LightningModule, gathered: list[tuple[Collector, Any]]) -> Fit:
        assert self._holdout is not None
        weights = self._holdout.last_weights or provenance.fingerprint(model)
        if self._holdout.weights not in ("", weights):
            raise RuntimeError(
                "The rows were scored with other weights than the model has now, so the head would "
                "not suit it. Take out the callback or hook that changes them during validation."
            )
        rows = join([each.merge(shards) for each, shards in gathered], len(self.group_names))
        fitted = fit(self._heads, rows, self._results.get("validation"))
        provenance.stamp(fitted.head, weights, self.group_names)
        return fitted

    def _adopt(self, trainer: Trainer, fitted: Fit) -> None:
        scalars = {self._reporter.tag("calibration/rows"): float(fitted.rows)}
        for kind, errors in fitted.errors.items():
            scalars |= self._reporter.scalars(stage_of("calibration", kind), errors, 0)
        self._reporter.log(trainer, scalars)
        self._reporter.text(trainer, "calibration/head", f"`{fitted.head!r}`")
        self._keep(trainer, "scalars", {key: trainer.callback_metrics[key] for key in scalars})
        self._keep(trainer, "head", fitted.head)
        self._keep(trainer, "selection", fitted.selection)
        if self._results.in_worker and trainer.ckpt_path:
            # The launcher's model must become the one that the head belongs to.
            self._keep(trainer, "loaded", trainer.lightning_module.state_dict())

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.predict:
            return
        if self.head is None:
            raise RuntimeError("predict=True needs a fitted head: call calibrate() first.")
        if sum(isinstance(c, CalibrationCallback) and c.predict for c in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("Only one CalibrationCallback of a Trainer can have predict=True.")
        provenance.check(self.head, whole_model(pl_module), self.group_names)
        self._calibrated_step = calibrate_predictions(pl_module, self.head, self._read)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._undo(trainer)

    def _undo(self, trainer: Trainer) -> None:
        if self._holdout is not None:
            self._holdout.unmute(trainer)
        if self._calibrated_step is not None:
            self._calibrated_step.remove()
            self._calibrated_step = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._trained_since = True
        last_fit[pl_module] = TrainingRows.of(
            trainer.train_dataloader, in_worker=self._results.in_worker
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if pl_module in last_fit:
            last_fit[pl_module].witnesses.add(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module in last_fit:
            last_fit[pl_module].witnesses.complete = True  # the next epoch would repeat them

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        """The head as tensors and primitives, unless training has moved on from its weights."""
        if self.head is None or self._trained_since:
            return {}
        return {"version": STATE_VERSION, "head": pack(self.head)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != STATE_VERSION:
            raise ValueError(
                f"The checkpoint's CalibrationCallback state has format version {version}, and "
                f"this torchmc reads version {STATE_VERSION}. Upgrade torchmc."
            )
        self._results.set("head", unpack(state_dict["head"], like=self._heads).cpu())
        self._trained_since = False

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take up a head for these groups that a callback with other arguments saved."""
        states = checkpoint.get("callbacks", {})
        claimed = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
        if self.state_key in states or any(head.is_fitted for head in self._heads):
            return
        found = {
            key: state
            for key, state in states.items()
            if str(key).startswith("CalibrationCallback[") and key not in claimed
            if "head" in state
            and provenance.group_names_in(metadata_of(state["head"])) in (None, self.group_names)
        }
        if len(found) > 1:
            raise ValueError(
                f"The checkpoint holds several heads for these groups, under {list(found)}. Build "
                "the callback with the name, or else the head, of the one that saved yours."
            )
        for state in found.values():
            self.load_state_dict(state)


def _candidates(head: Head | Sequence[Head] | None) -> list[Head]:
    if head is None:
        return []
    heads = list(head) if isinstance(head, Sequence) else [head]
    if not heads or not all(isinstance(each, Head) for each in heads):
        raise TypeError(
            f"head must be a head, such as GroupSplines(), or a list of heads; got {head!r}."
        )
    return heads
