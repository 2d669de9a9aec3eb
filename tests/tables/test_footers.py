"""Totals and notes under a table are passed over and said, and rows of data are not."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.tables.forms import aligned, clean_frame, delimited
from torchmc.tables import TableError, open_table, read_table

pytestmark = pytest.mark.filterwarnings("error")

FRAME = clean_frame()[["team", "risk score", "label", "income"]]
WORDS = ["Total", "TOTAL:", "Totals", "sum", "Grand Total", "Average", "avg.", "Mean :", "Summe"]
FOOTERS = [
    *([[word, 0.5, 0.45, 4000.5]] for word in [*WORDS, "All", "Total (n=40)", "Weighted average"]),
    [["Total", 20.5, 18, 180000]],
    [["Average", 0.5, 0, 4000]],
    [["Total", None, None, None]],
    [[None, "Total", 18, None]],
    [[None, 0.5, 0.45, None]],
    [[], ["Total", 20.5, 18, None], ["Average", 0.5, 0.45, "#DIV/0!"], [], ["Source: our books"]],
    [["count", 40, 40, 40], ["mean", 0.5, 0.45, 9], ["50%", 0.5, 0, 9], ["max", 0.9, 1, 9]],
    [["* provisional"], ["Figures are in euros"]],
    [[], ["Confidential"]],
    [["Source:", "Risk team"], ["Rows:", 40]],
    [["Note: scores are rounded", " as agreed", " in March", " by all", " of us"]],
    [["(40 rows)"]],
    [[], ["(40 rows affected)"], [], ["Completion time: 2024-03-01T10:00:00"]],
    [["-----", "-----"], ["40 rows selected."]],
]


def saved(path, footer, frame=FRAME):
    if path.suffix == ".csv":
        path.write_bytes(delimited(frame, edit=lambda rows: [*rows, *footer]))
        return path
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.to_numpy().tolist(), *footer]:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("footer", FOOTERS, ids=str)
def test_a_footer_is_passed_over_and_said(tmp_path, name, footer):
    path = saved(tmp_path / name, footer)
    with pytest.warns(UserWarning, match=f"{name}: passed over.*row {41 + len(footer)} "):
        frame = read_table(path, ["risk score", "label"])
    assert frame.to_dict("list") == FRAME[["risk score", "label"]].to_dict("list")


@pytest.mark.parametrize("rows", [2, 510, 511, 512, 1023, 1500])
def test_a_footer_is_found_wherever_a_batch_ends(tmp_path, rows):
    frame = clean_frame(rows)
    footer = [[0.5, 0.45, "Average", 1], *[[""] * 4] * 600, ["Source: our books"]]
    with pytest.warns(UserWarning, match=f"row {rows + 2} .'Average'., row {rows + 603} "):
        found = read_table(saved(tmp_path / "t.csv", footer, frame), list(frame))
    assert found.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("columns", [["label"], list(FRAME)])
def test_psql_is_read_as_it_prints(tmp_path, columns):
    (tmp_path / "t.txt").write_bytes(aligned(FRAME[columns]) + b"(40 rows)\n\n")
    with pytest.warns(UserWarning, match=r"row 43 \('\(40 rows\)'\)"):
        assert read_table(tmp_path / "t.txt").to_dict("list") == FRAME[columns].to_dict("list")


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize(
    "last",
    [
        [["Average", 0.5, 1, 9], ["Good", 0.5, 1, 9], ["Average", 0.25, 0, 9]],
        [["Average", 0.5, 1, 9]] * 35,
        [["Max", 0.5, 1, 9]],
        [["Max Weber", 0.5, 1, None]],
        [["Total Energies", 0.5, 1, 9]],
        [["Below average", 0.5, 1, 9]],
        [["Note: late", 0.5, None, 9]],
        [[None, 0.5, 1, 9]],
        [["x", 0.5, 0.5, 9]],
        [["Ann", None, None, None]],
    ],
    ids=lambda rows: str(rows[-1]),
)
def test_data_that_resembles_a_footer_is_kept(tmp_path, name, last):
    assert len(read_table(saved(tmp_path / name, last))) == len(FRAME) + len(last)


def test_a_total_is_told_from_a_level_of_the_same_name(tmp_path):
    frame = FRAME.assign(team=np.resize(["Good", "Average"], len(FRAME)))
    with pytest.warns(UserWarning, match=r"table: row 42 \('Average'\);"):
        found = read_table(saved(tmp_path / "t.csv", [["Average", 0.5, 0.45, 9]], frame))
    pd.testing.assert_frame_equal(found, frame, check_dtype=False)


@pytest.mark.parametrize(
    ("part", "whole"), [("East Average", "Grand Average"), ("Subtotal", "Sum")]
)
def test_subtotals_among_the_data_are_refused(tmp_path, part, whole):
    footer = [[part, 0.5, 0.4, 9], ["West", 0.5, 1, 9], [whole, 0.5, 0.45, 9]]
    with pytest.raises(TableError, match=f"row 42: '{part}' is a subtotal; save the table without"):
        read_table(saved(tmp_path / "t.csv", footer))


def test_a_copy_keeps_the_footer_and_adds_nothing_to_it(tmp_path):
    footer = [["Average", 0.5, "=AVERAGE(C2:C41)", None], [], ["Source: our books"]]
    for name in ("t.csv", "t.xlsx"):
        with pytest.warns(UserWarning, match="passed over"):
            table = open_table(saved(tmp_path / name, footer), ["risk score"])
        table.write_with(tmp_path / f"out-{name}", "new", np.full(len(FRAME), 0.25))
    before, after = ((tmp_path / name).read_text("utf-8") for name in ("t.csv", "out-t.csv"))
    assert after.splitlines()[41:] == before.splitlines()[41:]
    assert after.splitlines()[40].endswith(",0.25")
    before, after = (openpyxl.load_workbook(tmp_path / n).active for n in ("t.xlsx", "out-t.xlsx"))
    assert [row[:-1] for row in after.values] == list(before.values)
    assert [cell.value for cell in after["E"]] == ["new", *[0.25] * 40, None, None, None]
