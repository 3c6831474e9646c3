"""Apply the named `include` and `exclude` conditions of a cohort or a study."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal

import pandas as pd

from fundusflow.cohort.cells import (
    BOOLEAN_SPELLINGS,
    ISO_DATE_PATTERN,
    AmbiguousDateError,
    format_encoding_hint,
    is_missing,
    normalize_text,
    normalize_value,
    parse_dates,
    parse_number,
)
from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.grouping import get_sheet_column
from fundusflow.config.labels import Bound, CellValues, Condition, DateOrder, Eligibility
from fundusflow.core.errors import UserError

BOUND_OPERATORS = {
    "at_least": operator.ge,
    "at_most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}
VALUE_TESTS = ("equals", "is_not", "contains")

# From a column's distinct cells and its header to the cells that pass a test.
CellFilter = Callable[[list[str], str], list[str]]


def apply_conditions(images: pd.DataFrame, eligibility: Eligibility) -> pd.DataFrame:
    """Exclude the rows that fail an `include` condition or meet an `exclude` condition.

    The exclusion reason is the name of the first such condition, prefixed with "not " for an
    `include`. Raises UserError with one line per invalid condition.
    """
    errors = []
    for section, conditions in (("include", eligibility.include), ("exclude", eligibility.exclude)):
        for name, condition in conditions.items():
            try:
                is_met = _evaluate_condition(images, condition, eligibility.date_order)
            except UserError as error:
                errors.append(f"{section}.{name}: {error}")
                continue
            if section == "include":
                images = exclude_images(images, ~is_met, f"not {name}")
            else:
                images = exclude_images(images, is_met, name)
    if errors:
        raise UserError("\n".join(errors))
    return images


def _evaluate_condition(
    images: pd.DataFrame, condition: Condition, date_order: DateOrder | None
) -> pd.Series:
    """Return whether each row of `images` passes every test of `condition`."""
    cell_filters = list(_iterate_cell_filters(condition, date_order))
    has_column = condition.column is not None
    if bool(cell_filters) != has_column or not (has_column or condition.visit):
        raise UserError("give a `column` and a test such as `is`, or else `visit: first`.")
    is_met = pd.Series(True, images.index)
    if condition.visit is not None:
        is_met &= _match_visit(images, condition.visit)
    if condition.column is not None:
        cells = get_sheet_column(images, condition.column)
        header = str(cells.name).removeprefix("sheet.")
        for cell_filter in cell_filters:
            is_met &= cells.isin(cell_filter(list(cells.unique()), header))
    return is_met


def _iterate_cell_filters(
    condition: Condition, date_order: DateOrder | None
) -> Iterator[CellFilter]:
    """Yield one filter per column test in `condition`. An empty cell passes only `empty: true`."""
    for test in VALUE_TESTS:
        if (values := getattr(condition, test)) is not None:
            yield partial(_filter_by_values, test=test, values=values)
    for test in BOUND_OPERATORS:
        if (bound := getattr(condition, test)) is not None:
            yield partial(_filter_by_bound, test=test, bound=bound, date_order=date_order)
    if condition.empty is not None:
        yield lambda cells, _: [cell for cell in cells if is_missing(cell) == condition.empty]


def _filter_by_values(cells: list[str], header: str, test: str, values: CellValues) -> list[str]:
    """Return the `cells` that pass `test`, one of VALUE_TESTS, against `values`."""
    non_empty_cells = [cell for cell in cells if not is_missing(cell)]
    keys = set(map(normalize_value, values if isinstance(values, list) else [values]))
    if test == "contains":
        matches_by_key = {
            key: {cell for cell in non_empty_cells if key in normalize_text(cell)} for key in keys
        }
    else:
        value_by_cell = {cell: _unify_booleans(normalize_value(cell)) for cell in cells}
        matches_by_key = {
            key: {cell for cell in cells if value_by_cell[cell] == _unify_booleans(key)}
            for key in keys
        }
    # Each value must occur: a mistyped or misdecoded one would silently match no row.
    unmatched_keys = sorted(key for key in keys if not matches_by_key[key])
    if unmatched_keys and not all(
        key in BOOLEAN_SPELLINGS
        for key in [*unmatched_keys, *map(normalize_value, non_empty_cells)]
    ):
        raise UserError(
            f"no cell of column '{header}' has {' or '.join(unmatched_keys)}. It holds "
            f"{', '.join(sorted(non_empty_cells)[:8]) or 'nothing'}. Correct or remove that value."
            + format_encoding_hint(non_empty_cells)
        )
    matching_cells = set().union(*matches_by_key.values())
    if test == "is_not":
        return [cell for cell in non_empty_cells if cell not in matching_cells]
    return list(matching_cells)


def _unify_booleans(key: str) -> str:
    return BOOLEAN_SPELLINGS.get(key, key)


def _filter_by_bound(
    cells: list[str], header: str, test: str, bound: Bound, date_order: DateOrder | None
) -> list[str]:
    """Return the `cells` that pass `test`, one of BOUND_OPERATORS, against a number or a date."""
    cells = [cell for cell in cells if not is_missing(cell)]
    if isinstance(bound, str) and (numeric_bound := parse_number(bound)) is not None:
        bound = numeric_bound
    value_by_cell: Mapping[str, str | float]
    if isinstance(bound, str):
        try:
            value_by_cell, value_type = parse_dates(cells, date_order), "date"
            date_bound = parse_dates([bound], date_order).get(bound)
        except AmbiguousDateError as error:
            raise UserError(
                f"'{error}', for column '{header}', is an ambiguous date. Write dates as "
                "2024-03-31."
            ) from None
        if date_bound is None:
            raise UserError(f"'{bound}' is neither a number nor a date such as 2024-03-31.")
        bound = date_bound
    else:
        value_by_cell = {cell: value for cell in cells if (value := parse_number(cell)) is not None}
        value_type = "number"
    if invalid_cells := [cell for cell in cells if cell not in value_by_cell]:
        raise UserError(
            f"column '{header}' holds {', '.join(map(repr, invalid_cells[:8]))}, which is not a "
            f"{value_type}. Correct or empty those cells."
        )
    return [cell for cell in cells if BOUND_OPERATORS[test](value_by_cell[cell], bound)]


def _match_visit(images: pd.DataFrame, visit: Literal["first", "last"]) -> pd.Series:
    """Return whether each row belongs to its patient's first, or last, visit."""
    visit_rows = images[(images["visit"] != "") & (images["patient_id"] != "")]
    if visit_rows.empty:
        raise UserError("`visit` needs the cohort's `columns` to name `patient` and `visit`.")
    ranks = visit_rows["visit"].map(rank_visits(list(visit_rows["visit"].unique())))
    aggregation = "min" if visit == "first" else "max"
    target_ranks = ranks.groupby(visit_rows["patient_id"]).transform(aggregation)
    return (ranks == target_ranks).reindex(images.index, fill_value=False)


def rank_visits(visits: list[str]) -> dict[str, float]:
    """Return a chronological sort key for each of `visits`.

    They must all be ISO dates, or else "baseline" and one numbered series, such as "Month 3" and
    "Month 12". Raises UserError otherwise.
    """
    if all(ISO_DATE_PATTERN.fullmatch(visit) for visit in visits):
        return {visit: rank for rank, visit in enumerate(sorted(visits))}
    rank_by_visit = {visit: -1.0 for visit in visits if normalize_text(visit) == "baseline"}
    affixes = set()
    for visit in set(visits) - rank_by_visit.keys():
        match = re.fullmatch(r"(\D*?) ?(\d+(?:\.\d+)?) ?(\D*?)s?", normalize_text(visit))
        affixes.add(match and (match[1], match[3]))
        rank_by_visit[visit] = float(match[2]) if match else 0.0
    if None in affixes or len(affixes) > 1:
        raise UserError(
            f"the order of the visits {', '.join(sorted(visits)[:8])} is unknown. "
            "Select a visit with `column` and `is`."
        )
    return rank_by_visit
