import os

import pytest
import torch

from tests.callback import toys
from tests.conftest import CUDA
from torchmc._ops import policy


@pytest.fixture(params=["cpu", "cpu as an accelerator", CUDA])
def device(request, monkeypatch):
    """A Trainer cannot use the stand-in, so here the CPU takes an accelerator's policy."""
    monkeypatch.setattr(toys, "ACCELERATOR", request.param.split()[0])
    if request.param == "cpu as an accelerator":
        monkeypatch.setattr(policy, "_CPU", policy._ACCELERATOR)


@pytest.fixture(autouse=True)
def _contain_the_trainer(tmp_path, monkeypatch):
    """A Trainer writes to the working directory, and sets process-wide flags and variables."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    torch.use_deterministic_algorithms(False)
    os.environ.clear()
    os.environ.update(environment)
