"""The differences between two releases: in their tables' cells, and in how they were computed."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fundusflow.release.manifest import Manifest, RunInputs
from fundusflow.release.store import Release

Row = dict[str, str]

ABSENT = object()
RELATIVE_TOLERANCE = 1e-9  # a smaller relative change is floating-point rounding
# Text columns that are results, and so never identify a row.
RESULT_TEXT_COLUMNS = {"verdict", "evidence", "reason", "problem", "selected", "median", "singular"}
# Columns that identify a row even if they are numeric.
NUMERIC_KEY_COLUMNS = {"fold", "seed", "repeat", "cut", "level", "grade", "class", "group", "truth"}
TABLE_PATH_PATTERN = re.compile(r".*/tables/[^/]+\.csv")
FIGURE_DATA_PATH_PATTERN = re.compile(r".+/figures/[^/]+\.csv")
STORED_RESULT_PATTERN = re.compile(
    r"studies/[^/]+/(?:models/final|[^/]+\.(?:csv|parquet))|cohorts/[^/]+/features/.+"
)


@dataclass(frozen=True)
class CellDifference:
    """A cell whose text differs between two versions of a table."""

    row: str
    column: str
    old: str
    new: str

    @property
    def change(self) -> float:
        """The new value minus the old one, or NaN unless both are numbers."""
        return _parse_number(self.new) - _parse_number(self.old)

    @property
    def relative_change(self) -> float:
        """The size of the change, for ranking. Changed text, such as a verdict, ranks first."""
        if not math.isfinite(self.change):
            return math.inf
        return abs(self.change) / max(abs(_parse_number(self.old)), abs(_parse_number(self.new)))


@dataclass(frozen=True)
class TableDifference:
    """How two versions of a table differ."""

    table: str
    notes: list[str]  # added or removed rows or columns, or the table itself
    cells: list[CellDifference]  # the largest first


def compare_tables(old: Release, new: Release) -> tuple[list[TableDifference], int]:
    """Return the tables that differ, and the number of tables in either release."""
    paths = list(filter(TABLE_PATH_PATTERN.fullmatch, sorted(old.hashes | new.hashes)))
    differences = []
    for path in paths:
        if path not in old.hashes or path not in new.hashes:
            status = "added" if path in new.hashes else "removed"
            differences.append(TableDifference(path, [status], []))
        elif old.hashes[path] != new.hashes[path]:
            differences.append(compare_table(path, old.directory / path, new.directory / path))
    return [table for table in differences if table.notes or table.cells], len(paths)


def compare_table(name: str, old_path: Path, new_path: Path) -> TableDifference:
    """Compare two CSV files, matching their rows by the columns that identify them."""
    (old_columns, old_rows), (new_columns, new_rows) = _read_csv(old_path), _read_csv(new_path)
    common_columns = [column for column in old_columns if column in new_columns]
    key_columns = _find_key_columns(common_columns, old_rows, new_rows)
    old_by_name, new_by_name = (_index_rows(rows, key_columns) for rows in (old_rows, new_rows))
    notes = [f"column removed: {column}" for column in old_columns if column not in common_columns]
    notes += [f"column added: {column}" for column in new_columns if column not in common_columns]
    notes += [f"row removed: {row}" for row in old_by_name if row not in new_by_name]
    notes += [f"row added: {row}" for row in new_by_name if row not in old_by_name]
    cell_pairs = (
        CellDifference(row, column, old_by_name[row][column], new_by_name[row][column])
        for row in old_by_name
        if row in new_by_name
        for column in common_columns
    )
    changed_cells = [
        cell
        for cell in cell_pairs
        if cell.old != cell.new and cell.change != 0 and cell.relative_change > RELATIVE_TOLERANCE
    ]
    changed_cells.sort(key=lambda cell: -cell.relative_change)
    return TableDifference(name, notes, changed_cells)


def _read_csv(path: Path) -> tuple[list[str], list[Row]]:
    with path.open(encoding="utf-8", newline="") as file:
        reader = csv.DictReader(file)
        return list(reader.fieldnames or []), list(reader)


def _find_key_columns(columns: list[str], *tables: list[Row]) -> list[str]:
    """Return the columns that identify rows. Counts never do, since they change with the cohort."""
    key_columns: list[str] = []

    def count_unique_keys(*extra_columns: str) -> int:
        candidate_columns = [*key_columns, *extra_columns]
        return sum(len({_format_key(row, candidate_columns) for row in rows}) for rows in tables)

    for column in columns:
        cells = [row[column] for rows in tables for row in rows if row[column]]
        has_text = any(math.isnan(_parse_number(cell)) for cell in cells)
        is_candidate = column in NUMERIC_KEY_COLUMNS or (
            has_text and column not in RESULT_TEXT_COLUMNS
        )
        if is_candidate and count_unique_keys(column) > count_unique_keys():
            key_columns.append(column)
    return key_columns


def _index_rows(rows: list[Row], key_columns: list[str]) -> dict[str, Row]:
    """Return `rows` by their formatted key. Repeated keys are numbered."""
    key_counts: Counter[str] = Counter()
    row_by_name = {}
    for row in rows:
        key = _format_key(row, key_columns) or "row"
        key_counts[key] += 1
        row_by_name[key if key_counts[key] == 1 else f"{key} ({key_counts[key]})"] = row
    return row_by_name


def _format_key(row: Row, key_columns: list[str]) -> str:
    return ", ".join(
        f"{column} {row[column]}" if _is_number_or_boolean(row[column]) else row[column]
        for column in key_columns
        if row[column]
    )


def _is_number_or_boolean(cell: str) -> bool:
    return not math.isnan(_parse_number(cell)) or cell in ("True", "False")


def _parse_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def compare_manifests(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """Return one line per difference in inputs, settings, code and packages, by those headings."""
    old_version, new_version = (
        {"fundusflow": manifest.fundusflow, "commit": manifest.commit} for manifest in (old, new)
    )
    return {
        "Inputs": list(_describe_input_changes(old.inputs, new.inputs)),
        "Settings": _describe_value_changes(old.config, new.config),
        "Code": _describe_value_changes(old_version, new_version)
        + _describe_file_changes(old.code, new.code),
        "Packages": _describe_value_changes(old.packages, new.packages),
    }


def list_changed_results(old: Release, new: Release) -> list[str]:
    """Return the splits, predictions, feature tables and models that differ."""
    matches = map(STORED_RESULT_PATTERN.match, _list_changed_paths(old, new))
    return list(dict.fromkeys(match[0] for match in matches if match))


def list_changed_figure_data(old: Release, new: Release) -> list[str]:
    """Return the figures' CSV files that differ. Some of their values are in no table."""
    return list(filter(FIGURE_DATA_PATH_PATTERN.fullmatch, _list_changed_paths(old, new)))


def _list_changed_paths(old: Release, new: Release) -> list[str]:
    return [path for path, _, _ in _iterate_differences(old.hashes, new.hashes)]


def _describe_input_changes(old: RunInputs, new: RunInputs) -> Iterator[str]:
    for name in old.cohorts | new.cohorts:
        old_cohort, new_cohort = old.cohorts.get(name), new.cohorts.get(name)
        if not (old_cohort and new_cohort):
            yield f"cohort '{name}': {'removed' if old_cohort else 'added'}"
            continue
        if old_cohort.images_hash != new_cohort.images_hash:
            file_counts = f"{old_cohort.file_count:,} → {new_cohort.file_count:,}"
            yield f"cohort '{name}': the images changed ({file_counts} files)"
        if old_cohort.sheet_sha256 != new_cohort.sheet_sha256:
            yield f"cohort '{name}': the sheet changed"
    for line in _describe_value_changes(old.diameters, new.diameters):
        yield f"the diameter of the features {line}"
    if old.weights != new.weights:
        yield "the pretrained weights changed"
    yield from (f"the file in {line}" for line in _describe_file_changes(old.files, new.files))


def _describe_file_changes(
    old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]
) -> list[str]:
    return [
        f"{path}: {'added' if old is ABSENT else 'removed' if new is ABSENT else 'changed'}"
        for path, old, new in _iterate_differences(old_hashes, new_hashes)
    ]


def _describe_value_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [
        f"{key}: {_format_value(old_value)} → {_format_value(new_value)}"
        for key, old_value, new_value in _iterate_differences(old, new)
    ]


def _iterate_differences(
    old: Mapping[str, object], new: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, object, object]]:
    """Yield the dotted key and both values of each leaf that differs in two nested mappings."""
    for key in {**old, **new}:
        old_value, new_value = old.get(key, ABSENT), new.get(key, ABSENT)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from _iterate_differences(old_value, new_value, f"{prefix}{key}.")
        elif old_value != new_value:
            yield f"{prefix}{key}", old_value, new_value


def _format_value(value: object) -> str:
    """Format a JSON value. A float that is an integer has no decimals, as in a config."""
    if value is ABSENT:
        return "absent"
    if isinstance(value, dict):
        return "present"
    if isinstance(value, str):
        return value
    return json.dumps(_convert_integral_floats(value), ensure_ascii=False)


def _convert_integral_floats(value: object) -> object:
    if isinstance(value, list):
        return list(map(_convert_integral_floats, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
