"""Run a solver's step many times, on CUDA as a recorded graph."""

import functools
from collections.abc import Callable

import torch

from torchmc._ops.policy import wants_graphs

Step = Callable[[], None]


def repeatable(step: Step, device: torch.device) -> Step:
    """A function that does what ``step`` does.

    A step changes tensors in place, keeps every shape, and reads no value on the host. Where
    graphs are wanted, its first call runs as it is, which loads libraries and builds kernels. The
    second is recorded, and from then on one launch replays all its operations.
    """
    if not wants_graphs(device):
        return step
    graph, warm = None, False

    def run() -> None:
        nonlocal graph, warm
        if not warm:
            warm = True
            return step()
        if graph is None:
            graph = _recorded(step, device)
        graph.replay()

    return run


def _recorded(step: Step, device: torch.device) -> torch.cuda.CUDAGraph:
    """Not ``torch.cuda.graph``, which waits for the device and empties the user's memory cache."""
    graph, (stream, pool) = torch.cuda.CUDAGraph(), _workspace(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # In the default mode, a loader's pinning thread would spoil the capture.
        graph.capture_begin(pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            step()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _workspace(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """The default stream cannot record, and one pool lets each fit reuse the last one's memory."""
    with torch.cuda.device(device):
        return torch.cuda.Stream(device), torch.cuda.MemPool()
