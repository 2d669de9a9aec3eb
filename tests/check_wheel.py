"""Install a wheel outside the checkout and run its commands there: check_wheel.py WHEEL."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def check(wheel, folder):
    site = folder / "site"
    install = ["pip", "install", "-q", "--no-deps", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", *install], check=True)

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *command], cwd=folder, env=environment, text=True
        )

    homes = "import lightning_modules as a, torchmc as b; print(a.__file__, b.__file__)"
    assert run("-c", homes).count(str(site)) == 2

    demo = run(site / "bin" / "torchmc-train")
    assert "Multicalibrate" in demo, demo
    assert "Leave the model" in demo, demo

    rows = [
        f"0.5,{int(i % 10 < (8 if i < 400 else 5))},{'north' * (i < 400)}x" for i in range(2000)
    ]
    (folder / "scores.csv").write_text("\n".join(["p,y,region", *rows]))
    options = ["--score", "p", "--label", "y", "--groups", "region", "--html", "audit.html"]
    report = run(site / "bin" / "torchmc", "audit", "scores.csv", *options)
    assert "Multicalibrate" in report, report
    assert "region=northx" in (folder / "audit.html").read_text(encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(sys.argv[1]).resolve(), Path(scratch))
    print("The wheel's commands run.")
