"""Inputs are never replaced, and a failure leaves the earlier output whole."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

LABELLED = "scores.csv --score score --label label"
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


def in_new_process(program, **environment):
    command = [sys.executable, "-c", f"import sys\nfrom torchmc.command import main\n{program}"]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


@pytest.fixture
def head(scores, run):
    run(f"fit {LABELLED} --method PlattScaling --holdout 0 -o head")


@pytest.mark.parametrize("name", ["scores.csv", "sub/../scores.csv", "soft.csv", "hard.csv"])
def test_no_output_replaces_the_input(head, run, name):
    Path("sub").mkdir()
    Path("soft.csv").symlink_to("scores.csv")
    Path("hard.csv").hardlink_to("scores.csv")
    before = Path("scores.csv").read_bytes()
    for line in (
        f"apply head scores.csv -o {name}",
        f"apply head {name} -o scores.csv",
        f"fit {LABELLED} -o {name}",
        f"audit {LABELLED} --html {name}",
        f"audit {LABELLED} --table {name}",
        f"audit {LABELLED} --table new.csv --html new.csv",
        "export head -o ./head",
    ):
        assert "would replace" in run(line, status=2)
    assert "not an ordinary file" in run("export head -o sub", status=2)
    assert Path("scores.csv").read_bytes() == before


@linux
def test_a_full_disk_leaves_the_earlier_output_whole(scores, head, run):
    import resource

    scores.to_parquet("scores.parquet")
    scores[:200].to_excel("scores.xlsx", engine="openpyxl")
    scores.to_json("scores.jsonl", orient="records", lines=True)
    lines = {
        **{
            f"out.{suffix}": f"apply head scores.{suffix} -o"
            for suffix in ("csv", "parquet", "xlsx", "jsonl")
        },
        "out.safetensors": f"fit {LABELLED} --holdout 0 -o",
        "out.tsv": f"audit {LABELLED} --simulations 20 --table",
    }
    for output in lines:
        Path(output).write_text("earlier")
    files = set(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for output, line in lines.items():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            error = run(f"{line} {output}", status=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error == f"torchmc: error: {output}: not written (File too large)\n"
        assert Path(output).read_text() == "earlier"
    assert set(Path().iterdir()) == files


def test_help_imports_nothing_heavy():
    done = in_new_process("""
import contextlib
for command in ([], ["audit"], ["fit"], ["apply"], ["export"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {"torch", "pandas", "numpy", "pyarrow"} & set(sys.modules)
main(["audit"])
""")
    assert done.stdout.count("usage: torchmc") == 5
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "required: FILE, --score, --label" in done.stderr


@linux
def test_without_extras_then_under_a_memory_cap_then_killed(scores, head):
    rows = np.arange(1_000_000)
    wide = pd.DataFrame({"score": 0.5, "label": rows % 2, "id": rows, "customer": rows // 2})
    wide = wide.assign(customer="c" + wide.customer.astype(str), a=rows % 1000, b=rows % 999)
    wide.assign(c=rows % 4000 * 2).to_parquet("big.parquet")
    scores.assign(job="crème").to_csv("scores.csv")
    Path("out.csv").write_text("earlier")
    program = f"""
import os, resource, signal
for extra in ("onnx", "onnxscript", "onnxruntime", "sklearn", "timm", "transformers"):
    sys.modules[extra] = None
assert main("audit {LABELLED} --groups job --simulations 20".split()) == 0
assert not {{"pytorch_lightning", "matplotlib"}} & set(sys.modules)
assert main("export head -o head.onnx".split()) == 2

audit = "audit big.parquet --score score --label label --groups "
assert main((audit + "id").split()) == 2
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, used + 2**31))
for groups in ("id", "customer", "a:levels b:levels --depth 2", "c:levels"):
    assert main((audit + groups).split()) == 2

from torchmc.tables.text import EncodedText
def write_and_die(self, target, lines):
    target.write_text(next(lines))
    os.kill(os.getpid(), signal.SIGKILL)
EncodedText.write = write_and_die
main("apply head scores.csv -o out.csv".split())
"""
    done = in_new_process(program, PYTHONIOENCODING="ascii")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert "job=cr\\xe8me" in done.stdout
    causes = [
        "'onnx' extra",
        "identifier",
        "identifier",
        "500,000 levels",
        "4,096",
        "out of memory",
    ]
    for line, cause in zip(done.stderr.splitlines(), causes, strict=True):
        assert cause in line
    assert Path("out.csv").read_text() == "earlier"
