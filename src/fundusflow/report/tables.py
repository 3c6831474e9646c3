"""The table writer: CSV at full precision, and LaTeX and Word in the current style."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import pandas as pd

from fundusflow.core.records import Record, read_record, write_record
from fundusflow.core.tables import write_csv
from fundusflow.report.page import INDEX_NAME, TableEntry, TableIndex
from fundusflow.report.rendering import apply_labels, get_display_order, get_style
from fundusflow.report.typesetting import FormattedTable, format_latex, write_word

UNSTYLED_NAME = "unstyled.json"

Row = list[str]


@dataclass(frozen=True)
class Table:
    """A result table, both as tidy data and as displayed."""

    name: str  # the stem of its files
    title: str
    data: pd.DataFrame  # tidy values, for the CSV
    display: pd.DataFrame  # the printed cells
    note: str = ""
    supplementary: bool = False  # collapsed in the report
    block_column: str = ""  # a column of `display` to print as a heading above each run of rows


@dataclass
class ReportText:
    """The generated sentences of one section of the report."""

    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)

    def __add__(self, other: ReportText) -> ReportText:
        return ReportText(
            self.findings + other.findings,
            self.warnings + other.warnings,
            self.methods + other.methods,
        )


class UnstyledTables(Record):
    """The content of `unstyled.json`, from which tables can be typeset without their data."""

    tables: list[tuple[FormattedTable, bool]]  # each with whether it is supplementary
    synthetic: bool
    prose: ReportText


def write_tables(
    tables: list[Table], text: ReportText, directory: Path, *, synthetic: bool
) -> None:
    """Write each table in every format, and `index.json` with `text`, for the report."""
    for table in tables:
        write_csv(table.data, directory / f"{table.name}.csv", synthetic=synthetic)
    entries = [(_format_table(table, synthetic), table.supplementary) for table in tables]
    unstyled_tables = UnstyledTables(tables=entries, synthetic=synthetic, prose=text)
    write_record(unstyled_tables, directory / UNSTYLED_NAME)
    typeset_tables(directory)


def typeset_tables(directory: Path) -> None:
    """Write LaTeX, Word and `index.json` in the current style, from `directory`'s unstyled.json."""
    unstyled_tables, entries = read_record(UnstyledTables, directory / UNSTYLED_NAME), []
    for unstyled_table, is_supplementary in unstyled_tables.tables:
        table = _apply_style(unstyled_table)
        stem = Path(table.name).name
        (directory / f"{stem}.tex").write_text(format_latex(table), "utf-8")
        write_word(table, directory / f"{stem}.docx", get_style().table_font)
        entries.append(
            TableEntry(**vars(table), numeric=table.numeric_mask, supplementary=is_supplementary)
        )
    text = unstyled_tables.prose
    index = TableIndex(
        tables=entries,
        synthetic=unstyled_tables.synthetic,
        findings=list(map(apply_labels, text.findings)),
        warnings=list(map(apply_labels, text.warnings)),
        methods=list(map(apply_labels, text.methods)),
    )
    write_record(index, directory / INDEX_NAME)


def _format_table(table: Table, synthetic: bool) -> FormattedTable:
    body = table.display.drop(columns=table.block_column) if table.block_column else table.display
    headings = table.display[table.block_column] if table.block_column else [""] * len(body)
    rows, previous_heading = [], ""
    for heading, row in zip(map(_format_cell, headings), body.itertuples(index=False), strict=True):
        if heading and heading != previous_heading:
            rows.append([heading])
        rows.append([_format_cell(cell) for cell in row])
        previous_heading = heading
    return FormattedTable(
        name=table.name,
        title=_format_cell(f"{table.title} (synthetic data)" if synthetic else table.title),
        header=list(map(_format_cell, body)),
        rows=rows,
        note=_format_cell(table.note),
    )


def _format_cell(cell: object) -> str:
    if pd.api.types.is_bool(cell):
        return "Yes" if cell else "No"
    text = "NA" if pd.isna(cell) else str(cell)
    return "".join(character if character.isprintable() else " " for character in text)


def _apply_style(table: FormattedTable) -> FormattedTable:
    """Apply `style.class_order` to the columns and rows of `table`, and `style.labels` to its text.

    Rows are ordered by the first text column that names a class.
    """
    column_order, class_order = get_display_order(table.header), get_style().class_order
    text_columns = [index for index, is_numeric in enumerate(table.numeric_mask) if not is_numeric]
    rows: list[Row] = []
    for is_heading, row_group in groupby(table.rows, lambda row: len(row) < len(column_order)):
        block = list(row_group)
        if is_heading:
            rows += block
            continue
        for column in text_columns:
            if any(row[column].strip() in class_order for row in block):
                block = _sort_rows_by_class(block, column)
                break
        rows += [[row[index] for index in column_order] for row in block]
    return table.replace(
        title=apply_labels(table.title),
        header=[apply_labels(table.header[index]) for index in column_order],
        rows=[list(map(apply_labels, row)) for row in rows],
        note=apply_labels(table.note),
    )


def _sort_rows_by_class(rows: list[Row], class_column: int) -> list[Row]:
    """Put `rows` in display order, within each group that the cells before `class_column` define.

    Those cells do not move. An empty cell has the value of the one above it.
    """
    groups: list[list[Row]] = []
    for row in rows:
        starts_group = not groups or any(
            cell and cell != group_cell
            for cell, group_cell in zip(row[:class_column], groups[-1][0], strict=False)
        )
        if starts_group:
            groups.append([])
        groups[-1].append(row)
    sorted_rows = []
    for group in groups:
        class_names: list[str] = []
        for row in group:
            class_names.append(row[class_column].strip() or (class_names or [""])[-1])
        for row, index in zip(group, get_display_order(class_names), strict=True):
            sorted_rows.append(row[:class_column] + group[index][class_column:])
    return sorted_rows
