"""``transformers.Trainer``'s evaluation, mapped onto the workflow."""

import copy
import inspect
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from torchmc import heads
from torchmc._audit.auditing import check_settings
from torchmc._audit.comparing import Comparison, check_threshold
from torchmc._audit.significance import Settings
from torchmc._inputs.batch import IGNORED, Batch, labelled
from torchmc._inputs.clusters import cluster_keys
from torchmc._inputs.positions import is_dense, sampled
from torchmc._inputs.scoring import in_standard_form
from torchmc._inputs.tasks import BINARY, MULTILABEL, Task, TaskName, task_named, task_of
from torchmc._workflow import fitting, ranks
from torchmc._workflow.outputs import Outputs, join
from torchmc._workflow.scalars import scalars_of
from torchmc.groups import Groups
from torchmc.groups.table import Table
from torchmc.heads import Head, provenance

HEAD_FILE = "calibration.safetensors"
Trainer = Any  # transformers' own types its model and arguments as optional
_LABELS = "labels", "label"


def load(folder: str | os.PathLike[str]) -> Head:
    """The head that was saved beside a model's files."""
    return heads.load(Path(folder, HEAD_FILE))


class CalibrationCallback(transformers.TrainerCallback):
    """Adds each group's errors to every evaluation, fits a head on held-out rows, and audits both.

    Groups are read from the datasets' own columns, which the model need not take.

    Args:
        head: What :meth:`calibrate` fits a copy of. The default is the task's.
        groups: Unless they are fitted, a copy is settled on the first dataset that is evaluated.
        task: As in :func:`torchmc.audit`. A model whose ``problem_type`` says so is multilabel.
        weight, cluster: Names of columns.
        threshold, alpha, tolerance, simulations, seed: As in :func:`torchmc.compare`.

    Attributes:
        head: The fitted head, or None.
        groups: The callback's own copy.
    """

    def __init__(
        self,
        head: Head | None = None,
        *,
        groups: Groups | Sequence[str] | None = None,
        task: TaskName | None = None,
        weight: str | None = None,
        cluster: str | None = None,
        threshold: float | None = None,
        alpha: float = 0.05,
        tolerance: float | None = None,
        simulations: int = 1000,
        seed: int = 0,
    ) -> None:
        check_settings(alpha, tolerance, simulations)
        check_threshold(threshold)
        self.head = head if head is not None and head.is_fitted else None
        given = groups if isinstance(groups, Groups) else Groups(groups) if groups else None
        self.groups: Groups | None = copy.deepcopy((self.head and self.head.groups) or given)
        self._candidate, self._named, self._columns = head, task_named(task), (weight, cluster)
        self._threshold, self._settings = threshold, Settings(alpha, tolerance, simulations, seed)
        self._dataset: Any = None
        self._is_ours = False

    def on_init_end(self, *_: Any, **__: Any) -> None:
        # Callbacks are given neither the Trainer nor any logits, so it is looked for among callers.
        callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        if trainer := next(
            (each for each in callers if isinstance(each, transformers.Trainer)), None
        ):
            self.attach(trainer)

    on_train_begin = on_init_end

    def attach(self, trainer: Trainer) -> None:
        """Needed only to evaluate, before any training, after ``trainer.add_callback``."""
        attached = trainer.__dict__.setdefault("_torchmc_callbacks", [])
        if self in attached:
            return
        attached.append(self)
        for name, wrapper in {
            "get_eval_dataloader": self._loader,
            "get_test_dataloader": self._loader,
            "evaluation_loop": self._loop,
            "save_model": self._save_model,
        }.items():
            setattr(trainer, name, partial(wrapper, trainer, getattr(trainer, name)))

    def calibrate(self, trainer: Trainer, dataset: Any) -> Head:
        """Fit the head on rows that the model was not trained on. Call it in every process."""
        if dataset is trainer.train_dataset:
            raise ValueError("These are the rows that the model was trained on; hold some out.")
        rows, task = self._predicted(trainer, dataset)
        weights = provenance.fingerprint(trainer.model)

        def fit() -> Head:
            candidates = [fitting.adapted(self._candidate, task)] if self._candidate else []
            head = fitting.fit(candidates, task, rows).head.cpu()
            provenance.stamp(head, weights, self._names)
            head.groups = self.groups
            return head

        self.head = ranks.on_rank_zero(fit)
        return self.head

    def audit(self, trainer: Trainer, dataset: Any) -> Comparison:
        """The ``"raw"`` model and, with a head, the ``"calibrated"`` one, on yet other rows."""
        rows, task = self._predicted(trainer, dataset)
        if self.head is not None:
            provenance.check(self.head, trainer.model, self._names)
        labels = getattr(getattr(trainer.model, "config", None), "id2label", None) or {}
        outputs = [labels[n] for n in sorted(labels)] if task.output and labels else None
        how = self._threshold, self._settings, self._names, outputs
        return ranks.on_rank_zero(partial(fitting.comparison, rows, task, self.head, *how))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the head beside ``save_pretrained``'s files, as ``trainer.save_model`` does."""
        if self.head is None:
            raise RuntimeError("There is no head to save; call calibrate() first.")
        self.head.save(Path(folder, HEAD_FILE))

    @property
    def _names(self) -> list[str]:
        return self.groups.names if self.groups else []

    def _loader(self, trainer: Trainer, make: Any, *given: Any, **named: Any) -> Any:
        """Note the dataset, since the loader's own has lost the columns that the model ignores."""
        dataset = next(iter([*given, *named.values()]), None)
        by_name: Any = trainer.eval_dataset
        self._dataset = (
            by_name[dataset]
            if isinstance(dataset, str)
            else by_name
            if dataset is None
            else dataset
        )
        return make(*given, **named)

    def _loop(self, trainer: Trainer, loop: Any, *given: Any, **named: Any) -> Any:
        output = loop(*given, **named | {"prediction_loss_only": False})
        if output.label_ids is None or self._is_ours:
            return output
        rows, task = self._rows(trainer, self._dataset, output)
        is_current = self.head and not provenance.has_other_weights(self.head, trainer.model)
        for kind, errors in fitting.errors(rows, task, self.head if is_current else None).items():
            start = named.get("metric_key_prefix", "eval") + "_" + "calibrated/" * (kind != "raw")
            output.metrics.update(
                {start + x: y for x, y in scalars_of(errors, self._names).items()}
            )
        return output

    def _save_model(
        self, trainer: Trainer, save: Any, output_dir: Any = None, *rest: Any, **named: Any
    ) -> None:
        save(output_dir, *rest, **named)
        is_current = self.head and not provenance.has_other_weights(self.head, trainer.model)
        if is_current and trainer.args.should_save:
            self.save(output_dir or trainer.args.output_dir)

    def _predicted(self, trainer: Trainer, dataset: Any) -> tuple[Outputs, Task]:
        self.attach(trainer)
        self._is_ours = True
        try:
            output = trainer.predict(dataset)
        finally:
            self._is_ours = False
        if output.label_ids is None:
            raise ValueError("The dataset has no labels that the model takes.")
        return self._rows(trainer, dataset, output)

    def _rows(self, trainer: Trainer, dataset: Any, output: Any) -> tuple[Outputs, Task]:
        """Every process has all the predictions, in the dataset's order."""
        logits = (
            output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
        )
        if not isinstance(logits, np.ndarray) or logits.dtype.kind != "f":
            raise ValueError(
                "CalibrationCallback needs the logits, whole: leave out batch_eval_metrics, "
                "preprocess_logits_for_metrics and eval_do_concat_batches=False."
            )
        target, (weight, cluster) = output.label_ids, self._columns
        wanted = [*(self.groups.columns if self.groups else ()), *filter(None, self._columns)]
        table = _columns_of(dataset, wanted)
        if wanted:
            _check_order(table, target)
        if self.groups and not self.groups.is_fitted:
            self.groups.fit(table)
        problem = getattr(getattr(trainer.model, "config", None), "problem_type", None)
        named = self._named or (MULTILABEL if problem == "multi_label_classification" else None)
        if named is None and self._candidate and self._candidate.task is not BINARY:
            named = self._candidate.task
        batch = Batch(
            torch.tensor(logits).movedim(-1, 1) if logits.ndim > 2 else torch.tensor(logits),
            target,
            self.groups(table) if self.groups else None,
            table[weight] if weight else None,
            cluster=cluster_keys(table[cluster]) if cluster else None,
        )
        batch = in_standard_form(batch.as_tensors(), named, IGNORED)
        batch, key = (
            sampled(batch, self._settings.seed)
            if is_dense(batch.logits)
            else (labelled(batch), None)
        )
        return join([batch], len(self._names))._replace(key=key), task_of(batch.logits, named)


def _columns_of(dataset: Any, names: list[str]) -> Table:
    """With the labels, if it has them."""
    if not names:
        return Table({})
    if hasattr(dataset, "to_pandas") and hasattr(dataset, "column_names"):
        present = [name for name in dataset.column_names if name in (*names, *_LABELS)]
        return Table(dataset.select_columns(present).with_format("pandas")[:])
    rows = (dataset[n] for n in range(len(dataset))) if hasattr(dataset, "__len__") else dataset
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else value  # noqa: E731
    return Table(
        [{key: plain(row[key]) for key in (*names, *_LABELS) if key in row} for row in rows]
    )


def _check_order(table: Table, target: np.ndarray) -> None:
    own: Any = next((table[name].to_numpy() for name in _LABELS if name in table), None)
    is_comparable = own is not None and own.dtype != object and own.shape == target.shape
    if table.shape[0] != len(target) or (is_comparable and not np.allclose(own, target)):
        raise ValueError(
            "The Trainer's predictions are not in the dataset's order, so they cannot be matched "
            "to its groups. Do not group the batches by length when evaluating."
        )
