"""``PerLabel(GroupSplines())``, against a head for each label: log loss on real labels, and speed.

TORCHMC_DATA=... python -m benchmarks.multilabel
"""

import warnings
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

import torchmc
from benchmarks.multiclass import MODELS
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.problems import MEPSTestFile, cached, simulated_outputs
from benchmarks.timing import once
from lightning_modules import data

CONDITIONS = (
    *("HIBPDX", "CHDDX", "ANGIDX", "MIDX", "OHRTDX", "STRKDX", "EMPHDX", "CHBRON", "CHOLDX"),
    *("CANCERDX", "DIABDX", "JTPAIN", "ARTHDX", "ASTHDX", "ADHDADDX", "WLKLIM", "ACTLIM"),
    *("SOCLIM", "COGLIM", "DFHEAR42", "DFSEE42"),
)
BASE_MODELS = "logistic", "naive Bayes", "forest", "boosting"
SIZES = 500, 4000, 30_000

Table = tuple[pd.DataFrame, pd.DataFrame, Tensor]  # features, labels and groups


def conditions() -> Table:
    """MEPS's diagnoses and limitations. One that was not asked about is not known."""
    module = MEPSTestFile()
    frame = module.frame
    labels = {
        name: frame[f"{name}=1"].where(frame[f"{name}=1"] + frame[f"{name}=2"] > 0, -100)
        for name in CONDITIONS
    }
    unseen = (*CONDITIONS, "ARTHTYPE", "AGE", "RACE", "REGION", "POVCAT")
    features = frame.loc[:, ~frame.columns.str.startswith(unseen)]
    return features, pd.DataFrame(labels), module.membership


def arrears() -> Table:
    """Whether a card was one, two or three months behind, in each of six months."""
    module = data.CreditDefault()
    months = [f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)]
    labels = {f"{name}>{late}": module.frame[name] > late for name in months for late in (0, 2, 3)}
    features = module.frame.filter(regex="AMT|LIMIT")
    return features, pd.DataFrame(labels), module.membership


def loans() -> Table:
    """Who bought a mortgage, and whether it was granted."""
    module = data.HMDA(state="NV")
    rows = module.read_part("features").iloc[module.frame["position"]].reset_index(drop=True)
    labels = pd.get_dummies(rows["purchaser_type"]).iloc[:, 1:].assign(granted=module.target)
    features = rows.drop(columns="purchaser_type").select_dtypes("number").fillna(-1)
    return features, labels, module.membership


TABLES = {"MEPS conditions": conditions, "Credit arrears": arrears, "HMDA buyers": loans}


@cached
def scored(table: str, model: str) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, labels and groups of rows that a model for each label did not train on."""
    features, labels, groups = TABLES[table]()
    order = np.random.default_rng(0).permutation(len(labels))
    features = StandardScaler().fit_transform(features.astype(float))[order]
    target, train = labels.to_numpy(float)[order], min(len(order) // 3, 8000)
    target = target[:, (target[:train] == 1).sum(0) >= 2]
    probs = []
    for column in target[:train].T:
        with warnings.catch_warnings(action="ignore"):
            fitted = MODELS[model]().fit(features[:train][column >= 0], column[column >= 0])
        probs.append(fitted.predict_proba(features[train:])[:, 1])
    return (
        torch.tensor(np.stack(probs, 1)).logit(),
        torch.tensor(target[train:]),
        groups[order[train:]],
    )


def predictions(fit: list[Tensor], logits: Tensor, groups: Tensor) -> dict[str, Tensor]:
    def apart(label: int) -> Tensor:
        head = torchmc.GroupSplines().fit(fit[0][:, label], fit[1][:, label], fit[2])
        return head(logits[:, label], groups)

    def per_label(head: torchmc.Head) -> Tensor:
        return torchmc.PerLabel(head).fit(*fit)(logits, groups)

    return {
        "Raw": logits.sigmoid(),
        "Platt": per_label(torchmc.PlattScaling()),
        "Isotonic": per_label(torchmc.IsotonicRegression()),
        "Apart": torch.stack([apart(label) for label in range(logits.shape[1])], 1),
        "Together": per_label(torchmc.GroupSplines()),
    }


def log_losses(probs: Tensor, target: Tensor) -> Tensor:
    """``(L,)`` over each label's known rows."""
    losses = binary_cross_entropy(
        probs.clamp(1e-7, 1 - 1e-7), target.clamp(min=0), reduction="none"
    )
    return losses.masked_fill(target < 0, torch.nan).nanmean(0)


def quality() -> None:
    methods = "Raw", "Platt", "Isotonic", "Apart", "Together"
    print_heading("Labels", "Rows", *methods, "Wins", "Rarest third: apart", "Together")
    for table, size in product(TABLES, SIZES):
        found = []
        for model in BASE_MODELS:
            rows = scored(table, model)
            tested = min(len(rows[0]) // 2, 20_000)
            logits, target, groups = (column[:tested] for column in rows)
            if size <= len(rows[0]) - tested:
                fitted = predictions([x[tested : tested + size] for x in rows], logits, groups)
                found.append(torch.stack([log_losses(fitted[name], target) for name in methods]))
        if found:
            losses, labels = torch.stack(found), target.shape[1]
            rarest = target.masked_fill(target < 0, torch.nan).nanmean(0).argsort()[: labels // 3]
            wins = (losses[:, -1] < losses[:, -2]).sum()
            print_row(
                f"{table}, {labels}",
                f"{size:,}",
                *(f"{loss:.4f}" for loss in losses.mean((0, 2))),
                f"{wins} of {len(found) * labels}",
                *(f"{loss:.4f}" for loss in losses[:, -2:, rarest].mean((0, 2))),
            )


def speed() -> None:
    def best(head: torchmc.Head, *rows: Tensor) -> float:
        return min(once(partial(head.fit, *rows)) for _ in range(3))

    print_heading("Rows", "Groups", "One label", "100 labels", "Ratio")
    for rows, groups in [*product((1000, 10_000, 100_000), (4, 20)), (1_000_000, 20)]:
        logits, target, member = simulated_outputs("multilabel", rows, 100, groups)
        columns = ([x[:, n].contiguous() for x in (logits, target)] for n in range(5, 100, 20))
        one = fmean(best(torchmc.GroupSplines(), *label, member) for label in columns)
        many = best(torchmc.PerLabel(torchmc.GroupSplines()), logits, target, member)
        print_row(f"{rows:,}", groups, duration(one), duration(many), f"{many / one:.0f}")


if __name__ == "__main__":
    quality()
    print()
    speed()
