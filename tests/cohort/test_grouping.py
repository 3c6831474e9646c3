import numpy as np
import pandas as pd
import pytest

from fundusflow.cohort.grouping import group_column
from fundusflow.core.errors import UserError


def group_cells(cells, column="Value", bin_edges=()):
    """Group `cells`, one per patient, in a cohort with two images per patient."""
    patients = np.repeat(np.arange(len(cells)), 2)
    images = pd.DataFrame({"patient": patients, "patient_id": (patients + 1).astype(str)})
    images[f"sheet.{column}"] = np.repeat([str(cell) for cell in cells], 2)
    return group_column(images, column, bin_edges)[::2]


def test_ages_are_binned_at_round_numbers():
    groups = group_cells([*range(41, 83), "", "NA"])
    assert list(groups.cat.categories) == ["<50", "50 to <60", "60 to <70", "≥70"]
    assert groups.value_counts(sort=False).tolist() == [9, 10, 10, 13]
    assert groups.isna().sum() == 2


def test_bins_are_left_closed_and_parse_decimal_commas():
    assert group_cells(["6,9", "7", "7.5"], bin_edges=[7]).tolist() == ["<7", "≥7", "≥7"]


def test_codes_sort_numerically_and_spellings_merge():
    assert list(group_cells([10, 2, 1, "1.0", 1, 10, 2]).cat.categories) == ["1", "2", "10"]
    assert group_cells(["Male", "male ", "Male", "F", "F"]).tolist() == ["Male"] * 3 + ["F"] * 2
    assert list(group_cells([2019, 2020] * 3).cat.categories) == ["2019", "2020"]


def test_empty_column_has_no_groups():
    assert group_cells(["", ""]).isna().all()


@pytest.mark.parametrize(
    "cells",
    [
        ["2021-03-04", "2021-03-05"] * 5,
        ["2021-03-04T10:00:00"] * 5,
        ["4/3/21", "5/3/21"] * 5,
        ["4 March 2021"] * 5,
        [20210304, 20210305] * 5,
        [44259, 44260] * 5,  # Excel's serial dates
        range(1, 11),  # the patient column
        range(880001, 880021),
        [f"H-{index}" for index in range(10)],
    ],
)
def test_dates_and_identifiers_are_rejected(cells):
    with pytest.raises(UserError, match="must not appear in shared results"):
        group_cells(list(cells))


def test_text_among_measurements_raises_with_its_value():
    with pytest.raises(UserError, match=r"also '90\+'"):
        group_cells([*range(50, 80), "90+"])
