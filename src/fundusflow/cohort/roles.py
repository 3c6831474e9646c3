"""Parse the sheet columns that have a role: patient, eye, visit, age, sex, camera and split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import pandas as pd

from fundusflow.cohort.cells import (
    BILATERAL_SPELLINGS,
    SEX_SPELLINGS,
    SIDE_SPELLINGS,
    SPLIT_SPELLINGS,
    AmbiguousDateError,
    is_missing,
    normalize_identifier,
    normalize_text,
    normalize_value,
    parse_age,
    parse_dates,
)
from fundusflow.cohort.sheets import ProblemLog, Sheet
from fundusflow.config.labels import Column, DateOrder

# Each role's column in the IMAGES table.
ROLE_COLUMNS = {
    "patient": "patient_id",
    "eye": "side",
    "visit": "visit",
    "orientation": "orientation",
    "age": "age",
    "sex": "sex",
    "camera": "camera",
    "split": "given_split",
}
BOTH_EYES = "both"
SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+)?e\+\d+", re.IGNORECASE)
# A subset of MISSING_VALUES, since "NA" can be a patient's initials, plus Excel's error values.
MISSING_PATIENT_IDS = {"", "-", "--", "?", "#n/a", "#ref!", "#value!"}
INVALID_CELL_MESSAGES = {
    "patient": "is a number that Excel has rounded. Export the IDs again, as text.",
    "eye": "is not an eye. Write OD/OS, R/L or right/left.",
    "visit": "is not a date, as the other visits are. Write it as 2024-03-31.",
    "split": "is not a split. Write train, validation or test.",
    "age": "is no age. Write it in years.",
    "sex": "is neither F nor M.",
}
# Only the cohort's summary table uses these, so an invalid cell is a finding and not an error.
DESCRIPTIVE_ROLES = ("age", "sex")
ROLE_VOCABULARIES = {
    "eye": SIDE_SPELLINGS | dict.fromkeys(BILATERAL_SPELLINGS, BOTH_EYES),
    "split": SPLIT_SPELLINGS,
    "sex": SEX_SPELLINGS | dict.fromkeys(("u", "unknown", "o", "other"), ""),
}


def parse_roles(
    sheet: Sheet,
    columns: Mapping[str, Column],
    required_rows: Collection[int],
    date_order: DateOrder | None,
    problems: ProblemLog,
) -> pd.DataFrame:
    """Return one column of standard values per role, with one row per row of `sheet`.

    `columns` gives each role's header. A missing or invalid cell gives "", and an invalid one is
    added to `problems` if its index is in `required_rows`.
    """
    roles = pd.DataFrame("", range(len(sheet)), list(ROLE_COLUMNS))
    for role in ROLE_COLUMNS:
        name = columns.get(role)
        if not isinstance(name, str) or not sheet.find_header(name):
            continue
        cells = sheet[name]
        try:
            value_by_cell = _standardize_cells(role, Counter(cells), date_order)
        except AmbiguousDateError as error:
            location = sheet.format_location([cells.index(str(error))], sheet.find_header(name))
            problems.errors.append(
                f"{location}: the order of day and month in '{error}' is not clear from the "
                "column. Write all dates alike, and add `date_order: dmy` or `date_order: mdy` to "
                "the cohort."
            )
            continue
        invalid_rows = [index for index in required_rows if cells[index] not in value_by_cell]
        messages = sheet.format_cell_errors(name, invalid_rows, INVALID_CELL_MESSAGES.get(role, ""))
        if role in DESCRIPTIVE_ROLES:
            for message in messages:
                problems.add_finding("", f"unreadable {role}", "left empty", message)
        else:
            problems.add_errors(messages)
        roles[role] = [value_by_cell.get(cell, "") for cell in cells]
    return roles


def _standardize_cells(
    role: str, cell_counts: Counter[str], date_order: DateOrder | None
) -> dict[str, str]:
    """Return the standard value of each cell that is valid for `role`."""
    if role == "patient":
        return {
            cell: "" if normalize_text(cell) in MISSING_PATIENT_IDS else " ".join(cell.split())
            for cell in cell_counts
            if not SCIENTIFIC_NOTATION_PATTERN.fullmatch(cell)
        }
    missing_cells = {cell: "" for cell in cell_counts if is_missing(cell)}
    value_counts = {cell: count for cell, count in cell_counts.items() if cell not in missing_cells}
    if vocabulary := ROLE_VOCABULARIES.get(role):
        key_by_cell = {cell: normalize_text(cell).replace(".", "") for cell in value_counts}
        return missing_cells | {
            cell: vocabulary[key] for cell, key in key_by_cell.items() if key in vocabulary
        }
    if role == "age":
        return missing_cells | {
            cell: str(age) for cell in value_counts if (age := parse_age(cell)) is not None
        }
    if role == "visit":
        date_by_cell = parse_dates(value_counts, date_order)
        if 2 * len(date_by_cell) > len(value_counts):
            return missing_cells | date_by_cell
    # Cells that differ only in case or spacing take their most frequent spelling.
    cells_by_frequency = sorted(value_counts, key=lambda cell: (value_counts[cell], cell))
    spelling_by_key = {normalize_value(cell): cell for cell in cells_by_frequency}
    spelling_by_key |= {key: key for key in spelling_by_key if key.isdecimal()}
    return missing_cells | {cell: spelling_by_key[normalize_value(cell)] for cell in value_counts}


def resolve_similar_ids(
    role_tables: Sequence[tuple[Sheet, pd.DataFrame]],
    similar_ids: Literal["same", "different"] | None,
    problems: ProblemLog,
) -> None:
    """Merge patient IDs such as 007 and 7 in place, unless `similar_ids` is "different".

    `role_tables` pairs each sheet with its parsed roles. If `similar_ids` is None, each group of
    similar IDs is also an error.
    """
    occurrences: dict[str, dict[str, tuple[Sheet, int]]] = defaultdict(dict)
    for sheet, roles in role_tables:
        for row_index, patient_id in roles["patient"].drop_duplicates().items():
            occurrences[normalize_identifier(patient_id)].setdefault(patient_id, (sheet, row_index))
    id_groups = [group for group in occurrences.values() if len(group) > 1]
    if similar_ids is None:
        problems.add_errors(
            " and ".join(
                f"'{patient_id}' ({sheet.format_location([row_index])})"
                for patient_id, (sheet, row_index) in group.items()
            )
            + " may be one patient. Add `similar_ids: same` or `similar_ids: different` to the "
            "cohort."
            for group in id_groups
        )
    if similar_ids != "different":  # also if it is None, to avoid cascading errors
        canonical_ids = {
            patient_id: max(sorted(group), key=len) for group in id_groups for patient_id in group
        }
        for _, roles in role_tables:
            patient_ids = roles["patient"].tolist()
            roles["patient"] = [canonical_ids.get(name, name) for name in patient_ids]
