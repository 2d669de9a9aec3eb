import datetime
import gzip
import re
from decimal import Decimal
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.chart import BarChart, Reference

from tests.tables.forms import FORMS, clean_frame, save
from torchmc.tables import open_table, read_table, write_results


def extend(path, columns, values, name="new"):
    target = path.with_name(f"out-{path.name}")
    open_table(path, columns).write_with(target, name, np.array(values))
    return target


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gains_a_column_and_keeps_the_rest(tmp_path, form):
    frame = clean_frame()
    path = save(tmp_path, form, frame)
    values = np.random.default_rng(0).random(len(frame)) ** 9
    target = extend(path, list(frame), values)
    after = read_table(target)
    assert after.pop("new").tolist() == values.tolist()
    pd.testing.assert_frame_equal(after, read_table(path))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            'T\r\n\r\np,x\r\n0.50,"a\nb"\r\n,\r\n1, 007 ',
            'T\r\n\r\np,x,new\r\n0.50,"a\nb",0.25\r\n,\r\n1, 007 ,1.0',
        ),
        ("\ufeffp;x\n0,5;é\n1;NA\n", "\ufeffp;x;new\n0,5;é;0,25\n1;NA;1,0\n"),
        ("p,x,y\n0.5\n1,a,b,,\n", "p,x,y,new\n0.5,,,0.25\n1,a,b,1.0,,\n"),
        ('"p" "x"\n"1" 0.5 "a b"\n"2" 1 NA\n', '"p" "x" new\n"1" 0.5 "a b" 0.25\n"2" 1 NA 1.0\n'),
        ("p\n0.5\n1\n", "p,new\n0.5,0.25\n1,1.0\n"),
        ("p\n0,5\n1\n", "p;new\n0,5;0,25\n1;1,0\n"),
    ],
)
def test_delimited_text_keeps_its_bytes(tmp_path, before, after):
    (tmp_path / "t.csv").write_bytes(before.encode())
    assert extend(tmp_path / "t.csv", ["p"], [0.25, 1]).read_bytes() == after.encode()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_the_encoding_and_compression_are_kept(tmp_path, encoding):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("p,x\n1,é€\n".encode(encoding)))
    written = gzip.decompress(extend(tmp_path / "t.csv.gz", ["p"], [0.5]).read_bytes())
    assert written == "p,x,new\n1,é€,0.5\n".encode(encoding)


def test_json_lines_keep_their_bytes(tmp_path):
    line = '{"p":0.50, "big":1e400,"x":{"y":"}\u2028"}%s} \r\n\n'
    (tmp_path / "t.jsonl").write_bytes((line % "").encode())
    written = extend(tmp_path / "t.jsonl", ["p"], [0.25], 'a"b').read_bytes().decode()
    assert written == line % ', "a\\"b": 0.25'


def test_a_json_array_keeps_its_bytes(tmp_path):
    text = '[\r\n {"p": 0.50, "x": {"y": "}{"}%s\r\n },{"p":1%s}\r\n]'
    (tmp_path / "t.json").write_bytes((text % ("", "")).encode())
    written = extend(tmp_path / "t.json", ["p"], [0.25, 1]).read_bytes().decode()
    assert written == text % (', "new": 0.25', ', "new": 1.0')


@pytest.mark.parametrize("spark", [False, True])
def test_parquet_keeps_types_and_metadata(tmp_path, spark):
    columns = {
        "p": [0.5, 1.0],
        "key": [2**62 + 1, None],
        "money": [Decimal("1.10"), None],
        "tags": [["a"], []],
        "until": [datetime.datetime(9999, 12, 31), None],
    }
    table = pa.table(columns, metadata={"owner": "risk"})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=spark)
    after = pq.read_table(extend(tmp_path / "t.parquet", ["p"], [0.25, 1]))
    assert after.drop_columns("new").equals(table)
    assert after.schema.metadata[b"owner"] == b"risk"


def test_a_workbook_keeps_formulas_their_results_styles_and_charts(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["p", "id"], ["=1/2", "007"], [], [1, "x"]):
        sheet.append(row)
    sheet["A4"].number_format = sheet["C4"].number_format = sheet["F4"].number_format = "0%"
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 2, 1, 4))
    book.create_sheet("Chart").add_chart(chart)
    book.save(tmp_path / "unsolved.xlsx")
    with ZipFile(tmp_path / "unsolved.xlsx") as old, ZipFile(tmp_path / "t.xlsx", "w") as new:
        for part in old.namelist():  # store the formula's result, as Excel does
            new.writestr(part, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>0.5</v>", old.read(part)))

    target = extend(tmp_path / "t.xlsx", ["p"], [0.25, 1], "=SUM(<b>)")
    with ZipFile(tmp_path / "t.xlsx") as old, ZipFile(target) as new:
        changed = [part for part in old.namelist() if old.read(part) != new.read(part)]
        assert re.findall(rb'r="([A-Z])4"', new.read(changed[0])) == [b"A", b"B", b"C", b"F"]
    assert changed == ["xl/worksheets/sheet1.xml"]
    sheet = openpyxl.load_workbook(target).active
    assert (sheet["A2"].value, sheet["A4"].number_format) == ("=1/2", "0%")
    assert [cell.value for cell in sheet["C"]] == ["=SUM(<b>)", 0.25, None, 1]
    assert sheet["C1"].data_type == "s"
    assert openpyxl.load_workbook(target, data_only=True).active["A2"].value == 0.5


def test_names_stay_text_in_results(tmp_path):
    names = ["=1+1", "@cmd", "-2", "#N/A", '<b>"a/b"</b>, $x$']
    frame = pd.DataFrame({"group": names, "gap": -0.5})
    for suffix in ("xlsx", "csv", "tsv", "parquet", "jsonl"):
        write_results(frame, tmp_path / f"t.{suffix}")
        guarded = [f"'{name}" for name in names[:3]] + names[3:] if "sv" in suffix else names
        expected = {"group": guarded, "gap": [-0.5] * 5}
        assert read_table(tmp_path / f"t.{suffix}").to_dict("list") == expected
    assert {c.data_type for c in openpyxl.load_workbook(tmp_path / "t.xlsx").active["A"]} == {"s"}


def test_a_last_column_of_formulas_without_a_header_is_kept(tmp_path):
    book = openpyxl.Workbook()
    for row in (["p"], [0.5, "=A2*2"], [0.25, "=A3*2"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    copy = openpyxl.load_workbook(extend(tmp_path / "t.xlsx", ["p"], [0.75, 0.125]))
    assert list(copy.active.values) == [
        ("p", None, "new"),
        (0.5, "=A2*2", 0.75),
        (0.25, "=A3*2", 0.125),
    ]
