"""Whole vectors of class probabilities, against structured matrix scaling (SMS).

    TORCHMC_DATA=... python -m benchmarks.multiclass [tuning] [unseen]

Base models and SMS's predictions are cached in the user's cache folder, but no timing is.
"""

import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import torchmc
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.problems import ColoradoIncome, cached
from lightning_modules import data

# Each problem's table, its many-valued target, and the columns that define its groups.
TABLES = {
    "ACS relationship": (ColoradoIncome, "RELP", ["SEX", "AGEP", "MAR"]),
    "ACS employer": (ColoradoIncome, "COW", ["SEX", "AGEP", "RAC1P"]),
    "Bank month": (data.BankMarketing, "month", ["housing", "education", "age"]),
    "Credit arrears": (data.CreditDefault, "PAY_0", ["SEX", "EDUCATION", "AGE"]),
    "HMDA purchaser": (
        partial(data.HMDA, state="NV"),
        "purchaser_type",
        ["applicant_sex", "applicant_ethnicity", "applicant_race_1"],
    ),
    "Bank job": (data.BankMarketing, "job", ["marital", "education", "age"]),
}
PROBLEMS = {"tuning": list(TABLES)[:5], "unseen": ["Bank job", "Digits"]}
MODELS = {
    "logistic": partial(LogisticRegression, max_iter=300),
    "naive Bayes": GaussianNB,
    "forest": partial(RandomForestClassifier, random_state=0),
    "boosting": partial(HistGradientBoostingClassifier, max_iter=60, l2_regularization=1),
    "network": partial(MLPClassifier, (100,), max_iter=60, random_state=0),
}
SIZES = 500, 4000, 50_000


class Scored(NamedTuple):
    """Rows that a base model did not train on. It saw none of the groups' columns."""

    logits: Tensor
    target: Tensor
    groups: Tensor
    truth: Tensor  # what the labels were drawn from, if they were

    def take(self, rows: slice) -> "Scored":
        return Scored(*(column[rows] for column in self))


@cached
def columns(problem: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shuffled features, class numbers and groups."""
    if problem == "Digits":
        module = data.QMNIST()
        pixels = module.inputs(np.arange(len(module.frame)))[:, 0].flatten(1).numpy()
        found = pixels, module.target.numpy(), module.membership.numpy()
    else:
        kind, target, grouped = TABLES[problem]
        module = kind()
        frame = module.frame.drop(columns=["ID", "position"], errors="ignore")
        if target not in frame:  # HMDA keeps its loans' columns in a file of their own
            loans = module.read_part("features").iloc[module.frame["position"]].fillna(-1)
            frame = loans.loc[:, loans.nunique() > 1].set_index(frame.index).join(frame[grouped])
        features = pd.get_dummies(frame.drop(columns=[target, *grouped])).astype(float)
        groups = torchmc.Groups(grouped, min_size=0.01).fit(frame)(frame).numpy()
        classes = np.unique(frame[target], return_inverse=True)[1]
        found = StandardScaler().fit_transform(features), classes, groups
    order = np.random.default_rng(0).permutation(len(found[1]))
    return tuple(column[order] for column in found)


def convolutional_probs(pixels: np.ndarray, target: np.ndarray, train: int) -> np.ndarray:
    torch.manual_seed(0)
    images, labels = torch.tensor(pixels).view(-1, 1, 32, 32), torch.tensor(target)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(800, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for _, batch in product(range(10), torch.arange(train).split(50)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    return network(images[train:]).detach().double().softmax(1).numpy()


def fitted_probs(model: str, features: np.ndarray, target: np.ndarray, train: int) -> np.ndarray:
    """For the rows after the first ``train``; a class that is not among those gets 0."""
    if model == "network" and features.shape[1] == 32 * 32:
        return convolutional_probs(features, target, train)
    with warnings.catch_warnings(action="ignore"):
        estimator = MODELS[model]().fit(features[:train], target[:train])
    probs = np.zeros((len(target) - train, target.max() + 1))
    probs[:, estimator.classes_] = estimator.predict_proba(features[train:])
    return probs


@cached
def known_truth(problem: str) -> np.ndarray:
    """A smooth network's fit to the real labels, from the features and the groups."""
    features, target, groups = columns(problem)
    both = np.c_[features, groups]
    with warnings.catch_warnings(action="ignore"):
        network = MLPClassifier((64,), alpha=0.03, max_iter=20, random_state=0)
        return network.fit(both, target).predict_proba(both).astype(float)


@cached
def scored(problem: str, model: str, redrawn: bool) -> Scored:
    features, target, groups = columns(problem)
    truth, train = torch.tensor(known_truth(problem)), min(len(target) // 5, 8000)
    if redrawn:
        target = torch.multinomial(truth, 1, generator=torch.manual_seed(0))[:, 0].numpy()
    probs = np.zeros((len(target) - train, truth.shape[1]))
    probs[:, : target.max() + 1] = fitted_probs(model, features, target, train)
    rest = torch.tensor(target[train:]), torch.tensor(groups[train:]), truth[train:]
    return Scored(torch.tensor(probs / probs.sum(1, keepdims=True)).log(), *rest)


def splits(problems: list[str], redrawn: bool) -> Iterator[tuple[dict, Scored, Scored]]:
    """Calibration rows of each size that a problem has enough for, and the same test rows."""
    for problem, model in product(problems, MODELS):
        rows = scored(problem, model, redrawn)
        tested = min(len(rows.target) // 2, 20_000)
        for size in (size for size in SIZES if size <= len(rows.target) - tested):
            about = {"problem": problem, "model": model, "rows": size}
            yield about, rows.take(slice(tested, tested + size)), rows.take(slice(tested))


def fit_sms(probs: np.ndarray, target: np.ndarray) -> object:
    from probmetrics.calibrators import get_calibrator

    return get_calibrator("sms").fit(probs, target)


@cached
def sms(probs: np.ndarray, target: np.ndarray, new: np.ndarray) -> np.ndarray:
    return fit_sms(probs, target).predict_proba(new)


def predictions(fit: Scored, test: Scored) -> dict[str, Tensor]:
    probs = (rows.logits.exp().numpy() for rows in (fit, test))
    return {
        "Temperature": torchmc.MulticlassTemperatureScaling().fit(*fit[:2])(test.logits),
        "SMS": torch.tensor(sms(next(probs), fit.target.numpy(), next(probs))).double(),
        "Ours": torchmc.GroupSoftmax().fit(*fit[:2])(test.logits),
        "Ours, with groups": torchmc.GroupSoftmax().fit(*fit[:3])(test.logits, test.groups),
    }


def log_loss(probs: Tensor, test: Scored) -> float:
    return nn.functional.nll_loss(probs.clamp(min=1e-7).log(), test.target).item()


def worst_error(probs: Tensor, test: Scored) -> float:
    """The largest smECE of a class in a group, against the truth."""
    pairs = zip(probs.clamp(0, 1).T, test.truth.T, strict=True)
    return max(torchmc.functional.smooth_ece(*pair, test.groups).max().item() for pair in pairs)


def results(problems: list[str], redrawn: bool) -> pd.DataFrame:
    measure = worst_error if redrawn else log_loss
    return pd.DataFrame(
        about | {name: measure(probs, test) for name, probs in predictions(fit, test).items()}
        for about, fit, test in splits(problems, redrawn)
    ).set_index(["problem", "model", "rows"])


def show(title: str, table: pd.DataFrame) -> None:
    print_heading(title, *table, "Ours beats SMS", "With groups")
    for level in ("problem", "rows"):
        for name, part in table.groupby(level, sort=False):
            wins = (f"{(part[ours] < part.SMS).sum()} of {len(part)}" for ours in table.columns[2:])
            print_row(name, *(f"{mean:.4f}" for mean in part.mean()), *wins)
    print()


def timings() -> None:
    print_heading("Fit", "Rows", "SMS", "Ours", "Speed-up", "Ours, with groups")
    for about, fit, _ in splits(["ACS relationship", "HMDA purchaser"], redrawn=False):
        if about["model"] == "network":
            jobs = (
                partial(fit_sms, fit.logits.exp().numpy(), fit.target.numpy()),
                partial(torchmc.GroupSoftmax().fit, *fit[:2]),
                partial(torchmc.GroupSoftmax().fit, *fit[:3]),
            )
            theirs, ours, grouped = (min(seconds(job) for _ in range(3)) for job in jobs)
            times = duration(theirs), duration(ours), f"{theirs / ours:.1f}x", duration(grouped)
            print_row(about["problem"], f"{about['rows']:,}", *times)


def seconds(job: partial) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main(*chosen: str) -> None:
    for name in chosen or PROBLEMS:
        losses = results(PROBLEMS[name], redrawn=False)
        show(f"Log loss, {name}", losses)
        worst = losses.iloc[:, 2:].sub(losses.Temperature, axis=0).max()
        print("Most above temperature scaling:", worst.round(4).to_dict(), "\n")
        show(f"Worst error, {name}", results(PROBLEMS[name], redrawn=True))
    timings()


if __name__ == "__main__":
    main(*sys.argv[1:])
