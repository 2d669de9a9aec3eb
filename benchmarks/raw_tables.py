"""The five real tables with their raw columns and real labels, scored by three base models."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.problems import ColoradoIncome, MEPSTestFile, cached
from lightning_modules import data

# Each table, and its columns of numbers that are codes.
TABLES = {
    "ACS Income": (ColoradoIncome, "COW|MAR|OCCP|POBP|RELP|SEX|RAC1P"),
    "Bank Marketing": (data.BankMarketing, "^$"),
    "Credit Default": (data.CreditDefault, "SEX|EDUCATION|MARRIAGE"),
    "HMDA": (partial(data.HMDA, state="NV"), "_code|_type|purpose|occupancy|applicant_[ers]|msamd"),
    "MEPS": (MEPSTestFile, "^$"),
}
TUNING, UNSEEN = list(TABLES)[:3], list(TABLES)[3:]
MODELS = {
    "logistic": lambda: make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
    "forest": partial(RandomForestClassifier, min_samples_split=10, random_state=0),
    "boosting": partial(HistGradientBoostingClassifier, early_stopping=True, random_state=0),
}


class Rows(NamedTuple):
    logits: Tensor
    target: Tensor
    groups: Tensor  # the paper's
    table: pd.DataFrame


def raw_columns(module: data.GroupedDataModule, codes: str) -> pd.DataFrame:
    frame = module.frame
    if isinstance(module, data.HMDA):
        loans = module.read_part("features").iloc[frame["position"]].set_index(frame.index)
        frame = loans.join(frame).drop(columns="purchaser_type")
    frame = frame.drop(columns=["label", "ID", "position"], errors="ignore")
    frame = frame.loc[:, frame.nunique() > 1]
    is_code = frame.columns.str.contains(codes) | frame.columns.isin(
        frame.select_dtypes(exclude="number")
    )
    return frame.astype(dict.fromkeys(frame.columns[is_code], "category"))


@cached
def scored(table: str, model: str, seed: int = 0) -> tuple[Rows, Rows]:
    """30% of the rows to calibrate on and 30% to test on. The model was trained on the rest."""
    kind, codes = TABLES[table]
    module = kind()
    order = np.random.default_rng(seed).permutation(len(module.frame))
    train, *parts = np.split(order, [int(0.4 * len(order)), int(0.7 * len(order))])
    inputs, frame = module.features.numpy(), raw_columns(module, codes)
    with warnings.catch_warnings(action="ignore"):
        fitted = MODELS[model]().fit(inputs[train], module.target[train])
    return tuple(
        Rows(
            torch.tensor(fitted.predict_proba(inputs[rows])[:, 1]).double().logit(),
            module.target[rows].double(),
            module.membership[rows],
            frame.iloc[rows].reset_index(drop=True),
        )
        for rows in parts
    )
