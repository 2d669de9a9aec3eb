"""Calibration problems whose true probabilities are known."""

import warnings
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import platformdirs
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from lightning_modules import data
from lightning_modules.data.sources import data_folder

TUNING_TABLES = ("acs_income", "bank_marketing", "credit_default")
UNSEEN_TABLES = ("hmda", "meps")
MODELS = ("logistic_regression", "naive_bayes", "random_forest", "mlp", "svm")

cached = joblib.Memory(platformdirs.user_cache_path("torchmc") / "benchmarks", verbose=0).cache


class Split(NamedTuple):
    logits: Tensor
    target: Tensor
    groups: Tensor
    truth: Tensor
    features: pd.DataFrame

    def take(self, rows: np.ndarray) -> "Split":
        return Split(*(column[rows] for column in self[:4]), self.features.iloc[rows])


class Problem(NamedTuple):
    calibration: Split
    validation: Split
    test: Split


class ColoradoIncome(data.ACSIncome):
    """The ACS Income task for Colorado, as folktables exports it."""

    def read(self) -> pd.DataFrame:
        folder = data_folder(self.name)
        labels = pd.read_csv(folder / "acsincome_co_labels.csv.gz")["PINCP"]
        return pd.read_csv(folder / "acsincome_co_features.csv.gz").assign(label=labels)


class MEPSTestFile(data.MEPS):
    def read(self) -> pd.DataFrame:
        labels = self.read_file("mepsdata_test_labels.txt")["UTILIZATION"]
        return self.read_file("meps_test_processed.csv").copy().assign(label=labels)


@cached
def real_table(name: str) -> Split:
    """A table's rows, with a boosted-tree fit to its labels as the truth, and no scores yet."""
    module = {
        "acs_income": ColoradoIncome,
        "bank_marketing": data.BankMarketing,
        "credit_default": data.CreditDefault,
        "hmda": lambda: data.HMDA(state="NV"),
        "meps": MEPSTestFile,
    }[name]()
    features, target = pd.DataFrame(module.features.numpy()).add_prefix("x"), module.target.double()
    flexible = HistGradientBoostingClassifier(
        learning_rate=0.05, max_iter=300, early_stopping=True, random_state=0
    )
    truth = torch.tensor(flexible.fit(features, target).predict_proba(features)[:, 1])
    return Split(torch.zeros_like(truth), target, module.membership, truth, features)


def _base_probs(model: str, train: Split, features: pd.DataFrame, seed: int) -> np.ndarray:
    estimator = {
        "logistic_regression": LogisticRegression(max_iter=1000),
        "naive_bayes": GaussianNB(),
        "random_forest": RandomForestClassifier(min_samples_split=10, random_state=seed),
        "mlp": MLPClassifier((100,), early_stopping=True, random_state=seed),
        "svm": SGDClassifier(alpha=1e-3, random_state=seed),
    }[model]
    if model in ("logistic_regression", "mlp", "svm"):
        estimator = make_pipeline(StandardScaler(), estimator)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(train.features.astype(float), train.target)
    features = features.astype(float)
    return (
        estimator.predict(features) if model == "svm" else estimator.predict_proba(features)[:, 1]
    )


@cached
def unseen_rows(table: str, model: str, seed: int, redrawn: bool) -> Split:
    """The rows that a base model did not train on, shuffled, with its logits."""
    rows, generator = real_table(table), np.random.default_rng(seed)
    count = len(rows.truth)
    if redrawn:
        rows = rows._replace(target=(torch.tensor(generator.random(count)) < rows.truth).double())
    unseen = int(0.4 * count) + max(int(0.24 * count), 1500)
    order = generator.permutation(count)
    train, rest = rows.take(order[unseen:]), rows.take(order[:unseen])
    return rest._replace(
        logits=torch.tensor(_base_probs(model, train, rest.features, seed)).logit()
    )


def table_problem(table: str, model: str, small: bool, seed: int, redrawn: bool = True) -> Problem:
    """20% test rows, 20% validation rows, and 1,500 rows or 24% for calibration."""
    rows, count = unseen_rows(table, model, seed, redrawn), len(real_table(table).truth)
    fifth, size = count // 5, 1500 if small else int(0.24 * count)
    test, validation, calibration = np.split(np.arange(2 * fifth + size), [fifth, 2 * fifth])
    return Problem(rows.take(calibration), rows.take(validation), rows.take(test))


def simulated_groups(rows: int, num_groups: int, generator: torch.Generator) -> Tensor:
    """Overlapping groups that hold from 1% to 63% of the rows."""
    shares = torch.logspace(-2, -0.2, num_groups)
    return torch.stack([torch.rand(rows, generator=generator) < share for share in shares], 1)


def simulated(rows: int, num_groups: int = 20, seed: int = 0, distortion: float = 1.0) -> Split:
    """A model that is bent overall, bent in each group, and off where large groups meet."""
    generator = torch.Generator().manual_seed(seed)
    groups = simulated_groups(rows, num_groups, generator)
    logits = torch.randn(rows, generator=generator) * 1.5 - 0.5
    level, slope, bend, phase = torch.randn(4, num_groups, generator=generator)
    shift = 0.3 * (1.2 * logits).sin() - 0.15 * logits
    for g, member in enumerate(groups.T):
        own = 0.3 * level[g] + 0.12 * slope[g] * logits + 0.2 * bend[g] * (logits + phase[g]).sin()
        shift += member * own
    for _ in range(num_groups // 3):
        a, b = num_groups - 1 - torch.randperm(num_groups // 2, generator=generator)[:2]
        level, slope = torch.randn(2, generator=generator)
        shift += (groups[:, a] & groups[:, b]) * (0.6 * level + 0.3 * slope * logits.tanh())
    truth = (logits + distortion * shift).sigmoid()
    target = (torch.rand(rows, generator=generator) < truth).float()
    return Split(logits, target, groups, truth, pd.DataFrame(index=range(rows)))


def simulated_problem(
    calibration: int, held_out: int, seed: int, distortion: float = 1.0
) -> Problem:
    rows = simulated(calibration + 2 * held_out, seed=seed, distortion=distortion)
    parts = np.split(np.arange(len(rows.truth)), [calibration, calibration + held_out])
    return Problem(*(rows.take(part) for part in parts))


def simulated_outputs(
    task: str, rows: int, outputs: int, groups: int = 20, sides: tuple[int, ...] = ()
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits of rare to common outputs, overconfident and off by group; labels; and groups."""
    torch.manual_seed(0)
    member = torch.rand(rows, groups) < torch.logspace(-2, -0.2, groups)
    typical = torch.linspace(-6, 0, outputs) if outputs > 1 else torch.zeros(1)
    logits = torch.randn(rows, outputs, *sides).mul_(1.5).add_(typical.view(-1, *[1] * len(sides)))
    by_group = member.float() @ (0.3 * torch.randn(groups, outputs))
    truth = logits + by_group.view(rows, outputs, *[1] * len(sides))
    if task == "multiclass":  # the largest of logits plus Gumbel noise
        target = truth.sub_(torch.empty_like(truth).exponential_().log_()).argmax(1)
    else:
        target = truth.sigmoid_().bernoulli_()
    return logits.mul_(1.5), target, member
