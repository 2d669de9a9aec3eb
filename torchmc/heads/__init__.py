"""Calibration heads: ``nn.Module`` s that map logits to probabilities."""

from torchmc.heads.base import Head, fit_together
from torchmc.heads.beta import BetaCalibration
from torchmc.heads.calibrated import Calibrated
from torchmc.heads.group_splines import GroupSplines
from torchmc.heads.histogram import HistogramBinning
from torchmc.heads.hjz import HJZ
from torchmc.heads.hkrr import HKRR
from torchmc.heads.isotonic import IsotonicRegression
from torchmc.heads.platt import PlattScaling
from torchmc.heads.storage import load, pack, unpack
from torchmc.heads.temperature import MulticlassTemperatureScaling, TemperatureScaling
from torchmc.heads.top_label import TopLabel

__all__ = [
    "HJZ",
    "HKRR",
    "BetaCalibration",
    "Calibrated",
    "GroupSplines",
    "Head",
    "HistogramBinning",
    "IsotonicRegression",
    "MulticlassTemperatureScaling",
    "PlattScaling",
    "TemperatureScaling",
    "TopLabel",
    "fit_together",
    "load",
    "pack",
    "unpack",
]
