import os
from pathlib import Path

import pytest
import torch

# The suite runs one process a core, and so do the processes that it starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

REAL_DATA = os.environ.get("TORCHMC_DATA")


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("TORCHMC_DATA is not set")
    return Path(REAL_DATA)
