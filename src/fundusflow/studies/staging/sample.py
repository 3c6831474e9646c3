"""Select the study's images, split its patients, and assign them to the models to train."""

import numpy as np
import pandas as pd
from pydantic import Field

from fundusflow.cohort.flow import count_flow
from fundusflow.cohort.grouping import get_sheet_column
from fundusflow.cohort.scales import SCALES, encode_grades, find_lowest_positive_class
from fundusflow.cohort.selection import build_units, check_images_remain, select_eligible_images
from fundusflow.cohort.splits import build_splits, sample_holdout
from fundusflow.config.labels import Label, LabelConfig
from fundusflow.config.studies.base import SplitsConfig
from fundusflow.config.studies.staging import StagingConfig
from fundusflow.config.training import GradingConfig
from fundusflow.core.errors import UserError
from fundusflow.core.tables import NUMBER, REFIT_FOLD, SPLITS, UNITS
from fundusflow.studies.base import (
    CohortData,
    StudyContext,
    StudyDesign,
    StudyInputs,
    StudyPlan,
    StudySample,
    build_assignments,
)

STAGING_UNITS = UNITS.extend(prefixes={"grader.": NUMBER})  # a class index; graders count from 1


class StagingDesign(StudyDesign):
    """The labels, comparators and split of a staging study."""

    label_names: list[str] = Field(validation_alias="labels", serialization_alias="labels")
    holdouts: int
    baseline_label: str | None
    # The study's labels and the baseline's.
    known_labels: dict[str, Label] = Field(validation_alias="known", serialization_alias="known")
    grader_count: int = Field(validation_alias="graders", serialization_alias="graders")
    fold_count: int = Field(validation_alias="folds", serialization_alias="folds")
    test_fraction: float = Field(validation_alias="test_share", serialization_alias="test_share")
    has_validation: bool
    has_patient_ids: bool
    grading: GradingConfig


def select_sample(cohort: CohortData, config: StagingConfig, context: StudyContext) -> StudySample:
    """Select the eligible graded images, add the graders' answers, and split the patients."""
    eligibility, labels = config.get_eligibility(cohort.date_order), cohort.metadata.labels
    images = select_eligible_images(cohort.images, eligibility, config.labels)
    check_images_remain(images)
    for name in config.labels:  # report an unknown `refer_from` before training
        find_lowest_positive_class(labels[name], config.grading.refer_from)
    units = build_units(images, _list_label_names(config), [])
    for grader_index, column in enumerate(config.graders, 1):
        grades = _read_grader_column(images, column, labels[config.labels[0]])
        grades_by_image = grades.groupby(images["image_id"]).first()
        units[f"grader.{grader_index}"] = units["image_id"].map(grades_by_image)
    if config.holdouts:
        splits = _sample_holdouts(units, config, context.seed)
    else:
        splits = build_splits(units, _get_strata(units, config), config.splits, context.seed)
    return StudySample(units, splits, count_flow(images, "Usable images"), STAGING_UNITS)


def plan_study(inputs: StudyInputs, config: StagingConfig, context: StudyContext) -> StudyPlan:
    """Assign the images to one model per label and fold, and to the refitted model."""
    units, splits = inputs.tables["units"], inputs.tables["splits"]
    metadata, fold_count = inputs.read_cohort_metadata(), splits["fold"].nunique()
    model_splits = splits
    if config.refit and fold_count > 1:
        is_validation = sample_holdout(
            units["group"], _get_strata(units, config), config.splits.validation, context.seed
        )
        refit = units.assign(fold=REFIT_FOLD, split=np.where(is_validation, "validation", "train"))
        model_splits = pd.concat([splits, refit[SPLITS.names]])
    rows = model_splits.merge(units.filter(regex=r"^(image_id$|label\.)"), on="image_id")
    design = StagingDesign(
        label_names=config.labels,
        holdouts=config.holdouts,
        baseline_label=config.baseline_label,
        known_labels={name: metadata.labels[name] for name in _list_label_names(config)},
        grader_count=len(config.graders),
        fold_count=fold_count,
        test_fraction=float((splits["split"] == "test").mean()),
        has_validation=bool((splits["split"] == "validation").any()),
        has_patient_ids=metadata.has_patient_ids,
        grading=config.grading,
    )
    assignments = pd.concat([build_assignments(rows, name) for name in config.labels])
    if not (assignments["split"] == "test").any():
        raise UserError("no test image has a grade. Grade some, or set `splits.use_given: false`.")
    return StudyPlan(design, inputs.tables["flow"], assignments)


def _list_label_names(config: StagingConfig) -> list[str]:
    return list(dict.fromkeys([*config.labels, *config.list_auxiliary_labels().values()]))


def _get_strata(units: pd.DataFrame, config: StagingConfig) -> pd.Series:
    return units[f"label.{config.labels[0]}"].fillna(-1)


def _sample_holdouts(units: pd.DataFrame, config: StagingConfig, seed: int) -> pd.DataFrame:
    """Return the SPLITS of independent patient-level holdouts, numbered as folds."""
    groups, strata = units["group"], _get_strata(units, config)
    is_candidate = pd.Series(True, units.index)
    if config.holdout_from == "photographed_once":
        is_candidate = (~units["eye"].duplicated(keep=False)).groupby(groups).transform("all")
    test_fraction = config.splits.test * len(units) / max(1, is_candidate.sum())
    if test_fraction >= 1:
        raise UserError(
            f"only {is_candidate.sum()} of {len(units)} images are of patients whose eyes were "
            "photographed once: too few for the holdouts. Set `holdout_from: all`."
        )
    splits_config, holdouts = SplitsConfig(validation=config.splits.validation), []
    for index in range(config.holdouts):
        is_test = pd.Series(False, units.index)
        is_test[is_candidate] = sample_holdout(
            groups[is_candidate], strata[is_candidate], test_fraction, seed + index
        )
        split_units = units.assign(given_split=np.where(is_test, "test", "train"))
        splits = build_splits(split_units, strata, splits_config, seed + index)
        holdouts.append(splits.assign(fold=index))
    return pd.concat(holdouts, ignore_index=True)


def _read_grader_column(images: pd.DataFrame, column: str, label: Label) -> pd.Series:
    """Return a grader's class indices, coded as `label` is; NaN where they gave no grade."""
    cells = get_sheet_column(images, column)
    scale = label.scale if label.scale in SCALES else label.classes
    label_config = LabelConfig.model_validate({"scale": scale, "codes": label.codes})
    class_indices, _ = encode_grades(cells, label_config)
    if unknown_cells := sorted(set(cells) - set(class_indices)):
        raise UserError(
            f"graders: column '{column}' holds '{unknown_cells[0]}', which is not one of the "
            f"label's grades ({', '.join(label.codes)}). Correct it, or empty the cell."
        )
    grades = cells.map(class_indices).astype(float)
    return grades.where(grades >= 0)
