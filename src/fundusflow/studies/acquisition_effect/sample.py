"""Select the study's images, assign each to a level of the factor, and plan the models to train."""

import pandas as pd

from fundusflow.cohort.cells import BOOLEAN_SPELLINGS, normalize_value
from fundusflow.cohort.flow import count_flow, exclude_images
from fundusflow.cohort.grouping import get_sheet_column, group_column
from fundusflow.cohort.selection import build_units, check_images_remain, select_eligible_images
from fundusflow.cohort.splits import build_splits
from fundusflow.config.studies.acquisition_effect import EffectConfig, TrainingScope
from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.core.files import hash_values
from fundusflow.core.tables import ALL_LEVELS, INTEGER, SPLITS, TEXT, UNITS
from fundusflow.phases.windows import list_phases
from fundusflow.studies.acquisition_effect.design import EACH_LEVEL, EffectDesign, TaskDesign
from fundusflow.studies.base import (
    CohortData,
    StudyContext,
    StudyInputs,
    StudyPlan,
    StudySample,
    build_assignments,
)

# With a sheet column as the factor, a unit has its level and that level's position in the display
# order. With the phase it has `seconds`, since its level can differ by fold.
EFFECT_UNITS = UNITS.extend(optional={"level": TEXT, "level_rank": INTEGER})
MAX_LEVEL_COUNT = 12
MAX_SUGGESTION_COUNT = 20
UNDERSAMPLING_REASON = "surplus of the larger classes"
PHASE_GAP_REASON = "outside the phase windows"


def select_sample(cohort: CohortData, config: EffectConfig, context: StudyContext) -> StudySample:
    """Select the eligible images that have a time or a level, and split their patients."""
    eligibility = config.get_eligibility(cohort.date_order)
    images = select_eligible_images(cohort.images, eligibility, config.labels)
    if config.is_by_phase:
        assert cohort.timestamps is not None
        timestamps = cohort.timestamps.set_index("image_id")
        timing_reasons = images["image_id"].map(timestamps["excluded"])
        images = exclude_images(images, timing_reasons != "", timing_reasons)
        check_images_remain(images, "If they have no timers, set `factor` to a sheet column.")
        factor_columns = timestamps[["seconds"]]
    else:
        levels = resolve_levels(images, config.factor, config.levels)
        reason = f"{config.factor} not among the levels" if config.levels else f"no {config.factor}"
        images = exclude_images(images, levels.isna(), reason)
        check_images_remain(images)
        factor_columns = pd.DataFrame(
            {"level": levels.astype("str"), "level_rank": levels.cat.codes}
        ).set_index(images["image_id"])
    units = build_units(images, config.labels, []).join(factor_columns, on="image_id")
    strata = units[f"label.{config.labels[0]}"].fillna(-1)
    splits = build_splits(units, strata, config.splits, context.seed)
    return StudySample(units, splits, count_flow(images, "Usable images"), EFFECT_UNITS)


def resolve_levels(images: pd.DataFrame, factor: str, level_names: dict[str, str]) -> pd.Series:
    """Return each image's level in the sheet column `factor`, as a categorical.

    `level_names` maps the sheet's values to their names. If it is empty, every value is a level.
    """
    if not level_names:
        return group_column(images, factor)
    cells = get_sheet_column(images, factor)
    normalized_cells = cells.map(_normalize_cell)
    for value in level_names:
        if not (normalized_cells == _normalize_cell(value)).any():
            suggestion = format_suggestion(value, sorted(set(cells) - {""})[:MAX_SUGGESTION_COUNT])
            raise UserError(
                f"`levels` lists '{value}', which no image has in '{factor}'. {suggestion}"
            )
    names = normalized_cells.map(
        {_normalize_cell(value): name for value, name in level_names.items()}
    )
    categories = list(dict.fromkeys(level_names.values()))
    return pd.Series(pd.Categorical(names, categories), images.index)


def _normalize_cell(cell: str) -> str:
    normalized_cell = normalize_value(cell)
    return BOOLEAN_SPELLINGS.get(normalized_cell, normalized_cell)


def plan_study(inputs: StudyInputs, config: EffectConfig, context: StudyContext) -> StudyPlan:
    """Resolve the levels, balance the tasks that ask for it, and assign images to models."""
    rows, levels = _join_levels(inputs, config)
    if not 2 <= len(levels) <= MAX_LEVEL_COUNT:
        raise UserError(
            f"the study needs 2 to {MAX_LEVEL_COUNT} levels of '{config.factor}', and its images "
            f"have {len(levels)}. Choose another `factor`, or group values in `levels`."
        )
    labels = inputs.read_cohort_metadata().labels
    task_assignments, tasks = [], {}
    for task in config.labels:
        is_balanced = task in config.balance
        graded_rows = rows.assign(truth=rows[f"label.{task}"]).dropna(subset="truth")
        task_rows = balance_classes(graded_rows, context.seed) if is_balanced else graded_rows
        try:
            task_assignments.append(assign_models(task_rows, task, levels, config.train_on))
        except UserError as error:
            if not is_balanced:
                raise
            raise UserError(f"{error} Or remove '{task}' from `balance`.") from None
        tasks[task] = TaskDesign(
            classes=labels[task].classes,
            is_balanced=is_balanced,
            graded_image_count=graded_rows["image_id"].nunique(),
        )
    assignments = pd.concat(task_assignments)
    design = EffectDesign(
        factor=config.factor,
        levels=levels,
        tasks=tasks,
        train_on=config.train_on,
        fold_count=rows["fold"].nunique(),
        image_count=rows["image_id"].nunique(),
    )
    units = inputs.tables["units"]
    reasons = pd.Series("", units.index)
    reasons[~units["image_id"].isin(assignments["image_id"])] = UNDERSAMPLING_REASON
    reasons[~units["image_id"].isin(rows["image_id"])] = PHASE_GAP_REASON
    exclusions = count_flow(units.assign(excluded=reasons), last_reasons=[UNDERSAMPLING_REASON])
    return StudyPlan(design, pd.concat([inputs.tables["flow"], exclusions]), assignments)


def _join_levels(inputs: StudyInputs, config: EffectConfig) -> tuple[pd.DataFrame, list[str]]:
    """Return the splits with each image's labels and `level`, and those levels in order.

    Images without a level are dropped.
    """
    units = inputs.tables["units"].drop(columns="patient")
    rows = inputs.tables["splits"].merge(units, on="image_id")
    if config.is_by_phase:
        phase_table = inputs.tables["phases"]
        levels = list_phases(phase_table)
        image_levels = phase_table[["image_id", "fold", "phase"]].rename(columns={"phase": "level"})
        rows = rows.merge(image_levels, on=["image_id", "fold"])
    else:
        levels = list(rows.sort_values("level_rank")["level"].unique())
    label_columns = [f"label.{task}" for task in config.labels]
    rows = rows.loc[rows["level"] != "", [*SPLITS.names, "level", *label_columns]]
    if ALL_LEVELS in levels:  # quoted, to differ from the level of pooled results
        quoted_level = f'"{ALL_LEVELS}"'
        rows = rows.replace({"level": {ALL_LEVELS: quoted_level}})
        levels[levels.index(ALL_LEVELS)] = quoted_level
    return rows, _filter_observed_levels(levels, rows)


def _filter_observed_levels(levels: list[str], rows: pd.DataFrame) -> list[str]:
    observed_levels = set(rows["level"].unique())
    return [level for level in levels if level in observed_levels]


def balance_classes(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Undersample `rows` to equal counts of each `truth`, within each fold, split and level.

    The selection follows from the image IDs, so tasks with the same labels keep the same images.
    """
    balanced_rows = _undersample_strata(rows, seed)
    if rows["fold"].nunique() == 1:
        return balanced_rows
    # Cross-validation trains on no image that it does not test, so the study has one sample.
    test_image_ids = balanced_rows["image_id"][balanced_rows["split"] == "test"]
    return _undersample_strata(rows[rows["image_id"].isin(test_image_ids)], seed)


def _undersample_strata(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    stratum_keys = ["fold", "split", "level"]
    class_counts = rows.groupby([*stratum_keys, "truth"]).size().unstack(fill_value=0)
    quotas = rows.join(class_counts.min(axis=1).rename("quota"), on=stratum_keys)["quota"]
    sort_keys = {image_id: hash_values(seed, image_id) for image_id in rows["image_id"].unique()}
    shuffled_rows = rows.assign(sort_key=rows["image_id"].map(sort_keys)).sort_values("sort_key")
    ranks = shuffled_rows.groupby([*stratum_keys, "truth"]).cumcount().reindex(rows.index)
    return rows[ranks < quotas]


def assign_models(
    rows: pd.DataFrame, task: str, levels: list[str], train_on: TrainingScope
) -> pd.DataFrame:
    """Return the ASSIGNMENTS of one task's models. A fold without test images gets no model.

    A model of one level is trained and validated on that level alone, and tested on all levels.
    """
    test_rows = rows[rows["split"] == "test"]
    if test_rows["level"].nunique() < 2:
        raise UserError(
            f"the test images of '{task}' have fewer than 2 levels. Use more `splits.folds`."
        )
    training_levels = [] if train_on == EACH_LEVEL else [ALL_LEVELS]
    if train_on != ALL_LEVELS:
        training_levels += _filter_observed_levels(levels, rows)
    rows = rows[rows["fold"].isin(test_rows["fold"])]
    assignments = []
    for level in training_levels:
        if level == ALL_LEVELS:
            assignments.append(build_assignments(rows, task))
            continue
        level_rows = rows[(rows["split"] == "test") | (rows["level"] == level)]
        try:
            assignments.append(build_assignments(level_rows, task, level))
        except UserError as error:
            raise UserError(f"{error} Or use `train_on: all`.") from None
    return pd.concat(assignments)
