"""The step that measures each frame's influence in a typical test exam of each class.

It runs in the PyTorch environment.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import softmax

from fundusflow.core.job import Job
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import NUMBER, TEXT, TableSchema, read_table, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.redaction import load_redacted_squares
from fundusflow.models.metadata import find_saved_model
from fundusflow.models.predictor import ExamPredictor, load_exam_predictor

THUMBNAIL_SIZE = 192  # pixels
# The figure shows the first of these arms that the study ran.
ARM_PRIORITY = ("gru_joint", "gru_time", "gru_frozen", "attention_frozen", "mean_frozen", "gru_pca")
# One row per frame.
FILMSTRIPS = TableSchema(
    {
        "task": TEXT,
        "arm": TEXT,
        "class": TEXT,
        "exam": TEXT,
        "probability": NUMBER,  # of the exam's true class
        "seconds": NUMBER,
        "phase": TEXT,
        "influence": NUMBER,  # the decrease in that class's log-odds without the frame
        "pixels": pa.binary(),  # a square of 8-bit RGB, with burned-in text redacted
    }
)


@validate_settings
def compute_filmstrips(job: Job, *, image_directory: Path) -> None:
    """Write the frames of one typical test exam per task and class, under the first model."""
    predictions = read_table(job.input["predictions"])
    assignments = read_table(job.input["assignments"])
    images = ImageSet(read_table(job.input["images"]), image_directory, job.cache)
    arm = next((arm for arm in ARM_PRIORITY if arm in set(predictions["arm"])), "")
    test_predictions = predictions[(predictions["split"] == "test") & (predictions["arm"] == arm)]
    filmstrips = []
    for task, rows in test_predictions.groupby("task", sort=False):
        first_row = rows.iloc[0]
        fold, seed = first_row["fold"], first_row["seed"]
        frames = assignments[(assignments["task"] == task) & (assignments["fold"] == fold)]
        model_directory = find_saved_model(job.inputs["models"], first_row)
        predictor = load_exam_predictor(model_directory, "cpu", job.input["weights"])
        model_predictions = rows[(rows["fold"] == fold) & (rows["seed"] == seed)]
        exams = select_typical_exams(model_predictions, frames["exam"].value_counts())
        for exam, probability in zip(exams["unit_id"], exams["probability"], strict=True):
            filmstrip = _build_filmstrip(frames[frames["exam"] == exam], images, predictor)
            filmstrips.append(filmstrip.assign(arm=arm, probability=probability))
    table = pd.concat(filmstrips) if filmstrips else pd.DataFrame(columns=FILMSTRIPS.names)
    write_table(
        table[FILMSTRIPS.names], job.output["filmstrips"], FILMSTRIPS, synthetic=job.synthetic
    )


def select_typical_exams(predictions: pd.DataFrame, frame_counts: pd.Series) -> pd.DataFrame:
    """Return, per class, the exam with the median `probability` of that class.

    Only exams with at least the class's median number of frames are candidates.
    """
    probabilities = softmax(np.stack(predictions["logits"].tolist()), axis=1)
    exams = predictions.assign(
        probability=probabilities[np.arange(len(predictions)), predictions["truth"]],
        frame_count=predictions["unit_id"].map(frame_counts),
    )
    median_counts = exams.groupby("truth")["frame_count"].transform("median")
    candidates = exams[exams["frame_count"] >= median_counts].sort_values(["truth", "probability"])
    classes = candidates.groupby("truth")["truth"]
    return candidates[classes.cumcount() == classes.transform("size") // 2]


def _build_filmstrip(
    frames: pd.DataFrame, images: ImageSet, predictor: ExamPredictor
) -> pd.DataFrame:
    """Add `class`, `influence` and `pixels` to the ASSIGNMENTS rows of one exam."""
    class_index = int(frames["truth"].iloc[0])
    exam_images = images.select_by_id(frames["image_id"])
    timed_images = exam_images.with_table(
        exam_images.table.assign(seconds=frames["seconds"].to_numpy())
    )
    return frames.assign(
        influence=predictor.compute_frame_influence(timed_images, class_index),
        pixels=[square.tobytes() for square in load_redacted_squares(exam_images, THUMBNAIL_SIZE)],
        **{"class": predictor.metadata.classes[class_index]},
    )
