import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _contain_the_trainer(tmp_path, monkeypatch):
    """A Trainer writes to the working directory, and sets process-wide flags and variables."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    torch.use_deterministic_algorithms(False)
    os.environ.clear()
    os.environ.update(environment)
