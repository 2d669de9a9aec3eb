"""``compare`` beside fairlearn, its intervals' coverage, and what each front door costs.

python -m benchmarks.comparing [speed] [coverage] [routes]
"""

import sys
import tempfile
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression

import torchmc
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.timing import first_and_median, once
from torchmc._audit.intervals import AT_A_THRESHOLD, FIGURES, figures_by_group
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.rows import ProbRows

RESAMPLES = 100


def people(rows: int, levels: int = 10) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    rng = np.random.default_rng(0)
    probs = rng.beta(2, 3, rows)
    table = pd.DataFrame({"region": rng.integers(levels, size=rows).astype(str)})
    return probs, (rng.random(rows) < probs).astype(int), table


def metric_frame(probs: np.ndarray, target: np.ndarray, table: pd.DataFrame) -> None:
    """Seven of our nine figures: it has no calibration slope or intercept."""
    from fairlearn.metrics import MetricFrame

    figures = {
        "ratio": lambda y, p: y.sum() / p.sum(),
        "log_loss": partial(metrics.log_loss, labels=[0, 1]),
        "brier": metrics.brier_score_loss,
        "auc": metrics.roc_auc_score,
        "selected": lambda y, p: (p >= 0.5).mean(),
        "fpr": lambda y, p: (p[y == 0] >= 0.5).mean(),
        "fnr": lambda y, p: (p[y == 1] < 0.5).mean(),
    }
    given = {"y_true": target, "y_pred": probs, "sensitive_features": table}
    MetricFrame(metrics=figures, **given, n_boot=RESAMPLES, ci_quantiles=[0.025, 0.975])


def speed() -> None:
    print_heading(
        "Rows", "Groups", "`compare`", "First call", "`MetricFrame`", "Speed-up", "The page"
    )
    for rows, levels in (1000, 10), (100_000, 10), (1_000_000, 10):
        probs, target, table = people(rows, levels)
        job = partial(torchmc.compare, {"model": probs}, target, table, threshold=0.5)
        (first, ours), beside = first_and_median(job), ["", ""]
        if rows * levels <= 1_000_000:
            theirs = once(partial(metric_frame, probs, target, table))
            beside = [duration(theirs), f"{theirs / ours:.0f}x"]
        with tempfile.TemporaryDirectory() as folder:
            page = once(partial(job().to_html, f"{folder}/page.html"))
        print_row(
            f"{rows:,}", f"{levels:,}", duration(ours), duration(first), *beside, duration(page)
        )


def _simulated(rows: int, seed: int, rate: float, kind: str) -> list[ProbRows]:
    rng = np.random.default_rng(seed)
    cluster = np.arange(rows) // (5 if kind == "Clusters of 5" else 1)
    shared = rng.normal(size=(3, rows))[:, cluster]
    logit = shared[0] + 0.5 * rng.normal(size=rows) + np.log(rate / (1 - rate))
    target = rng.random(rows)[cluster] < 1 / (1 + np.exp(-logit))
    weight = {
        "Log-normal weights": rng.lognormal(0, 1, rows),
        "A fifth of the negatives": np.where(target, 1, 5.0 * (rng.random(rows) < 0.2)),
    }.get(kind)
    groups = np.c_[shared[1] > 1.645, np.ones(rows, bool)]
    scores = (torch.tensor(x).sigmoid() for x in (1.3 * logit + 0.2, logit + 0.5 * shared[2]))
    given = (scored_rows(probs, target, groups, weight) for probs in scores)
    return [counted_rows(ProbRows, x, None, cluster if "Clusters" in kind else None) for x in given]


def coverage() -> None:
    print_heading("Rows", "Rate", "Everyone: mean", "Least", "A 5% group: mean", "Least")
    kinds = "Plain", "Log-normal weights", "A fifth of the negatives", "Clusters of 5"
    names = [name for figure in (*FIGURES, *AT_A_THRESHOLD) for name in (figure, f"{figure}_diff")]
    for (rate, rows), kind in product([(0.4, 4000), (0.02, 20_000)], kinds):
        truth = figures_by_group(_simulated(3_000_000, 9999, rate, "Plain"), rate, 0.05)[1]
        runs = [
            figures_by_group(_simulated(rows, n, rate, kind), rate, 0.05)[1] for n in range(400)
        ]
        held = torch.stack(
            [
                torch.stack(
                    [(x[f"{n}_low"] <= truth[n]) & (truth[n] <= x[f"{n}_high"]) for n in names]
                )
                for x in runs
            ]
        )
        small, everyone = held.double().mean(0).T
        shares = (f"{x:.1%}" for own in (everyone, small) for x in (own.mean(), own.min()))
        print_row(f"{kind}, {rows:,}", "Common" if rate > 0.1 else "Rare", *shares)


def routes() -> None:
    print_heading("Job", "Rows", "Time", "Beside", "Its time")
    for rows in 1000, 1_000_000:
        probs, target, table = people(rows)
        X = pd.DataFrame({"score": probs, "region": table["region"].astype(int)})
        members, estimator = torchmc.Groups(["region"]).fit(table)(table), LogisticRegression()
        ours = torchmc.MulticalibratedClassifier(estimator, ["region"])
        theirs = CalibratedClassifierCV(estimator, method="isotonic", ensemble=False)
        audit = partial(torchmc.audit, probs, target)
        for name, job, peer, other in [
            ("`audit` on a table", partial(audit, table), "On membership", partial(audit, members)),
            (
                "`MulticalibratedClassifier.fit`",
                partial(ours.fit, X, target),
                "`CalibratedClassifierCV`",
                partial(theirs.fit, X, target),
            ),
            (
                "`predict_proba`",
                partial(ours.predict_proba, X),
                "The same",
                partial(theirs.predict_proba, X),
            ),
        ]:
            times = [duration(first_and_median(each, 1)[1]) for each in (job, other)]
            print_row(name, f"{rows:,}", times[0], peer, times[1])
    for rows in 1000, 50_000:
        with_it, without = (duration(_evaluation(rows, on)) for on in (True, False))
        print_row(
            "`Trainer.evaluate`, a tiny DistilBERT",
            f"{rows:,}",
            with_it,
            "Without the callback",
            without,
        )


def _evaluation(rows: int, with_callback: bool) -> float:
    import transformers

    _, target, table = people(rows)
    dataset = [
        {"input_ids": [1, 2], "label": y, "region": x}
        for y, x in zip(target, table["region"], strict=True)
    ]
    config = transformers.DistilBertConfig(vocab_size=3, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.DistilBertForSequenceClassification(config),
            transformers.TrainingArguments(
                folder, per_device_eval_batch_size=256, disable_tqdm=True
            ),
            callbacks=[torchmc.hf.CalibrationCallback(groups=["region"])] * with_callback,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return first_and_median(partial(trainer.evaluate, dataset), 1)[1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in speed, coverage, routes:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()
