import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusflow.cohort.duplicates import group_linked_patients
from fundusflow.cohort.splits import SPLIT_ROLES, assign_folds, build_splits
from fundusflow.config.studies.base import SplitsConfig
from fundusflow.core.errors import UserError
from fundusflow.core.tables import write_csv

DEFAULT_SETTINGS = {"folds": 3, "test": 0.2, "validation": 0.15, "use_given": True}
SIZE_LISTS = st.lists(st.integers(1, 5), min_size=6, max_size=40)
SEEDS = st.integers(0, 99)


def make_units(image_counts):
    patients = [
        f"P{index}" for index, image_count in enumerate(image_counts) for _ in range(image_count)
    ]
    units = pd.DataFrame({"patient": patients, "group": patients, "given_split": ""})
    return units.assign(image_id=[f"{index:04d}" for index in units.index])


def split_units(units, seed=0, **settings):
    return build_splits(
        units, units["image_id"].astype(int) % 3, SplitsConfig(**DEFAULT_SETTINGS | settings), seed
    )


def assert_valid_splits(splits, units):
    assert (splits.groupby(["fold", "patient"])["split"].nunique() == 1).all()
    assert (splits.groupby("fold").size() == len(units)).all()
    if splits["fold"].max():
        assert sorted(splits["image_id"][splits["split"] == "test"]) == sorted(units["image_id"])


@given(SIZE_LISTS, st.integers(1, 5), SEEDS)
def test_split_keeps_groups_intact_and_tests_each_image_once(image_counts, fold_count, seed):
    splits = split_units(make_units(image_counts), seed, folds=fold_count)
    assert_valid_splits(splits, make_units(image_counts))
    assert (splits.groupby("fold")["split"].nunique() == 3).all()


@given(SIZE_LISTS, st.data(), st.booleans(), SEEDS)
def test_linked_duplicates_share_a_role(image_counts, data, use_given, seed):
    units = make_units([*image_counts, 1, 1, 1])
    rows = st.integers(0, sum(image_counts) - 1)
    pairs = pd.DataFrame(data.draw(st.lists(st.tuples(rows, rows), min_size=1, max_size=12)))
    pairs.columns = ["first", "second"]
    units["group"] = group_linked_patients(units["patient"], pairs)
    units["given_split"] = np.random.default_rng(seed).choice(SPLIT_ROLES, len(units))
    splits = split_units(units, seed, use_given=use_given)
    assert_valid_splits(splits, units)
    for _, fold in splits.groupby("fold"):
        roles = fold["split"].to_numpy()
        assert (roles[pairs["first"]] == roles[pairs["second"]]).all()


@given(SIZE_LISTS, SEEDS)
def test_split_is_independent_of_row_order(image_counts, seed):
    units = make_units(image_counts)
    original_splits, shuffled_splits = (
        split_units(rows, seed).sort_values(["fold", "image_id"], ignore_index=True)
        for rows in (units, units.sample(frac=1, random_state=seed))
    )
    assert original_splits.equals(shuffled_splits)


@given(st.lists(st.integers(0, 4), min_size=5, max_size=80), st.integers(2, 5), SEEDS)
def test_folds_are_stratified_by_grade(grades, fold_count, seed):
    fold_indices = assign_folds(pd.Series(range(len(grades))), pd.Series(grades), fold_count, seed)
    counts = pd.crosstab(np.array(grades), fold_indices)
    assert (counts.max(axis=1) - counts.min(axis=1) <= 1).all()


@pytest.mark.parametrize("held_out_role", ["test", "validation"])
def test_given_holdout_becomes_test_set_and_validation_is_sampled(held_out_role):
    units = make_units([2] * 26).assign(given_split=["train"] * 40 + [held_out_role] * 12)
    splits = split_units(units)
    assert_valid_splits(splits, units)
    assert (splits["split"] == "test").tolist() == [False] * 40 + [True] * 12
    assert (splits["split"] == "validation").sum() == 6
    assert split_units(units, use_given=False)["fold"].nunique() == 3


def test_three_given_roles_are_preserved():
    units = make_units([1] * 9).assign(given_split=["train", "validation", "test"] * 3)
    assert split_units(units)["split"].tolist() == units["given_split"].tolist()


def test_single_given_role_falls_back_to_cross_validation():
    assert split_units(make_units([1] * 9).assign(given_split="train"))["fold"].nunique() == 3


def test_duplicate_does_not_cross_given_split():
    units = make_units([1] * 8).assign(given_split=["train"] * 6 + ["test"] * 2)
    units.loc[7, "group"] = "P0"
    assert split_units(units)["split"][[0, 7]].tolist() == ["test", "test"]


@given(SIZE_LISTS, st.lists(st.integers(1, 3), max_size=20), st.sampled_from([1, 3]), SEEDS)
def test_keep_preserves_roles_in_extended_cohort(
    tmp_path_factory, old_counts, new_counts, fold_count, seed
):
    path = tmp_path_factory.getbasetemp() / "splits.csv"
    old_splits = split_units(make_units(old_counts), seed, folds=fold_count)
    write_csv(old_splits, path)
    extended_units = make_units(old_counts + new_counts)
    extended_units.loc[len(extended_units)] = ["P0", "P0", "", "9999"]
    extended_units[["patient", "group"]] += "renumbered"
    new_splits = split_units(extended_units, seed + 1, folds=fold_count, keep=str(path))
    assert_valid_splits(new_splits, extended_units)
    matched_rows = old_splits.merge(new_splits, on=["image_id", "fold"])
    assert len(matched_rows) == len(old_splits)
    assert matched_rows["split_x"].equals(matched_rows["split_y"])


def test_new_patients_balance_the_folds(tmp_path):
    write_csv(split_units(make_units([1] * 10)), tmp_path / "splits.csv")
    test_rows = split_units(make_units([1] * 27), keep=str(tmp_path / "splits.csv")).query(
        "split == 'test'"
    )
    assert (pd.crosstab(test_rows["image_id"].astype(int) % 3, test_rows["fold"]) == 3).all(
        axis=None
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "not a study's splits.csv"),
        ("image_id,fold,split\n0001,0,test\n0001,1,train\n", "has 2 folds and this study has 1"),
        ("image_id,fold,split\nffff,0,test\n", "none of this study's images"),
        ("image_id,fold,split\n0001,0,\n", "lacks a role"),
    ],
)
def test_invalid_keep_file_raises(tmp_path, text, message):
    (tmp_path / "splits.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        split_units(make_units([1] * 6), folds=1, keep=str(tmp_path / "splits.csv"))
