"""A small project with a study of each kind, on synthetic cohorts with planted identifiers."""

import pandas as pd
import yaml

from projects import run_fundusflow
from release.identifiers import SURNAME, write_angiogram_cohort, write_photograph_cohort

SMALL_BACKBONE = {"model": "convnext_atto.d2_in1k", "size": 64}
MINIMAL_TRAINING = {"epochs": 1, "seeds": 1}
HOLDOUT_SPLITS = {"folds": 1, "test": 0.3}
ANGIOGRAM_SETTINGS = {"cohort": "angiograms", "test_cohort": "elsewhere", "splits": HOLDOUT_SPLITS}
COMMON_SETTINGS = {"cohort": "clinic", "label": "grade", "resamples": 200, "subgroups": ["Sex"]}
STUDIES = {
    "texture": {
        "kind": "radiomics",
        "compare": {"Early": ["No DR", "Mild NPDR"], "Late": ["Moderate NPDR", "Severe NPDR"]},
        "repeats": 1,
        "folds": 2,
        "inner_folds": 3,
        "permutations": 99,
        "published": {"lasso": {"AUC": 0.742}},
    },
    "stage": {
        "kind": "staging",
        "test_cohort": "elsewhere",
        "splits": HOLDOUT_SPLITS,
        "refit": False,
        "backbones": {"Net": {"model": "googlenet", "size": 64, "pretrained": False}},
        "training": {"epochs": 1, "batch_size": 8},
        "published": {"grade": 0.81},
    },
    "phase": {
        "kind": "acquisition_effect",
        **ANGIOGRAM_SETTINGS,
        "phases": {"scheme": [110, 400], "backbone": SMALL_BACKBONE, "resamples": 20},
        "backbones": {"Net": SMALL_BACKBONE},
        "training": MINIMAL_TRAINING,
        "features": [],
        "saliency": {"images": 10},
        "published": {"grade": {"Net": {"Late": 0.8187}}},
    },
    "time": {
        "kind": "temporal",
        **ANGIOGRAM_SETTINGS,
        "exclude": {"not theirs": {"column": "Notes", "contains": f"of {SURNAME}"}},
        "phases": {"scheme": [110, 400], "calibrate": False},
        "arms": ["frame_frozen", "gru_frozen"],
        "backbone": SMALL_BACKBONE,
        "head": {"width": 16},
        "head_training": {"epochs": 3},
        "training": MINIMAL_TRAINING,
        "published": {"gru_frozen": {"macro": 0.87}},
    },
}
EXAM_ARGUMENTS = ["grey", "--sheet", "sheet.csv", "--time-column", "seconds"]
# The inputs of `fundusflow predict` in a release's archive, for each study that has a model.
PREDICT_ARGUMENTS = {
    "stage": ["colour"],
    "phase": ["grey"],
    "time": EXAM_ARGUMENTS,
    "tuned": EXAM_ARGUMENTS,
}


def write_project(directory):
    directory.mkdir(parents=True, exist_ok=True)
    cohorts = {
        "clinic": write_photograph_cohort(directory),
        "angiograms": write_angiogram_cohort(directory),
        "elsewhere": write_angiogram_cohort(directory, first_patient_index=20, patient_count=5),
    }
    studies = {name: COMMON_SETTINGS | study for name, study in STUDIES.items()}
    config = {"shards": 1, "cohorts": cohorts, "studies": studies}
    (directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def predict_archived_images(archive_directory, release):
    """Return, by study, the predictions of the release's model for the images in its archive."""
    predictions, output_path = {}, archive_directory / "predictions.csv"
    for study, input_arguments in PREDICT_ARGUMENTS.items():
        model_directory = release / "studies" / study / "models/final"
        options = ["--device", "cpu", "--output", output_path]
        run_fundusflow(archive_directory, "predict", model_directory, *input_arguments, *options)
        predictions[study] = pd.read_csv(output_path)
        output_path.unlink()
    return predictions
