"""``read_table`` and ``open_table`` beside ``pandas.read_csv``, on a million simulated rows.

python -m benchmarks.reading
"""

import csv
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd

from benchmarks.printing import duration, print_heading, print_row
from benchmarks.timing import first_and_median
from torchmc.tables import open_table, read_table

ROWS = 1_000_000


def simulate(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    score = rng.random(rows)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "job": rng.choice(["farmer", "nurse", "retired", "self-employed"], rows),
            "city": rng.choice(["Oslo", "Lima", "New York", "Zürich"], rows),
            "age": rng.integers(18, 90, rows),
            "score": score,
            "label": (rng.random(rows) < score).astype(int),
        }
    )


def forms(frame: pd.DataFrame) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each form's name, its text, and what pandas has to be told about it."""
    save = partial(frame.to_csv, index=False, lineterminator="\n")
    plain = save()
    yield "Plain", plain, {}
    yield "Text in quotes", save(quoting=csv.QUOTE_NONNUMERIC), {}
    yield "CRLF", plain.replace("\n", "\r\n"), {}
    untidy = "Scores for March\n" + plain.replace("\n500,", "\n\n500,") + "Source: our books\n"
    yield "A title, a blank line and a footer", untidy, {"skiprows": 1, "nrows": len(frame)}
    german = {"sep": ";", "decimal": ","}
    yield "Semicolons and decimal commas", save(**german), german


def main() -> None:
    print_heading(f"{ROWS:,} rows of CSV", "`open_table`", "`read_table`", "`pandas.read_csv`")
    with tempfile.TemporaryDirectory() as folder, catch_warnings(action="ignore"):
        path = Path(folder, "scores.csv")
        for name, text, options in forms(simulate(ROWS)):
            path.write_bytes(text.encode())
            readers = (open_table, read_table, partial(pd.read_csv, **options))
            seconds = (first_and_median(partial(read, path))[1] for read in readers)
            print_row(name, *map(duration, seconds))


if __name__ == "__main__":
    main()
