"""Calibration errors as pure tensor functions."""

from torchmc._audit.null import noise_floor
from torchmc._errors.binned import ece
from torchmc._errors.reliability import Reliability, reliability
from torchmc._errors.smooth import smooth_ece
from torchmc._inputs.classes import top_label

__all__ = ["Reliability", "ece", "noise_floor", "reliability", "smooth_ece", "top_label"]
