"""Train one base model and predict the rows it has not seen."""

import inspect
import pkgutil
import tempfile
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_modules.data.base import GroupedDataModule
from lightning_modules.models.classifier import (
    FROM_DATA,
    Classifier,
    default_device,
    keep_best_epoch,
)
from lightning_modules.quiet import quiet_lightning
from torchmc.extras import require

HELD_OUT = ("calibration", "validation", "test")
NETWORK = "network"
CONSTANT = "constant"
# The paper's scikit-learn models, with the settings that it never varies.
ESTIMATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "decision_tree": ("sklearn.tree.DecisionTreeClassifier", {}),
    "random_forest": ("sklearn.ensemble.RandomForestClassifier", {"n_estimators": 100}),
    "logistic_regression": ("sklearn.linear_model.LogisticRegression", {"max_iter": 5000}),
    "svm": ("sklearn.linear_model.SGDClassifier", {"loss": "hinge", "max_iter": 1000}),
    "naive_bayes": ("sklearn.naive_bayes.GaussianNB", {}),
}


def resolve(import_path: str) -> Any:
    try:
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{import_path!r} is not {NETWORK}, {', '.join(ESTIMATORS)} or something that can be "
            f"imported ({error})."
        ) from error


def check_settings(kind: str, names: list[str], data: GroupedDataModule) -> None:
    """Refuse a kind of model that does not suit ``data``, or a setting that it does not have."""
    if kind == NETWORK:
        known = {*inspect.signature(Classifier).parameters, "epochs", "batch_size"} - {*FROM_DATA}
    else:
        require("sklearn.pipeline", "study")
        if not data.is_table:
            raise ValueError(f"{kind} needs a table, which {type(data).__name__} is not.")
        parameters = inspect.signature(resolve(ESTIMATORS.get(kind, (kind,))[0])).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        known = set(names if takes_any else parameters)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{kind} has no setting {unknown[0]!r}; it has {', '.join(sorted(known))}."
        )


def predict_held_out(
    kind: str, settings: dict[str, Any], data: GroupedDataModule
) -> dict[str, Tensor]:
    """Train on the training rows; return float64 ``(n,)`` logits for each of the other splits."""
    logits = {name: torch.zeros(len(getattr(data.splits, name))).double() for name in HELD_OUT}
    splits = [name for name in HELD_OUT if len(logits[name])]
    if kind == CONSTANT:
        return logits
    if kind == NETWORK:
        return logits | _network_logits(dict(settings), data, splits)
    return logits | _estimator_logits(kind, settings, data, splits)


def _estimator_logits(
    kind: str, settings: dict[str, Any], data: GroupedDataModule, splits: list[str]
) -> dict[str, Tensor]:
    path, fixed = ESTIMATORS.get(kind, (kind, {}))
    estimator = resolve(path)(**fixed | settings)
    if getattr(estimator, "random_state", 0) is None:
        estimator.random_state = data.split_seed
    if kind == "svm":
        scaler = require("sklearn.preprocessing", "study").StandardScaler()
        estimator = require("sklearn.pipeline", "study").make_pipeline(scaler, estimator)

    def features(split: str) -> Any:
        return torch.as_tensor(data.inputs(getattr(data.splits, split))).double().numpy()

    def probabilities(split: str) -> Any:
        if hasattr(estimator, "predict_proba"):
            return estimator.predict_proba(features(split))[:, 1]
        return estimator.predict(features(split))

    estimator.fit(features("train"), data.target[data.splits.train].numpy())
    return {name: torch.tensor(probabilities(name), dtype=torch.float64).logit() for name in splits}


def _network_logits(
    settings: dict[str, Any], data: GroupedDataModule, splits: list[str]
) -> dict[str, Tensor]:
    epochs = settings.pop("epochs", 10)
    data.batch_size = settings.pop("batch_size", data.batch_size)
    torch.manual_seed(data.split_seed)
    model = Classifier(**settings, **{name: getattr(data, name) for name in FROM_DATA})
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        trainer = Trainer(
            max_epochs=epochs,
            accelerator=default_device(),
            devices=1,
            callbacks=keep_best_epoch(folder),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(model, data.loader("train"), data.loader("validation"))
        outputs: dict[str, Any] = {
            name: trainer.predict(model, data.loader(name), ckpt_path="best") for name in splits
        }
    return {name: torch.cat(batches).double().diff()[:, 0] for name, batches in outputs.items()}
