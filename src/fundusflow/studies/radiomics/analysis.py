"""Run a radiomics study's tests, summarise its classifiers, and analyse its follow-up.

Resampling is by `group`, which joins patients who share a duplicate image.
"""

import numpy as np
import pandas as pd

from fundusflow.cohort.splits import assign_folds
from fundusflow.config.studies.radiomics import RadiomicsConfig
from fundusflow.stats.association import compare_groups, compute_box_statistics, fit_linear_trends
from fundusflow.stats.bootstrap import bootstrap_mean, compute_percentile_interval
from fundusflow.stats.classifiers import fit_predict_multinomial
from fundusflow.stats.follow_up import (
    compare_visits,
    score_stage_regression,
    score_visit_classifier,
    summarise_stage_change,
)
from fundusflow.studies.base import ResultTables, StudyContext, StudyInputs, StudyResults
from fundusflow.studies.radiomics.classifiers import summarise_lasso, summarise_multinomial
from fundusflow.studies.radiomics.design import FIRST_VISIT, SECOND_VISIT, FeatureSample

BOX_PLOTS_PER_FAMILY = 2


def analyse_study(
    inputs: StudyInputs, config: RadiomicsConfig, context: StudyContext
) -> StudyResults:
    """Run each analysis that the design does not skip."""
    resample_count, seed = config.resamples, context.seed
    sample = FeatureSample.from_inputs(inputs)
    design = sample.design
    first_visits, binary_sample = sample.select_first_visits(), sample.select_two_groups()

    tables = {
        "sample": _count_sample(first_visits),
        "follow_up_flow": inputs.tables["follow_up_flow"],
    }
    stages = pd.Categorical.from_codes(first_visits.units["stage"], design.classes)
    stages = stages.remove_unused_categories()
    tables |= _run_rank_tests("stages", first_visits, stages, resample_count, seed)
    if "two_groups" not in design.skip_reasons:
        groups = pd.Categorical.from_codes(
            binary_sample.units["case"].astype(int), [*design.groups]
        )
        tables |= _run_rank_tests("two_groups", binary_sample, groups, resample_count, seed)
    if "lasso" not in design.skip_reasons:
        tables |= summarise_lasso(binary_sample, inputs.tables["lasso_fits"], resample_count, seed)
    if "trends" not in design.skip_reasons:
        tables |= _analyse_trends(first_visits, resample_count, seed)
    tables["multinomial"] = summarise_multinomial(
        inputs.tables["multinomial_scores"], inputs.tables["null_accuracies"], resample_count, seed
    )
    if "follow_up" not in design.skip_reasons:
        tables |= analyse_follow_up(sample, resample_count, seed)
        tables |= _compute_visit_boxes(sample, tables["follow_up"], resample_count, seed)

    results = StudyResults(design)
    for name, table in tables.items():
        if "feature" in table:
            table.insert(0, "family", table["feature"].map(design.families))
        results.set_table(name, table)
    return results


def _count_sample(first_visits: FeatureSample) -> pd.DataFrame:
    """Count the patients, eyes and images of each stage, of each group, and in total."""
    design, rows = first_visits.design, []
    class_sets = {("stage", name): [index] for index, name in enumerate(design.classes)}
    class_sets |= {("group", name): indices for name, indices in design.groups.items()}
    class_sets["all", "All"] = list(range(len(design.classes)))
    for (kind, name), class_indices in class_sets.items():
        units = first_visits.units[first_visits.units["stage"].isin(class_indices)]
        counts = units[["patient", "eye", "image_id"]].nunique()
        rows.append((kind, name, *counts, units["eye"][units["followed"]].nunique()))
    return pd.DataFrame(rows, columns=["kind", "name", "patients", "eyes", "images", "followed"])


def _list_top_features(tests: pd.DataFrame, p_column: str, families: dict[str, str]) -> list[str]:
    """Return the features with the lowest `p_column` in each family.

    The column must be unadjusted, so that it also orders the features whose adjusted p is 1.
    """
    features = tests.dropna(subset=p_column).sort_values(p_column, kind="stable")["feature"]
    return list(features.groupby(features.map(families)).head(BOX_PLOTS_PER_FAMILY))


def _run_rank_tests(
    name: str, sample: FeatureSample, categories: pd.Categorical, resample_count: int, seed: int
) -> ResultTables:
    groups, patient_ids = pd.Series(categories), sample.units["group"]
    tests = compare_groups(sample.features, groups, patient_ids, resample_count, seed)
    top_features = sample.features[_list_top_features(tests, "p_published", sample.design.families)]
    boxes = compute_box_statistics(top_features, groups, patient_ids, resample_count, seed)
    return {name: tests, f"{name}_boxes": boxes}


def _analyse_trends(first_visits: FeatureSample, resample_count: int, seed: int) -> ResultTables:
    """Fit linear trends over all stages and, if at least two others remain, without PDR."""
    design, samples = first_visits.design, {"trends": first_visits}
    non_pdr_sample = first_visits.select_rows(~first_visits.units["stage"].isin(design.pdr_classes))
    has_pdr = len(non_pdr_sample.units) < len(first_visits.units)
    if has_pdr and non_pdr_sample.units["stage"].nunique() > 1:
        samples["trends_without_pdr"] = non_pdr_sample
    families = pd.Series(design.families)
    tables: ResultTables = {}
    for name, sample in samples.items():
        stages, patient_ids = sample.units["stage"], sample.units["group"]
        trends = fit_linear_trends(
            sample.features, stages, patient_ids, families, resample_count, seed
        )
        tables |= {name: trends["families"], f"{name}_by_feature": trends["features"]}
    return tables


def pair_eye_features(sample: FeatureSample) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """Return each followed eye's features at its first and second visits, and its patient.

    All three are indexed by eye. Each photographic field has equal weight in an eye's mean.
    """
    sample = sample.select_rows(sample.units["followed"])
    photographic_field_keys = [sample.units[column] for column in ("visit", "eye", "orientation")]
    eye_means = (
        sample.features.groupby(photographic_field_keys)
        .mean()
        .groupby(level=["visit", "eye"])
        .mean()
    )
    patient_ids = sample.units.groupby("eye")["group"].first()
    return eye_means.loc[FIRST_VISIT], eye_means.loc[SECOND_VISIT], patient_ids


def analyse_follow_up(sample: FeatureSample, resample_count: int, seed: int) -> ResultTables:
    """Return the tables `follow_up`, `train_test` and, for ordered classes, `predicted_stage`."""
    first_visit, second_visit, patient_ids = pair_eye_features(sample)
    cross_section = sample.select_first_visits()
    tables = {
        "follow_up": compare_visits(first_visit, second_visit, patient_ids, resample_count, seed)
    }
    folds, fold_scores = cross_section.units["fold"].to_numpy(), {}
    if sample.design.ordinal:
        probabilities, training_source = _predict_stages(
            cross_section, np.stack([first_visit, second_visit]), patient_ids
        )
        stage_change = summarise_stage_change(
            probabilities[0], probabilities[1], patient_ids, resample_count, seed
        )
        tables["predicted_stage"] = stage_change.assign(model=training_source)
        fold_scores["stage_regression_r2"] = score_stage_regression(
            cross_section.features.to_numpy(), cross_section.units["stage"].to_numpy(), folds
        )
    fold_count = min(len(set(folds)), patient_ids.nunique())
    eye_folds = assign_folds(patient_ids, pd.Series(0, patient_ids.index), fold_count, seed)
    fold_scores["visit_classifier_accuracy"] = score_visit_classifier(
        first_visit.to_numpy(), second_visit.to_numpy(), eye_folds
    )
    rows = []
    for name, scores in fold_scores.items():
        for split, column in scores.items():
            values = column.dropna()
            limits = compute_percentile_interval(bootstrap_mean(values, resample_count, seed))
            rows.append((name, split, values.mean(), *limits))
    columns = ["reading", "part", "mean", "low_published", "high_published"]
    return tables | {"train_test": pd.DataFrame(rows, columns=columns)}


def _predict_stages(
    cross_section: FeatureSample, visit_features: np.ndarray, patient_ids: pd.Series
) -> tuple[np.ndarray, str]:
    """Predict each eye's stage with a model that was not trained on its patient.

    `visit_features` has shape (visits, eyes, features). Returns probabilities of shape (visits,
    eyes, classes), and a description of the training set. That is the patients without follow-up
    or, if they are too few in some stage, the folds other than the eye's own.
    """
    units, class_count = cross_section.units, len(cross_section.design.classes)
    has_no_follow_up = ~units["group"].isin(patient_ids)
    total_counts, available_counts = (
        rows.groupby("stage")["group"].nunique() for rows in (units, units[has_no_follow_up])
    )
    required_counts = total_counts.clip(upper=units["fold"].nunique())
    if (available_counts.reindex(total_counts.index, fill_value=0) >= required_counts).all():
        training_source = "patients without follow-up"
        masks = [(has_no_follow_up, np.full(len(patient_ids), True))]
    else:
        training_source = "other folds"
        eye_folds = patient_ids.map(units.groupby("group")["fold"].first()).to_numpy()
        masks = [(units["fold"] != fold, eye_folds == fold) for fold in set(eye_folds)]
    probabilities = np.empty((*visit_features.shape[:2], class_count))
    for train_mask, eye_mask in masks:
        x_train = cross_section.features[train_mask].to_numpy()
        y_train = units["stage"][train_mask].to_numpy()
        x_test = np.concatenate(visit_features[:, eye_mask])
        logits = fit_predict_multinomial(x_train, y_train[None], x_test, class_count)
        probabilities[:, eye_mask] = np.exp(logits).reshape(2, -1, class_count)
    return probabilities, training_source


def _compute_visit_boxes(
    sample: FeatureSample, tests: pd.DataFrame, resample_count: int, seed: int
) -> ResultTables:
    """Return the box plots of the top features at the two visits, and each eye's z-scores."""
    first_visit, second_visit, patient_ids = pair_eye_features(sample)
    top_features = _list_top_features(tests, "p", sample.design.families)
    values = pd.concat(
        {FIRST_VISIT: first_visit[top_features], SECOND_VISIT: second_visit[top_features]},
        names=["visit"],
    )
    z_scores = ((values - values.mean()) / values.std()).reset_index()
    row_patient_ids = z_scores["eye"].map(patient_ids)
    return {
        "follow_up_boxes": compute_box_statistics(
            z_scores[top_features], z_scores["visit"], row_patient_ids, resample_count, seed
        ),
        "follow_up_eyes": z_scores.melt(["visit", "eye"], top_features, "feature", "z"),
    }
