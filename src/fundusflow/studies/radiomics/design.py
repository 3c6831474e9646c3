"""What a radiomics study compares, which analyses its sample supports, and the sample's tables.

The R environment loads this module, so it imports no imaging library.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import Field

from fundusflow.cohort.scales import SCALES, assign_class_groups
from fundusflow.config.base import ClassName
from fundusflow.config.labels import Label
from fundusflow.config.studies.radiomics import DEFAULT_CASE_GROUP
from fundusflow.core.errors import UserError
from fundusflow.core.tables import BOOLEAN, INTEGER, NUMBER, TEXT, UNITS, TableSchema
from fundusflow.report.formatting import format_list
from fundusflow.studies.base import StudyDesign, StudyInputs

FIRST_VISIT, SECOND_VISIT = "First visit", "Second visit"
ALL_FEATURES, LASSO_ARM = "All features", "LASSO"
FAMILY_BY_PREFIX = {"FOS": "FOS", "GLCM": "GLCM", "GT": "Gabor", "LTE": "Laws"}

RADIOMICS_UNITS = UNITS.extend(
    {
        "orientation": INTEGER,  # an opaque code of the photographic field
        "visit": TEXT,  # FIRST_VISIT or SECOND_VISIT
        "followed": BOOLEAN,  # whether the image enters the follow-up analysis
        "stage": NUMBER,  # the class index; a second visit may lack it
        "case": NUMBER,  # 0 for a control, 1 for a case, missing outside the two groups
        "fold": NUMBER,  # of the multinomial regression; missing at the second visit
    }
)
# One row per feature, in the order of the feature table's columns.
FEATURE_FAMILIES = TableSchema({"feature": TEXT, "family": TEXT})
# One row per analysis that the sample cannot support.
SKIP_REASONS = TableSchema({"analysis": TEXT, "reason": TEXT})


class RadiomicsDesign(StudyDesign):
    """The classes, groups and features of a radiomics study."""

    label: str
    classes: list[str]
    ordinal: bool
    pdr_classes: list[int] = Field(validation_alias="pdr", serialization_alias="pdr")
    groups: dict[str, list[int]]  # the controls, then the cases, each with its class indices
    families: dict[str, str]  # by feature
    skip_reasons: dict[str, str] = Field(  # by analysis
        validation_alias="skipped", serialization_alias="skipped"
    )
    warnings: list[str]
    has_patient_ids: bool

    @property
    def comparison_title(self) -> str:
        """The two groups, as "No DR against NPDR"."""
        return " against ".join(self.groups)

    def get_feature_sets(self) -> dict[str, list[str]]:
        """Return ALL_FEATURES, followed by each family if there are several."""
        feature_sets = {ALL_FEATURES: list(self.families)}
        if len(set(self.families.values())) > 1:
            for feature, family in self.families.items():
                feature_sets.setdefault(family, []).append(feature)
        return feature_sets


@dataclass(frozen=True)
class FeatureSample:
    """A study's images with their features. The two tables share an index."""

    design: RadiomicsDesign
    units: pd.DataFrame  # RADIOMICS_UNITS
    features: pd.DataFrame  # one column per feature

    @classmethod
    def from_inputs(cls, inputs: StudyInputs) -> FeatureSample:
        """Load the sample from a job's inputs `design`, `units` and `sample`."""
        features = inputs.tables["unit_features"].drop(columns="image_id")
        return cls(inputs.read_design(RadiomicsDesign), inputs.tables["units"], features)

    def select_rows(self, mask: pd.Series) -> FeatureSample:
        """Return the images where `mask` is true, with a new index."""
        units, features = (
            table[mask].reset_index(drop=True) for table in (self.units, self.features)
        )
        return FeatureSample(self.design, units, features)

    def select_first_visits(self) -> FeatureSample:
        """Return each eye's images at its first visit, with integer `stage` and `fold`."""
        sample = self.select_rows(self.units["visit"] == FIRST_VISIT)
        units = sample.units.astype({"stage": int, "fold": int})
        return FeatureSample(self.design, units, sample.features)

    def select_two_groups(self) -> FeatureSample:
        """Return the controls and the cases, at the first visit."""
        sample = self.select_first_visits()
        return sample.select_rows(sample.units["case"].notna())


def hash_arrays(*arrays: np.ndarray) -> list[object]:
    """Return a cache key that depends on the shape and the values of each array."""
    return [
        (array.shape, hashlib.sha256(array.astype(float).tobytes()).hexdigest()) for array in arrays
    ]


def get_feature_family(feature: str) -> str:
    """Return "Gabor" for `GT_th_0.0_freq_0.1_mean`, and "original glcm" for `original_glcm_Idm`."""
    tokens = feature.split("_")
    return FAMILY_BY_PREFIX.get(tokens[0]) or " ".join(tokens[:-1]) or feature


def list_pdr_classes(label: Label) -> list[int]:
    """Return the indices of the classes of `label` that are proliferative."""
    if label.scale in SCALES:
        task_classes = SCALES[label.scale].tasks.get("npdr_vs_pdr", [])
        return [index for index, task_class in enumerate(task_classes) if task_class == 1]
    return [index for index, name in enumerate(label.classes) if name.casefold() == "pdr"]


def resolve_class_groups(
    label: Label, label_name: str, groups: Mapping[str, Sequence[ClassName]], config_key: str
) -> dict[str, list[int]]:
    """Return the class indices of each of `groups`, which `config_key` lists by class name."""
    try:
        group_indices = assign_class_groups(label.classes, groups, label_name)
    except UserError as error:
        raise UserError(f"{config_key}: {error}") from None
    return {
        group: [index for index, value in enumerate(group_indices) if value == group_index]
        for group_index, group in enumerate(groups)
    }


def build_default_groups(label: Label) -> dict[str, list[int]]:
    """Return the lowest class as controls, and the other non-proliferative classes as cases."""
    higher_classes, pdr_classes = list(range(1, len(label.classes))), list_pdr_classes(label)
    case_classes = [index for index in higher_classes if index not in pdr_classes] or higher_classes
    if len(case_classes) == 1:
        case_group = label.classes[case_classes[0]]
    elif label.scale in ("icdr", "davis"):
        case_group = DEFAULT_CASE_GROUP
    else:
        case_group = format_list(label.classes[index] for index in case_classes)
    return {label.classes[0]: [0], case_group: case_classes}


def find_two_group_problems(
    first_visits: pd.DataFrame, group_names: list[str], fold_count: int, inner_fold_count: int
) -> dict[str, str]:
    """Return each two-group analysis that `first_visits` cannot support, with the reason."""
    patient_counts = [
        first_visits["group"][first_visits["case"] == case].nunique() for case in (0, 1)
    ]
    min_count = min(patient_counts)
    group_name = group_names[patient_counts.index(min_count)]
    if not min_count:
        return dict.fromkeys(("two_groups", "lasso"), f"there are no images of {group_name}")
    # Every outer fold, and every inner fold of its training set, must hold both groups.
    required_count = max(fold_count, math.ceil(inner_fold_count * fold_count / (fold_count - 1)))
    if min_count < required_count:
        return {
            "lasso": f"{group_name} has too few patients ({min_count}) for {fold_count} × "
            f"{inner_fold_count} folds, which need {required_count}. Lower `folds` and "
            "`inner_folds`, or change `compare`"
        }
    return {}


def list_small_class_warnings(
    first_visits: pd.DataFrame, class_names: list[str], fold_count: int
) -> list[str]:
    """Return a warning for each class with fewer patients than `fold_count`."""
    patient_counts = first_visits.groupby("stage")["group"].nunique()
    return [
        f"{class_names[int(stage)]} has fewer patients ({count}) than there are folds "
        f"({fold_count}), so its estimates are unreliable. Consider a label that merges it with "
        "an adjacent class."
        for stage, count in patient_counts[patient_counts < fold_count].items()
    ]
