"""The study's statistics. Each function takes one label's rows of the table in `scores`."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import binomtest

from fundusflow.cohort.scales import find_lowest_positive_class
from fundusflow.config.labels import Label
from fundusflow.config.studies.staging import StagingConfig
from fundusflow.config.training import GradingConfig
from fundusflow.core.tables import REFIT_FOLD
from fundusflow.models.metadata import read_model_metadata
from fundusflow.stats.agreement import (
    URGENCIES,
    adjust_holm,
    compare_paired_accuracy,
    compute_agreement_metrics,
    compute_confusion_replicates,
    compute_pabak,
    compute_treatment_rates,
    count_urgencies,
)
from fundusflow.stats.bootstrap import (
    divide_or_nan,
    sample_bootstrap_weights,
    summarise_proportions,
)
from fundusflow.stats.calibration import (
    compute_disease_scores,
    compute_reliability_bins,
    find_threshold_at_sensitivity,
)
from fundusflow.studies.base import StudyContext, StudyInputs, StudyResults
from fundusflow.studies.staging.sample import StagingDesign
from fundusflow.studies.staging.scores import (
    add_eye_and_patient_scores,
    score_comparators,
    score_networks,
)

# These precede a table's numbers, so that readers and `fundusflow diff` can identify its rows.
KEY_COLUMNS = ("level", "model", "against", "metric", "rate", "true")

TableChunks = Iterator[pd.DataFrame]
ChunksByTable = dict[str, Iterable[pd.DataFrame]]


def analyse_study(
    inputs: StudyInputs, config: StagingConfig, context: StudyContext
) -> StudyResults:
    """Analyse each label on the test patients, and the final model on any external cohort."""
    design, units = inputs.read_design(StagingDesign), inputs.tables["units"]
    predictions = inputs.tables["predictions"]
    is_internal = (predictions["split"] != "external") & (predictions["fold"] != REFIT_FOLD)
    predictions = predictions[is_internal]
    # Holdouts overlap, so each is a repeat. Folds do not, so a repeat spans them.
    repeats = predictions.groupby(["fold", "seed"] if design.holdouts else "seed").ngroup()
    image_scores = score_networks(predictions.assign(seed=repeats), units, design)
    test_scores = image_scores[image_scores["split"] == "test"]
    comparator_scores = score_comparators(test_scores, units, inputs.tables["assignments"], design)
    network_scores = add_eye_and_patient_scores(image_scores, design)

    results = StudyResults(design)
    for name in test_scores["scored_on"].unique():
        label = design.known_labels[name]
        tables = _analyse_label(
            network_scores[network_scores["scored_on"] == name],
            comparator_scores[comparator_scores["scored_on"] == name],
            label,
            design.grading,
            config.resamples,
            context.seed,
        )
        _add_chunks(results, tables, name)
        results.add_tables({"distribution": _count_classes(units, name, label)}, label=name)
    if "external_units" in inputs.tables:
        _add_external_results(results, inputs, design, config.resamples, context.seed)
    return results


def _add_chunks(results: StudyResults, tables: ChunksByTable, label_name: str) -> None:
    for name, chunks in tables.items():
        for chunk in chunks:
            key_columns = [column for column in KEY_COLUMNS if column in chunk]
            columns = list(dict.fromkeys([*key_columns, *chunk]))
            results.add_tables({name: chunk[columns]}, label=label_name)


def _analyse_label(
    network_scores: pd.DataFrame,
    comparator_scores: pd.DataFrame,
    label: Label,
    grading: GradingConfig,
    resample_count: int,
    seed: int,
) -> ChunksByTable:
    test_scores, class_count = network_scores.query("split == 'test'"), len(label.classes)
    bootstrap_weights = sample_bootstrap_weights(test_scores["patient"], resample_count, seed)
    is_image = test_scores["level"] == "image"
    image_scores = pd.concat([test_scores[is_image], comparator_scores], ignore_index=True)
    all_scores = pd.concat([image_scores, test_scores[~is_image]], ignore_index=True)
    tables: ChunksByTable = {
        "metrics": compute_metrics(all_scores, label, bootstrap_weights),
        "by_split": compute_split_accuracies(test_scores[is_image], class_count),
        "comparisons": [compare_models(image_scores, resample_count, seed)],
        "soft_scores": compute_soft_scores(image_scores),
        "confusion": count_confusions(test_scores, class_count, bootstrap_weights),
        "reliability": compute_reliability(test_scores[is_image]),
    }
    if label.scale == "prognosis":
        tables |= _analyse_urgency(image_scores)
    if (lowest_positive := find_lowest_positive_class(label, grading.refer_from)) is not None:
        tables["operating_points"] = compute_operating_points(
            network_scores, lowest_positive, grading.sensitivity, bootstrap_weights
        )
    return tables


def _add_external_results(
    results: StudyResults,
    inputs: StudyInputs,
    design: StagingDesign,
    resample_count: int,
    seed: int,
) -> None:
    """Add the results of the final model alone, since that is the one that would be deployed."""
    model, predictions = (
        read_model_metadata(inputs.get_path("final_model")),
        inputs.tables["predictions"],
    )
    model_key = {"arm": model.arm, "task": model.task, "fold": model.fold, "seed": model.seed}
    predictions = predictions[predictions["split"] == "external"].merge(pd.DataFrame([model_key]))
    design, label = design.replace(label_names=[model.task]), design.known_labels[model.task]
    image_scores = score_networks(predictions, inputs.tables["external_units"], design)
    scores = add_eye_and_patient_scores(image_scores, design)
    bootstrap_weights = sample_bootstrap_weights(scores["patient"], resample_count, seed)
    tables: ChunksByTable = {
        "external_metrics": compute_metrics(scores, label, bootstrap_weights),
        "external_confusion": count_confusions(scores, len(label.classes), bootstrap_weights),
    }
    _add_chunks(results, tables, model.task)


def _count_classes(units: pd.DataFrame, label_name: str, label: Label) -> pd.DataFrame:
    counts = units.groupby(f"label.{label_name}").agg(
        patients=("patient", "nunique"), eyes=("eye", "nunique"), images=("image_id", "nunique")
    )
    counts = counts.reindex(range(len(label.classes)), fill_value=0)
    return counts.set_axis(label.classes).rename_axis("grade").reset_index()


def compute_metrics(
    scores: pd.DataFrame, label: Label, bootstrap_weights: pd.DataFrame
) -> TableChunks:
    """Yield the agreement metrics of each model at each level."""
    for (level, model), rows in scores.groupby(["level", "model"], sort=False):
        table = compute_agreement_metrics(
            rows, len(label.classes), bootstrap_weights, label.is_severity_scale
        )
        counts = {"units": rows["unit_id"].nunique(), "patients": rows["patient"].nunique()}
        yield table.assign(level=level, model=model, **counts)


def compute_split_accuracies(image_scores: pd.DataFrame, class_count: int) -> TableChunks:
    """Yield each model's accuracy in each fold or holdout, with the lower median marked."""
    for model, rows in image_scores.groupby("model", sort=False):
        is_correct = (rows["truth"] == rows["predicted"]).groupby([rows["fold"], rows["seed"]])
        table = is_correct.agg(correct="sum", images="size").reset_index()
        accuracy = table["correct"] / table["images"]
        counts = zip(table["correct"], table["images"], strict=True)
        wilson_limits = [binomtest(k, n).proportion_ci(method="wilson") for k, n in counts]
        low, high = compute_pabak(np.array(wilson_limits), class_count).T
        yield table.assign(
            accuracy=accuracy,
            pabak=compute_pabak(accuracy, class_count),
            low=low,
            high=high,
            model=model,
            median=table.index == _find_median_index(accuracy),
        )


def _find_median_index(values: pd.Series) -> object:
    return values.sort_values(kind="stable").index[(len(values) - 1) // 2]


def _select_median_repeat(image_scores: pd.DataFrame) -> pd.DataFrame:
    """Return every model's rows in the repeat where the first model has its median accuracy."""
    rows = image_scores[image_scores["model"] == image_scores["model"].iloc[0]]
    accuracy = (rows["truth"] == rows["predicted"]).groupby(rows["seed"]).mean()
    return image_scores[image_scores["seed"] == _find_median_index(accuracy)]


def compare_models(image_scores: pd.DataFrame, resample_count: int, seed: int) -> pd.DataFrame:
    """Compare the first model's accuracy with each other's, on the images that both graded."""
    reference_model, comparisons = image_scores["model"].iloc[0], []
    scores = _select_median_repeat(image_scores)
    scores = scores.assign(is_correct=scores["truth"] == scores["predicted"])
    is_reference = scores["model"] == reference_model
    for model, rows in scores[~is_reference].groupby("model", sort=False):
        pairs = scores[is_reference].merge(
            rows[["unit_id", "is_correct"]], on="unit_id", suffixes=("", "_other")
        )
        if len(pairs):
            outcomes = pairs["is_correct"].to_numpy(), pairs["is_correct_other"].to_numpy()
            comparison = compare_paired_accuracy(*outcomes, pairs["patient"], resample_count, seed)
            comparisons.append({"model": reference_model, "against": model, **comparison})
    table = pd.DataFrame(comparisons)
    return table.assign(p_holm=adjust_holm(table["p_patients"].to_numpy()))


def compute_soft_score(rows: pd.DataFrame) -> float:
    """Return the mean probability that `rows` give to their true class."""
    probabilities = softmax(np.stack(rows["logits"]), axis=1)
    return float(probabilities[np.arange(len(rows)), rows["truth"].to_numpy(int)].mean())


def compute_soft_scores(image_scores: pd.DataFrame) -> TableChunks:
    """Yield the soft score and the accuracy of each model that gives probabilities."""
    for model, rows in image_scores.dropna(subset="logits").groupby("model", sort=False):
        soft_score, accuracy = compute_soft_score(rows), (rows["truth"] == rows["predicted"]).mean()
        yield pd.DataFrame([{"model": model, "soft": soft_score, "accuracy": accuracy}])


def count_confusions(
    scores: pd.DataFrame, class_count: int, bootstrap_weights: pd.DataFrame
) -> TableChunks:
    """Yield each model's confusion matrix at each level, as mean counts over the repeats."""
    y_true, y_pred = np.indices((class_count, class_count)).reshape(2, -1)
    for (level, model), rows in scores.groupby(["level", "model"], sort=False):
        counts = compute_confusion_replicates(rows, class_count, bootstrap_weights[[0]])[0]
        mean_counts = (counts / rows["seed"].nunique()).ravel()
        cells = pd.DataFrame({"true": y_true, "predicted": y_pred, "count": mean_counts})
        yield cells.assign(level=level, model=model)


def compute_reliability(image_scores: pd.DataFrame) -> TableChunks:
    """Yield each network's reliability-diagram bins."""
    for model, rows in image_scores.groupby("model", sort=False):
        bins = compute_reliability_bins(np.stack(rows["logits"]), rows["truth"].to_numpy())
        yield bins.assign(model=model)


def _analyse_urgency(image_scores: pd.DataFrame) -> ChunksByTable:
    """Collapse the prognosis classes to when treatment is needed, and count each kind of error."""
    columns = [f"predicted {urgency.lower()}" for urgency in URGENCIES]
    count_tables, rate_tables = [], []
    for model, rows in _select_median_repeat(image_scores).groupby("model", sort=False):
        counts = count_urgencies(rows["truth"].to_numpy(), rows["predicted"].to_numpy())
        count_tables.append(
            pd.DataFrame(counts, columns=columns).assign(model=model, true=URGENCIES)
        )
        rate_tables.append(compute_treatment_rates(counts).assign(model=model))
    return {"urgency": count_tables, "treatment": rate_tables}


def compute_operating_points(
    scores: pd.DataFrame,
    lowest_positive: int,
    target_sensitivity: float,
    bootstrap_weights: pd.DataFrame,
) -> TableChunks:
    """Yield the test results of referral, at thresholds set on each model's validation rows."""
    model_keys = ["level", "model", "fold", "seed"]

    def compute_scores(rows: pd.DataFrame) -> np.ndarray:
        return compute_disease_scores(np.stack(rows["logits"]), lowest_positive)

    is_validation_case = (scores["split"] == "validation") & (scores["truth"] >= lowest_positive)
    thresholds = {
        key: find_threshold_at_sensitivity(
            compute_scores(rows), rows["patient"].to_numpy(), target_sensitivity
        )
        for key, rows in scores[is_validation_case].groupby(model_keys)
    }
    test_scores = scores[scores["split"] == "test"]
    for (level, model), rows in test_scores.groupby(["level", "model"], sort=False):
        keys = rows[model_keys].itertuples(index=False, name=None)
        rows = rows.assign(threshold=[thresholds.get(key, np.nan) for key in keys])
        rows = rows.dropna(subset="threshold")
        if rows.empty:
            continue
        referrals = rows.assign(
            truth=rows["truth"] >= lowest_positive,
            predicted=compute_scores(rows) >= rows["threshold"],
        )
        yield _compute_referral_rates(referrals, bootstrap_weights).assign(
            level=level,
            model=model,
            threshold=rows["threshold"].median(),
            lowest_positive=lowest_positive,
            target=target_sensitivity,
        )


def _compute_referral_rates(
    referrals: pd.DataFrame, bootstrap_weights: pd.DataFrame
) -> pd.DataFrame:
    """Return sensitivity, specificity, PPV and NPV, from Boolean `truth` and `predicted`."""
    counts = compute_confusion_replicates(referrals, 2, bootstrap_weights)
    correct_counts = np.diagonal(counts, axis1=1, axis2=2)[:, ::-1]
    replicates = [divide_or_nan(correct_counts, counts.sum(axis=axis)[:, ::-1]) for axis in (2, 1)]
    patient_counts = [
        referrals["patient"][referrals[column] == is_positive].nunique()
        for column in ("truth", "predicted")
        for is_positive in (True, False)
    ]
    table = pd.DataFrame(summarise_proportions(np.hstack(replicates), patient_counts))
    return table.assign(metric=["sensitivity", "specificity", "ppv", "npv"])
