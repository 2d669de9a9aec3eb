"""One small simulated table, and the many ways in which people save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa


def clean_frame(rows=40, seed=0):
    rng = np.random.default_rng(seed)
    score = rng.integers(0, 1001, rows) / 1000
    return pd.DataFrame(
        {
            "risk score": score,
            "label": (rng.random(rows) < score).astype(int),
            "team": np.resize(["NA", "007", "7", "Crème, €", "a;b"], rows),
            "income": rng.integers(100, 900_000, rows) / 100,
        }
    )


def delimited(frame, delimiter=",", encoding="utf-8", ending="\n", above=(), edit=None, **options):
    rows = [list(frame), *frame.astype(str).to_numpy().tolist()]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, **options)
    writer.writerows([*above, *(edit(rows) if edit else rows)])
    return text.getvalue().encode(encoding)


def respelled(frame, **formats):
    names = {"score": "risk score"}
    return frame.assign(
        **{names.get(c, c): frame[names.get(c, c)].map(f) for c, f in formats.items()}
    )


def german(number, digits=3):
    return f"{number:,.{digits}f}".translate(str.maketrans(",.", ".,"))


def workbook(frame, above=(), notes=False):
    book, stored = openpyxl.Workbook(), io.BytesIO()
    if notes:
        book.active.append(["About", "this", "file"])
    sheet = book.create_sheet("R&D") if notes else book.active
    for row in [*above, list(frame), *frame.to_numpy().tolist()]:
        sheet.append(row)
    book.save(stored)
    return stored.getvalue()


def json_lines(frame, between="\n"):
    return (between.join(json.dumps(row) for row in frame.to_dict("records")) + "\n").encode()


def zipped(files):
    stored = io.BytesIO()
    with ZipFile(stored, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stored.getvalue()


def from_r(frame, delimiter, corner=()):
    """As write.table, or with an empty name in the corner as write.csv."""
    rows = [[str(name), *row] for name, row in enumerate(frame.to_numpy().tolist(), start=1)]
    edit = lambda _: [[*corner, *frame], *rows]  # noqa: E731
    return delimited(frame, delimiter, edit=edit, quoting=csv.QUOTE_NONNUMERIC)


def arrow(frame, new=pa.ipc.new_file):
    table, stored = pa.Table.from_pandas(frame), io.BytesIO()
    with new(stored, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return stored.getvalue()


def aligned(frame):
    """As psql prints a result, less its count of rows."""
    lines = [" " + " | ".join(f"{c:>12}" for c in row) for row in [frame, *frame.to_numpy()]]
    return "\n".join([lines[0], "+".join(["-" * 14] * frame.shape[1]), *lines[1:], ""]).encode()


def shouting(frame):
    return frame.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")


FORMS = {
    "clean.csv": delimited,
    "tabs.tsv": lambda f: delimited(f, "\t"),
    "pipes.txt": lambda f: delimited(f, "|"),
    "bom.csv": lambda f: delimited(f, encoding="utf-8-sig"),
    "crlf.csv": lambda f: delimited(f, ending="\r\n"),
    "cr.csv": lambda f: delimited(f, ending="\r"),
    "unended.csv": lambda f: delimited(f).rstrip(),
    "quoted.csv": lambda f: delimited(f, quoting=csv.QUOTE_ALL),
    "windows.csv": lambda f: delimited(f, encoding="cp1252"),
    "utf16.txt": lambda f: delimited(f, "\t", "utf-16", "\r\n"),
    "utf16be.csv": lambda f: b"\xfe\xff" + delimited(f, encoding="utf-16-be"),
    "german.csv": lambda f: delimited(respelled(f, score=german, income=german), ";", "cp1252"),
    "thousands.csv": lambda f: delimited(respelled(f, income="{:,.2f}".format)),
    "percent.csv": lambda f: delimited(respelled(f, score="{:.1%}".format)),
    "french.csv": lambda f: delimited(respelled(f, score=lambda p: german(p * 100) + "\xa0%"), ";"),
    "scientific.csv": lambda f: delimited(respelled(f, score="{:.3E}".format)),
    "title.csv": lambda f: delimited(f, above=[["Scores; March"], ["By", "me", "", ""], []]),
    "hint.csv": lambda f: b"sep=;\n" + delimited(f, ";"),
    "gaps.csv": lambda f: delimited(f, edit=lambda r: [r[0], [], *r[1:9], [""] * 4, *r[9:], [" "]]),
    "trailing.csv": lambda f: delimited(f, edit=lambda r: [r[0], *([*x, ""] for x in r[1:])]),
    "padded.csv": lambda f: delimited(f, edit=lambda r: [[f" {c} " for c in x] for x in r]),
    "headers.csv": lambda f: delimited(shouting(f)),
    "index.csv": lambda f: f.to_csv().encode(),
    "notes.csv": lambda f: delimited(f.assign(note='two\r\nlines, "quoted"')),
    "packed.csv.gz": lambda f: gzip.compress(delimited(f)),
    "PACKED.CSV.GZ": lambda f: gzip.compress(delimited(f)),
    "packed.csv.bz2": lambda f: bz2.compress(delimited(f)),
    "packed.csv.xz": lambda f: lzma.compress(delimited(f)),
    "packed.csv.zip": lambda f: zipped({"t.csv": delimited(f)}),
    "mac.ZIP": lambda f: zipped({"t/": b"", "t/t.csv": delimited(f), "__MACOSX/._t.csv": b"\0"}),
    "packed.jsonl.xz": lambda f: lzma.compress(json_lines(f)),
    "write.table.txt": lambda f: from_r(f, " "),
    "write.table.tsv": lambda f: from_r(f, "\t"),
    "write.table.csv": lambda f: from_r(f, ","),
    "write.csv": lambda f: from_r(f, ",", corner=[""]),
    "psql.txt": aligned,
    "array.json": lambda f: f.to_json(orient="records").encode(),
    "indented.json": lambda f: b"\n" + f.to_json(orient="records", indent=2).encode(),
    "clean.feather": arrow,
    "category.arrow": lambda f: arrow(shouting(f.astype({"team": "category"}))),
    "stream.arrow": lambda f: arrow(f, pa.ipc.new_stream),
    "clean.parquet": lambda f: f.to_parquet(),
    "text.parquet": lambda f: shouting(f.astype({"team": "category"})).to_parquet(row_group_size=7),
    "clean.jsonl": json_lines,
    "gaps.jsonl": lambda f: b"\xef\xbb\xbf" + json_lines(shouting(f), "\r\n\r\n"),
    "clean.xlsx": workbook,
    "title.xlsx": lambda f: workbook(shouting(f), above=[[], ["Scores"], []], notes=True),
    "text.xlsx": lambda f: workbook(respelled(f, score=lambda p: german(p) if p < 0.5 else p)),
}


def save(folder, form, frame):
    (folder / form).write_bytes(FORMS[form](frame))
    return folder / form
