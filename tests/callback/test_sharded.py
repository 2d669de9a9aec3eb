"""FSDP, FSDP2 and tensor parallelism on two CPU processes, against the consolidated model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.callback.sharded import CASES, HOLDOUT, Layers
from tests.callback.toys import expected_scalars
from torchmc import Calibrated, PlattScaling
from torchmc.heads.provenance import fingerprint

X, Y, GROUPS = HOLDOUT


def test_a_sharded_model_gets_the_head_of_its_consolidated_weights(tmp_path):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.callback.sharded", tmp_path, *CASES],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr[-5000:]
    for rank in range(2):
        results = torch.load(tmp_path / f"rank{rank}.pt", weights_only=False)
        for case in CASES:
            check(case, rank, results[case], torch.load(tmp_path / f"{case}.ckpt")["state_dict"])


def check(case, rank, got, weights):
    model = Layers()
    model.load_state_dict(weights)
    head, tolerance = got["head"], 0.02 if case == "fsdp-mixed" else 1e-4
    assert head.metadata["weights_sha256"] == fingerprint(model), case
    assert got["from the checkpoint"] == head.metadata, case
    assert got["other hash"] == fingerprint(Layers(1)) != fingerprint(model), case
    assert "other weights" in got["other weights"], case
    assert "were in the loader" in got["training rows"], case
    assert got["rows"] == len(X), case

    with torch.no_grad():
        served = Calibrated(model, head)(X)
        direct = PlattScaling().fit(model(X), Y)(model(X))
    torch.testing.assert_close(served, direct, atol=tolerance, rtol=0)
    torch.testing.assert_close(got["served"].float(), served, atol=tolerance, rtol=0)
    own = served if case == "tensor-parallel" else served[rank::2]
    torch.testing.assert_close(got["predicted"][: len(own)], own, atol=tolerance, rtol=0)
    expected = expected_scalars("test/calibrated", served, Y, GROUPS)
    assert {tag: got["tested"][tag] for tag in expected} == pytest.approx(expected, abs=tolerance)
    assert got["reloaded"] == got["tested"], case
