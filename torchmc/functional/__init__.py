"""Calibration errors as pure tensor functions."""

from torchmc._audit import null as _null
from torchmc._errors import binned as _binned, reliability as _reliability, smooth as _smooth
from torchmc._errors.reliability import Reliability
from torchmc._inputs.classes import top_label
from torchmc.groups.reading import taking_tables as _taking_tables

ece = _taking_tables(_binned.ece, 2)
smooth_ece = _taking_tables(_smooth.smooth_ece, 2)
reliability = _taking_tables(_reliability.reliability, 2)
noise_floor = _taking_tables(_null.noise_floor, 1)

__all__ = ["Reliability", "ece", "noise_floor", "reliability", "smooth_ece", "top_label"]
