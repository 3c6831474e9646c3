"""Decode a text file or workbook into grids of text cells, before a header is known.

This module imports no scientific library.
"""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from fundusflow.cohort.cells import normalize_text
from fundusflow.core.errors import UserError, format_suggestion

MAX_ROWS, MAX_CELLS, MAX_UNPACKED_BYTES = 1_000_000, 20_000_000, 500_000_000
# Big5 needs the `encoding` setting: a few Chinese names are as plausible in it as in GB18030.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
COMMON_CHINESE_ENCODING = "gb2312"  # the subset of GB18030 in which Western text is rarely valid
SEPARATORS = "\t;,|"
INVISIBLE_CHARACTER_PATTERN = re.compile("[\ufeff\u200b\u200e\u200f\u202a\u202c\x1a\0]")
CONTROL_CHARACTER_PATTERN = re.compile("[\1-\10]")
# Exports escape a cell so that a spreadsheet does not convert it: ="007", '007 and '=text.
ESCAPED_CELL_PATTERN = re.compile(r'="(.*)"|\'([-+=@].*|\d+)')
# A non-empty cell in a worksheet's XML. The groups are its column letters and its row number.
XML_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')


@dataclass
class Grid:
    """The non-empty rows of a file or worksheet, with their 1-based row numbers."""

    name: str
    rows: list[list[str]]
    row_numbers: list[int]
    may_be_chinese: bool = False  # decoded as cp1252, but also valid as Chinese


def _build_grid(name: str, rows: Iterable[list[str]]) -> Grid:
    grid, cell_count, column_count = Grid(name, [], []), 0, 0
    for row_number, row in enumerate(rows, 1):
        if any(row) and any(row := [_clean_cell(cell) for cell in row]):
            grid.rows.append(row)
            grid.row_numbers.append(row_number)
            column_count = max(column_count, len(row))
            cell_count = column_count * len(grid.rows)
        _check_size(name, len(grid.rows), cell_count)
    return grid


def _clean_cell(cell: str) -> str:
    """Remove invisible characters, surrounding spaces and spreadsheet escapes from `cell`."""
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", INVISIBLE_CHARACTER_PATTERN.sub("", cell))
    cell = cell.strip()
    match = cell.startswith(("=", "'")) and ESCAPED_CELL_PATTERN.fullmatch(cell)
    return (match[1] or match[2] or "") if match else cell


def _check_size(name: str, row_count: int, cell_count: int) -> None:
    if row_count > MAX_ROWS or cell_count > MAX_CELLS:
        raise UserError(
            f"{name} spans more than {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Keep only what "
            "you need, and delete any stray cell far from the table."
        )


def parse_text_grid(
    path: Path, content: bytes, encoding: str | None, score_grid: Callable[[Grid], int]
) -> Grid:
    """Decode `content`, the bytes of the delimited text file `path`, and split it into cells.

    The separator is the one whose first rows maximise `score_grid`. Ties go to the separator that
    gives the most rows of equal width.
    """
    encodings = [encoding] if encoding else [*ENCODINGS, COMMON_CHINESE_ENCODING]
    decodings = from_bytes(content, cp_isolation=encodings, threshold=1.0)
    # Bytes are rarely valid UTF-8 by chance, even if their accents score better as Chinese.
    decoding = decodings.best()
    if decoding and not decoding.encoding.startswith("utf"):
        decoding = next(
            (candidate for candidate in decodings if "utf_8" in candidate.could_be_from_charset),
            decoding,
        )
    if decoding is None or CONTROL_CHARACTER_PATTERN.search(text := str(decoding), 0, 4096):
        raise UserError(f"{path} is not readable text. Save it as .xlsx or CSV UTF-8.")

    def score_separator(separator: str) -> tuple[int, int, int]:
        try:
            reader = _create_reader(io.StringIO(text[:200_000], ""), separator)
            sample_grid = _build_grid(path.name, islice(reader, 200))
        except csv.Error:
            return -1, 0, 0
        width_counts = Counter(len(row) for row in sample_grid.rows if len(row) > 1)
        width, row_count = width_counts.most_common(1)[0] if width_counts else (0, 0)
        return score_grid(sample_grid), row_count, width

    separator = max(SEPARATORS, key=score_separator)
    grid = _build_grid(path.name, _iterate_records(path.name, text, separator))
    grid.may_be_chinese = decoding.encoding == "cp1252" and any(
        COMMON_CHINESE_ENCODING in candidate.could_be_from_charset
        for candidate in decodings
        if candidate != decoding
    )
    return grid


def _create_reader(
    lines: Iterable[str], separator: str, strict: bool = False
) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _iterate_records(name: str, text: str, separator: str) -> Iterator[list[str]]:
    """Yield the CSV records of `text`, and parse those that span several lines strictly.

    A stray quote within a line is harmless, but an unclosed one would consume the following rows.
    """
    record_lines: list[str] = []

    def iterate_lines() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            record_lines.append(line)
            yield line

    row_number = 1
    try:
        for record in _create_reader(iterate_lines(), separator):
            if len(record_lines) > 1:
                next(_create_reader(record_lines, separator, strict=True))
            yield record
            record_lines.clear()
            row_number += 1
    except csv.Error:
        raise UserError(
            f'{name}, row {row_number}: a quotation mark (") is not closed, or a cell is longer '
            f"than {csv.field_size_limit():,} characters. Close or remove the mark."
        ) from None


def parse_workbook_grids(path: Path, content: bytes, worksheet: str | None) -> list[Grid]:
    """Return the grid of `worksheet` in the workbook `content`, or else of each visible one."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if content.startswith(b"PK"):
            _check_workbook_size(path.name, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        tabs = [tab for tab in workbook.sheets_metadata if tab.typ == SheetTypeEnum.WorkSheet]
        if worksheet is None:
            names = [tab.name for tab in tabs if tab.visible == SheetVisibleEnum.Visible]
        else:
            expected_name = normalize_text(worksheet)
            names = [tab.name for tab in tabs if normalize_text(tab.name) == expected_name]
        if not names:
            hint = format_suggestion(worksheet or "", workbook.sheet_names)
            raise UserError(f"{path} has no worksheet '{worksheet or ''}'. {hint}")
        # calamine cannot read merged cells in ODS, whose first bytes name its MIME type.
        grids, is_ods = [], b"opendocument" in content[:100]
        for name in names:
            tab = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
            rows = [list(map(_format_cell, row)) for row in tab.to_python(skip_empty_area=False)]
            # A vertically merged cell, such as a patient ID beside two eyes, applies to each row.
            for (first_row, column), (last_row, _) in [] if is_ods else tab.merged_cell_ranges:
                for row in rows[first_row + 1 : last_row + 1]:
                    row[column : column + 1] = rows[first_row][column : column + 1]
            grids.append(_build_grid(f"{path.name} [{name}]" if len(tabs) > 1 else path.name, rows))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} cannot be opened ({error}). Save it again as .xlsx, without a password."
        ) from None
    return grids


def _check_workbook_size(name: str, content: bytes) -> None:
    """Raise UserError if the zipped workbook `content` would exhaust the memory.

    Calamine allocates the bounding rectangle of all cells, so one distant cell is enough.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            max_megabytes = MAX_UNPACKED_BYTES // 10**6
            raise UserError(f"{name} unpacks to over {max_megabytes} MB. Keep only what you need.")
        for member_name in archive.namelist():
            if member_name.startswith("xl/worksheets/") and member_name.endswith(".xml"):
                column_names, row_count = set(), 0
                for match in XML_CELL_PATTERN.finditer(archive.read(member_name)):
                    column_names.add(match[1])
                    row_count = max(row_count, int(match[2]))
                column_count = max(map(_parse_column_number, column_names), default=0)
                _check_size(name, row_count, row_count * column_count)


def _parse_column_number(letters: bytes) -> int:
    """Convert a spreadsheet's column letters to a 1-based number (b"AA" -> 27)."""
    return sum((letter - 64) * 26**exponent for exponent, letter in enumerate(letters[::-1]))


def _format_cell(cell: object) -> str:
    """Convert a typed workbook cell to the text that was entered."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    if isinstance(cell, timedelta) and cell.days > 0:  # 25:30, entered as minutes and seconds
        hours, remainder = str(cell - timedelta(cell.days)).split(":", 1)
        return f"{24 * cell.days + int(hours)}:{remainder}"
    return str(cell)
