"""The mathematics, as pure tensor functions."""

from torchmc.functional.binned import ece
from torchmc.functional.multiclass import top_label
from torchmc.functional.noise import noise_floor
from torchmc.functional.smooth import Reliability, reliability, smooth_ece

__all__ = ["Reliability", "ece", "noise_floor", "reliability", "smooth_ece", "top_label"]
