"""The arms' display titles, and the paired contrasts between arms."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

# The keys are those of `SEQUENCE_ARCHITECTURES`.
ARM_TITLES = {
    "times_only": "Frame times only",
    "frame_frozen": "Last frame, frozen",
    "phase_frozen": "Best single phase, frozen",
    "mean_frozen": "Mean pooling, frozen",
    "attention_frozen": "Attention pooling, frozen",
    "gru_frozen": "GRU, frozen",
    "gru_pca": "PCA and GRU, frozen",
    "frame_finetuned": "Last frame, fine-tuned",
    "gru_joint": "Joint GRU",
    "gru_shuffled": "Joint GRU, frames shuffled",
    "gru_time": "Joint GRU with elapsed time",
}
BASELINE_ARM = "times_only"

JOINT_GAIN = "gru_joint - frame_finetuned"
FROZEN_GAIN = "gru_frozen - frame_frozen"
ORDER_EFFECT = "gru_joint - gru_shuffled"
INTERACTION = "joint gain - frozen gain"
CONTRASTS_BY_QUESTION = {
    "What does the whole exam add?": [JOINT_GAIN, ORDER_EFFECT, "gru_time - gru_joint"],
    "Must the backbone adapt?": [FROZEN_GAIN, INTERACTION, "gru_joint - gru_frozen"],
    "Does another way to use frozen embeddings help?": [
        "phase_frozen - frame_frozen",
        "mean_frozen - frame_frozen",
        "attention_frozen - frame_frozen",
        "mean_frozen - phase_frozen",
        "attention_frozen - phase_frozen",
        "gru_frozen - phase_frozen",
        "gru_pca - gru_frozen",
    ],
    "Does each arm beat the frame times?": [
        f"{arm} - {BASELINE_ARM}" for arm in ARM_TITLES if arm != BASELINE_ARM
    ],
}

# Arms are scored and compared within each combination of these columns.
SCOPE_COLUMNS = ["task", "split", "cohort"]
MACRO_CLASS = "macro"  # in the column `class`, the mean over classes


@dataclass(frozen=True)
class Contrast:
    """A linear combination of the arms' scores."""

    name: str
    question: str
    title: str
    coefficients: dict[str, int]  # by arm


def list_contrasts(arms: Collection[str]) -> list[Contrast]:
    """Return the contrasts that involve only `arms`."""
    contrasts = [
        _build_contrast(name, question)
        for question, names in CONTRASTS_BY_QUESTION.items()
        for name in names
    ]
    return [contrast for contrast in contrasts if contrast.coefficients.keys() <= set(arms)]


def _build_contrast(name: str, question: str) -> Contrast:
    if name == INTERACTION:
        coefficients = {"gru_joint": 1, "frame_finetuned": -1, "gru_frozen": -1, "frame_frozen": 1}
        return Contrast(name, question, "Gain when fine-tuned − gain when frozen", coefficients)
    arm, reference_arm = name.split(" - ")
    title = f"{ARM_TITLES[arm]} − {ARM_TITLES[reference_arm]}"
    return Contrast(name, question, title, {arm: 1, reference_arm: -1})


def select_macro_auc(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the macro AUC rows of the `metrics` or `differences` table."""
    return scores[(scores["metric"] == "auc") & (scores["class"] == MACRO_CLASS)]


def select_scope(scores: pd.DataFrame, scope: tuple[object, ...]) -> pd.DataFrame:
    """Return the rows whose SCOPE_COLUMNS have the values `scope`."""
    return scores[(scores[SCOPE_COLUMNS] == list(scope)).all(axis=1)]
