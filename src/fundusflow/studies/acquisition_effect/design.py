"""The records that the study stores, and the join of its predictions to the design's levels.

Every stage of the study imports this module, in the analysis, R and PyTorch environments.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field
from scipy.special import softmax

from fundusflow.config.studies.acquisition_effect import PHASE_FACTOR, TrainingScope
from fundusflow.core.records import Record
from fundusflow.core.tables import ALL_LEVELS
from fundusflow.studies.base import StudyDesign, StudyInputs

# ALL_LEVELS is `trained_on` of a model trained on every level, and `level` of a pooled result.
# EACH_LEVEL is `trained_on` in results that combine one model per level, each on its own level.
EACH_LEVEL = "each"
SALIENCY_SUMMARY_FILE = "summary.json"


class TaskDesign(Record):
    """One label of the study, as a classification task."""

    classes: list[str]
    is_balanced: bool = Field(validation_alias="balanced", serialization_alias="balanced")
    # The images that have a class in this task, before any undersampling.
    graded_image_count: int = Field(validation_alias="graded", serialization_alias="graded")


class EffectDesign(StudyDesign):
    """The content of the study's `work/design.json`."""

    factor: str
    levels: list[str]  # those that have images, in display order
    tasks: dict[str, TaskDesign]
    train_on: TrainingScope
    fold_count: int = Field(validation_alias="folds", serialization_alias="folds")
    image_count: int = Field(validation_alias="images", serialization_alias="images")

    @property
    def is_by_phase(self) -> bool:
        """Whether the factor is the angiographic phase, whose levels are ordered in time."""
        return self.factor == PHASE_FACTOR


class AnalysisDesign(EffectDesign):
    """The content of the study's `data/design.json`: the design, and the settings of its tests."""

    margin: float  # of equivalence, in percentage points of accuracy
    resample_count: int = Field(validation_alias="resamples", serialization_alias="resamples")
    seed: int


class SaliencySummary(Record):
    """The content of the study's `saliency/<arm>/summary.json`."""

    arm: str
    task: str
    classes: list[str]
    seed: int
    factor: str
    levels: list[str]
    layer: Literal["auto", "final"]
    max_images_per_level: int = Field(validation_alias="images", serialization_alias="images")
    # Why the arm has no maps, as a clause; empty if it has.
    failure_reason: str = Field(default="", validation_alias="reason", serialization_alias="reason")
    # Whether every level is mapped by a model trained on all levels.
    has_pooled_model: bool = Field(validation_alias="one_model", serialization_alias="one_model")
    # The side of the feature map, in cells; None if there are no maps.
    grid_size: int | None = Field(default=None, validation_alias="grid", serialization_alias="grid")
    # Whether each cell keeps its own gradient, as opposed to the channel's mean.
    is_hirescam: bool = Field(
        default=False, validation_alias="unaveraged", serialization_alias="unaveraged"
    )


def load_scores(inputs: StudyInputs) -> pd.DataFrame:
    """Return the study's predictions, joined to their levels and scored against their labels.

    `inputs` has `predictions`, `assignments`, `units` and `design`. The result adds `level` (a
    categorical in order), `eye`, `side`, `orientation`, `correct`, and the probabilities of
    the predicted class (`p_max`) and of the true class (`p_true`). Rows of a test cohort are
    dropped, since their images have no assignment.
    """
    predictions, assignments = inputs.tables["predictions"], inputs.tables["assignments"]
    task_scores = []
    for task in assignments["task"].unique():
        rows = predictions[predictions["task"] == task]
        probabilities, labels = softmax(np.stack(rows["logits"]), axis=1), rows["truth"].to_numpy()
        task_scores.append(
            rows.assign(
                correct=probabilities.argmax(axis=1) == labels,
                p_max=probabilities.max(axis=1),
                p_true=probabilities[np.arange(len(probabilities)), labels],
            )
        )
    eye_columns = inputs.tables["units"][["image_id", "eye", "side", "orientation"]]
    image_levels = assignments[["fold", "image_id", "level"]].drop_duplicates()
    covariates = image_levels.merge(eye_columns, on="image_id")
    scores = pd.concat(task_scores).merge(
        covariates.rename(columns={"image_id": "unit_id"}), on=["fold", "unit_id"]
    )
    levels = inputs.read_design(EffectDesign).levels
    return scores.assign(level=pd.Categorical(scores["level"], levels))


def combine_level_models(scores: pd.DataFrame) -> pd.DataFrame:
    """Relabel the single-level models as EACH_LEVEL, and keep only each one's own level."""
    is_pooled = scores["trained_on"] == ALL_LEVELS
    is_training_level = scores["trained_on"] == scores["level"].astype("str")
    trained_on = np.where(is_pooled, ALL_LEVELS, EACH_LEVEL)
    return scores.assign(trained_on=trained_on)[is_pooled | is_training_level]


def iterate_levels(scores: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each level with its rows of `scores`, and then ALL_LEVELS with every row."""
    for level, level_scores in scores.groupby("level", observed=True):
        yield str(level), level_scores
    yield ALL_LEVELS, scores
