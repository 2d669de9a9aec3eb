"""Everything that depends on the kind of device. No other file asks which one it is on.

The CPU wants blocks that stay in its cache, and reads a value for nothing. An accelerator wants
few, large operations, and must finish all that is queued before the host can read a value.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")
KERNELS, GRAPHS = os.environ.get("TORCHMC_KERNELS"), os.environ.get("TORCHMC_CUDA_GRAPHS")
_WITHOUT_FLOAT64 = "mps"
_FEWEST_ROWS = 256  # of a block
_HUGE = 2**19  # numbers, from which NumPy asks the system for huge pages

# glibc hands freed memory back to the system until it has seen a block this large freed. Before
# that, every block of rows is paged in anew, which takes longer than the arithmetic on it.
np.empty(31 * 2**20, np.uint8)


class Policy(NamedTuple):
    block: int  # how many numbers one operation should take
    free_reads: bool
    steps_a_check: int  # cheap steps of a solver between two looks at its convergence
    widths_a_round: int  # of the search for smECE


_CPU = Policy(block=2**19, free_reads=True, steps_a_check=1, widths_a_round=1)
_ACCELERATOR = Policy(block=2**26, free_reads=False, steps_a_check=3, widths_a_round=32)


def policy(device: torch.device) -> Policy:
    return _CPU if device == HOST or device.type == "cpu" else _ACCELERATOR


def has_float64(device: torch.device) -> bool:
    return device == HOST or device.type != _WITHOUT_FLOAT64


def working_device(device: torch.device) -> torch.device:
    """Where to compute in float64 for data on ``device``."""
    return device if has_float64(device) else HOST


def wants_kernels(device: torch.device) -> bool:
    """On CUDA unless ``TORCHMC_KERNELS=0``; with ``=1`` anywhere, for Triton's interpreter."""
    wanted = KERNELS == "1" or (KERNELS != "0" and device != HOST and device.type == "cuda")
    return wanted and not is_traced()


def wants_graphs(device: torch.device) -> bool:
    """Only with ``TORCHMC_CUDA_GRAPHS=1``, and never inside a capture of the user's own."""
    return GRAPHS == "1" and device.type == "cuda" and not is_capturing(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def product_dtype(device: torch.device) -> torch.dtype:
    """For large matrix products: float32, unless the user has let torch round that further."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def without_autocast(tables: Tensor) -> AbstractContextManager[object]:
    """A context in which products with ``tables`` keep their dtype. Float64 always does."""
    kind = tables.device.type
    exposed = tables.dtype != torch.float64 and torch.amp.is_autocast_available(kind)
    if exposed and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()


def can_look(values: Tensor) -> bool:
    """Whether reading these values costs no wait, and breaks no trace."""
    return policy(values.device).free_reads and not is_traced()


def surely_none(flags: Tensor) -> bool:
    """True if no flag is set and that is free to know. For skipping work that changes nothing."""
    return can_look(flags) and not flags.any()


def read_numbers(scalars: list[Tensor]) -> list[float]:
    """The values of 0-d tensors on one device, for at most one wait."""
    if not scalars or can_look(scalars[0]):
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.double() for scalar in scalars]).tolist()


def moved(device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Small tensors of one device on another, in one transfer. Integers must be under 2**53."""
    if tensors[0].device == device:
        return tensors
    joined = torch.cat([tensor.double().flatten() for tensor in tensors]).to(device)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return tuple(part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True))


def allocate(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty(shape)``. A large one from NumPy is first written ten times as fast."""
    dtype = dtype or like.dtype
    if can_look(like) and math.prod(shape) >= _HUGE:
        memory = np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(memory).view(dtype)
    return like.new_empty(shape, dtype=dtype)


def sort_in_place(keys: Tensor) -> Tensor:
    """Sort ``(N,)`` keys on the CPU. Torch would also find their order, at five times the cost."""
    keys.numpy().sort()
    return keys


def true_entries(flags: Tensor) -> Tensor:
    """The flat places of the true ones among contiguous booleans. It waits for the device."""
    if not can_look(flags):
        return flags.view(-1).nonzero()[:, 0]
    return torch.from_numpy(np.flatnonzero(flags.numpy()))  # about twice as quick


def row_blocks(rows: int, width: int, device: torch.device) -> list[slice]:
    """Slices of rows, sized so that ``width`` numbers a row stay in cache or fill a GPU."""
    if rows <= _FEWEST_ROWS:
        return [slice(0, rows)]
    size = max(_FEWEST_ROWS, at_a_time(width, device))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def at_a_time(size: int, device: torch.device) -> int:
    """How many things of ``size`` numbers each to put in one batch."""
    return max(1, policy(device).block // max(size, 1))


def in_blocks(function: Callable[..., Tensor], *columns: Tensor, width: int = 8) -> Tensor:
    """``function(*columns)``, for one that treats each row alone, without large temporaries."""
    rows = columns[0].shape[0]
    # A loop over rows would fix their number in a traced program.
    if is_traced() or len(blocks := row_blocks(rows, width, columns[0].device)) == 1:
        return function(*columns)
    result = None
    for block in blocks:
        part = function(*(column[block] for column in columns))
        result = allocate(part, rows, *part.shape[1:]) if result is None else result
        result[block] = part
    assert result is not None
    return result
