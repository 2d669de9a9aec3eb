import shlex

import numpy as np
import pandas as pd
import pytest

from torchmc.command import main


@pytest.fixture
def scores(tmp_path, monkeypatch):
    """Simulated scores that are too low for the retired, in ``./scores.csv``."""
    rng = np.random.default_rng(0)
    logit, job = rng.normal(size=2000), rng.choice(["007", "NA", "retired"], 2000)
    truth = 1 / (1 + np.exp(-logit - 1.5 * (job == "retired")))
    frame = pd.DataFrame(
        {
            "score": 1 / (1 + np.exp(-logit)),
            "label": (rng.random(2000) < truth).astype(int),
            "job": job,
            "age": rng.integers(18, 90, 2000),
            "truth": truth,
            "logit": logit,
        }
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("scores.csv", index=False)
    return frame


@pytest.fixture
def run(capsys):
    """Run a command line. Gives what it printed: on standard error, one line, if it fails."""

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        run.printed = capsys.readouterr()
        if status == 2:
            assert (run.printed.out, run.printed.err.count("\n")) == ("", 1)
        return run.printed.err if status == 2 else run.printed.out

    return run
