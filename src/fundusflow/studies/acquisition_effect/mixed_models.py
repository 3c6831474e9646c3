"""The published analysis: beta mixed models of the networks' probabilities, fitted in R."""

from fundusflow.core.job import Job
from fundusflow.core.tables import write_result_tables
from fundusflow.stats.mixed import fit_beta_regression
from fundusflow.studies.acquisition_effect.design import combine_level_models, load_scores
from fundusflow.studies.base import StudyResults, load_study_inputs

MODEL_KEYS = ["task", "arm", "trained_on"]
RESPONSE_COLUMNS = ["p_max", "p_true"]


def fit_mixed_models(job: Job) -> None:
    """Fit both responses of every model of the job's `task`, and write the `glmm_` tables."""
    scores = combine_level_models(load_scores(load_study_inputs(job.input, job.inputs)))
    test_scores = scores[(scores["task"] == job.wildcards["task"]) & (scores["split"] == "test")]
    results = StudyResults()
    for key_values, rows in test_scores.groupby(MODEL_KEYS, sort=False):
        # Seeds are repeated measurements of an image, not further images.
        mean_responses = rows.groupby("unit_id")[RESPONSE_COLUMNS].mean()
        images = rows.drop_duplicates("unit_id").drop(columns=RESPONSE_COLUMNS)
        images = images.join(mean_responses, on="unit_id")
        keys = dict(zip(MODEL_KEYS, key_values, strict=True))
        for response in RESPONSE_COLUMNS:
            fit_tables = fit_beta_regression(images, response)
            tables = {f"glmm_{name}": table for name, table in fit_tables.items()}
            results.add_tables(tables, **keys, response=response)
    write_result_tables(results.get_tables(), job.output["data"], synthetic=job.synthetic)
