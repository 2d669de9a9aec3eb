"""Wall time and peak memory of whole processes, on simulated data. It needs Linux.

python -m benchmarks.footprint
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.printing import duration, print_heading, print_row

COMMANDS = Path(sys.executable).parent
# In a process of its own, since a child starts with its parent's peak memory.
WRITE_FILES = """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
def write(name, rows, **levels):
    codes = {column: rng.integers(count, size=rows) for column, count in levels.items()}
    table = pd.DataFrame({
        column: pd.Categorical.from_codes(codes[column], [f"{column} {i}" for i in range(count)])
        for column, count in levels.items()
    })
    logits, shift = rng.normal(-0.5, 1.5, rows), sum(code % 3 == 1 for code in codes.values())
    table["age"], table["p"] = rng.integers(18, 90, rows), 1 / (1 + np.exp(-logits))
    table["y"] = rng.random(rows) < 1 / (1 + np.exp(-logits - 0.5 * shift))
    table.to_parquet(name)
write("large.parquet", 10_000_000, sex=2, region=10, job=10)
write("zips.parquet", 100_000, zip=3000)
"""
CLASSES = "import torch, torchmc; z = torch.randn(50_000, 1000); y = z[:, :500].argmax(1); "
PROGRAMS = {
    '`python -c "import torchmc"`': "import torchmc",
    "Importing torch and a head": "import torchmc; torchmc.GroupSplines",
    "Holding 50,000 x 1,000 logits (200 MB)": CLASSES,
    "... and fitting and applying `TopLabel(GroupSplines())`": CLASSES
    + "torchmc.TopLabel(torchmc.GroupSplines()).fit(z, y)(z)",
    "... and fitting and applying `MulticlassTemperatureScaling()`": CLASSES
    + "torchmc.MulticlassTemperatureScaling().fit(z, y)(z)",
    "... and fitting `GroupSoftmax()`": CLASSES + "torchmc.GroupSoftmax().fit(z, y)",
}
SCORES = "--score p --label y --groups"
LINES = {
    "`torchmc --help`": "torchmc --help",
    "`torchmc-train`, the demo": "torchmc-train",
    "`torchmc audit`, ten million Parquet rows and 26 groups": (
        f"torchmc audit large.parquet {SCORES} sex region job age"
    ),
    "`torchmc audit`, 100,000 rows and 3,000 zip codes": f"torchmc audit zips.parquet {SCORES} zip",
    "`torchmc fit --holdout 0`, the same": (
        f"torchmc fit zips.parquet {SCORES} zip --holdout 0 -o head.safetensors"
    ),
}


def measure(command: list[str], folder: str) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    commands = {name: [sys.executable, "-c", program] for name, program in PROGRAMS.items()}
    for name, line in LINES.items():
        program, *arguments = line.split()
        commands[name] = [str(COMMANDS / program), *arguments]
    print_heading("Whole process", "Time", "Peak memory")
    with tempfile.TemporaryDirectory() as folder:
        measure([sys.executable, "-c", WRITE_FILES], folder)
        for name, command in commands.items():
            seconds, peak = min(measure(command, folder) for _ in range(3))
            print_row(name, duration(seconds), f"{peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
