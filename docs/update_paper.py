"""Rewrite the tables and figures of paper.md from finished studies.

Usage: python docs/update_paper.py [STUDIES]
"""

import json
import re
import shutil
import sys
from pathlib import Path

import pandas as pd

from lightning_modules.study.scoring import ERM
from torchmc.files import replacing

DOCS = Path(__file__).parent
DATASETS = {"credit_default": "Credit Default", "bank_marketing": "Bank Marketing"}
METHODS = [ERM, "HKRR", "HJZ", "Platt", "Temp", "Isotonic", "GroupSplines"]


def short(value: float) -> str:
    return f"{value:.3f}".removeprefix("0")


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def beside_the_paper(study: Path) -> str:
    reported = pd.read_csv(DOCS / "paper-reported.csv", comment="#", index_col=[0, 1, 2])
    rows = []
    for model, ours in pd.read_csv(study / "summary.csv").groupby("model", sort=False):
        for method, row in ours.set_index("method").loc[METHODS].iterrows():
            paper = reported.T.get((study.name, model, method), {})
            note = {metric: f" ({short(value)})" for metric, value in paper.items()}
            both = {metric: short(row[metric]) + note.get(metric, "") for metric in reported}
            deviation = f" ± {short(row['max_smece_sd'])}{note.get('max_smece', '')}"
            rows.append(
                {
                    "Model": str(model) if method == ERM else "",
                    "Method": str(method),
                    "Fraction": f"{row['fraction']:g}",
                    "ECE": both["ece"],
                    "Max ECE": both["max_ece"],
                    "smECE": both["smece"],
                    "Max smECE": short(row["max_smece"]) + deviation,
                    "Noise floor": short(row["noise_floor"]),
                    "Accuracy": both["accuracy"],
                    "Log loss": short(row["log_loss"]),
                }
            )
    return markdown(rows)


def by_log_loss(studies: Path) -> str:
    rows = []
    for dataset, title in DATASETS.items():
        runs = pd.read_parquet(studies / dataset / "runs.parquet").query("fraction == 0.4")
        for model, of_model in runs.groupby("model", sort=False):
            means = of_model.groupby(["method", "head"])[["val_log_loss", "log_loss"]].mean()
            chosen = means.sort_values("val_log_loss").groupby("method")["log_loss"].first()
            losses = {method: f"{chosen[method]:.4f}".removeprefix("0") for method in METHODS}
            lowest = min(losses.values(), key=float)
            marked = {m: f"**{loss}**" if loss == lowest else loss for m, loss in losses.items()}
            rows.append({"Dataset": title, "Model": str(model), **marked})
    return markdown(rows)


def cost(studies: Path) -> str:
    stages = {"base_models": "Base models", "post_processing": "48 heads", "floors": "Noise floors"}
    rows = []
    for dataset, title in DATASETS.items():
        seconds = json.loads((studies / dataset / "study.json").read_bytes())["cpu_seconds"]
        rows.append(
            {"Dataset": title} | {name: f"{seconds[s]:,.0f} s" for s, name in stages.items()}
        )
    return markdown(rows)


def main(studies: Path) -> None:
    tables = {dataset: beside_the_paper(studies / dataset) for dataset in DATASETS}
    tables |= {"log_loss": by_log_loss(studies), "cost": cost(studies)}
    page = re.sub(
        r"<!-- table: (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- table: {found[1]} -->\n\n{tables[found[1]]}\n\n<!-- end -->",
        (DOCS / "paper.md").read_text("utf-8"),
        flags=re.DOTALL,
    )
    with replacing(DOCS / "paper.md") as draft:
        draft.write_text(page, "utf-8")
    for dataset in DATASETS:
        for figure in ("tradeoff.png", "fractions.png"):
            shutil.copyfile(studies / dataset / figure, DOCS / f"images/paper-{dataset}-{figure}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "studies"))
