"""The study's statistics: image counts, the verdict on accuracy, and shifts of features."""

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency

from fundusflow.config.studies.acquisition_effect import EffectConfig
from fundusflow.core.tables import ALL_LEVELS, read_table, read_table_directory
from fundusflow.stats.accuracy import combine_verdicts, compare_accuracy
from fundusflow.stats.association import summarise_features_by_level
from fundusflow.stats.bootstrap import sample_bootstrap_weights
from fundusflow.studies.acquisition_effect.design import (
    EACH_LEVEL,
    AnalysisDesign,
    EffectDesign,
    combine_level_models,
    load_scores,
)
from fundusflow.studies.acquisition_effect.performance import (
    add_metrics,
    compare_arms,
    compute_transfer_matrix,
    evaluate_temperature_scaling,
)
from fundusflow.studies.base import ResultTables, StudyContext, StudyInputs, StudyResults


def analyse_study(inputs: StudyInputs, config: EffectConfig, context: StudyContext) -> StudyResults:
    """Compute every result table, and collect those of the mixed models."""
    design = AnalysisDesign(
        **vars(inputs.read_design(EffectDesign)),
        margin=config.margin,
        resample_count=config.resamples,
        seed=context.seed,
    )
    scores, results = load_scores(inputs), StudyResults(design)
    eyes = inputs.tables["units"][["image_id", "eye"]]
    assignments = inputs.tables["assignments"].merge(eyes, on="image_id")
    for task, task_design in design.tasks.items():
        task_assignments = assignments[assignments["task"] == task]
        counts = count_images(task_assignments, task_design.classes, design.levels)
        results.add_tables(counts, task=task)
        _add_task_results(results, scores[scores["task"] == task], task, design)

    test_images = scores[scores["split"] == "test"].drop_duplicates("unit_id").set_index("unit_id")
    for feature_path in inputs.paths.get("features", []):
        features = read_table(feature_path).set_index("image_id").reindex(test_images.index)
        shifts = summarise_features_by_level(
            features,
            test_images["level"],
            test_images["patient"],
            design.resample_count,
            design.seed,
        )
        results.add_tables({"features": shifts}, table=feature_path.stem)
    for mixed_model_directory in inputs.paths["mixed"]:
        results.add_tables(read_table_directory(mixed_model_directory))
    return results


def count_images(assignments: pd.DataFrame, classes: list[str], levels: list[str]) -> ResultTables:
    """Return one task's `distribution`, its `splits`, and the `association` of grade with level.

    `assignments` also has `eye`. Calibrated phase boundaries differ by fold, so in cross-validation
    an image counts at the level at which it was tested.
    """
    rows = assignments.drop_duplicates(["fold", "image_id"])
    rows = rows.assign(grade=np.array(classes, object)[rows["truth"]])
    images = rows if rows["fold"].nunique() == 1 else rows[rows["split"] == "test"]
    split_counts = [
        _count_by_grade_and_level(split_rows, classes, levels).assign(fold=fold, split=split)
        for fold, fold_rows in rows.groupby("fold")
        for split in ("train", "validation", "test")
        if len(split_rows := fold_rows[fold_rows["split"] == split])
    ]
    chi2_test = chi2_contingency(pd.crosstab(images["truth"], images["level"]), correction=False)
    association = {"chi2": chi2_test.statistic, "df": chi2_test.dof, "p": chi2_test.pvalue}
    return {
        "distribution": _count_by_grade_and_level(images, classes, levels),
        "splits": pd.concat(split_counts),
        "association": pd.DataFrame([association]),
    }


def _count_by_grade_and_level(
    images: pd.DataFrame, classes: list[str], levels: list[str]
) -> pd.DataFrame:
    """Return one row per grade and level. Totals have an empty `grade`, or ALL_LEVELS."""
    rows = pd.concat([images, images.assign(level=ALL_LEVELS)])
    rows = pd.concat([rows, rows.assign(grade="")])
    counts = rows.groupby(["grade", "level"])[["patient", "eye", "image_id"]].nunique()
    counts = counts.set_axis(["patients", "eyes", "images"], axis=1)
    full_index = pd.MultiIndex.from_product(
        [[*classes, ""], [*levels, ALL_LEVELS]], names=["grade", "level"]
    )
    return counts.reindex(full_index, fill_value=0).reset_index()


def _add_task_results(
    results: StudyResults, scores: pd.DataFrame, task: str, design: AnalysisDesign
) -> None:
    """Add all the tables that are computed from one task's `scores`, except the mixed models'."""
    classes, task_test_scores = design.tasks[task].classes, scores[scores["split"] == "test"]
    bootstrap_weights = sample_bootstrap_weights(
        task_test_scores["patient"], design.resample_count, design.seed
    )
    for trained_on, model_scores in combine_level_models(scores).groupby("trained_on"):
        arm_replicates, has_level_models = {}, trained_on == EACH_LEVEL
        for arm, arm_scores in model_scores.groupby("arm", sort=False):
            keys = {"task": task, "arm": arm, "trained_on": trained_on}
            test_scores = arm_scores[arm_scores["split"] == "test"]
            tables = compare_accuracy(
                test_scores,
                design.margin,
                design.resample_count,
                design.seed,
                has_separate_models=has_level_models,
            )
            tables["verdict"] = _summarise_verdict(tables, test_scores)
            tables |= evaluate_temperature_scaling(
                arm_scores, bootstrap_weights, has_level_models=has_level_models
            )
            results.add_tables(tables, **keys)
            arm_replicates[str(arm)] = add_metrics(
                results, test_scores, bootstrap_weights, classes, **keys
            )
        # Every arm is scored on the same images, so the last arm's give the patient counts.
        arm_differences = compare_arms(arm_replicates, test_scores)
        results.add_tables(arm_differences, task=task, trained_on=trained_on)
    if design.train_on != ALL_LEVELS:
        for arm, arm_scores in task_test_scores.groupby("arm", sort=False):
            matrix = compute_transfer_matrix(arm_scores, bootstrap_weights, design.levels)
            results.add_tables({"transfer": matrix}, task=task, arm=arm)


def _summarise_verdict(accuracy_tables: ResultTables, test_scores: pd.DataFrame) -> pd.DataFrame:
    """Return one row with a model's verdict over all pairs of levels, and its omnibus tests."""
    differences = accuracy_tables["differences"]
    pairs = differences[differences["adjusted"]]
    verdict = combine_verdicts(pairs["verdict"])
    inconclusive_pairs = (
        pairs[pairs["verdict"] == "inconclusive"] if verdict == "inconclusive" else pairs[:0]
    )
    omnibus_tests = accuracy_tables["omnibus"].set_index("adjusted")
    row = {
        "verdict": verdict,
        "patients": test_scores["patient"].nunique(),
        "eyes": test_scores["eye"].nunique(),
        "eyes_needed": inconclusive_pairs["eyes_needed"].max(skipna=False),
        "reason": max(inconclusive_pairs["reason"], key=len, default=""),
        **omnibus_tests.loc[True].to_dict(),
        "chi2_crude": omnibus_tests["chi2"][False],
        "p_crude": omnibus_tests["p"][False],
        "commonest_class": test_scores["truth"].value_counts(normalize=True).max(),
    }
    return pd.DataFrame([row]).astype({"df": int})
