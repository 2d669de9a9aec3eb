"""Turn a table's columns into a model's inputs, as the training rows suggest."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from torchmc import Groups

Encoder = Callable[[pd.DataFrame], pd.DataFrame]


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column has a numeric type, or is text that ``Groups`` would cut into ranges."""
    if is_numeric_dtype(column):
        return True
    # Groups cuts only a column of many numbers, so add some.
    padded = {"x": [*column, *np.linspace(0, 1, 50)]}
    try:
        return Groups(["x"]).fit(padded).names[0].startswith("x<")
    except ValueError:  # such as too many levels
        return False


def fit_one_hot(train: pd.DataFrame, name: str) -> Encoder:
    """A column for each level of ``train[name]``. Missing is a level."""
    return partial(_one_hot, Groups(levels=[name]).fit(train))


def fit_standardized(train: pd.DataFrame, name: str) -> Encoder:
    """Mean 0 and deviation 1, with 0 for a gap; a second column marks gaps if ``train`` has any."""
    values = _finite_numbers(train, name)
    return partial(_standardized, name, values.mean(), values.std(ddof=0) or 1.0, values.hasnans)


def _one_hot(levels: Groups, frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(levels(frame).numpy(), columns=levels.names)


def _standardized(
    name: str, mean: float, deviation: float, mark_gaps: bool, frame: pd.DataFrame
) -> pd.DataFrame:
    values = _finite_numbers(frame, name)
    gaps = {f"{name} is missing": values.isna()} if mark_gaps else {}
    return pd.DataFrame({name: ((values - mean) / deviation).fillna(0)} | gaps)


def _finite_numbers(frame: pd.DataFrame, name: str) -> pd.Series:
    # Groups refuses an absent column, and any text but numbers and marks such as NA.
    Groups(conditions={"negative": {name: {"<": 0}}})(frame)
    values = pd.Series(frame[name]).reset_index(drop=True)
    if not is_numeric_dtype(values):
        text = values.astype("string").str.strip().str.lower()
        values = pd.to_numeric(text.replace({"true": "1", "false": "0"}), errors="coerce")
    return values.astype(float).replace([np.inf, -np.inf], np.nan)
