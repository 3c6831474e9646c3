"""Read a sheet column of the `images` table, and turn it into groups that are safe to publish."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fundusflow.cohort.cells import normalize_text
from fundusflow.config.labels import Column
from fundusflow.core.errors import UserError, format_suggestion

NOT_RECORDED = "Not recorded"
MISSING_CELLS = {"", "na", "n/a", "nan", "null", "unknown", "?", "-", ".", NOT_RECORDED.casefold()}
MAX_GROUPS = 30
MAX_CODES = 12  # up to this many distinct numbers are codes or scores, not measurements
MIN_NUMERIC_FRACTION = 0.8  # of the filled cells, for a column to count as numeric
MIN_SERIAL_NUMBER = 10_000  # record numbers, and dates as Excel stores them
MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = re.compile(
    r"\b\d{4}([-/.])\d\d?\1\d\d?(?!\d)|\b\d\d?([-/.])\d\d?\2(?:\d\d){1,2}\b|\d{4}年\d\d?月"
    r"|\b(?:19|20)\d\d[-/]?(?:0[1-9]|1[0-2])(?:[0-3]\d)?\b|\b[01]?\d/(?:19|20)\d\d\b"
    rf"|\b{MONTH_PATTERN}[-. ,/]+\d{{2,4}}\b|\b\d\d?[-. /]*{MONTH_PATTERN}\b",
    re.IGNORECASE,
)
PRIVATE_HEADER_PATTERN = re.compile(r"\b(?:date|dob|birthday|birthdate|mrn)\b", re.IGNORECASE)


def get_sheet_column(images: pd.DataFrame, column: Column) -> pd.Series:
    """Return each image's cell in the sheet's `column`, ignoring the header's case and spacing.

    With one column per eye, an image gets the cell of its own eye, or "" if its side is unknown.
    """
    if not isinstance(column, str):
        right_cells = get_sheet_column(images, column.right)
        left_cells = get_sheet_column(images, column.left)
        return right_cells.where(images["side"] == "R", left_cells.where(images["side"] == "L", ""))
    headers = [name.removeprefix("sheet.") for name in images if name.startswith("sheet.")]
    for header in headers:
        if normalize_text(header) == normalize_text(column):
            return images[f"sheet.{header}"]
    raise UserError(f"The sheet has no column '{column}'. {format_suggestion(column, headers)}")


def group_column(images: pd.DataFrame, column: str, bin_edges: Sequence[float] = ()) -> pd.Series:
    """Return each image's group by the sheet's `column`, as a categorical; NaN if not recorded.

    Measurements are binned at `bin_edges` (the config's `cuts`), or else near their quartiles.
    Identifiers and dates raise UserError, since the groups' names appear in shared tables.
    """
    cells = get_sheet_column(images, column).str.split().str.join(" ")
    cells = cells.mask(cells.str.casefold().isin(MISSING_CELLS)).astype("str")
    filled_cells, patients = cells.dropna(), images["patient"]
    _check_publishable(column, filled_cells, images["patient_id"])
    numbers = pd.to_numeric(cells.str.replace(r"^(\d+),(\d\d?)$", r"\1.\2", regex=True), "coerce")
    numbers = numbers.where(np.isfinite(numbers))
    values = numbers.dropna()
    if len(values) and len(values) >= MIN_NUMERIC_FRACTION * len(filled_cells):
        if not bin_edges and (values % 1 == 0).all() and values.min() >= MIN_SERIAL_NUMBER:
            raise _build_privacy_error(column, "record numbers or dates")
        if bin_edges or values.nunique() > MAX_CODES or _identifies_patients(values, patients):
            if len(values) < len(filled_cells):
                raise UserError(
                    f"Column '{column}' holds numbers, but also "
                    f"'{filled_cells[numbers.isna()].iloc[0]}'. Write a plain number in such "
                    "cells, or leave them empty."
                )
            edges = sorted(bin_edges) or _compute_quartile_edges(values, patients)
            return _bin_numbers(numbers, edges)
    if bin_edges:
        raise UserError(f"Column '{column}' has `cuts`, but does not hold numbers. Remove them.")
    groups = _categorize_cells(cells, numbers)
    if groups.nunique() > MAX_GROUPS or _identifies_patients(groups.dropna(), patients):
        raise _build_privacy_error(column, "identifiers or free text")
    return groups


def _check_publishable(column: str, filled_cells: pd.Series, patient_ids: pd.Series) -> None:
    """Raise UserError if the column's header or cells suggest dates or patient IDs."""
    if any(DATE_PATTERN.search(cell) for cell in filled_cells.unique()):
        raise _build_privacy_error(column, "dates")
    if PRIVATE_HEADER_PATTERN.search(column.replace("_", " ")):
        raise _build_privacy_error(column, "dates or identifiers")
    if len(filled_cells) and (filled_cells == patient_ids[filled_cells.index]).all():
        raise _build_privacy_error(column, "the patients' IDs")


def _build_privacy_error(column: str, content: str) -> UserError:
    return UserError(
        f"Column '{column}' seems to hold {content}, which must not appear in shared results. "
        "Add a sheet column with a few categories (such as year or site), and name that."
    )


def _identifies_patients(values: pd.Series, patients: pd.Series) -> bool:
    """Return whether most distinct values belong to a single patient."""
    patient_counts = patients[values.index].groupby(values, observed=True).nunique()
    return len(patient_counts) > 2 and (patient_counts == 1).mean() > 0.5


def _categorize_cells(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """Merge spellings that differ only in case, or as 1 and 1.0 do, into the most frequent one."""
    keys = cells.str.casefold().mask(numbers.notna(), numbers.astype("str"))
    names = keys.map(cells.groupby(keys).agg(lambda spellings: spellings.mode().iloc[0]))
    sort_keys = pd.DataFrame({"number": numbers, "key": keys, "name": names}).dropna(subset="name")
    categories = sort_keys.sort_values(["number", "key"])["name"].unique()
    return pd.Series(pd.Categorical(names, categories), cells.index)


def _compute_quartile_edges(values: pd.Series, patients: pd.Series) -> list[float]:
    """Return the patient-level quartiles, rounded to a step of 1, 2 or 5 times a power of ten."""
    quartiles = values.groupby(patients).median().quantile([0.25, 0.5, 0.75]).to_numpy()
    half_range = (quartiles[2] - quartiles[0] or values.max() - values.min() or 1) / 2
    power = 10 ** np.floor(np.log10(half_range))
    step = power * max(factor for factor in (1, 2, 5) if factor * power <= half_range * 1.000001)
    if (values % 1 == 0).all():
        step = max(step, 1)
    edges = np.unique(np.round(quartiles / step) * step)
    return edges[edges > values.min()].tolist() or [edges[-1] + step]


def _bin_numbers(numbers: pd.Series, bin_edges: Sequence[float]) -> pd.Series:
    inner_names = [f"{lower:g} to <{upper:g}" for lower, upper in pairwise(bin_edges)]
    names = [f"<{bin_edges[0]:g}", *inner_names, f"≥{bin_edges[-1]:g}"]
    edges = [-np.inf, *(float(f"{edge:.12g}") for edge in bin_edges), np.inf]
    return pd.cut(numbers, edges, right=False, labels=names).cat.remove_unused_categories()
