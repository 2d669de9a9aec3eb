"""The paper's division of rows into training, calibration, validation and test."""

from typing import NamedTuple

import numpy as np

HELD_OUT_SHARE = 0.2
TEST_SEED = 42
CALIBRATION_SEED = 50


class Splits(NamedTuple):
    """Sorted row numbers; every row is in exactly one of the four."""

    train: np.ndarray
    calibration: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def draw(rows: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Take ``count`` of ``rows`` at random; return them and the rest, both sorted."""
    # NumPy's legacy generator is frozen, so the paper's splits come out on any version.
    chosen = np.sort(np.random.RandomState(seed).choice(rows, count, replace=False))
    return chosen, np.setdiff1d(rows, chosen, assume_unique=True)


def four_way_split(rows: int, calibration_fraction: float, seed: int) -> Splits:
    """Hold out a fixed fifth for test, a fifth by ``seed``, and a share of the rest to calibrate.

    >>> [len(part) for part in four_way_split(30_000, 0.4, seed=15)]
    [10800, 7200, 6000, 6000]
    """
    if not 0 <= calibration_fraction <= 1:
        raise ValueError(f"calibration_fraction must be in [0, 1], not {calibration_fraction}.")
    held_out = int(HELD_OUT_SHARE * rows)
    if held_out == 0:
        raise ValueError(f"{rows} rows are too few to split four ways.")
    test, rest = draw(np.arange(rows), held_out, TEST_SEED)
    validation, rest = draw(rest, held_out, seed)
    calibration, train = draw(rest, int(calibration_fraction * len(rest)), CALIBRATION_SEED)
    return Splits(train, calibration, validation, test)
