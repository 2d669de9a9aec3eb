"""Decide whether a Triton kernel may stand in for its torch form."""

import warnings
from collections.abc import Callable, Hashable
from importlib import import_module
from types import ModuleType

import torch

from torchmc._ops.policy import is_capturing

TRIAL_ROWS = 256

_trusted: dict[Hashable, ModuleType] = {}
_failed: set[torch.device] = set()


def trusted_kernels(
    device: torch.device, variant: Hashable, agrees: Callable[[ModuleType], bool]
) -> ModuleType | None:
    """The module of kernels, or None where the torch form has to do the work.

    The first time that a ``variant`` of a kernel is asked for, ``agrees(kernels)`` builds it and
    compares it with the torch form on a few rows. One failure retires all kernels on the device.
    """
    if device in _failed:
        return None
    if (device, variant) not in _trusted and not is_capturing(device):  # a trial would end it
        try:
            kernels = import_module("torchmc._ops.kernels")
            problem = None if agrees(kernels) else "a kernel disagrees with its torch form"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no Triton, no C compiler, or a GPU that it cannot build for
            problem = f"{type(error).__name__}: {error}"
        if problem is not None:
            _failed.add(device)
            warnings.warn(
                f"torchmc cannot use its Triton kernels on {device} ({problem}). It uses plain "
                "torch instead, which gives the same results. TORCHMC_KERNELS=0 skips the attempt.",
                stacklevel=2,
            )
            return None
        _trusted[device, variant] = kernels
    return _trusted.get((device, variant))
