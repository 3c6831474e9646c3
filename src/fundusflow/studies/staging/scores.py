"""The grades that every network, baseline and grader gives to each image, eye and patient.

They form one table, with the columns `scored_on` (the label), `model`, `level`, `unit_id`,
`patient`, `fold`, `seed` (the repeat), `truth`, `predicted` and `logits` (missing for a model that
gives no probabilities).
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import softmax

from fundusflow.config.labels import Label
from fundusflow.config.training import DecisionRule
from fundusflow.stats.agreement import estimate_class_probabilities
from fundusflow.stats.calibration import average_exam_logits, predict_classes
from fundusflow.studies.staging.sample import StagingDesign

MAJORITY_MODEL = "Majority class"
MIN_PROBABILITY = 1e-12


def score_networks(
    predictions: pd.DataFrame, units: pd.DataFrame, design: StagingDesign
) -> pd.DataFrame:
    """Score each network on its own label, and on every other label with the same classes."""
    labels, units_by_id, score_tables = design.known_labels, units.set_index("image_id"), []
    for name in design.label_names:
        tasks = [
            task for task in design.label_names if labels[task].classes == labels[name].classes
        ]
        for task in sorted(tasks, key=lambda task: task != name):
            rows = predictions[predictions["task"] == task]
            rows = rows.assign(truth=rows["unit_id"].map(units_by_id[f"label.{name}"]))
            rows = rows.dropna(subset="truth").astype({"truth": int})
            if rows.empty:
                continue
            decision_rule = _get_decision_rule(labels[name], design)
            score_tables.append(
                rows.assign(
                    scored_on=name,
                    model=rows["arm"] + ("" if task == name else f", trained on {task}"),
                    predicted=predict_classes(np.stack(rows["logits"]), decision_rule, rows),
                    exam=rows["unit_id"].map(units_by_id["exam"]),
                )
            )
    return pd.concat(score_tables, ignore_index=True).assign(level="image")


def _get_decision_rule(label: Label, design: StagingDesign) -> DecisionRule:
    return design.grading.decision if label.is_severity_scale else "likeliest"


def score_comparators(
    network_scores: pd.DataFrame,
    units: pd.DataFrame,
    assignments: pd.DataFrame,
    design: StagingDesign,
) -> pd.DataFrame:
    """Score the baselines and the graders, on the test rows of each label's first network."""
    units_by_id, score_tables = units.set_index("image_id"), list[pd.DataFrame]()
    for name, label_scores in network_scores.groupby("scored_on", sort=False):
        is_first_model = label_scores["model"] == label_scores["model"].iloc[0]
        test_rows = label_scores[is_first_model].assign(logits=None)
        is_training = (assignments["task"] == name) & (assignments["split"] == "train")
        for fold, rows in test_rows.groupby("fold"):
            training_rows = assignments[is_training & (assignments["fold"] == fold)]
            score_tables += _score_baselines(rows, training_rows, units_by_id, design)
        if name == design.label_names[0]:
            score_tables += _score_graders(test_rows, units_by_id, design.grader_count)
    return pd.concat(score_tables, ignore_index=True).astype({"predicted": int})


def _score_graders(
    rows: pd.DataFrame, units_by_id: pd.DataFrame, grader_count: int
) -> Iterator[pd.DataFrame]:
    for index in range(1, grader_count + 1):
        grades = rows["unit_id"].map(units_by_id[f"grader.{index}"])
        yield rows.assign(predicted=grades, model=f"Grader {index}").dropna(subset="predicted")


def _score_baselines(
    rows: pd.DataFrame,
    training_rows: pd.DataFrame,
    units_by_id: pd.DataFrame,
    design: StagingDesign,
) -> Iterator[pd.DataFrame]:
    """Yield the majority class, and the class that `baseline_label` alone predicts."""
    name, predictor_name = rows["scored_on"].iloc[0], design.baseline_label
    yield rows.assign(model=MAJORITY_MODEL, predicted=np.bincount(training_rows["truth"]).argmax())
    if predictor_name is None or predictor_name == name:
        return
    missing_index = len(design.known_labels[predictor_name].classes)  # a category of its own
    grades = units_by_id[f"label.{predictor_name}"].fillna(missing_index).astype(int)
    probabilities = estimate_class_probabilities(
        grades[training_rows["image_id"]].to_numpy(),
        training_rows["truth"].to_numpy(),
        missing_index + 1,
        len(design.known_labels[name].classes),
    )
    logits = np.log(np.maximum(probabilities[grades[rows["unit_id"]]], MIN_PROBABILITY))
    model = f"From {predictor_name}"
    yield rows.assign(model=model, predicted=logits.argmax(1), logits=list(logits))


def add_eye_and_patient_scores(image_scores: pd.DataFrame, design: StagingDesign) -> pd.DataFrame:
    """Append one grade per eye and visit, from its photographic fields, and one per patient.

    A patient has the grade of the worse eye.
    """
    score_tables = [image_scores]
    for name, images in image_scores.groupby("scored_on", sort=False):
        label = design.known_labels[name]
        if label.per_exam:
            eyes = _pool_by_mean_logits(images, _get_decision_rule(label, design))
        elif label.is_severity_scale:
            eyes = _pool_by_worst_grade(images, "exam")
        else:
            continue
        if len(eyes) < len(images):
            score_tables.append(eyes.assign(level="eye"))
        if label.is_severity_scale:
            patients = _pool_by_worst_grade(eyes, "patient")
            if len(patients) < len(eyes):
                score_tables.append(patients.assign(level="patient"))
    return pd.concat(score_tables, ignore_index=True)


def _group_by_unit(rows: pd.DataFrame, unit_column: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one row per unit with its highest grades, and the unit index of each of `rows`."""
    groups = rows.groupby(["model", "split", "fold", "seed", unit_column], sort=False)
    highest_grades = groups[["truth", "predicted"]].transform("max")
    unit_indices = groups.ngroup().to_numpy()
    units = rows.assign(unit_id=rows[unit_column], **highest_grades)
    return units[~pd.Index(unit_indices).duplicated()], unit_indices


def _pool_by_mean_logits(images: pd.DataFrame, decision_rule: DecisionRule) -> pd.DataFrame:
    """Average the logits of an exam's photographic fields, which share one grade."""
    eyes, exam_indices = _group_by_unit(images, "exam")
    logits = average_exam_logits(np.stack(images["logits"]), exam_indices)
    logits = logits[~pd.Index(exam_indices).duplicated()]
    return eyes.assign(logits=list(logits), predicted=predict_classes(logits, decision_rule, eyes))


def _pool_by_worst_grade(rows: pd.DataFrame, unit_column: str) -> pd.DataFrame:
    """Take the highest grade, with the distribution of the maximum of independent grades."""
    units, unit_indices = _group_by_unit(rows, unit_column)
    cdf = pd.DataFrame(softmax(np.stack(rows["logits"]), axis=1).cumsum(axis=1))
    probabilities = np.diff(cdf.groupby(unit_indices).prod().to_numpy(), axis=1, prepend=0)
    return units.assign(logits=list(np.log(np.maximum(probabilities, MIN_PROBABILITY))))
