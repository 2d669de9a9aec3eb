"""``FeatureCorrection`` beside MCGrad and ridge regression, and ``discover``.

TORCHMC_DATA=... python -m benchmarks.features [part ...]

The parts are tables, embeddings, harm, unaware, discovery and speed.
"""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

import torchmc
from benchmarks import embedded
from benchmarks.peers import fit_mcgrad, mcgrad_error
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.raw_tables import MODELS, TUNING, UNSEEN, Rows, scored
from benchmarks.timing import first_and_median, once

# The columns that say who is in the paper's groups.
PROTECTED = {
    "ACS Income": "AGEP|SEX|RAC1P|COW",
    "Bank Marketing": "^(age|job|marital|education)$",
    "Credit Default": "AGE|SEX|EDUCATION|MARRIAGE",
    "HMDA": "applicant_[ers]",
}


def log_loss(probs: Tensor, target: Tensor) -> float:
    return binary_cross_entropy(probs.double().clamp(1e-7, 1 - 1e-7), target.double()).item()


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def worst_group(probs: Tensor, rows: Rows) -> float:
    """Of the paper's groups with 200 rows or more, since a smaller one's error is mostly noise."""
    groups = rows.groups[:, rows.groups.sum(0) >= 200]
    return torchmc.functional.smooth_ece(probs, rows.target, groups).max().item()


def tables() -> None:
    pairs = "Gain", "MCGrad's error", "Worst group", "Fit"
    print_heading("Table", "Model", "Log loss", *(x for name in pairs for x in (name, "MCGrad")))
    for names in TUNING, UNSEEN:
        found = [_beside_mcgrad(*case) for case in product(names, MODELS)]
        gains = np.array(found)
        wins, ratio = (gains[:, 0] > gains[:, 1]).sum(), gains[:, 0].sum() / gains[:, 1].sum()
        print_row("Mean", f"{wins} wins, {ratio:.2f}x", "", *(f"{x:.4f}" for x in gains.mean(0)))


def _beside_mcgrad(table: str, model: str) -> list[float]:
    fit, test = scored(table, model)
    overall = torchmc.GroupSplines().fit(fit.logits, fit.target)(test.logits)
    head, ours = timed(partial(torchmc.FeatureCorrection().fit, *fit[:2], features=fit.table))
    # It gets the same columns, and is judged by the better of two starts.
    recalibrated = torchmc.GroupSplines().fit(fit.logits, fit.target)(fit.logits)
    columns, tries = head.encoding.columns, []
    for start, later in (fit.logits.sigmoid(), test.logits.sigmoid()), (recalibrated, overall):
        peer, seconds = timed(partial(fit_mcgrad, start, fit.target, fit.table[columns], True))
        tries.append((torch.tensor(peer(later, test.table[columns])), seconds))
    best, theirs = min(tries, key=lambda each: log_loss(each[0], test.target))
    both = head(test.logits, features=test.table), best
    before = log_loss(overall, test.target)
    figures = [before - log_loss(probs, test.target) for probs in both]
    figures += [mcgrad_error(probs, test.target, test.table[columns]) for probs in both]
    figures += [worst_group(probs, test) for probs in both]
    print_row(
        table, model, *(f"{x:.4f}" for x in (before, *figures)), *map(duration, (ours, theirs))
    )
    return figures


def embeddings() -> None:
    methods = "Recalibrated", "Ridge", "Ridge with the score", "`FeatureCorrection`"
    print_heading("Embeddings", "Rows", *methods, "Ridge's fit", "Ours")
    for name in (*embedded.TEXT_MODELS, *embedded.IMAGE_MODELS):
        rows = embedded.scored(name)
        for size in 500, 4000:
            parts = (slice(start, start + size) for start in range(0, 4000, size))
            found = np.mean([_beside_ridge(*rows, part, slice(4000, None)) for part in parts], 0)
            losses = (f"{loss:.4f}" for loss in found[:4])
            print_row(name.split("/")[-1], f"{size:,}", *losses, *map(duration, found[4:]))


def _beside_ridge(logits: Tensor, target: Tensor, vectors: Tensor, fit: slice, test: slice) -> list:
    overall = torchmc.GroupSplines().fit(logits[fit], target[fit])(logits)
    probs = [overall[test]]
    for inputs in vectors.numpy(), torch.cat([vectors, overall.logit()[:, None]], 1).numpy():
        search = LogisticRegressionCV(
            Cs=np.logspace(-4, 1, 11), scoring="neg_log_loss", max_iter=1000
        )
        ridge, theirs = timed(
            partial(make_pipeline(StandardScaler(), search).fit, inputs[fit], target[fit])
        )
        probs.append(torch.tensor(ridge.predict_proba(inputs[test])[:, 1]))
    given = logits[fit], target[fit]
    head, ours = timed(partial(torchmc.FeatureCorrection().fit, *given, features=vectors[fit]))
    probs.append(head(logits[test], features=vectors[test]))
    return [*(log_loss(each, target[test]) for each in probs), theirs, ours]


def simulated(rows: int, seed: int, columns: int = 50) -> tuple[Tensor, Tensor, Tensor]:
    """A linear model's logits, the true ones with bends and interactions, and the features."""
    x = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    logits = 0.4 * x[:, :10].sum(1) - 0.5
    bends = 0.5 * (2 * x[:, 0]).sin() + 0.3 * x[:, 13].abs()
    pairs = 0.5 * x[:, 1] * (x[:, 2] > 0) + 0.8 * ((x[:, 11] > 0.5) & (x[:, 12] < 0))
    return logits, logits + bends + pairs - 0.3 * x[:, 14] * x[:, 15], x


def as_table(features: Tensor) -> pd.DataFrame:
    return pd.DataFrame(features.numpy()).add_prefix("x")


def harm() -> None:
    print_heading("Calibration rows", "Features", "Mean", "Largest")
    for (rows, runs), form in product([(1500, 100), (15_000, 30)], ("A table", "A tensor")):
        rises, read = [], as_table if form == "A table" else torch.clone
        for seed in range(runs):
            torch.manual_seed(1000 + seed)
            logits, useless = 1.5 * torch.randn(rows + 20_000) - 0.4, torch.randn(rows + 20_000, 50)
            truth = logits.sigmoid()
            fit = logits[:rows], truth[:rows].bernoulli()
            head = torchmc.FeatureCorrection().fit(*fit, features=read(useless[:rows]))
            probs = head(logits[rows:], features=read(useless[rows:]))
            rises.append(log_loss(probs, truth[rows:]) - log_loss(truth[rows:], truth[rows:]))
        print_row(f"{rows:,}", form, f"{fmean(rises):.5f}", f"{max(rises):.4f}")


def speed() -> None:
    headings = "Fit", "MCGrad", "Excess log loss", "MCGrad", "Applying it", "Peak memory"
    print_heading("Rows", *headings)
    later, truth, unseen = simulated(50_000, 0)
    least = log_loss(truth.sigmoid(), truth.sigmoid())
    for rows in 1500, 15_000, 100_000, 1_000_000, 10_000_000:
        logits, true, features = simulated(rows, 1)
        target, table = true.sigmoid().bernoulli(), as_table(features)
        del features
        head = torchmc.FeatureCorrection()
        ours = once(partial(head.fit, logits, target, features=table))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        excess = log_loss(head(later, features=as_table(unseen)), truth.sigmoid()) - least
        cells = [duration(ours), "", f"{excess:.4f}", ""]
        if rows <= 100_000:
            peer, theirs = timed(partial(fit_mcgrad, logits.sigmoid(), target, table, True))
            probs = torch.tensor(peer(later.sigmoid(), as_table(unseen)))
            cells[1::2] = duration(theirs), f"{log_loss(probs, truth.sigmoid()) - least:.4f}"
        applying = first_and_median(partial(head, logits, features=table), 1)[1]
        print_row(f"{rows:,}", *cells, duration(applying), f"{peak:.1f} GB")


def unaware() -> None:
    """A model that is off by 1 in the logit for one group, mended without the groups' columns."""
    print_heading(
        "Table", "Groups", "Error", "Left by the other columns", "Least", "Most", "With all"
    )
    for table, pattern in PROTECTED.items():
        fit, test = scored(table, "boosting")
        others = fit.table.columns[~fit.table.columns.str.contains(pattern)]
        shares = fit.groups.double().mean(0)
        found = np.array(
            [
                _errors_left(fit, test, group, [others, fit.table.columns])
                for group in ((shares > 0.03) & (shares < 0.5)).nonzero()[:, 0]
            ]
        )
        left = found[:, 1:] / found[:, :1]
        figures = left[:, 0].mean(), left[:, 0].min(), left[:, 0].max(), left[:, 1].mean()
        print_row(table, len(found), f"{found[:, 0].mean():.3f}", *(f"{x:.0%}" for x in figures))


def _errors_left(fit: Rows, test: Rows, group: Tensor, choices: list[pd.Index]) -> list[float]:
    """The boosted model is taken for the truth, and the group's scores are lowered."""
    torch.manual_seed(0)
    target = fit.logits.sigmoid().bernoulli()
    scores, later = (rows.logits - rows.groups[:, group].double() for rows in (fit, test))
    probs = [torchmc.GroupSplines().fit(scores, target)(later)]
    for columns in choices:
        head = torchmc.FeatureCorrection().fit(scores, target, features=fit.table[columns])
        probs.append(head(later, features=test.table))
    return [(test.logits.sigmoid() - x)[test.groups[:, group]].mean().abs().item() for x in probs]


def discovery() -> None:
    """16 columns of each kind, and perhaps a segment of 4% of the rows that is off by 1."""
    print_heading("Rows", "False alarms", "The planted group comes first", "Time")
    for rows, runs in (3000, 100), (30_000, 100), (1_000_000, 3):
        nulls = [_discovered(rows, seed, 0) for seed in range(400 * (rows <= 30_000))]
        found = [_discovered(rows, seed, 1) for seed in range(runs)]
        alarms = f"{fmean(each[0] for each in nulls):.1%}" if nulls else ""
        first, seconds = sum(each[1] for each in found), np.median([each[2] for each in found])
        print_row(f"{rows:,}", alarms, f"{first} of {runs}", duration(seconds))


def _discovered(rows: int, seed: int, shift: float) -> tuple[bool, bool, float]:
    """Whether a p-value is under 0.05, whether the planted group is first, and the time."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            **{f"amount{n}": rng.lognormal(size=rows) for n in range(6)},
            **{f"count{n}": rng.poisson(3**n, rows) for n in range(4)},
            **{f"kind{n}": rng.integers(n, size=rows).astype(str) for n in (2, 3, 5, 8, 20, 200)},
        }
    )
    planted = torch.tensor(((table["kind5"] == "3") & (table["amount0"] >= 2.32)).to_numpy())
    logits = torch.tensor(1.5 * rng.normal(size=rows) - 0.4)
    target = torch.tensor(rng.random(rows)) < (logits + shift * planted).sigmoid()
    found, seconds = timed(partial(torchmc.discover, logits.sigmoid(), target, table))
    first = found.groups(table)[:, 0]
    is_it = bool(found.flagged[0]) and (first & planted).sum() > 0.7 * (first | planted).sum()
    return bool((found.p_value <= 0.05).any()), bool(is_it), seconds


if __name__ == "__main__":
    for noise in FutureWarning, pd.errors.PerformanceWarning:  # from the peers
        warnings.simplefilter("ignore", noise)
    for part in tables, embeddings, harm, unaware, discovery, speed:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            print()
