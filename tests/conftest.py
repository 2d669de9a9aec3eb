import contextlib
import os
from pathlib import Path

import pytest
import torch

# The suite runs one process a core, and so do the processes that it starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode asks for it
torch.set_num_threads(1)

REAL_DATA = os.environ.get("TORCHMC_DATA")


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("TORCHMC_DATA is not set")
    return Path(REAL_DATA)


NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = pytest.param("cuda", marks=NEEDS_CUDA)


@pytest.fixture(params=["cpu", "stand-in", CUDA])
def device(request, monkeypatch):
    """Each device in turn. The inputs from ``tests.examples`` are then made on it."""
    from tests import devices, examples

    standing_in = request.param == "stand-in"
    device = devices.REMOTE if standing_in else torch.empty(0, device=request.param).device
    monkeypatch.setattr(examples, "DEVICE", device)
    with devices.StandIn() if standing_in else contextlib.nullcontext():
        yield device


@pytest.fixture(params=["cpu", CUDA])
def accelerator(request):
    """The real devices, for autocast and compilers, which cannot use the stand-in."""
    return request.param
