"""A scikit-learn classifier with a head, over the shared workflow."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.clusters import cluster_keys
from torchmc._inputs.tasks import BINARY, MULTICLASS
from torchmc._workflow import fitting
from torchmc._workflow.outputs import Outputs
from torchmc.extras import require
from torchmc.groups import Groups
from torchmc.groups.frames import is_table
from torchmc.groups.table import Table
from torchmc.heads import Head

if not TYPE_CHECKING:
    require("sklearn", "study")

from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, assert_all_finite, column_or_1d, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

_MOST_REPEATS = 5


class MulticalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Fits a head to an estimator's out-of-fold scores, and then the estimator to all rows.

    Args:
        estimator: A classifier; by default logistic regression. One in a ``FrozenEstimator`` is
            used as it is, and ``fit`` must then get rows that it has not seen.
        groups: Columns of X, by name or place, to split as :class:`~torchmc.Groups` does; or one.
        head: The default is ``GroupSplines``, or for many classes ``GroupSoftmax``. A
            ``FeatureCorrection`` reads X.
        cv: A number of stratified folds, or any of scikit-learn's splitters.

    Attributes:
        estimator_, head_: The fitted ones. The head has the fitted ``groups``.

    >>> import pandas as pd
    >>> people = pd.DataFrame({"age": np.arange(600) % 60, "rural": np.arange(600) % 7 == 0})
    >>> model = MulticalibratedClassifier(groups=["rural"]).fit(people, np.arange(600) % 11 < 4)
    >>> model.head_.groups.names, model.predict_proba(people).shape
    (['rural=False', 'rural=True'], (600, 2))
    """

    def __init__(
        self, estimator: Any = None, groups: Any = None, head: Head | None = None, cv: Any = 5
    ) -> None:
        self.estimator, self.groups, self.head, self.cv = estimator, groups, head, cv

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """
        Args:
            sample_weight: Whole numbers up to 5 repeat a row, as scikit-learn defines them. Any
                others are taken as torchmc's ``weight``, as from down-sampling or a survey.
            groups: As for scikit-learn's splitters: ids of rows that belong together, and so share
                a fold and a ``cluster``.
        """
        if y is None:
            raise ValueError(
                "MulticalibratedClassifier requires y to be passed, but the target y is None"
            )
        X, y, groups = indexable(X, column_or_1d(y, warn=True), groups)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        weight = None if sample_weight is None else np.array(sample_weight, float)
        if weight is not None and weight.shape != y.shape:
            raise ValueError(f"sample_weight must have shape {y.shape}, not {weight.shape}")
        estimator = self._fitted(X, y, weight)
        self.classes_ = classes = estimator.classes_
        if len(classes) < 2 or not np.isin(y, classes).all():
            raise ValueError(
                f"y must have more than one class, and only the estimator's: {classes}"
            )
        parts, scores = zip(*self._held_out(estimator, X, y, weight, groups), strict=True)
        row = np.concatenate(parts)
        is_repeated = len(np.unique(row)) < len(row)  # as under repeated folds
        cluster = (
            cluster_keys(groups)[row]
            if groups is not None
            else torch.tensor(row)
            if is_repeated
            else None
        )

        task = BINARY if len(classes) == 2 else MULTICLASS
        head = fitting.default_head(task) if self.head is None else fitting.adapted(self.head, task)
        definition = self._definition(X, weight) if head.uses_groups else None
        target = torch.tensor((y[row, None] == classes).argmax(1))
        rows = Outputs(
            torch.cat(scores), target, self._members(definition, X, len(y))[row], cluster=cluster
        )
        if weight is not None:
            are_repeats = weight.max() <= _MOST_REPEATS and not (weight % 1).any()
            rows = rows._replace(
                **{"count" if are_repeats else "weight": torch.tensor(weight[row])}
            )  # type: ignore[arg-type]
        if head.uses_features:
            rows = rows._replace(
                features=(Table(X) if is_table(X) else torch.tensor(np.asarray(X)))[row]
            )
        self.head_, self.estimator_ = fitting.fit([head], task, rows).head, estimator
        self.head_.groups = definition
        for name in "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)
            if hasattr(estimator, name):
                setattr(self, name, getattr(estimator, name))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(N, K)``, in the order of ``classes_``."""
        check_is_fitted(self, "head_")
        logits, head = self._logits(self.estimator_, X), self.head_
        probs = head(logits, self._members(head.groups, X, len(logits)), **head._given(X)).numpy()
        return np.stack([1 - probs, probs], 1) if probs.ndim == 1 else probs

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class by the calibrated probabilities."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _base(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def _fitted(self, X: Any, y: np.ndarray, weight: np.ndarray | None) -> Any:
        estimator = last = clone(self._base())
        if weight is None or isinstance(estimator, FrozenEstimator):
            return estimator.fit(X, y)
        key = ""
        while isinstance(last, Pipeline):
            key, last = f"{key}{last.steps[-1][0]}__", last.steps[-1][1]
        if not has_fit_parameter(last, "sample_weight"):
            return estimator.fit(X, y)  # the head then makes up for the weights
        return estimator.fit(X, y, **{f"{key}sample_weight": weight})

    def _held_out(
        self, fitted: Any, X: Any, y: np.ndarray, weight: np.ndarray | None, groups: Any
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Positions of rows, and their logits from an estimator that was not fitted to them."""
        if isinstance(fitted, FrozenEstimator):
            yield np.arange(len(y)), self._logits(fitted, X)
            return
        is_grouped = groups is not None and isinstance(self.cv, int)
        folds = (
            StratifiedGroupKFold(self.cv) if is_grouped else check_cv(self.cv, y, classifier=True)
        )
        ids = None if groups is None else cluster_keys(groups).numpy()
        for train, test in folds.split(X, y, ids):
            train, test = (np.arange(len(y))[part] for part in (train, test))
            if np.isin(*((test, train) if ids is None else (ids[test], ids[train]))).any():
                raise ValueError("cv puts a row, or one of fit's groups, on both sides of a split")
            part = self._fitted(
                _safe_indexing(X, train), y[train], None if weight is None else weight[train]
            )
            yield test, self._logits(part, _safe_indexing(X, test))

    def _logits(self, estimator: Any, X: Any) -> Tensor:
        """A class that the estimator never saw has no chance."""
        has_probs = hasattr(estimator, "predict_proba")
        scores = (estimator.predict_proba if has_probs else estimator.decision_function)(X)
        scores = torch.tensor(np.asarray(scores, float))
        if scores.ndim == 1:
            scores = torch.stack([torch.zeros_like(scores), scores], 1)
        logits = scores.new_full((len(scores), len(self.classes_)), -torch.inf)
        logits[:, (estimator.classes_[:, None] == self.classes_).argmax(1)] = (
            scores.log() if has_probs else scores
        )
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def _definition(self, X: Any, weight: np.ndarray | None) -> Groups | None:
        if isinstance(self.groups, Groups):
            definition = copy.deepcopy(self.groups)
        elif self.groups is None or not len(self.groups):
            return None
        else:
            names = [self.groups] if isinstance(self.groups, str) else self.groups
            header = list(Table(X)) if is_table(X) else None
            definition = Groups(
                [header[x] if header and not isinstance(x, str) else x for x in names]
            )
        if definition.is_fitted:
            return definition
        table = _columns(X, definition)
        return definition.fit(table if weight is None else table[np.flatnonzero(weight)])

    def _members(self, definition: Groups | None, X: Any, rows: int) -> Tensor:
        return (
            definition(_columns(X, definition))
            if definition
            else torch.zeros(rows, 0, dtype=torch.bool)
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = copy.deepcopy(get_tags(self._base()).input_tags)
        tags.input_tags.pairwise = False
        return tags


def _columns(X: Any, definition: Groups) -> Table:
    if is_table(X):
        return Table(X)
    if not all(name.lstrip("-").isdigit() for name in definition.columns):
        raise ValueError(
            f"X has no column names, so groups cannot read {definition.columns}; give their "
            'places, or call set_output(transform="pandas") on the pipeline'
        )
    X = X.tocsr() if hasattr(X, "tocsr") else np.asarray(X)
    columns = {name: X[:, [int(name)]] for name in definition.columns}
    return Table(
        {name: np.ravel(x.toarray() if hasattr(x, "toarray") else x) for name, x in columns.items()}
    )
