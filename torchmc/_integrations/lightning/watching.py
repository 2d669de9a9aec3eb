"""The half of the callback that watches validation and test epochs and reports on them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from torchmc._audit.results import Audit
from torchmc._inputs.arguments import MAX_GROUPS
from torchmc._integrations.lightning import mlflow_keys, ranks
from torchmc._integrations.lightning.base import Callback
from torchmc._integrations.lightning.collecting import Collector, MetricCollector
from torchmc._integrations.lightning.epoch import Epoch
from torchmc._integrations.lightning.fitting import audit_rows
from torchmc._integrations.lightning.handover import Handover
from torchmc._integrations.lightning.holdout import Holdout
from torchmc._integrations.lightning.reading import Extract, Reader
from torchmc._integrations.lightning.reporting import Reporter, errors_of, stage_of
from torchmc._integrations.lightning.sharding import keep_wrapper, restore_wrapper, whole_model
from torchmc._ops.policy import working_device
from torchmc.heads import Head, provenance


class Watcher(Callback):
    """Logs group errors at validation, and audits at test."""

    def __init__(
        self,
        group_names: Sequence[str],
        extract: Extract | None,
        name: str | None,
        top: bool,
        settings: dict[str, Any],
    ) -> None:
        self.group_names = _checked(group_names)
        self.name = name
        self._audit_settings = {"group_names": self.group_names, **settings}
        self._top = top  # the head takes class logits, so even two classes are scored by top label
        self._read = Reader(extract, len(self.group_names))
        self._reporter = Reporter(self.group_names, name)
        self._results = Handover()
        self._holdout: Holdout | None = None
        self._epoch: Epoch | None = None
        self._reported = self._said_top_label = False

    @property
    def head(self) -> Head | None:
        """The fitted head, on the CPU. None until there is one."""
        return self._results.get("head")

    @property
    def audits(self) -> dict[str, Audit]:
        """Of the last test's first loader: ``"raw"`` and, with a head, ``"calibrated"``."""
        return self._results.get("audits") or {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._epoch, self._reported = None, False
        restore_wrapper(trainer)
        unnamed = [watcher for watcher in _watchers(trainer) if not watcher.name]
        if self in unnamed:
            place = unnamed.index(self)
            self._reporter = Reporter(self.group_names, f"calibration{place + 1}" if place else "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(set(ranks.share(sum(trainer.num_val_batches) == 0))) > 1:
            raise RuntimeError(
                "A rank's validation loader has length 0. During fit Lightning skips validation "
                "there, and the other ranks would wait for ever. Give every rank a batch."
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch = None
        if any(watcher._holdout is not None for watcher in _watchers(trainer)):
            return
        # The sanity check reports nothing, but shows a batch of the wrong form before training.
        if not trainer.sanity_checking or trainer.world_size == 1:
            self._start(trainer, trainer.val_dataloaders, MetricCollector, top=self._top)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(trainer, "audits", {})
        if self.head is not None:
            provenance.check(self.head, whole_model(pl_module), self.group_names)
            self._keep(trainer, "head", self.head)  # a worker may have it from a checkpoint
        self._start(trainer, trainer.test_dataloaders, Collector)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._epoch is not None:
            self._epoch.add(trainer, pl_module, batch, outputs, dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._holdout is None:
            self._report_validation(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_test(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._reported and trainer.world_size > 1:
            self._catch_up(trainer, pl_module, stage)
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        mlflow_keys.stop_renaming(trainer)
        keep_wrapper(trainer)

    def _catch_up(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning skips the epoch on a rank whose loader has length 0, where the others wait.
        if stage == "validate":
            self.on_validation_epoch_start(trainer, pl_module)
            self._report_validation(trainer)
        elif stage == "test":
            self.on_test_epoch_start(trainer, pl_module)
            self._report_test(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._epoch = None
        self._leave(trainer)

    def _start(self, trainer: Trainer, loaders: Any, kind: type[Collector], **options: Any) -> None:
        device = working_device(trainer.strategy.root_device)
        collector = partial(kind, num_groups=len(self.group_names), device=device, **options)
        self._epoch = Epoch(self._read, loaders, collector)

    def _finish(self) -> dict[int, Any]:
        epoch, self._epoch, self._reported = self._epoch, None, True
        collectors = {} if epoch is None else epoch.close()
        if not self._said_top_label and any(
            self._top or collector.many_classes for collector in collectors.values()
        ):
            self._said_top_label = True
            rank_zero_info(
                "CalibrationCallback reports top-label calibration: the confidence in the "
                "predicted class, against how often that class is right."
            )
        return collectors

    def _report_validation(self, trainer: Trainer) -> None:
        for loader, collector in self._finish().items():
            if not trainer.sanity_checking:
                scalars = self._reporter.scalars("val", collector.compute(), loader)
                self._reporter.log(trainer, scalars, loader)

    def _report_test(self, trainer: Trainer) -> None:
        for loader, collector in self._finish().items():
            audits = ranks.on_rank_zero(
                partial(self._audit, trainer, collector, collector.gather(), loader)
            )
            if loader == 0:
                self._keep(trainer, "audits", audits)
            for kind, audit in audits.items():
                scalars = self._reporter.scalars(stage_of("test", kind), errors_of(audit), loader)
                self._reporter.log(trainer, scalars, loader)

    def _audit(
        self, trainer: Trainer, collector: Collector, shards: list[Any], loader: int
    ) -> dict[str, Audit]:
        top = self._top if self.head is None else self.head.multiclass
        audits = audit_rows(collector.merge(shards), self.head, top, self._audit_settings)
        self._reporter.show(trainer, audits, loader)
        return audits

    def _keep(self, trainer: Trainer, name: str, value: Any) -> None:
        self._results.set(name, value, send=trainer.local_rank == 0)


def _watchers(trainer: Any) -> list[Watcher]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Watcher)]


def _checked(group_names: Sequence[str]) -> list[str]:
    if isinstance(group_names, str):
        raise TypeError(f"group_names must be a list of names, such as [{group_names!r}].")
    if len(group_names) > MAX_GROUPS:
        raise ValueError(f"group_names lists {len(group_names)} groups; the limit is {MAX_GROUPS}.")
    names = [str(name) for name in group_names]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"group_names must be distinct, but {repeated[0]!r} is repeated.")
    return names
