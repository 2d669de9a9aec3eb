"""The callback: Lightning's hooks, mapped onto the workflow."""

import copy
import hashlib
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import rank_zero_info

from torchmc._audit.auditing import check_settings
from torchmc._audit.comparing import Comparison, check_threshold
from torchmc._audit.presenting import Audit
from torchmc._audit.significance import Settings
from torchmc._inputs.arguments import MAX_GROUPS
from torchmc._inputs.batch import IGNORED
from torchmc._inputs.tasks import BINARY, Task, TaskName, task_named, task_of
from torchmc._integrations.lightning import checkpoints, mlflow_keys, sharding
from torchmc._integrations.lightning.base import Callback, flattened
from torchmc._integrations.lightning.holdout import Holdout, Phase, is_datamodule
from torchmc._integrations.lightning.overriding import Override
from torchmc._integrations.lightning.predicting import calibrate_predictions
from torchmc._integrations.lightning.reading import Extract, Reader
from torchmc._integrations.lightning.reporting import Reporter, stage_of
from torchmc._ops.policy import working_device
from torchmc._workflow import fitting, ranks
from torchmc._workflow.collecting import Collector, Epoch, MetricCollector, Reading, SettlingEpoch
from torchmc._workflow.leaks.training_rows import TrainingRows, last_fit
from torchmc._workflow.outputs import Outputs, join
from torchmc._workflow.relay import Relay
from torchmc._workflow.scalars import errors_of
from torchmc.groups import Groups
from torchmc.heads import FeatureCorrection, Head, provenance
from torchmc.heads.tapping import FEATURES_FROM, Tap


@dataclass
class _Results:
    """What one call of the Trainer leaves for later ones, which may run in another process."""

    head: Head | None = None
    trained_since: bool = False  # the head was fitted
    selection: Any = None
    audits: dict[str, Audit] = field(default_factory=dict)
    comparison: Comparison | None = None
    groups: Groups | None = None
    trained: tuple[str, TrainingRows] | None = None  # a worker's weights, and what made them
    # Only until `calibrate` returns:
    validation: Outputs | None = None
    scalars: dict[str, Any] = field(default_factory=dict)
    loaded: dict[str, Any] | None = None  # the weights of `ckpt_path`, from a worker


class CalibrationCallback(Callback):
    """Logs each group's calibration error, fits a head on held-out rows, and audits both at test.

    The model is read, never changed. If its step returns ``{"logits", "target", "groups"}`` (and
    perhaps ``"weight"``), those are used; otherwise it runs again on a batch ``(x, y, groups)``.
    ``"count"``, ``"cluster"`` and ``"features"`` may be keys of the batch or of that result.
    ``logits`` are ``(N,)``, ``(N, K)`` or dense, ``(N, K, d1, ...)``, and ``groups`` is ``(N, G)``
    membership or ``(N,)`` integer ids.

    Args:
        head: What :meth:`calibrate` fits a copy of, or a list to select from on validation rows.
            The default is the task's. A head that is fitted already is used as it is until then.
        group_names: One name for each of the G groups.
        groups: Or else :class:`~torchmc.Groups`, which read the keys of a dict batch. Unless they
            are fitted, a copy is settled on the first pass over any rows.
        features: The submodule whose output the head reads. The default head is then
            ``FeatureCorrection()``.
        task: As in :func:`torchmc.audit`. The default is the head's, or else by the logits' shape.
        output_names: One name for each class or label.
        ignore_index: A label that is left out, as -100 always is.
        extract: ``(module, batch, outputs) -> (logits, target, groups[, weight])``, for other
            batches.
        name: Goes in front of every tag, to tell several callbacks apart.
        predict: Whether ``trainer.predict`` returns calibrated probabilities.
        threshold: The test's report also compares the decisions at this probability.
        verbose: Whether ``trainer.test`` ends by printing the verdict.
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
        group_names: Sequence[str] = (),
        groups: Groups | None = None,
        features: str | None = None,
        task: TaskName | None = None,
        output_names: Sequence[str] | None = None,
        ignore_index: int = IGNORED,
        extract: Extract | None = None,
        name: str | None = None,
        predict: bool = False,
        threshold: float | None = None,
        verbose: bool = True,
        alpha: float = 0.05,
        tolerance: float | None = None,
        simulations: int = 1000,
        seed: int = 0,
    ) -> None:
        check_settings(alpha, tolerance, simulations)
        check_threshold(threshold)
        if groups is not None and (len(group_names) or not isinstance(groups, Groups)):
            raise TypeError("groups is a torchmc.Groups, which takes the place of group_names.")
        self._names, self.name, self.predict = _checked(group_names), name, predict
        self.threshold, self.verbose = threshold, verbose
        self.output_names, self.ignore_index = output_names, ignore_index
        self._settings = Settings(alpha, tolerance, simulations, seed)
        self._named_task = named = task_named(task)
        candidates = _candidates(head, features)
        self._heads = [fitting.adapted(each, named or each.task) for each in candidates]
        self.features = features
        is_ready = len(self._heads) == 1 and self._heads[0].is_fitted
        head = self._heads[0] if is_ready else None
        named_by = groups.columns if groups else self._names
        if head and head.groups and groups and not groups.is_fitted:
            groups = head.groups
        self._relay = Relay(_Results(head, groups=copy.deepcopy(groups)))
        self._read, self._prefix = Reader(extract, len(self.group_names)), name
        self._reporter = Reporter(self.group_names, name)
        identity = hashlib.sha256(repr((self._heads, named_by)).encode()).hexdigest()
        self._state_key = checkpoints.KEY.format(name or identity[:8])
        self._holdout: Holdout | None = None
        self._epoch: Epoch | None = None
        self._calibrated_step: Override | None = None
        self._reported = self._noted_task = False

    @property
    def _results(self) -> _Results:
        return self._relay.latest()

    @property
    def _phase(self) -> Phase:
        return Phase.WATCHING if self._holdout is None else self._holdout.phase

    @property
    def _task(self) -> Task | None:
        """None if the logits' shape is to decide, as it does for a binary head."""
        head = self.head or next(iter(self._heads), None)
        return self._named_task or (head.task if head and head.task is not BINARY else None)

    @property
    def head(self) -> Head | None:
        """The fitted head, on the CPU. None until there is one."""
        return self._results.head

    @property
    def groups(self) -> Groups | None:
        """The callback's own copy of those that it was given."""
        return self._results.groups

    @property
    def group_names(self) -> list[str]:
        """Empty while ``groups`` are not settled."""
        return self.groups.names if self.groups and self.groups.is_fitted else self._names

    @property
    def comparison(self) -> Comparison | None:
        """The :attr:`audits`, with a validator's figures and the report."""
        return self._results.comparison

    @property
    def audits(self) -> dict[str, Audit]:
        """Of the last test's first loader: ``"raw"`` and, with a head, ``"calibrated"``."""
        return self._results.audits

    @property
    def selection(self) -> Any:
        """After selecting from a list, a data frame of each head's validation scores."""
        return self._results.selection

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
        sources = {Phase.CALIBRATING: dataloader}
        if len(self._heads) > 1:
            if (validation is None or validation is dataloader) and not is_datamodule(dataloader):
                raise ValueError(
                    "Selecting from a list of heads needs rows that they were not fitted on: "
                    "pass validation=your_validation_loader, never the test loader."
                )
            sources = {Phase.SELECTING: dataloader if validation is None else validation, **sources}
        trained = self._training_rows(model)
        try:
            for phase, source in sources.items():
                self._holdout = Holdout(phase, trained)
                self._holdout.run(trainer, model, source, ckpt_path, self)
                self._relay.latest()  # forked workers know only what the launcher has in memory
        finally:
            self._holdout = self._results.validation = None
            self._read_features(model, [])
        results = self._results
        if results.loaded is not None:  # the model must become the one that the head belongs to
            trainer.lightning_module.load_state_dict(results.loaded, strict=False)
        trainer.callback_metrics.update(results.scalars)
        results.loaded, results.scalars = None, {}
        assert results.head is not None
        return results.head

    def _training_rows(self, model: LightningModule) -> TrainingRows:
        module = getattr(model, "_orig_mod", model)  # hooks see what `torch.compile` wraps
        # A fit in other processes left its weights in the model, and they tell which model it was.
        if (trained := self._results.trained) and trained[0] == provenance.fingerprint(module):
            last_fit[module], self._results.trained = trained[1], None
        return last_fit.get(module, TrainingRows())

    # Every stage

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._epoch, self._reported = None, False
        sharding.restore_wrapper(trainer)
        if self in (unnamed := [each for each in _of(trainer) if not each.name]):
            place = unnamed.index(self)
            self._prefix = f"calibration{place + 1}" if place else ""
        self._take_up_groups()
        if _of(trainer)[0] is self and all(each._holdout is None for each in _of(trainer)):
            self._reporter.lay_out(trainer)

    def _take_up_groups(self) -> None:
        self._read.groups, self._read.num_groups = self.groups, len(self.group_names)
        self._reporter = Reporter(self.group_names, self._prefix)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo(trainer)
        # Lightning skips the epoch on a rank whose loader has length 0, where the others wait.
        is_behind = not self._reported and trainer.world_size > 1
        if self._holdout is not None:
            self._end_holdout(trainer, pl_module, self._holdout)
        elif is_behind and stage == "validate":
            self.on_validation_epoch_start(trainer, pl_module)
            self._report_validation(trainer, None)
        elif is_behind and stage == "test":
            self.on_test_epoch_start(trainer, pl_module)
            self._report_test(trainer, None)
        self._leave(trainer)
        if stage == "test" and self.verbose and trainer.is_global_zero:
            for kind, audit in self.audits.items():
                title = " ".join(filter(None, [self._prefix, kind])).capitalize()
                print(textwrap.fill(f"{title} probabilities. {audit.summary}", 100), end="\n\n")
            if self.comparison and self.head and self.threshold is not None:
                print(textwrap.fill(self.comparison.summary, 100))
        if stage == "fit" and self._relay.in_worker and pl_module in last_fit:
            self._results.trained = provenance.fingerprint(pl_module), last_fit[pl_module]
        if trainer.local_rank == 0:
            self._relay.send()
        ranks.let_exchanges_end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._epoch = None
        self._leave(trainer)
        self._undo(trainer)

    def _undo(self, trainer: Trainer) -> None:
        if self._holdout is not None:
            self._holdout.unmute(trainer)
        if self._calibrated_step is not None:
            self._calibrated_step.remove()
            self._calibrated_step = None

    def _read_features(self, module: LightningModule, heads: Sequence[Head | None]) -> None:
        """From now on, if one of these heads needs them."""
        read, readers = self._read, [head for head in heads if head and head.uses_features]
        if read.tap is not None:
            read.tap.close()
        read.has_features = any(head and head.uses_features for head in (self.head, *self._heads))
        read.wants_features, read.tap = bool(readers), None
        if readers and (name := self._tapped(readers)):
            read.tap = Tap(module, name)

    def _tapped(self, heads: Sequence[Head]) -> str | None:
        stored = (head.metadata.get(FEATURES_FROM) for head in heads)
        return self.features or next(filter(None, stored), None)

    def _leave(self, trainer: Trainer) -> None:
        self._read_features(trainer.lightning_module, [])
        mlflow_keys.stop_renaming(trainer)
        sharding.keep_wrapper(trainer)

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(set(ranks.share(sum(trainer.num_val_batches) == 0))) > 1:
            raise RuntimeError(
                "A rank's validation loader has length 0. During fit Lightning skips validation "
                "there, and the other ranks would wait for ever. Give every rank a batch."
            )
        self._results.trained_since = True
        loaders = flattened(trainer.train_dataloader)
        last_fit[pl_module] = TrainingRows.of(loaders, in_worker=self._relay.in_worker)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if pl_module in last_fit:
            last_fit[pl_module].witnesses.add(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module in last_fit:
            last_fit[pl_module].witnesses.complete = True  # the next epoch would repeat them

    # Collecting rows, at validation and at test

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._holdout is not None:
            self._holdout.mute(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch = None
        self._read_features(pl_module, self._heads if self._holdout else [])
        if self._holdout is not None:
            self._holdout.check_complete(trainer)
            self._holdout.check_unseen(trainer)
            self._start(trainer, trainer.val_dataloaders, Collector)
        # The sanity check reports nothing, but shows a batch of the wrong form before training.
        elif all(each._phase is Phase.WATCHING for each in _of(trainer)) and (
            not trainer.sanity_checking or trainer.world_size == 1
        ):
            self._start(trainer, trainer.val_dataloaders, MetricCollector)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._results.audits, self._results.comparison = {}, None
        if self.head is not None:
            provenance.check(self.head, sharding.whole_model(pl_module), self.group_names)
        self._read_features(pl_module, [self.head])
        self._start(trainer, trainer.test_dataloaders, Collector)

    def _start(self, trainer: Trainer, loaders: Any, kind: type[Collector]) -> None:
        device = working_device(trainer.strategy.root_device)

        def collectors() -> list[Collector]:
            self._take_up_groups()
            groups, seed = len(self.group_names), self._settings.seed
            reading = Reading(groups, device, self._task, self.ignore_index, seed)
            return [kind(each, n, reading) for n, each in enumerate(flattened(loaders))]

        if self.groups is None or self.groups.is_fitted:
            self._epoch = Epoch(collectors())
        elif not trainer.sanity_checking:  # whose few rows would settle too little
            self._epoch = SettlingEpoch(self.groups, collectors)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *place: int, **named: int
    ) -> None:
        if self._holdout is not None:
            self._holdout.note_batch(trainer, pl_module, batch)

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
            # Even after an error, since the ranks of a sharded model must all run it together.
            with self._epoch.holding_errors():
                rows = sharding.as_in_a_step(
                    trainer, partial(self._read, pl_module, batch, outputs)
                )
                if not sharding.repeats_another_rank(trainer):
                    self._epoch.add(dataloader_idx, rows)

    on_test_batch_end = on_validation_batch_end

    def _finish(self) -> dict[int, Any]:
        epoch, self._epoch, self._reported = self._epoch, None, True
        collectors = {} if epoch is None else epoch.close()
        for collector in collectors.values():
            if collector.task and collector.task.note and not self._noted_task:
                self._noted_task = True
                rank_zero_info(f"CalibrationCallback: {collector.task.note}")
        return collectors

    # Reporting

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._phase is Phase.WATCHING:
            self._report_validation(trainer, _for_results(trainer, trainer.val_dataloaders))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_test(trainer, _for_results(trainer, trainer.test_dataloaders))

    def _report_validation(self, trainer: Trainer, through: LightningModule | None) -> None:
        for loader, collector in self._finish().items():
            if not trainer.sanity_checking:
                scalars = self._reporter.scalars("val", collector.compute(), loader)
                self._reporter.log(trainer, scalars, loader, through)

    def _report_test(self, trainer: Trainer, through: LightningModule | None) -> None:
        def judge(
            collector: Collector, shards: list[Outputs], loader: int
        ) -> tuple[Comparison, Any]:
            rows = collector.merge(shards)
            task, names = task_of(rows.logits, self._task), (self.group_names, self.output_names)
            result = fitting.comparison(
                rows, task, self.head, self.threshold, self._settings, *names
            )
            self._reporter.show(trainer, result.audits, loader)
            self._reporter.write_page(trainer, result, loader)
            return result, errors_of(result)

        for loader, collector in self._finish().items():
            result, errors = ranks.on_rank_zero(
                partial(judge, collector, collector.gather(), loader)
            )
            if loader == 0:
                self._results.audits, self._results.comparison = result.audits, result
            for kind, own in errors.items():
                scalars = self._reporter.scalars(stage_of("test", kind), own, loader)
                self._reporter.log(trainer, scalars, loader, through)

    # Calibrating

    def _end_holdout(self, trainer: Trainer, pl_module: LightningModule, holdout: Holdout) -> None:
        # Not at the epoch's end, which an idle rank skips and which runs in inference mode.
        if self._epoch is None:
            self.on_validation_epoch_start(trainer, pl_module)
        collectors, results = self._finish(), self._results
        holdout.check_rows_unseen()
        if holdout.phase is Phase.SELECTING:
            if 0 not in collectors:
                raise ValueError("The validation loader gave no rows to select a head on.")
            if shards := collectors[0].gather():
                results.validation = collectors[0].merge(shards)
            return
        if not collectors:
            raise ValueError("The calibration loader gave no rows.")
        gathered = [(collector, collector.gather()) for collector in collectors.values()]

        def fit() -> tuple[Head, Any, dict[str, float]]:
            weights = holdout.steady_weights(pl_module)
            rows = join([each.merge(shards) for each, shards in gathered], len(self.group_names))
            task = task_of(rows.logits, self._task)
            # A head that reads features has no form of its own for many classes.
            heads = [fitting.adapted(x, task) if x.uses_features else x for x in self._heads]
            head, selection = fitting.fit(heads, task, rows, results.validation)
            if head.uses_features and (name := self._tapped(self._heads)):
                head.metadata[FEATURES_FROM] = name
            provenance.stamp(head, weights, self.group_names)
            head.groups = self.groups or head.groups
            scalars = {self._reporter.tag("calibration/rows"): float(rows.observations())}
            for kind, errors in fitting.errors(rows, task, head).items():
                scalars |= self._reporter.scalars(stage_of("calibration", kind), errors, 0)
            return head.cpu(), selection, scalars

        results.head, results.selection, scalars = ranks.on_rank_zero(fit)
        results.trained_since, results.validation = False, None
        self._reporter.log(trainer, scalars)
        self._reporter.text(trainer, "calibration/head", f"`{results.head!r}`")
        results.scalars = {tag: trainer.callback_metrics[tag] for tag in scalars}
        if self._relay.in_worker and trainer.ckpt_path:
            results.loaded = trainer.lightning_module.state_dict()

    # Predicting

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.predict:
            return
        if self.head is None:
            raise RuntimeError("predict=True needs a fitted head: call calibrate() first.")
        if sum(each.predict for each in _of(trainer)) > 1:
            raise ValueError("Only one CalibrationCallback of a Trainer can have predict=True.")
        provenance.check(self.head, sharding.whole_model(pl_module), self.group_names)
        self._read_features(pl_module, [self.head])
        self._take_up_groups()
        self._calibrated_step = calibrate_predictions(pl_module, self.head, self._read, self._task)

    # Checkpoints

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        """The head as tensors and primitives, unless training has moved on from its weights."""
        if self.head is None or self._results.trained_since:
            return {}
        return checkpoints.as_state(self.head)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._results.head = checkpoints.from_state(state_dict, like=self._heads)
        self._results.trained_since = False
        if self.groups and self._results.head.groups:
            self._results.groups = self._results.head.groups

    def on_load_checkpoint(
        self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take up a head for these groups that a callback with other arguments saved."""
        states = checkpoint.get("callbacks", {})
        if self.state_key not in states and not any(head.is_fitted for head in self._heads):
            claimed = {callback.state_key for callback in trainer.callbacks}
            if state := checkpoints.unclaimed_state(states, claimed, self.group_names):
                self.load_state_dict(state)


def _of(trainer: Any) -> list[CalibrationCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, CalibrationCallback)]


def _for_results(trainer: Trainer, loaders: Any) -> LightningModule | None:
    """The module to log through, unless Lightning would put that in several loaders' results."""
    is_safe = trainer.state.fn == "fit" or len(flattened(loaders)) == 1
    return trainer.lightning_module if is_safe else None


def _checked(group_names: Sequence[str]) -> list[str]:
    if isinstance(group_names, str):
        raise TypeError(f"group_names must be a list of names, such as [{group_names!r}].")
    if len(group_names) > MAX_GROUPS:
        raise ValueError(f"group_names lists {len(group_names)} groups; the limit is {MAX_GROUPS}.")
    names = [str(name) for name in group_names]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"group_names must be distinct, but {repeated[0]!r} is repeated.")
    return names


def _candidates(head: Head | Sequence[Head] | None, features: str | None) -> list[Head]:
    if head is None:
        return [FeatureCorrection()] if features else []
    heads = list(head) if isinstance(head, Sequence) else [head]
    if not heads or not all(isinstance(each, Head) for each in heads):
        raise TypeError(
            f"head must be a head, such as GroupSplines(), or a list of heads; got {head!r}."
        )
    if features and not any(each.uses_features for each in heads):
        raise ValueError(f"{heads[0]!r} reads no features; FeatureCorrection() does.")
    return heads
