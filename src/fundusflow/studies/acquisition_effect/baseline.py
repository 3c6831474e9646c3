"""Logistic regression on radiomic features: the baseline that the networks are compared with."""

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings
from fundusflow.core.tables import PREDICTIONS, read_table, write_table
from fundusflow.models.postprocessing import build_prediction_rows
from fundusflow.studies.acquisition_effect.design import EffectDesign

BASELINE_ARM = "Radiomics baseline"
MIN_PROBABILITY = 1e-12


@validate_settings
def train_baseline(job: Job, *, cohort: str, seed: int) -> None:
    """Fit one baseline for each model in the networks' assignments, and write its predictions."""
    feature_tables = [read_table(path).set_index("image_id") for path in job.inputs["features"]]
    features = pd.concat(feature_tables, axis=1)
    design = read_record(EffectDesign, job.input["design"])
    assignments = read_table(job.input["assignments"])
    predictions = []
    for (task, _, _), rows in assignments.groupby(["task", "trained_on", "fold"], sort=False):
        logits = predict_baseline_logits(
            features.loc[rows["image_id"]].to_numpy(),
            rows["truth"].to_numpy(),
            (rows["split"] == "train").to_numpy(),
            len(design.tasks[task].classes),
        )
        predictions.append(build_prediction_rows(rows, logits, cohort, BASELINE_ARM, seed))
    write_table(pd.concat(predictions), job.output["predictions"], PREDICTIONS)


def predict_baseline_logits(
    features: np.ndarray, labels: np.ndarray, is_training: np.ndarray, class_count: int
) -> np.ndarray:
    """Fit to the rows where `is_training`, and return the log probabilities of the other rows.

    The result has `class_count` columns. A class without training rows gets MIN_PROBABILITY.
    """
    features = np.where(np.isfinite(features), features, np.nan)
    model = make_pipeline(
        SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression(max_iter=2000)
    ).fit(features[is_training], labels[is_training])
    probabilities = np.zeros(((~is_training).sum(), class_count))
    probabilities[:, model.classes_] = model.predict_proba(features[~is_training])
    logits: np.ndarray = np.log(np.maximum(probabilities, MIN_PROBABILITY))
    return logits
