"""The stopwatch and the command line that the speed benchmarks share."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable

import torch


def choose_device(description: str | None) -> torch.device:
    """The device named on the command line, or else a GPU if there is one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{name}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}\n")
    return device


def once(job: Callable[[], object]) -> float:
    """Seconds until the job's work is done, on the device too."""
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def first_and_median(job: Callable[[], object], budget: float = 2.0) -> tuple[float, float]:
    """The first call, and the median of those after it. A job of over 5 s runs only once."""
    first = once(job)
    if first > 5:
        return first, first
    repeats = min(max(int(budget / once(job)), 3), 2000)
    return first, statistics.median(once(job) for _ in range(repeats))
