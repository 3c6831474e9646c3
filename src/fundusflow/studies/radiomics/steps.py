"""The radiomics study's own steps in the analysis environment. `rules.smk` has their rules."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fundusflow.config.cohort import FeatureConfig
from fundusflow.core.cache import Cache
from fundusflow.core.job import Job
from fundusflow.core.parallel import map_blas_threads
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import PREDICTIONS, TEXT, TableSchema, read_tables, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.redaction import load_redacted_squares
from fundusflow.radiomics.regions import extract_grey_plane
from fundusflow.stats.classifiers import (
    compute_null_accuracies,
    permute_labels,
    predict_out_of_fold,
)
from fundusflow.studies.base import load_study_inputs
from fundusflow.studies.radiomics.classifiers import (
    LASSO_FITS,
    MULTINOMIAL_SCORES,
    NULL_ACCURACIES,
    build_predictions,
)
from fundusflow.studies.radiomics.design import FIRST_VISIT, FeatureSample, hash_arrays

EXAMPLE_SIZE = 448  # pixels
# One row per example image. `figure` is `stages` or `visits`, and `stage` is a class name.
EXAMPLE_INDEX = TableSchema(dict.fromkeys(("figure", "visit", "image_id", "stage"), TEXT))


@validate_settings
def fit_multinomial(job: Job, *, permutation_count: int, seed: int) -> None:
    """Predict the stage from each feature set, with the true labels and with permuted ones."""
    inputs = load_study_inputs(job.input, job.inputs)
    sample = FeatureSample.from_inputs(inputs).select_first_visits()
    # A patient's labels are permuted in this order, so one eye's images get one eye's labels.
    units = sample.units.sort_values(["group", "eye", "image_id"])
    y_true, folds = units["stage"].to_numpy(), units["fold"].to_numpy()
    class_count, feature_sets = len(sample.design.classes), sample.design.get_feature_sets()
    permuted_labels = permute_labels(y_true, units["group"], folds, permutation_count, seed)
    cache = Cache(job.cache, compute_null_accuracies)
    label_hashes = hash_arrays(permuted_labels, folds)

    def fit_feature_set(arm: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        features = sample.features.loc[units.index, feature_sets[arm]].to_numpy()
        label_sets = np.stack([y_true, permuted_labels[0]])
        logits, null_logits = predict_out_of_fold(features, label_sets, folds, class_count)
        scores = units[["image_id", "patient", "group", "fold"]].assign(
            arm=arm,
            truth=y_true,
            logits=list(logits),
            predicted=logits.argmax(axis=1),
            is_correct_under_null=null_logits.argmax(axis=1) == permuted_labels[0],
        )
        accuracies = cache.get_array(
            [class_count, label_hashes, hash_arrays(features)],
            partial(compute_null_accuracies, features, permuted_labels, folds, class_count),
        )
        return scores, pd.DataFrame({"arm": arm, "accuracy": accuracies})

    results = map_blas_threads(fit_feature_set, feature_sets, job.threads)
    score_tables, null_tables = zip(*results, strict=True)
    write_table(pd.concat(score_tables), job.output["multinomial_scores"], MULTINOMIAL_SCORES)
    write_table(pd.concat(null_tables), job.output["null_accuracies"], NULL_ACCURACIES)


@validate_settings
def gather_classifiers(job: Job, *, cohort_name: str, seed: int) -> None:
    """Concatenate the LASSO's shards, and write the predictions of both classifiers."""
    inputs = load_study_inputs(job.input, job.inputs)
    lasso_fits = read_tables(job.inputs["lasso_shards"])
    lasso_fits = lasso_fits.sort_values(["repeat", "fold"], ignore_index=True)
    predictions = build_predictions(
        FeatureSample.from_inputs(inputs),
        inputs.tables["multinomial_scores"],
        lasso_fits,
        cohort_name,
        seed,
    )
    write_table(lasso_fits, job.output["lasso_fits"], LASSO_FITS)
    write_table(predictions, job.output["predictions"], PREDICTIONS)


@validate_settings
def select_examples(job: Job, *, image_directory: Path, feature_config: FeatureConfig) -> None:
    """Write a typical image of each stage, and one eye at both visits, in colour and in grey."""
    inputs = load_study_inputs(job.input, job.inputs)
    example_index = _build_example_index(FeatureSample.from_inputs(inputs))
    output_directory = job.output["examples"]
    write_table(
        example_index, output_directory / "index.parquet", EXAMPLE_INDEX, synthetic=job.synthetic
    )
    image_ids = example_index["image_id"]
    images = ImageSet(inputs.tables["images"], image_directory, job.cache).select_by_id(image_ids)
    squares = load_redacted_squares(images, EXAMPLE_SIZE)
    for image_id, pixels in zip(image_ids, squares, strict=True):
        grey_plane = extract_grey_plane(pixels, feature_config)
        Image.fromarray(pixels).save(output_directory / f"{image_id}.png")
        Image.fromarray(grey_plane).save(output_directory / f"{image_id}_grey.png")


def _build_example_index(sample: FeatureSample) -> pd.DataFrame:
    """Choose the images whose feature ranks are nearest the median ranks of their stage."""
    ranks = sample.features.rank(pct=True)
    median_ranks = ranks.groupby(sample.units["stage"]).transform("median")
    distances = (ranks - median_ranks).abs().mean(axis=1)
    units = sample.units.loc[distances.sort_values(kind="stable").index]
    first_visits = units[units["visit"] == FIRST_VISIT]
    examples = first_visits.drop_duplicates("stage").sort_values("stage").assign(figure="stages")
    if "follow_up" not in sample.design.skip_reasons:
        candidates = first_visits[first_visits["followed"]]
        first_image = candidates.sort_values("case", ascending=False, kind="stable").iloc[0]
        is_same_eye = units["eye"] == first_image["eye"]
        is_same_photographic_field = is_same_eye & (
            units["orientation"] == first_image["orientation"]
        )
        visit_pair = units[is_same_photographic_field].drop_duplicates("visit").sort_values("visit")
        examples = pd.concat([examples, visit_pair.assign(figure="visits")])
    class_names = examples["stage"].map(dict(enumerate(sample.design.classes))).fillna("not graded")
    return examples[["figure", "visit", "image_id"]].assign(stage=class_names.to_numpy())
