"""Calibration heads: ``nn.Module`` s that map logits to probabilities. Each name here is public."""

from torchmc.heads.base import Head as Head, load as load
from torchmc.heads.beta import BetaCalibration as BetaCalibration
from torchmc.heads.calibrated import Calibrated as Calibrated
from torchmc.heads.feature_correction import FeatureCorrection as FeatureCorrection
from torchmc.heads.group_softmax import GroupSoftmax as GroupSoftmax
from torchmc.heads.group_splines import GroupSplines as GroupSplines
from torchmc.heads.histogram import HistogramBinning as HistogramBinning
from torchmc.heads.hjz import HJZ as HJZ
from torchmc.heads.hkrr import HKRR as HKRR
from torchmc.heads.isotonic import IsotonicRegression as IsotonicRegression
from torchmc.heads.per_label import PerLabel as PerLabel
from torchmc.heads.platt import PlattScaling as PlattScaling
from torchmc.heads.temperature import (
    MulticlassTemperatureScaling as MulticlassTemperatureScaling,
    TemperatureScaling as TemperatureScaling,
)
from torchmc.heads.top_label import TopLabel as TopLabel
