"""Each command gives the same result however the table was saved or handed over."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather

from tests.tables.forms import from_r
from torchmc.tables import read_table

AUDIT = "--score score --label label --groups job age --simulations 20"


def as_polars(frame, name):
    table = pa.Table.from_pandas(frame)
    codes, levels = frame.job.factorize(sort=True)
    job = pa.DictionaryArray.from_arrays(
        codes.astype("uint32"), pa.array(list(levels), pa.string_view())
    )
    feather.write_feather(table.set_column(2, "job", job), name)


SAVERS = {
    "t.csv.zip": lambda frame, name: frame.to_csv(name, index=False),
    "t.csv.xz": lambda frame, name: frame.to_csv(name, index=False),
    "T.CSV.GZ": lambda frame, name: frame.to_csv(name, index=False),
    "t.json": lambda frame, name: frame.to_json(name, orient="records", double_precision=15),
    "t.feather": pd.DataFrame.to_feather,
    "t.arrow": as_polars,
    "t.txt": lambda frame, name: Path(name).write_bytes(from_r(frame, " ")),
}


@pytest.fixture
def calibrated(scores, run):
    run("fit scores.csv --score score --label label --groups job --holdout 0 -o head")
    run("apply head scores.csv -o clean.csv")
    return read_table("clean.csv").calibrated.tolist()


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_is_audited_and_copied_alike(scores, calibrated, run, name):
    SAVERS[name](scores, name)
    assert run(f"audit {name} {AUDIT}") == run(f"audit scores.csv {AUDIT}")
    run(f"apply head {name} -o out-{name}")
    copy = read_table(f"out-{name}")
    assert copy.pop("calibrated").tolist() == pytest.approx(calibrated)
    pd.testing.assert_frame_equal(copy, read_table(name))
    if ".csv" in name.lower():
        assert pd.read_csv(f"out-{name}").calibrated.tolist() == pytest.approx(calibrated)


def test_a_folder_is_copied_to_one_file_outside_it(scores, calibrated, run):
    scores.assign(expected=calibrated).to_parquet("parts", partition_cols=["job"])
    assert run(f"audit parts {AUDIT}").count("job=007") > 0
    assert "must end in '.parquet'" in run("apply head parts -o out", status=2)
    assert "become part of parts" in run("apply head parts -o parts/out.parquet", status=2)
    run("apply head parts -o out.parquet")
    copy = pd.read_parquet("out.parquet")
    assert len(copy) == len(scores)
    assert copy.calibrated.tolist() == pytest.approx(copy.expected.tolist())


def test_standard_input(scores, calibrated, run, monkeypatch):
    content = Path("scores.csv").read_bytes()
    pipe(monkeypatch, content)
    assert run(f"audit - {AUDIT}") == run(f"audit scores.csv {AUDIT}")
    pipe(monkeypatch, content)
    assert "must end in '.csv'" in run("apply head - -o out.xlsx", status=2)
    assert "name a file" in run("apply head - -o -", status=2)
    run("apply head - -o out.csv")
    assert Path("out.csv").read_bytes() == Path("clean.csv").read_bytes()
    pipe(monkeypatch, scores.to_parquet())
    assert "standard input (read as delimited text)" in run(f"audit - {AUDIT}", status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="uses /dev")
def test_a_pipe_is_read_and_a_redirected_input_is_not_replaced(calibrated):
    reading, writing = os.pipe()
    os.write(writing, b"p\n0.5\n")
    os.close(writing)
    assert read_table(f"/dev/fd/{reading}").p.tolist() == [0.5]
    os.close(reading)
    with Path("scores.csv").open() as file:
        line = [sys.executable, "-m", "torchmc.command", "apply", "head", "-", "-o", "scores.csv"]
        done = subprocess.run(line, stdin=file, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "would replace" in done.stderr) == (2, True)


def test_a_last_row_of_averages_changes_no_result(calibrated, run):
    footer = b"0.5,0.48,Average,53.2,0.5,0.01\n(2000 rows)\n"
    Path("t.csv").write_bytes(Path("scores.csv").read_bytes() + footer)
    assert run(f"audit scores.csv {AUDIT}") == run(f"audit t.csv {AUDIT}")
    assert "warning: t.csv: passed over" in run.printed.err
    run("apply head t.csv -o out.csv")
    assert "row 2002 ('Average'), row 2003 ('(2000 rows)')" in run.printed.err
    assert Path("out.csv").read_bytes() == Path("clean.csv").read_bytes() + footer


@pytest.mark.parametrize("footer", ["1000.5,960,Yhteensä,1,1,1", "Confidential"])
def test_an_unknown_footer_is_named_with_the_way_out(scores, run, footer):
    Path("t.csv").write_bytes(Path("scores.csv").read_bytes() + footer.encode())
    error = run(f"audit t.csv {AUDIT}", status=2)
    assert "row 2002" in error
    assert "a total or a note under the table, delete its row" in error
