"""Calibration and multicalibration as batched tensor operations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from torchmc import functional
    from torchmc._audit.auditing import audit
    from torchmc._audit.results import Audit
    from torchmc._integrations.lightning import CalibrationCallback
    from torchmc._workflow.sweeping import Sweep, paper_grid, sweep
    from torchmc.groups import Groups
    from torchmc.heads import (
        HJZ,
        HKRR,
        BetaCalibration,
        Calibrated,
        GroupSplines,
        Head,
        HistogramBinning,
        IsotonicRegression,
        MulticlassTemperatureScaling,
        PlattScaling,
        TemperatureScaling,
        TopLabel,
        load,
    )
    from torchmc.metrics import GroupECE, GroupSmoothECE

__all__ = [
    "HJZ",
    "HKRR",
    "Audit",
    "BetaCalibration",
    "Calibrated",
    "CalibrationCallback",
    "GroupECE",
    "GroupSmoothECE",
    "GroupSplines",
    "Groups",
    "Head",
    "HistogramBinning",
    "IsotonicRegression",
    "MulticlassTemperatureScaling",
    "PlattScaling",
    "Sweep",
    "TemperatureScaling",
    "TopLabel",
    "audit",
    "functional",
    "load",
    "paper_grid",
    "sweep",
]

# Names load on first use, so `--help` needs no torch and serving needs no Lightning.
_HOMES = {
    "_audit.auditing": ("audit",),
    "_audit.results": ("Audit",),
    "_integrations.lightning": ("CalibrationCallback",),
    "groups": ("Groups",),
    "metrics": ("GroupECE", "GroupSmoothECE"),
    "_workflow.sweeping": ("Sweep", "paper_grid", "sweep"),
}


def __getattr__(name: str) -> Any:
    if name in ("export", "functional", "plots", "tables"):
        return import_module(f"torchmc.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'torchmc' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), "heads")
    globals()[name] = getattr(import_module(f"torchmc.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
