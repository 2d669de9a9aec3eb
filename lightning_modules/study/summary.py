"""Choose each method's setting on validation rows, and report it on test rows."""

import numpy as np
import pandas as pd

from lightning_modules.study.scoring import ERM

METRICS = ["ece", "max_ece", "smece", "max_smece", "accuracy", "log_loss"]
RULES = ("log_loss", "max_smece")
VALIDATION = [f"val_{rule}" for rule in RULES]
CHOICE = ["model", "method", "head", "fraction"]


def average(runs: pd.DataFrame) -> pd.DataFrame:
    """One row for each model, head and fraction: means over the seeds, and ``_sd`` deviations."""
    seeds = runs.groupby(CHOICE, sort=False)
    deviations = seeds[METRICS].std(ddof=0).add_suffix("_sd")
    return seeds[[*METRICS, *VALIDATION]].mean().join(deviations).reset_index()


def best(averages: pd.DataFrame, within: list[str], rule: str) -> pd.DataFrame:
    """The rows with the lowest validation ``rule`` for each value of ``within``."""
    errors = averages.fillna({f"val_{rule}": np.inf})
    return averages.loc[errors.groupby(within, sort=False)[f"val_{rule}"].idxmin()]


def summarize(runs: pd.DataFrame, rule: str) -> pd.DataFrame:
    """One row for each model and method. ERM is the model that trained on the most rows."""
    averages = average(runs)
    eligible = (averages["method"] != ERM) | (averages["fraction"] == averages["fraction"].min())
    chosen = best(averages[eligible], ["model", "method"], rule)
    deviations = [f"{metric}_sd" for metric in METRICS]
    columns = ["model", "method", *METRICS, *deviations, *VALIDATION, "fraction", "head"]
    return chosen[columns].reset_index(drop=True)
