"""Each arm's scores and the paired contrasts between arms, from one set of patient resamples."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.metrics import roc_curve

from fundusflow.config.labels import Label
from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.stats.bootstrap import sample_bootstrap_weights, summarise_replicates
from fundusflow.stats.metrics import (
    average_classes,
    compute_average_precision_replicates,
    compute_class_replicates,
)
from fundusflow.studies.base import ResultTables, StudyContext, StudyInputs, StudyResults
from fundusflow.studies.temporal.arms import MACRO_CLASS, SCOPE_COLUMNS, list_contrasts
from fundusflow.studies.temporal.sample import TemporalDesign

METRICS = ("auc", "average_precision", "f1")
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
# Inputs that are stored with the results unchanged, for rendering.
COPIED_TABLES = ("history", "flow", "external_flow")


def analyse_study(
    inputs: StudyInputs, config: TemporalConfig, context: StudyContext
) -> StudyResults:
    """Score each task's test and external predictions, and describe the exams."""
    predictions, labels = inputs.tables["predictions"], inputs.read_cohort_metadata().labels
    held_out_predictions = predictions[predictions["split"].isin(["test", "external"])]
    tables_by_name = defaultdict(list)
    for scope, rows in held_out_predictions.groupby(SCOPE_COLUMNS, sort=False):
        keys = dict(zip(SCOPE_COLUMNS, map(str, scope), strict=True))
        if keys["split"] == "external":  # every fold's model scores every exam, as one repeat
            rows = rows.assign(seed=rows.groupby(["seed", "fold"]).ngroup())
        classes = labels[keys["task"]].classes
        for name, table in score_arms(rows, classes, config.resamples, context.seed).items():
            tables_by_name[name].append(table.assign(**keys)[[*keys, *table]])
    results = StudyResults()
    for name, tables in tables_by_name.items():
        results.set_table(name, pd.concat(tables))  # rendering expects even an empty table
    phase_count = inputs.read_design(TemporalDesign).phase_count
    assignments, units = inputs.tables["assignments"], inputs.tables["units"]
    results.set_table("exams", describe_exams(assignments, units, labels, phase_count))
    for name in inputs.tables.keys() & COPIED_TABLES:
        results.set_table(name, inputs.tables[name])
    return results


def describe_exams(
    assignments: pd.DataFrame, units: pd.DataFrame, labels: Mapping[str, Label], phase_count: int
) -> pd.DataFrame:
    """Return one row per task and exam, with its class and its acquisition schedule.

    The selected frames are those of the fold that tests the exam, or else of the first fold.
    """
    frames = assignments.assign(phase=assignments["phase"].replace("", None))
    exams = frames.groupby(["task", "exam", "fold"], sort=False, as_index=False).agg(
        patient=("patient", "first"),
        split=("split", "first"),
        truth=("truth", "first"),
        chosen=("seconds", "size"),
        phases=("phase", "nunique"),
    )
    exams = exams.sort_values("split", key=lambda split: split != "test", kind="stable")
    exams = exams.drop_duplicates(["task", "exam"]).sort_index()
    schedules = units.groupby("exam")["seconds"].agg(frames="size", last_seconds="max")
    exams["lacks_phase"] = exams["phases"] < phase_count
    exams["class"] = [
        labels[task].classes[class_index]
        for task, class_index in zip(exams["task"], exams["truth"], strict=True)
    ]
    return exams.join(schedules, on="exam")


def score_arms(
    predictions: pd.DataFrame, classes: list[str], resample_count: int, seed: int
) -> ResultTables:
    """Return the tables `metrics`, `differences` and `roc` of one task.

    `predictions` has one row per arm, exam and repeat. The column `seed` identifies the repeat.
    """
    bootstrap_weights = sample_bootstrap_weights(predictions["patient"], resample_count, seed)
    patient_count = len(bootstrap_weights)
    exams = predictions.drop_duplicates("unit_id")
    exam_counts = [len(exams), *np.bincount(exams["truth"], minlength=len(classes))]
    class_rows = pd.DataFrame({"class": [MACRO_CLASS, *classes], "exams": exam_counts})
    cells = pd.DataFrame({"metric": METRICS}).merge(class_rows, how="cross")

    replicates_by_arm, metrics, curves = {}, [], []
    for arm, rows in predictions.groupby("arm", sort=False):
        replicates_by_repeat = np.stack(
            [_compute_replicates(repeat, bootstrap_weights) for _, repeat in rows.groupby("seed")]
        )
        replicates_by_arm[str(arm)] = replicates = replicates_by_repeat.mean(axis=0)
        sd_of_repeats = pd.DataFrame(replicates_by_repeat[:, 0]).std()
        scores = _summarise_cells(cells, replicates, patient_count)
        metrics.append(scores.assign(arm=str(arm), sd_of_repeats=sd_of_repeats))
        curves += [
            _compute_mean_roc(rows, class_index).assign(arm=str(arm), **{"class": class_name})
            for class_index, class_name in enumerate(classes)
        ]
    differences = []
    for contrast in list_contrasts(replicates_by_arm):
        terms = [
            coefficient * replicates_by_arm[arm]
            for arm, coefficient in contrast.coefficients.items()
        ]
        scores = _summarise_cells(cells, np.sum(terms, axis=0), patient_count)
        differences.append(
            scores.assign(question=contrast.question, contrast=contrast.name, title=contrast.title)
        )
    empty_differences = metrics[0].iloc[:0].assign(question="", contrast="", title="")
    return {
        "metrics": pd.concat(metrics),
        "differences": pd.concat(differences or [empty_differences]),
        "roc": pd.concat(curves).dropna(),
    }


def _compute_replicates(predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame) -> np.ndarray:
    """Return scores of shape (resample_count + 1, len(METRICS) * (class_count + 1)).

    Each metric has its mean over the classes that occur, and then one column per class.
    """
    # A fold's model is biased against the classes that the fold holds out. With pairs across folds,
    # an uninformative arm would score below 0.5, and inflate every other arm's gain over it.
    class_replicates = compute_class_replicates(
        predictions, bootstrap_weights, auc_group_column="fold"
    )
    class_replicates["average_precision"] = compute_average_precision_replicates(
        predictions, bootstrap_weights
    )
    columns = []
    for metric in METRICS:
        columns += [average_classes(class_replicates[metric]), class_replicates[metric]]
    return np.column_stack(columns)


def _summarise_cells(
    cells: pd.DataFrame, replicates: np.ndarray, patient_count: int
) -> pd.DataFrame:
    """Add each cell's estimate and confidence interval, with the `reason` for any missing value."""
    scores = cells.assign(**summarise_replicates(replicates), patients=patient_count, reason="")
    if patient_count < 2:
        scores = scores.assign(low=np.nan, high=np.nan, reason="one patient gives no interval")
    scores.loc[scores["estimate"].isna(), "reason"] = "the test exams are all of one class"
    is_absent = scores["exams"] == 0
    scores.loc[is_absent, "reason"] = "no test exam is of the class " + scores["class"][is_absent]
    return scores


def _compute_mean_roc(predictions: pd.DataFrame, class_index: int) -> pd.DataFrame:
    """Return one class's one-versus-rest ROC curve, with sensitivity averaged over the models.

    Each seed and fold is weighted by its number of positive-negative pairs, as in the AUC.
    """
    curves, pair_counts = [], []
    for _, rows in predictions.groupby(["seed", "fold"]):
        is_positive = rows["truth"].to_numpy() == class_index
        if is_positive.any() and not is_positive.all():
            scores = log_softmax(np.stack(rows["logits"].tolist()), 1)[:, class_index]
            false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores)
            curves.append(
                np.interp(FALSE_POSITIVE_RATES, false_positive_rates, true_positive_rates)
            )
            pair_counts.append(is_positive.sum() * (~is_positive).sum())
    sensitivity = np.average(curves, axis=0, weights=pair_counts) if curves else np.nan
    return pd.DataFrame({"false_positive_rate": FALSE_POSITIVE_RATES, "sensitivity": sensitivity})
