"""How close each method comes to known true probabilities.

    TORCHMC_DATA=... python -m benchmarks.quality [tables] [million] [harm]

Base models and MCGrad's predictions are cached in the user's cache folder.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

import torchmc
from benchmarks import peers, problems
from benchmarks.problems import MODELS, TUNING_TABLES, UNSEEN_TABLES, Problem, Split
from torchmc._errors.loss import mean_log_loss
from torchmc._errors.tally import worst
from torchmc.functional import smooth_ece

TABLES = TUNING_TABLES + UNSEEN_TABLES
SEEDS = range(3)
SIZES = {False: "24%", True: "1,500"}


@problems.cached
def _mcgrad(fit: tuple[np.ndarray, ...], apply: tuple[np.ndarray, ...]) -> np.ndarray:
    def frame(features: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(features).add_prefix("x")

    probs, target = map(torch.tensor, fit[:2])
    model = peers.fit_mcgrad(probs, target, frame(fit[2]))
    return model(torch.tensor(apply[0]), frame(apply[1]))


def mcgrad(problem: Problem) -> Tensor:
    def inputs(split: Split) -> np.ndarray:
        return peers.as_frame(split.groups).to_numpy()

    fit, _, test = problem
    return torch.tensor(
        _mcgrad(
            (fit.logits.sigmoid().numpy(), fit.target.numpy(), inputs(fit)),
            (test.logits.sigmoid().numpy(), inputs(test)),
        )
    )


def predictions(problem: Problem) -> dict[str, Tensor]:
    """Each method's probabilities for the test rows."""
    calibration, validation, test = problem
    heads = {"Isotonic": torchmc.IsotonicRegression().fit(*calibration[:3])}
    for kind in (torchmc.HKRR, torchmc.HJZ):
        grid = [head for head in torchmc.paper_grid(include_all=True) if isinstance(head, kind)]
        heads[kind.__name__] = torchmc.sweep(grid, calibration[:3], validation[:3]).best_by(
            "max_smece"
        )
    ours = torchmc.GroupSplines().fit(*calibration[:3])
    return {
        "Raw": test.logits.sigmoid(),
        **{name: head(test.logits, test.groups) for name, head in heads.items()},
        "MCGrad": mcgrad(problem),
        "GroupSplines": ours(test.logits, test.groups),
    }


def noise_free(problem: Problem) -> Tensor:
    """GroupSplines fitted to the true probabilities: the error that is not due to the labels."""
    fit, _, test = problem
    return torchmc.GroupSplines().fit(fit.logits, fit.truth, fit.groups)(test.logits, test.groups)


def log_loss(probs: Tensor, target: Tensor) -> float:
    return mean_log_loss(probs, target).item()


def scores(methods: dict[str, Tensor], test: Split, **labels: object) -> list[dict[str, object]]:
    return [
        {
            **labels,
            "method": method,
            "error": worst(smooth_ece(probs, test.truth, test.groups)).item(),
            "log loss": log_loss(probs, test.target),
            "accuracy": ((probs > 0.5) == test.target).double().mean().item(),
        }
        for method, probs in methods.items()
    ]


def geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


def show(title: str, table: pd.DataFrame, digits: int = 4) -> None:
    print(f"\n{title}\n{table.to_string(float_format=f'{{:.{digits}f}}'.format)}", flush=True)


def errors_by(runs: pd.DataFrame, *index: str) -> pd.DataFrame:
    return runs.pivot_table("error", list(index), "method", geometric_mean, sort=False)


def tables() -> None:
    results = []
    labels = [*((seed, True) for seed in SEEDS), (0, False)]
    for table, model, small, (seed, redrawn) in tqdm([*product(TABLES, MODELS, SIZES, labels)]):
        problem = problems.table_problem(table, model, small, seed, redrawn)
        role = "tuning" if table in TUNING_TABLES else "unseen"
        names = {"tables": role, "table": table, "model": model, "rows": SIZES[small]}
        methods = {**predictions(problem), "Noise-free": noise_free(problem)}
        results += scores(methods, problem.test, redrawn=redrawn, **names)
    runs = pd.DataFrame(results)
    known, real = runs[runs.redrawn], runs[~runs.redrawn]
    show("Worst-group smECE against the truth", errors_by(known, "tables", "rows"))
    show("Without the SVM", errors_by(known[known.model != "svm"], "tables", "rows"))
    show("By table", errors_by(known, "table", "rows"))
    show("By base model", errors_by(known, "model", "rows"))
    for measure in ("log loss", "accuracy"):
        means = real.pivot_table(measure, ["tables", "rows"], "method", sort=False)
        show(f"Mean {measure} on the real labels", means)


def million() -> None:
    problem = problems.simulated_problem(1_000_000, 500_000, seed=1234)
    methods = {"Truth": problem.test.truth, **predictions(problem)}
    show(
        "A million simulated rows", pd.DataFrame(scores(methods, problem.test)).set_index("method")
    )


def harm() -> None:
    rises = {}
    for rows, seed in product((1_500, 15_000), range(100)):
        fit, _, test = problems.simulated_problem(rows, 20_000, 1000 + seed, distortion=0)
        probs = torchmc.GroupSplines().fit(*fit[:3])(test.logits, test.groups)
        rises[rows, seed] = log_loss(probs, test.truth) - log_loss(test.truth, test.truth)
    summary = pd.Series(rises).groupby(level=0).agg(["mean", "max"])
    show("Rise in expected log loss on a calibrated model, 20 groups", summary, digits=5)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tables, million, harm)}
    for name in sys.argv[1:] or parts:
        parts[name]()
