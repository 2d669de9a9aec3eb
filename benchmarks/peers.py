"""The peers, called as their documentation asks."""

import logging
from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor


def as_frame(groups: Tensor) -> pd.DataFrame:
    return pd.DataFrame(groups.numpy().astype(np.int8)).add_prefix("group")


def fit_mcgrad(
    probs: Tensor, target: Tensor, features: pd.DataFrame, by_dtype: bool = False
) -> Callable[[Tensor, pd.DataFrame], np.ndarray]:
    """MCGrad with its defaults; returns the function that applies it.

    The columns are categories, or else ``by_dtype`` those that say so.
    """
    from mcgrad.methods import MCGrad

    logging.getLogger("mcgrad").setLevel(logging.ERROR)
    named = list(features.select_dtypes("category") if by_dtype else features)
    columns = {
        "categorical_feature_column_names": named,
        "numerical_feature_column_names": [name for name in features if name not in named],
    }
    frame = features.assign(score=probs.double().numpy(), label=target.numpy().astype(int))
    model = MCGrad().fit(frame, "score", "label", **columns)
    return lambda probs, features: model.predict(
        features.assign(score=probs.double().numpy()), "score", **columns
    )


def mcgrad_error(probs: Tensor, target: Tensor, features: pd.DataFrame) -> float:
    """MCGrad's own multicalibration error, over segments of these columns."""
    from mcgrad.metrics import MulticalibrationError

    named = list(features.select_dtypes("category"))
    frame = features.assign(score=probs.double().numpy(), label=target.numpy().astype(int))
    return MulticalibrationError(
        frame.astype(dict.fromkeys(named, str)),
        "label",
        "score",
        categorical_segment_columns=named,
        numerical_segment_columns=[name for name in features if name not in named],
    ).mce


def fit_multicalibration(
    algorithm: str, probs: Tensor, target: Tensor, groups: Tensor
) -> Callable[[], object]:
    """A call that fits the paper's own package, with its arguments prepared."""
    from multicalibration import MulticalibrationPredictor

    settings = {
        "HKRR": {
            "lambda": 0.1,
            "alpha": 0.025,
            "max_iter": 1000,
            "randomized": False,
            "use_oracle": False,
        },
        "HJZ": {
            "algorithm": "Hedge",
            "other_algorithm": "None",
            "lr": 0.9,
            "other_lr": 0.9,
            "n_bins": 10,
            "iterations": 30,
        },
    }[algorithm]
    # Arrays of row numbers: with lists, its HJZ is more than ten times slower again.
    members = [column.nonzero()[:, 0].numpy() for column in groups.T]
    scores, labels = probs.double().numpy(), target.numpy().astype(int)
    return lambda: MulticalibrationPredictor(algorithm).fit(scores, labels, members, settings)
