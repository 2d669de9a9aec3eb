import csv
import lzma

import openpyxl
import pandas as pd
import pytest

from tests.tables.forms import FORMS, clean_frame, save, workbook, zipped
from torchmc.tables import TableError, read_table


@pytest.fixture
def read(tmp_path):
    def read(content, *columns, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        frame = read_table(tmp_path / name, columns, **options)
        return frame.astype(object).where(frame.notna(), None).to_dict("list")

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_table(tmp_path, form):
    frame = clean_frame()
    path = save(tmp_path, form, frame)
    assert read_table(path, list(frame)).to_dict("list") == frame.to_dict("list")
    unaided = read_table(path).drop(columns=["Unnamed: 0", "note"], errors="ignore")
    assert unaided.to_numpy().tolist() == frame.to_numpy().tolist()


def test_columns_get_their_natural_types(tmp_path):
    (tmp_path / "t.csv").write_text(f"i,f,b,s,key\n1,,TRUE,NA,{10**30}\n-2,.5,false,,1\n")
    frame = read_table(tmp_path / "t.csv")
    assert [dtype.kind for dtype in frame.dtypes] == ["i", "f", "b", "O", "O"]
    assert frame.isna().sum().tolist() == [0, 1, 0, 1, 0]
    assert frame.key[0] == str(10**30)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x;p\n1,234;0,5", {}, 1.234),
        ("x;p\n1.234;0,5", {}, 1234),
        ('x,p\n"1,234",0.5', {}, 1234),
        ("x,p\n1.234,1", {}, 1.234),
        ("x;p\n1,234;1", {"decimal": ","}, 1.234),
        ("x;p\n1,234;1", {"decimal": "."}, 1234),
        ("x;p\n\u22121\u202f234,5;1", {}, -1234.5),
        ("x;p\n1'234.5;1", {}, 1234.5),
        ("x;p\n12,34,567.5;1", {}, 1234567.5),
        ("x;p\n31.12.2024;1", {}, "31.12.2024"),
    ],
)
def test_the_file_shows_what_a_mark_means(read, content, options, expected):
    assert read(content, **options)["x"] == [expected]


def test_a_header_below_another_is_found_by_its_names(read):
    assert read(",X1,Y\nID,AGE,default\n1,24,1\n", "age") == {"age": [24]}


def test_an_exact_name_wins_over_a_loose_one(read):
    assert read("Age,age\n1,2\n", "age") == {"age": [2]}


@pytest.mark.parametrize(("delimiter", "columns"), [(" ", "ab"), (",", "ab"), ("\t", "")])
def test_row_names_without_quotes_are_read_with_a_warning(read, delimiter, columns):
    with pytest.warns(UserWarning, match="header is one cell short"):
        found = read("a b\n1 0.5 x\n2 0.25 y\n".replace(" ", delimiter), *columns)
    assert (found["a"], found["b"]) == ([0.5, 0.25], ["x", "y"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"p"\n"1" 0.5\n"2" 1\n', {"Unnamed: 0": [1, 2], "p": [0.5, 1]}),
        ('"p"\n"Al" 0.5\n"Bo" 1.5\n', {"Unnamed: 0": ["Al", "Bo"], "p": [0.5, 1.5]}),
        ("full name\nAnn Lee\nBo Ray\n", {"full name": ["Ann Lee", "Bo Ray"]}),
        ("March\nname,2024\nAnn,1\nBo,2\n", {"name": ["Ann", "Bo"], "2024": [1, 2]}),
    ],
)
def test_row_names_and_spaces_are_told_from_what_resembles_them(read, content, expected):
    assert read(content) == expected


def test_one_column_with_decimal_commas_has_no_row_names(read):
    assert read("p\n1,5\n2,5\n", "p") == {"p": [1.5, 2.5]}


def test_json_lines_may_lack_keys_and_mix_types(read):
    lines = '{"a": 1.234, "b": "x"}\n{"a": "1,5"}\n{"b": 7, "a": null}'
    assert read(lines, name="t.jsonl") == {"a": [1.234, 1.5, None], "b": ["x", None, "7"]}


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    frame = pd.DataFrame({"team": ["a", "a", "b"], "n": [1, 2, 3], "p": [0.1, 0.2, 0.3]})
    frame.set_index(["team", "n"]).to_excel(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").to_dict("list") == frame.to_dict("list")


def test_two_fitting_sheets_need_a_choice(tmp_path):
    book = openpyxl.Workbook()
    for title, value in (("March", 3), ("April", 4)):
        sheet = book.create_sheet(title)
        sheet.append(["x"])
        sheet.append([value])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(TableError, match=r"\['March', 'April'\].*--sheet"):
        read_table(tmp_path / "t.xlsx", ["x"])
    assert read_table(tmp_path / "t.xlsx", ["x"], sheet="April").x.tolist() == [4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "\n\n", "no column 'a'"),
        ("t.csv", b"\xef\xbb\xbf", "empty"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "a,c\n1,2", "no column 'b'; the nearest are 'c', 'a'"),
        ("t.csv", "a,b,b\n1,2,3", "column 'b': columns 2 and 3"),
        ("t.csv", "title\na,b\n1,2\n\n0,5,1", "row 5: this row has 3 cells"),
        ("t.csv", "a,b\n1,2\n3", "row 3: this row has 1 cells"),
        ("t.csv", 'a,b\n1,"x\n2,y\n3,z\n', "row 2: a quote is not closed"),
        ("t.csv", 'a,b\n1,"x\n2,y\n3,"z\n', "row 2: a quote is not closed"),
        ("t.csv", "a;b\n7;1\n1,234;1", "column 'a', row 3: found '1,234'.*--decimal"),
        ("t.csv", "a;b\n0.5;1\n0,5;1\n1.234;1", "column 'a', row 4: found '1.234'"),
        ("t.csv", "a;b\n1.234;1", "column 'a', row 2: found '1.234'.*--decimal"),
        ("t.csv", workbook(clean_frame()), "not text"),
        ("t.csv.gz", "a,b\n1,2", "cannot be read"),
        ("t.xlsx", "a,b\n1,2", "cannot be read"),
        ("t.parquet", clean_frame().to_parquet()[:-20], "cannot be read"),
        ("t.jsonl", '{"a": 1, "b": 2}\n\n{"a": 1,', "row 3: expected one JSON object"),
        ("t.json", '[{"a": 1, "b": 2}, [1, 2]]', "row 2: expected one JSON object"),
        ("t.json", '[{"a": 1, "b": 2},\n{"a"', "expected one JSON object.*line 2"),
        ("t.json", '{"a": {"0": 1}, "b": {"0": 2}}', 'orient="records"'),
        ("t.json", "[]", "no column 'a'"),
        ("t.csv.xz", "a,b\n1,2", "cannot be read"),
        ("t.csv.xz", lzma.compress(b"a,b\n1,2")[:-9], "cannot be read"),
        ("t.csv.zip", "a,b\n1,2", "cannot be read"),
        ("t.zip", zipped({"x.csv": b"", "y.csv": b""}), "one file.*'x.csv', 'y.csv'.*unpack"),
        ("t.xlsx.zip", zipped({"t.xlsx": workbook(clean_frame())}), "unpack this file"),
        ("t.feather", "a,b\n1,2", "cannot be read"),
        ("t.csv", "a,b\n0,5,1\n0,25,0", "row 2: this row has 3 cells"),
        ("t.txt", '"a" "b" "c"\n1 2 3\n1  3', "row 3: this row has 2 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_fault(read, name, content, message):
    with pytest.raises(TableError, match=f"{name}.*{message}"):
        read(content, "a", "b", name=name)


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|"])
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(read, delimiter):
    notes = ["plain", '"opens', "plain", 'closes 5"', "plain"]
    lines = [f"{note}{delimiter}0.{row}5" for row, note in enumerate(notes)]
    with pytest.raises(TableError, match="row 3: a quote opens here and closes 2 lines on"):
        read("\n".join([f"note{delimiter}p", *lines]), "p")


def test_prose_over_several_lines_is_one_value_even_with_a_comma_in_each(read):
    assert read('p,note\n0.5,"Dear Ann\nwell, thanks"\n0.25,ok\n', "p") == {"p": [0.5, 0.25]}


def test_a_stray_byte_in_utf8_does_not_garble_the_other_letters(read):
    with pytest.raises(TableError, match="row 3: this file is UTF-8, but a byte here is not"):
        read("city,p\nZürich,0.5\n".encode() + b"Gen\xe8ve,0.5\n")
    assert read("city,p\nZürich,1\nGenève,0\n".encode("cp1252"))["city"] == ["Zürich", "Genève"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a, b\n1, "x, y"\n2,  z\n', ["x, y", "z"]),
        ('a,b\n1,5" pipe\n2,"x,"\n', ['5" pipe', "x,"]),
        ('a,b\r1,"x\r\r""y"""\n"",\xa0\r\n2,z', ['x\r\r"y"', "z"]),
        ("b,a\n\ufeffx,1\n\ufeffy,2\n", ["\ufeffx", "\ufeffy"]),
        ("a,b,c\n1,x\n2,y,,, \n3,z,0\n4,w\n", ["x", "y", "z", "w"]),
    ],
)
def test_padding_quotes_and_uneven_rows_leave_each_cell_in_place(read, content, expected):
    assert read(content, "b") == {"b": expected}


def test_a_long_cell_is_read_without_changing_the_csv_module(read):
    limit = csv.field_size_limit()
    long = "x\n" * 2**20 + "x"
    assert read(f'a,b\n1,"{long}"\n2,y\n')["b"] == [long, "y"]
    assert csv.field_size_limit() == limit < len(long)


def test_rows_keep_their_numbers_and_order_far_into_a_file(read):
    endings = {20_000: ",x\n", 30_000: ',"two\nlines"', 35_000: "", 36_000: ",x,,"}
    lines = ["Title", "a,b", *(f"{row}{endings.get(row, ',x')}" for row in range(40_000))]
    assert read("\n".join(lines), "a") == {"a": list(range(40_000))}
    with pytest.raises(TableError, match="row 35004: this row has 1 cells"):
        read("\n".join(lines), "a", "b")
