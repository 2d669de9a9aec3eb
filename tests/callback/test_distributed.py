"""Real processes, over gloo on the loopback interface, against one process."""

import functools
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.callback.scenarios import SCENARIOS
from tests.callback.toys import trainer_for

# Under ddp_spawn each Trainer call imports torch anew on each rank, so it gets few scenarios here,
# and ddp_fork, which shares its launcher, gets more. Any other can be run through scenarios.py.
FORKED = ("padded", "idle_first_rank", "selection", "best_checkpoint", "errors", "training_stream")
LAUNCHES = {
    "ddp-2": (2, [f"ddp:2:{name}" for name in SCENARIOS]),
    "ddp-3": (3, [f"ddp:3:{name}" for name in SCENARIOS]),
    "fork-and-spawn": (
        1,  # only the launcher outlives a call
        [
            *(f"ddp_fork:2:{name}" for name in FORKED),
            *("ddp_spawn:2:calibrate_only", "ddp_spawn:3:audit_only"),
            "ddp_spawn:2:training_rows",
        ],
    ),
}


@functools.cache
def on_one_process(name):
    return SCENARIOS[name](trainer_for)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_agree_with_one_process(launch, tmp_path):
    processes, runs = LAUNCHES[launch]
    finished = subprocess.run(
        [sys.executable, "-m", "tests.callback.scenarios", tmp_path, *runs],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr[-5000:]
    assert not list(tmp_path.glob("torchmc-*"))  # the workers' hand-over folders are gone
    results = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(processes)]
    for run, result in product(runs, results):
        name, got = run.split(":")[-1], result[run]
        if name in ("errors", "training_rows", "training_stream"):
            assert all(cause in message for cause, message in got.items()), got
        elif name == "best_checkpoint":
            assert all(got.values()), got
        else:
            torch.testing.assert_close({run: got}, {run: on_one_process(name)}, atol=1e-6, rtol=0)
            torch.testing.assert_close({run: got}, {run: results[0][run]}, atol=0, rtol=0)


def test_the_single_process_results_are_the_known_ones():
    five = on_one_process("five_rows")["scalars"]
    assert (five["val/ece/overall"], five["rows"]) == pytest.approx((0.18, 5), abs=1e-6)
    assert on_one_process("bare_metrics")["scalars"]["idle rank"] == pytest.approx(0.2, abs=1e-6)
    assert on_one_process("rows_within_examples")["scalars"]["rows"] == 303
