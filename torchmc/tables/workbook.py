"""Spreadsheets: xlsx is read and extended, xls is only read."""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from lxml import etree
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from torchmc.tables.arrow_columns import column_from_cells, spell_cell
from torchmc.tables.file_columns import FileColumns, TableError
from torchmc.tables.footer import COMPARED_ROWS, without_footer
from torchmc.tables.header import SEARCHED_ROWS, column_positions, find_header


def read(path: Path, wanted: Sequence[str], sheet: str | None = None) -> FileColumns:
    """Read the wanted columns from ``sheet``, or from the one sheet that has them."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet, header_index = _find_sheet(path, book, wanted, sheet)
            grid = _grid(book.get_sheet_by_name(sheet, load_merged_cells=True))
    except CalamineError as error:
        raise TableError(path, f"this workbook cannot be read ({error})") from None
    header = [spell_cell(cell) for cell in grid[header_index]]
    body = {
        number: row
        for number, row in enumerate(grid[header_index + 1 :], start=header_index + 2)
        if any(spell_cell(cell).strip() for cell in row)
    }
    last = list(body)[-COMPARED_ROWS:]
    kept = without_footer(path, [list(map(spell_cell, body[number])) for number in last], last)
    for number in last[kept:]:
        del body[number]
    cells = {
        name: column_from_cells([row[position] for row in body.values()])
        for name, position in column_positions(path, header, wanted).items()
        if header[position] or any(row[position] != "" for row in body.values())
    }
    rows = list(body)

    def write_copy(target: Path, names: list[str], values: np.ndarray) -> None:
        if path.suffix.lower() not in (".xlsx", ".xlsm"):
            raise TableError(path, "a column cannot be added to this format; save it as .xlsx")
        added = {header_index + 1: names, **dict(zip(rows, values.tolist(), strict=True))}
        _write_with(path, target, sheet, len(header) + 1, added)

    return FileColumns(path, header, cells, rows, write_copy)


def _find_sheet(
    path: Path, book: CalamineWorkbook, wanted: Sequence[str], sheet: str | None
) -> tuple[str, int]:
    names = [about.name for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if sheet is not None and sheet not in names:
        raise TableError(path, f"there is no sheet {sheet!r}; the sheets are {names}")
    headers = {}
    for name in names if sheet is None else [sheet]:
        page = book.get_sheet_by_name(name, load_merged_cells=False)
        if page.height > 1:
            top = page.to_python(skip_empty_area=False, nrows=SEARCHED_ROWS)
            headers[name] = find_header([list(map(spell_cell, row)) for row in top], wanted)
    if not headers:
        raise TableError(path, "there are no rows of data")
    most = max(found for found, _ in headers.values())
    best = [name for name, (found, _) in headers.items() if found == most]
    if len(best) > 1 and most == len(set(wanted)):
        raise TableError(path, f"each of the sheets {best} could be meant; choose with --sheet")
    return best[0], headers[best[0]][1]


def _grid(sheet: CalamineSheet) -> list[list[Any]]:
    """Every row from A1 on. A cell merged down several rows is the value of each."""
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1] if left < len(grid[0]) else ():
            row[left] = grid[top][left]
    return grid


def _write_with(path: Path, target: Path, sheet: str, column: int, added: dict[int, Any]) -> None:
    """Edit one sheet's XML. Loading and saving the workbook would drop formula results."""
    with ZipFile(path) as source, ZipFile(target, "w") as copy:
        part = _part_of(source, sheet)
        root = _parse(source, part)
        # A formula without a stored result reads as an empty cell, but its column is taken.
        for row in root.iterfind("{*}sheetData/{*}row"):
            column = max([column, *(at + 1 for at, cell in _placed(row) if len(cell))])
        number = 0
        for row in root.iterfind("{*}sheetData/{*}row"):
            number = int(row.get("r", number + 1))
            for at, value in enumerate(added.get(number, ()), start=column):
                _put(row, number, at, value)
        # These are optional hints about the extent of the cells, and no longer true.
        etree.strip_attributes(root.find("{*}sheetData"), "spans")
        etree.strip_elements(root, "{*}dimension")
        edited = etree.tostring(root, xml_declaration=True, encoding="UTF-8", standalone=True)
        for item in source.infolist():
            copy.writestr(item, edited if item.filename == part else source.read(item))


def _parse(source: ZipFile, part: str) -> Any:
    return etree.fromstring(source.read(part), etree.XMLParser(resolve_entities=False))


def _part_of(source: ZipFile, sheet: str) -> str:
    listed = _parse(source, "xl/workbook.xml")
    (key,) = listed.xpath("//*[local-name()='sheet'][@name=$n]/@*[local-name()='id']", n=sheet)
    (link,) = _parse(source, "xl/_rels/workbook.xml.rels").xpath("*[@Id=$key]/@Target", key=key)
    return posixpath.normpath(posixpath.join("/xl", link)).lstrip("/")


def _placed(row: Any) -> Iterator[tuple[int, Any]]:
    """A row's cells, each with the number of its column."""
    at = 0
    for cell in row.findall("{*}c"):
        at = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else at + 1
        yield at, cell


def _put(row: Any, number: int, column: int, value: str | float) -> None:
    """Put a cell in its place in the row, where there may be empty cells with a style."""
    space = row.tag.removesuffix("row")
    place = 0
    for at, other in _placed(row):
        place += at < column
        if at == column:
            row.remove(other)
    cell = row.makeelement(f"{space}c", r=f"{get_column_letter(column)}{number}")
    row.insert(place, cell)
    if isinstance(value, str):
        cell.set("t", "inlineStr")
        etree.SubElement(etree.SubElement(cell, f"{space}is"), f"{space}t").text = value
    else:
        etree.SubElement(cell, f"{space}v").text = repr(value)
