"""The study's levels, class balancing, model assignments and image counts, and its config."""

import numpy as np
import pandas as pd
import pytest
import yaml

from fundusflow.cohort.scales import derive_label
from fundusflow.config.labels import LabelConfig
from fundusflow.core.errors import UserError
from fundusflow.project.loading import load_config, resolve_config
from fundusflow.studies.acquisition_effect.analysis import count_images
from fundusflow.studies.acquisition_effect.sample import (
    assign_models,
    balance_classes,
    resolve_levels,
)
from projects import CHECKOUT

LEVELS = ["V", "R", "L"]
# The paper's Tables 4 and 5: images by phase and grade.
ICDR_COUNTS = [[263, 207, 465, 942, 487], [300, 293, 646, 1709, 785], [228, 135, 242, 571, 235]]
CHINESE_COUNTS = [
    [207, 465, 942, 320, 116, 51],
    [293, 646, 1709, 521, 147, 117],
    [135, 242, 571, 172, 40, 23],
]


def expand_counts(counts):
    """Return one test image per count in a table of levels by grades."""
    level_indices, labels = (
        np.repeat(indices.ravel(), np.ravel(counts)) for indices in np.indices(np.shape(counts))
    )
    rows = pd.DataFrame(
        {"level": np.array(LEVELS)[level_indices], "truth": labels, "label.grade": labels}
    )
    ids = rows.index.astype("str")
    return rows.assign(image_id=ids, patient=ids, eye=ids, fold=0, split="test")


def build_images(quality_cells):
    patient_ids = [f"P{index}" for index in range(len(quality_cells))]
    columns = {"sheet.Quality ": quality_cells, "patient": patient_ids, "patient_id": patient_ids}
    return pd.DataFrame(columns, dtype="str")


@pytest.mark.parametrize(
    ("counts", "expected_totals"),
    [(ICDR_COUNTS, [2364, 3733, 1411, 7508]), (CHINESE_COUNTS, [2101, 3433, 1183, 6717])],
)
def test_distribution_matches_published_totals(counts, expected_totals):
    classes = list("abcdef")[: len(counts[0])]
    distribution = count_images(expand_counts(counts), classes, LEVELS)["distribution"]
    assert distribution.query("grade == ''")["images"].tolist() == expected_totals


def test_chi_squared_of_grade_and_phase_in_published_counts():
    association = count_images(expand_counts(ICDR_COUNTS), list("abcde"), LEVELS)["association"]
    assert association[["chi2", "df"]].iloc[0].tolist() == pytest.approx([98.96, 8], abs=0.005)


@pytest.mark.parametrize(("counts", "scale"), [(ICDR_COUNTS, "icdr"), (CHINESE_COUNTS, "chinese")])
def test_balancing_undersamples_to_pdr_count_of_each_level(counts, scale):
    class_mapping, _ = derive_label(LabelConfig(task="npdr_vs_pdr"), LabelConfig(scale=scale))
    rows = expand_counts(counts)
    rows = rows.assign(truth=rows["truth"].map(dict(enumerate(class_mapping)))).dropna()
    assert rows["truth"].value_counts().tolist() == [5210, 1507]
    balanced_rows = balance_classes(rows, 0)
    balanced_counts = pd.crosstab(balanced_rows["truth"], balanced_rows["level"])[LEVELS]
    assert balanced_counts.to_numpy().tolist() == [[487, 785, 235]] * 2


def test_balancing_depends_on_seed_and_not_on_row_order():
    rows = expand_counts([[30, 10]] * 3)
    image_ids = set(balance_classes(rows, 0)["image_id"])
    assert image_ids == set(balance_classes(rows[::-1], 0)["image_id"])
    assert image_ids != set(balance_classes(rows, 1)["image_id"])


@pytest.mark.parametrize("training_indices", [[0, 3], [0, 3, 6]], ids=["no image", "one class"])
def test_level_without_two_training_classes_is_rejected(training_indices):
    rows = expand_counts([[3, 3]] * 3)
    rows.loc[training_indices, "split"] = "train"
    with pytest.raises(UserError, match=r"training images of level 'R'.*`train_on: all`"):
        assign_models(rows, "grade", LEVELS, "each")


def test_test_set_with_one_level_is_rejected():
    rows = expand_counts([[3, 3]] * 3)
    rows.loc[rows["level"] != "V", "split"] = "train"
    with pytest.raises(UserError, match="fewer than 2 levels"):
        assign_models(rows, "grade", LEVELS, "all")


def test_levels_match_normalised_sheet_values():
    images = build_images(["1.0", "0", "1", "", "7"])
    levels = resolve_levels(images, "quality", {"1": "Good", "0": "Poor"})
    assert levels.cat.codes.tolist() == [0, 1, 0, -1, -1]
    images = build_images(["Zeiss", "ZEISS", "Zeiss", "Canon", "n/a"])
    levels = resolve_levels(images, "Quality", {})
    assert levels.value_counts().to_dict() == {"Zeiss": 3, "Canon": 1}


def test_unknown_level_and_date_column_are_rejected():
    with pytest.raises(UserError, match="Did you mean 'Zeiss'"):
        resolve_levels(build_images(["Zeiss", "Canon"]), "Quality", {"Zeis": "A", "Canon": "B"})
    with pytest.raises(UserError, match="dates"):
        resolve_levels(build_images(["2024-01-05", "2024-01-06"] * 3), "Quality", {})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_on": "each"}, "seeds: use at least 3"),
        ({"balance": ["grad"]}, "Did you mean 'grade'"),
        ({"levels": {"a": "A"}}, "name the sheet column"),
    ],
)
def test_inconsistent_settings_are_rejected(overrides, message):
    path = CHECKOUT / "examples/phantom-null.yaml"
    settings = yaml.safe_load(path.read_text())
    settings["studies"]["phase"] |= overrides
    with pytest.raises(UserError, match=message):
        resolve_config(settings, path)


def test_published_example_trains_every_backbone_task_and_seed():
    study = load_config(CHECKOUT / "examples/phase-effect.yaml").studies["phase"]
    assert len(study.list_training_runs(0)) == 2 * 4 * 3
