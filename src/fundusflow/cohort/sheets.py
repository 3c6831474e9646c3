"""Load a sheet as named columns of text, and report problems by file, row and column.

This module imports no scientific library.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypedDict

from fundusflow.cohort.cells import format_encoding_hint, normalize_text, parse_number
from fundusflow.cohort.grids import Grid, parse_text_grid, parse_workbook_grids
from fundusflow.core.errors import UserError

SHEET_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP and OLE2
MAX_SHEET_BYTES = 100_000_000
MAX_HEADER_SEARCH_ROWS = 50  # non-empty rows
MAX_ERRORS_PER_TYPE = 20
SUMMARY_ROW_PATTERN = re.compile(r"((grand )?totals?|sum|mean|average|count|合计|总计):?")

# A file's name and a 1-based row number. Row 0 means that the cells come from the file's path.
RowLocation = tuple[str, int]


@dataclass
class Sheet:
    """Named columns of text, with the location of each row in its source file."""

    path: Path
    columns: dict[str, list[str]]
    row_locations: list[RowLocation]

    def __len__(self) -> int:
        return len(self.row_locations)

    def __getitem__(self, name: str) -> list[str]:
        return self.columns[self.find_header(name) or name]

    def find_header(self, name: str) -> str | None:
        """Return the header that equals `name`, ignoring case and spacing."""
        key = normalize_text(name)
        return next((header for header in self.columns if normalize_text(header) == key), None)

    def select_rows(self, row_indices: Sequence[int]) -> Sheet:
        """Return the rows at `row_indices`, in that order. The index -1 gives an empty row."""
        padded_columns = {header: [*cells, ""] for header, cells in self.columns.items()}
        columns = {
            header: [cells[index] for index in row_indices]
            for header, cells in padded_columns.items()
        }
        padded_locations = [*self.row_locations, ("", 0)]
        return Sheet(self.path, columns, [padded_locations[index] for index in row_indices])

    def format_location(self, row_indices: Iterable[int], header: str | None = None) -> str:
        """Format a location for a message, such as "grades.csv, rows 4, 9, column 'Eye'"."""
        locations = sorted({self.row_locations[index] for index in row_indices})
        file_name, first_row_number = locations[0]
        row_numbers = [str(row_number) for name, row_number in locations[:6] if name == file_name]
        omitted_count = len(locations) - len(row_numbers)
        suffix = f" and {omitted_count} more" if omitted_count else ""
        if not first_row_number:
            return f"the file {file_name}{suffix}" + (f", {{{header}}}" if header else "")
        suffix += f", column '{header}'" if header else ""
        return f"{file_name}, row{'s' * (len(locations) > 1)} {', '.join(row_numbers)}{suffix}"

    def format_cell_errors(self, name: str, row_indices: Iterable[int], reason: str) -> list[str]:
        """Return one message per distinct value at `row_indices` of the column `name`."""
        cells, indices_by_value = self[name], defaultdict(list)
        for index in sorted(row_indices):
            indices_by_value[cells[index]].append(index)
        return [
            f"{self.format_location(indices, self.find_header(name))}: '{value[:80]}' "
            f"{reason}{format_encoding_hint([value])}"
            for value, indices in indices_by_value.items()
        ]


class Finding(TypedDict):
    """One row of the audit table."""

    image: str
    problem: str
    other_image: str
    action: str
    detail: str


@dataclass
class ProblemLog:
    """The problems of a cohort's sheet and files, collected so that all are reported at once."""

    errors: list[str] = field(default_factory=list)  # these stop the run
    findings: list[Finding] = field(default_factory=list)  # these do not

    def add_errors(self, errors: Iterable[str]) -> None:
        """Add up to MAX_ERRORS_PER_TYPE `errors` of one type, and a count of the remainder."""
        errors = list(errors)
        self.errors += errors[:MAX_ERRORS_PER_TYPE]
        if len(errors) > MAX_ERRORS_PER_TYPE:
            self.errors.append(f"… and {len(errors) - MAX_ERRORS_PER_TYPE} more like the last.")

    def add_finding(self, image: str, problem: str, action: str, detail: str) -> None:
        """Add a row to the audit table."""
        self.findings.append(
            Finding(image=image, problem=problem, other_image="", action=action, detail=detail)
        )

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Catch a UserError, and add each line of its message as an error."""
        try:
            yield
        except UserError as error:
            self.add_errors(str(error).splitlines())

    def raise_errors(self) -> None:
        """Raise one UserError that lists the distinct errors, if there are any."""
        errors = list(dict.fromkeys(self.errors))
        if len(errors) == 1:
            raise UserError(errors[0])
        if errors:
            bullets = "".join(f"\n  - {error}" for error in errors)
            raise UserError(f"The cohort has {len(errors)} problems:{bullets}")


class HeaderMatch(NamedTuple):
    """The row of a grid that is most likely its header."""

    match_count: int  # of the expected headers
    row_index: int


def load_sheet(
    path: Path,
    expected_headers: Collection[str] = (),
    *,
    worksheet: str | None = None,
    encoding: str | None = None,
) -> Sheet:
    """Load the table in a CSV, TSV or Excel file, with every cell as text.

    `expected_headers` help to locate the table below a title or among several worksheets.
    """
    header_keys = {normalize_text(header) for header in expected_headers}
    try:
        if path.stat().st_size > MAX_SHEET_BYTES:
            max_megabytes = MAX_SHEET_BYTES // 10**6
            raise UserError(f"{path} is over {max_megabytes} MB. Keep only what you need.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if content.startswith(WORKBOOK_SIGNATURES):
        grid = _select_worksheet(parse_workbook_grids(path, content, worksheet), header_keys)
    else:
        grid = parse_text_grid(
            path, content, encoding, lambda grid: _locate_header(grid, header_keys).match_count
        )
    sheet = _build_sheet(path, grid, header_keys)
    if grid.may_be_chinese:
        _reject_ambiguous_text(sheet, expected_headers)
    return sheet


def _reject_ambiguous_text(sheet: Sheet, expected_headers: Collection[str]) -> None:
    """Raise UserError for non-ASCII text in an expected column.

    If an expected column is missing, all headers are checked too.
    """
    matched_headers = [header for name in expected_headers if (header := sheet.find_header(name))]
    headers = [] if len(matched_headers) == len(expected_headers) else list(sheet.columns)
    header_texts = ((None, None, header) for header in headers)
    cell_texts = (
        (index, header, cell)
        for header in matched_headers
        for index, cell in enumerate(sheet[header])
    )
    for row_index, header, text in chain(header_texts, cell_texts):
        if not text.isascii():
            location = f"{sheet.path.name}, header"
            if row_index is not None:
                location = sheet.format_location([row_index], header)
            raise UserError(
                f"{location}: '{text[:80]}' could also be Chinese, as the file does not state its "
                "encoding. Set `encoding` to gb18030 (Chinese) or cp1252 (Western), or save the "
                "sheet as .xlsx or CSV UTF-8."
            )


def _locate_header(grid: Grid, header_keys: set[str]) -> HeaderMatch:
    """Find the first row with the most `header_keys`, preferring one with many text cells."""
    row_keys = [
        {normalize_text(cell) for cell in row if cell} for row in grid.rows[:MAX_HEADER_SEARCH_ROWS]
    ]
    match_counts = [len(keys & header_keys) for keys in row_keys]
    text_counts = [sum(parse_number(key) is None for key in keys) for keys in row_keys]
    # A title has few cells. A data row can have one more text cell than the header, in a margin.
    max_text_count = max(text_counts, default=0)
    min_text_count = max(0.7 * max_text_count, min(2, max_text_count))
    row_index = max(
        range(len(row_keys)),
        key=lambda index: (match_counts[index], text_counts[index] >= min_text_count),
        default=0,
    )
    return HeaderMatch(max(match_counts, default=0), row_index)


def _select_worksheet(grids: list[Grid], header_keys: set[str]) -> Grid:
    """Return the grid with the most `header_keys`, or else the one with the most rows."""
    scores = [(_locate_header(grid, header_keys).match_count, len(grid.rows) > 1) for grid in grids]
    max_score = max(scores)
    candidates = [grid for grid, score in zip(grids, scores, strict=True) if score == max_score]
    if all(max_score) and any(grid.rows != candidates[0].rows for grid in candidates):
        raise UserError(
            f"{' and '.join(grid.name for grid in candidates)} have the same columns. Name one "
            "with `worksheet`, or put all rows in one."
        )
    return candidates[0] if max_score[0] else max(candidates, key=lambda grid: len(grid.rows))


def _build_sheet(path: Path, grid: Grid, header_keys: set[str]) -> Sheet:
    """Convert the rows below the header to columns, without repeated headers or summary rows."""
    header_index = _locate_header(grid, header_keys).row_index
    header_row = grid.rows[header_index] if grid.rows else []
    body = [
        (row_number, row)
        for row_number, row in zip(
            grid.row_numbers[header_index + 1 :], grid.rows[header_index + 1 :], strict=True
        )
        if row != header_row  # concatenated files repeat it
    ]
    while body and SUMMARY_ROW_PATTERN.fullmatch(normalize_text(next(filter(None, body[-1][1])))):
        body.pop()
    if not body:
        raise UserError(f"{path} has no rows below its header.")
    sheet = Sheet(path, {}, [(grid.name, row_number) for row_number, _ in body])
    overflow_indices = [index for index, (_, row) in enumerate(body) if any(row[len(header_row) :])]
    if overflow_indices:
        raise UserError(
            f"{sheet.format_location(overflow_indices)}: there are more cells than headers, so "
            "they may have shifted. Put quotes around any cell that holds the separator."
        )
    cells_by_key: dict[str, list[str]] = {}
    for column_index, header in enumerate(header_row):
        cells = [row[column_index] if column_index < len(row) else "" for _, row in body]
        header = " ".join(header.split())
        key = normalize_text(header)
        if not header or cells_by_key.get(key) == cells:
            continue
        if key in cells_by_key and key in header_keys:
            raise UserError(f"{grid.name} has two columns '{header}' that differ. Rename one.")
        sheet.columns[f"{header} ({column_index + 1})" if key in cells_by_key else header] = cells
        cells_by_key.setdefault(key, cells)
    return sheet
