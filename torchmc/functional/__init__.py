"""The mathematics, as pure tensor functions."""

from torchmc._audit.null import noise_floor
from torchmc._errors.binned import ece
from torchmc._errors.smooth import Reliability, reliability, smooth_ece
from torchmc._inputs.classes import top_label

__all__ = ["Reliability", "ece", "noise_floor", "reliability", "smooth_ece", "top_label"]
