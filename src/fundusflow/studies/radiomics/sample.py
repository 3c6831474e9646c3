"""Select a radiomics study's images and visits, join their features, and assign the folds."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fundusflow.cohort.cells import normalize_value
from fundusflow.cohort.eligibility import rank_visits
from fundusflow.cohort.flow import count_flow, exclude_images
from fundusflow.cohort.selection import apply_eligibility, build_units
from fundusflow.cohort.splits import build_splits
from fundusflow.config.labels import Label
from fundusflow.config.studies.base import SplitsConfig
from fundusflow.config.studies.radiomics import RadiomicsConfig, VisitName
from fundusflow.core.errors import UserError
from fundusflow.core.tables import FEATURES, FLOW, select_included_images
from fundusflow.studies.base import CohortData, StudyContext, StudyInputs, StudyPlan, StudySample
from fundusflow.studies.radiomics.design import (
    FEATURE_FAMILIES,
    FIRST_VISIT,
    RADIOMICS_UNITS,
    SECOND_VISIT,
    SKIP_REASONS,
    RadiomicsDesign,
    build_default_groups,
    find_two_group_problems,
    get_feature_family,
    list_pdr_classes,
    list_small_class_warnings,
    resolve_class_groups,
)

logger = logging.getLogger("fundusflow")

MIN_FOLLOW_UP_PATIENTS = 3
MAX_VISITS_IN_MESSAGE = 8

# Exclusion reasons.
NO_FEATURES = "no features (an empty retina mask)"
NO_GRADE = "no grade"
NO_VISIT = "no visit"
UNLISTED_VISIT = "a visit not in `follow_up.visits`"
LATER_VISIT = "a later visit"
SINGLE_VISIT = "one visit"


def select_sample(
    cohort: CohortData, config: RadiomicsConfig, context: StudyContext
) -> StudySample:
    """Select each eye's first graded visit and its follow-up, and split the patients into folds."""
    images = apply_eligibility(cohort.images, config.get_eligibility(cohort.date_order))
    label, follow_up = cohort.metadata.labels[config.label], config.follow_up
    groups = _resolve_compared_groups(label, config)
    [follow_up_stages] = resolve_class_groups(
        label, config.label, {"": follow_up.stages}, "follow_up.stages"
    ).values()
    features, families = _join_feature_tables(cohort.feature_tables)

    measured_ids = features.index[features.notna().any(axis=1)]
    images = exclude_images(images, ~images["image_id"].isin(measured_ids), NO_FEATURES)
    images["stage"] = images[f"label.{config.label}"]
    images = _exclude_later_visits(_add_visit_ranks(images, follow_up.visits))
    follow_up_images = _pair_visits(images, follow_up_stages, follow_up.same_stage)
    _check_two_classes_remain(images, label)

    units = _build_visit_units(images, follow_up_images, config.label, groups)
    first_visits = units[units["visit"] == FIRST_VISIT]
    splits_config = SplitsConfig(folds=config.folds, validation=0, use_given=False)
    splits = build_splits(first_visits, first_visits["stage"], splits_config, context.seed)
    fold_by_image = splits[splits["split"] == "test"].set_index("image_id")["fold"]
    units["fold"] = units["image_id"].map(fold_by_image)

    skip_reasons = find_two_group_problems(
        first_visits, list(groups), config.folds, config.inner_folds
    )
    if "lasso" in skip_reasons:
        logger.warning("fundusflow: no LASSO, since %s.", skip_reasons["lasso"])
    if reason := _find_follow_up_problem(images, follow_up_images):
        skip_reasons["follow_up"] = reason
    if not label.ordinal:
        skip_reasons["trends"] = f"the classes of '{config.label}' have no order"

    unit_features = features.loc[units["image_id"]].rename_axis("image_id").reset_index()
    family_table = pd.DataFrame(families.items(), columns=FEATURE_FAMILIES.names)
    reason_table = pd.DataFrame(skip_reasons.items(), columns=SKIP_REASONS.names)
    return StudySample(
        units=units,
        splits=splits,
        flow=count_flow(images, "Usable images", last_reasons=[NO_GRADE, LATER_VISIT]),
        unit_schema=RADIOMICS_UNITS,
        extra_tables={
            "unit_features": (unit_features, FEATURES),
            "feature_families": (family_table, FEATURE_FAMILIES),
            "skip_reasons": (reason_table, SKIP_REASONS),
            "follow_up_flow": (count_flow(follow_up_images, "Images at any visit"), FLOW),
        },
    )


def plan_study(inputs: StudyInputs, config: RadiomicsConfig, context: StudyContext) -> StudyPlan:
    """Record the design of the selected sample. The study trains no network."""
    metadata, units = inputs.read_cohort_metadata(), inputs.tables["units"]
    label = metadata.labels[config.label]
    first_visits = units[units["visit"] == FIRST_VISIT]
    design = RadiomicsDesign(
        label=config.label,
        classes=label.classes,
        ordinal=label.ordinal,
        pdr_classes=list_pdr_classes(label),
        groups=_resolve_compared_groups(label, config),
        families=dict(inputs.tables["feature_families"].itertuples(index=False)),
        skip_reasons=dict(inputs.tables["skip_reasons"].itertuples(index=False)),
        warnings=list_small_class_warnings(first_visits, label.classes, config.folds),
        has_patient_ids=metadata.has_patient_ids,
    )
    return StudyPlan(design, inputs.tables["flow"])


def _resolve_compared_groups(label: Label, config: RadiomicsConfig) -> dict[str, list[int]]:
    if config.compare:
        return resolve_class_groups(label, config.label, config.compare, "compare")
    return build_default_groups(label)


def _join_feature_tables(
    feature_tables: Mapping[str, pd.DataFrame],
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return all features indexed by `image_id`, and each feature's family.

    With several tables, features and families are prefixed with their table's name. Infinite
    values become NaN.
    """
    indexed_tables = []
    families: dict[str, str] = {}
    for table_name, table in feature_tables.items():
        table = table.set_index("image_id")
        prefix = f"{table_name}: " if len(feature_tables) > 1 else ""
        families |= {prefix + name: prefix + get_feature_family(name) for name in table}
        indexed_tables.append(table.add_prefix(prefix))
    features = pd.concat(indexed_tables, axis=1)
    return features.where(np.isfinite(features)), families


def _add_visit_ranks(images: pd.DataFrame, visit_names: list[VisitName]) -> pd.DataFrame:
    """Add `rank`, which increases with time, and exclude the images that cannot be ordered.

    `visit_names` gives the order. If it is empty, the order follows from dates or numbers.
    """
    visits = images["visit"]
    if visit_names:
        visit_keys = visits.map(normalize_value)
        for name in visit_names:
            if normalize_value(name) not in set(visit_keys):
                examples = ", ".join(sorted(set(visits) - {""})[:MAX_VISITS_IN_MESSAGE])
                raise UserError(
                    f"follow_up.visits: there is no visit '{name}'. "
                    f"Visits: {examples or 'none: name the `visit` column'}."
                )
        ranks = visit_keys.map({normalize_value(name): i for i, name in enumerate(visit_names)})
        return exclude_images(images, ranks.isna(), UNLISTED_VISIT).assign(rank=ranks)
    included_visits = visits.where((images["excluded"] == "") & (visits != ""))
    visit_counts = included_visits.groupby(images["eye"]).transform("nunique")
    longitudinal_visits = list(included_visits[visit_counts > 1].dropna().unique())
    try:
        rank_by_visit = rank_visits(longitudinal_visits)
    except UserError:
        examples = ", ".join(sorted(longitudinal_visits)[:MAX_VISITS_IN_MESSAGE])
        raise UserError(
            f"the order of the visits {examples} is unknown. List them, earliest first, in the "
            "study's `follow_up: {visits: [...]}`."
        ) from None
    images = exclude_images(images, (visits == "") & (visit_counts > 0), NO_VISIT)
    return images.assign(rank=visits.map(rank_by_visit).astype(float).fillna(0))


def _exclude_later_visits(images: pd.DataFrame) -> pd.DataFrame:
    """Exclude all but the graded images of each eye's first graded visit."""
    is_graded = (images["excluded"] == "") & images["stage"].notna()
    first_ranks = images["rank"].where(is_graded).groupby(images["eye"]).transform("min")
    images = exclude_images(images, images["rank"] > first_ranks, LATER_VISIT)
    return exclude_images(images, ~is_graded, NO_GRADE)


def _pair_visits(
    images: pd.DataFrame, first_stages: list[int], requires_same_stage: bool
) -> pd.DataFrame:
    """Return the images of first and later visits, each excluded unless it enters the follow-up.

    `images` is the result of `_exclude_later_visits`. An eye is followed from its first visit to
    its last, in the photographic fields that both visits have. Empty `first_stages` allows any.
    """
    images = images[images["excluded"].isin(["", LATER_VISIT])]
    is_later, eye_ids = images["excluded"] == LATER_VISIT, images["eye"]
    is_last = is_later & (images["rank"] == images["rank"].groupby(eye_ids).transform("max"))
    has_later_visit = is_later.groupby(eye_ids).transform("any")
    images = exclude_images(images.assign(excluded=""), ~has_later_visit, SINGLE_VISIT)
    images = exclude_images(images, is_later & ~is_last, "between the first and last visit")
    stages = images["stage"].astype(float)
    first_stage, last_stage = (
        stages.where(mask).groupby(eye_ids).transform("max") for mask in (~is_later, is_last)
    )
    if first_stages:
        is_eligible = first_stage.isin(first_stages)
        images = exclude_images(images, ~is_eligible, "a stage not in `follow_up.stages`")
    if requires_same_stage:
        images = exclude_images(images, first_stage != last_stage, "a changed or unknown stage")
    photographic_field_keys = [eye_ids, images["orientation"]]
    in_first_visit, in_last_visit = (
        mask.groupby(photographic_field_keys).transform("any") for mask in (~is_later, is_last)
    )
    is_paired = in_first_visit & in_last_visit
    return exclude_images(images, ~is_paired, "a field missing at the other visit")


def _find_follow_up_problem(images: pd.DataFrame, follow_up_images: pd.DataFrame) -> str | None:
    """Return why the follow-up analysis cannot run, or None if it can."""
    patient_count = select_included_images(follow_up_images)["group"].nunique()
    if patient_count >= MIN_FOLLOW_UP_PATIENTS:
        return None
    if (images["visit"] == "").all():
        return "the cohort has no visits"
    if (follow_up_images["excluded"] == SINGLE_VISIT).all():
        return "no eye has a second visit"
    return f"it needs {MIN_FOLLOW_UP_PATIENTS} patients, and there are {patient_count}"


def _check_two_classes_remain(images: pd.DataFrame, label: Label) -> None:
    stages = select_included_images(images)["stage"].unique()
    if len(stages) >= 2:
        return
    remainder = f"only {label.classes[stages[0]]}" if len(stages) else "no image"
    reason_counts = images["excluded"][images["excluded"] != ""].value_counts()
    exclusions = "; ".join(f"{reason}: {count}" for reason, count in reason_counts.items())
    raise UserError(
        f"two classes are needed, and {remainder} is left"
        + (f" after these exclusions: {exclusions}." if exclusions else ".")
    )


def _build_visit_units(
    images: pd.DataFrame,
    follow_up_images: pd.DataFrame,
    label_name: str,
    groups: dict[str, list[int]],
) -> pd.DataFrame:
    """Return the RADIOMICS_UNITS rows, without `fold`, of first visits and of follow-up."""
    first_visit_ids = select_included_images(images)["image_id"]
    follow_up_ids = select_included_images(follow_up_images)["image_id"]
    sample_images = images[images["image_id"].isin([*first_visit_ids, *follow_up_ids])]
    units = build_units(sample_images.assign(excluded=""), [label_name], [])
    # A photographic field's name is the user's text, and only its identity matters here.
    units["orientation"] = pd.factorize(units["orientation"], sort=True)[0]
    stages = units.pop(f"label.{label_name}").astype(float)
    case_by_class = {
        class_index: case
        for case, class_indices in enumerate(groups.values())
        for class_index in class_indices
    }
    return units.assign(
        visit=np.where(units["image_id"].isin(first_visit_ids), FIRST_VISIT, SECOND_VISIT),
        followed=units["image_id"].isin(follow_up_ids),
        stage=stages,
        case=stages.map(case_by_class).astype(float),
    )
