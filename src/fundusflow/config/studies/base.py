"""The settings that study kinds share, and all that the workflow may ask of a kind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from fundusflow.config.base import UNIQUE_ITEMS, ConfigPath, ConfigSection, TextKey
from fundusflow.config.labels import (
    Column,
    DateOrder,
    Eligibility,
    ExcludeConditions,
    IncludeConditions,
)
from fundusflow.config.training import ArmConfig, BackboneConfig, ModelSelection
from fundusflow.core.errors import format_suggestion
from fundusflow.core.job import CodeReference
from fundusflow.core.records import JsonObject

SECONDS_PER_DAY = 86_400
FINAL_MODEL = "final"

Stage = Literal["sample", "analysis", "tables", "figures"]
# A rule's further inputs by name, as paths relative to the study's directory.
StudyFiles = dict[str, str | list[str]]

PhaseBoundary = Annotated[
    float,
    Field(gt=0, le=SECONDS_PER_DAY, description="A boundary is in seconds since injection."),
]
PhaseWindow = Annotated[
    list[
        Annotated[
            float,
            Field(ge=0, le=SECONDS_PER_DAY, description="Give seconds; `[start]` has no end."),
        ]
    ],
    Field(
        min_length=1,
        max_length=2,
        description="A window is `[start, end]` in seconds, or `[start]` if it has no end.",
    ),
]
PhaseScheme = Annotated[
    Literal["clinical", "aptos2023", "calibrated"]
    | Annotated[list[PhaseBoundary], Field(min_length=1, json_schema_extra=UNIQUE_ITEMS)]
    | Annotated[dict[TextKey, PhaseWindow], Field(min_length=2)],
    Field(
        description="`clinical` is 25–120, 150–360 and 420–600 s, and excludes frames in the gaps. "
        "`aptos2023` has boundaries at 103 and 518 s. `calibrated` finds two boundaries in each "
        "fold's training patients. Or give your own boundaries in seconds, as `[60, 300]`, or "
        "windows, as `{Early: [20, 60], Late: [300]}`."
    ),
]
LabelNames = str | Annotated[list[str], Field(min_length=1, json_schema_extra=UNIQUE_ITEMS)]


class PhasesConfig(ConfigSection):
    """How times since injection map to angiographic phases."""

    scheme: PhaseScheme = "clinical"
    calibrate: bool = Field(
        default=True,
        description="With a fixed scheme, also report the boundaries that the data would choose. "
        "This costs a pass of `backbone` over every frame.",
    )
    clinical_cuts: list[PhaseBoundary] = Field(
        default=[135, 390],
        min_length=2,
        max_length=2,
        json_schema_extra=UNIQUE_ITEMS,
        description="The conventional boundaries to compare the calibrated ones with, in seconds. "
        "The default is the middle of the clinical windows' gaps.",
    )
    backbone: BackboneConfig = Field(
        default=BackboneConfig(model="convnext_atto.d2_in1k"),
        description="The frozen network whose embeddings calibrate the boundaries.",
    )
    resamples: int = Field(
        default=500,
        ge=20,
        description="Patient resamples for the calibration's confidence intervals.",
    )

    @property
    def requires_embeddings(self) -> bool:
        """Whether boundaries are searched for, either to use or to report."""
        return self.calibrate or self.scheme == "calibrated"

    def find_problems(self) -> Iterator[str]:
        if not isinstance(self.scheme, dict):
            return
        windows = sorted((span[0], [*span, math.inf][1], key) for key, span in self.scheme.items())
        for start, end, phase in windows:
            if not start < end:
                yield f"scheme: '{phase}' must end after it starts. Give [start, end] in seconds."
            if phase.strip() in ("", "all"):  # these denote a gap and every phase
                yield f"scheme: a phase cannot be called '{phase}'. Choose another name."
        for (_, end, earlier_name), (start, _, later_name) in pairwise(windows):
            if start < end:
                yield (
                    f"scheme: '{earlier_name}' and '{later_name}' overlap. "
                    f"End '{earlier_name}' by {start:g} s."
                )


class SplitsConfig(ConfigSection):
    """How patients are split into training, validation and test sets."""

    folds: int = Field(
        default=5,
        ge=1,
        description="Cross-validation folds, so that every eye is scored once. 1 makes a single "
        "holdout.",
    )
    test: float = Field(
        default=0.2,
        ge=0.02,
        le=0.5,
        description="The fraction of patients in the holdout, when `folds` is 1.",
    )
    validation: float = Field(
        default=0.15,
        ge=0,
        le=0.5,
        description="The fraction of each fold's other patients that chooses the epoch.",
    )
    use_given: bool = Field(
        default=True,
        description="Use the cohort's own split (a layout's official one, or the sheet's) where it "
        "has one, in place of `folds` and `test`. With false, patients are split again.",
    )
    keep: ConfigPath | None = Field(
        default=None,
        description="A copy of an earlier `splits.csv`, outside the results directory. Its "
        "patients keep their folds as the cohort grows.",
    )


class SubgroupConfig(ConfigSection):
    """A sheet column within whose groups the metrics are reported."""

    column: str = Field(description="The sheet column.")
    cuts: list[float] | None = Field(
        default=None,
        min_length=1,
        json_schema_extra=UNIQUE_ITEMS,
        description="The values at which a new bin starts.",
    )


@dataclass(frozen=True)
class TrainingRun:
    """One training job, which fits a model in every fold."""

    arm: str
    task: str
    seed: int

    def __str__(self) -> str:
        return f"{self.arm}/{self.task}/seed{self.seed}"


@dataclass(frozen=True)
class RuleCost:
    """A rule's largest job in the demo, from which its memory and time requests are scaled."""

    peak_mb: int
    cpu_seconds: int
    runs_network: bool = False  # it loads the study's backbones for inference
    forks: bool = False  # it starts one process per thread
    seconds_per_image: float = 0  # on one core, summed over its shards


class BaseStudyConfig(ConfigSection):
    """A question put to a cohort.

    A kind subclasses this, and implements its stages in the package `fundusflow.studies.<kind>`.
    Code outside those two calls the methods below, and never tests `kind`.
    """

    # The keys that each stage may read, besides `kind`, `cohort` and `label`. A change to any
    # other key does not rerun the stage.
    stage_keys: ClassVar[dict[Stage, tuple[str, ...]]]
    question: ClassVar[str]  # for the config reference and `fundusflow init`
    default_class_names: ClassVar[tuple[str, ...]] = ()  # groups that the kind forms by default
    example_name: ClassVar[str]  # the study's name in the config that `fundusflow init` writes

    kind: str
    cohort: str = Field(description="The name of the cohort to study.")
    label: LabelNames = Field(
        description="The name of the cohort's label to predict, or a list of them."
    )
    include: IncludeConditions = {}
    exclude: ExcludeConditions = {}
    resamples: int = Field(
        default=2000,
        ge=100,
        description="Patient resamples for each bootstrap confidence interval.",
    )
    subgroups: list[str | SubgroupConfig] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="Sheet columns within whose groups to report the metrics, such as `[Sex, "
        "Age]`. Measurements are binned near their quartiles, or as in `{column: Age, cuts: [50, "
        "65]}`. Identifiers and dates are refused.",
    )

    @property
    def labels(self) -> list[str]:
        """`label` as a list. The first is the primary label."""
        return [self.label] if isinstance(self.label, str) else self.label

    @classmethod
    def get_example_settings(cls, camera_column: str | None) -> JsonObject:
        """Return the keys that `fundusflow init` proposes, besides `kind`, `cohort` and `label`."""
        return {}

    def get_eligibility(self, date_order: DateOrder | None) -> Eligibility:
        """Return the study's conditions, for a cohort that writes dates in `date_order`."""
        return Eligibility(include=self.include, exclude=self.exclude, date_order=date_order)

    def list_subgroups(self) -> list[SubgroupConfig]:
        """Return `subgroups`, with each bare column name expanded."""
        return [SubgroupConfig(column=s) if isinstance(s, str) else s for s in self.subgroups]

    def list_sheet_columns(self) -> dict[str, Column]:
        """Return the sheet columns that the study reads, keyed by the setting that names each."""
        subgroups = enumerate(self.list_subgroups())
        columns: dict[str, Column] = {f"subgroups.{i}": s.column for i, s in subgroups}
        return columns | self.get_eligibility(None).list_sheet_columns()

    def list_auxiliary_labels(self) -> dict[str, str]:
        """Return the labels that the study reads besides `label`, keyed by their setting."""
        return {}

    def list_class_names(self) -> list[str]:
        """Return the classes that the study defines itself, which `style.class_order` may name."""
        return []

    def list_feature_tables(self) -> list[str]:
        """Return the names of the cohort's feature tables that the study reads."""
        return []

    def requires_features(self) -> bool:
        """Return whether selecting the sample, and not just the analysis, reads those tables."""
        return False

    def requires_timestamps(self) -> bool:
        """Return whether the study reads its cohort's `timestamps` table."""
        return False

    def get_phases(self) -> PhasesConfig | None:
        """Return the phase settings, if the study assigns frames to phases."""
        return None

    def get_test_cohort(self) -> str | None:
        """Return the name of the cohort for external validation, if there is one."""
        return None

    def get_arms(self) -> dict[str, ArmConfig]:
        """Return the networks to train, by name."""
        return {}

    def list_training_runs(self, seed: int) -> list[TrainingRun]:
        """Return one run per arm, label and seed. Seeds count up from `seed`."""
        return [
            TrainingRun(name, task, run_seed)
            for name, arm in self.get_arms().items()
            for task, run_seed in product(self.labels, range(seed, seed + arm.training.seeds))
        ]

    def list_backbones(self) -> list[BackboneConfig]:
        """Return every backbone that the study runs, including the one that calibrates phases."""
        backbones = [arm.backbone for arm in self.get_arms().values()]
        if (phases := self.get_phases()) and phases.requires_embeddings:
            backbones.append(phases.backbone)
        return backbones

    def list_environments(self) -> list[str]:
        """Return the conda environments of the kind's own rules, besides analysis and PyTorch."""
        return []

    def list_user_files(self) -> dict[str, Path]:
        """Return the user's files that `select_sample` reads, by input name."""
        return {}

    def list_prediction_files(self) -> list[str]:
        """Return the `predictions` tables that the kind's own rules write."""
        return []

    def list_stage_inputs(self, stage: Stage) -> StudyFiles:
        """Return the files that `stage` reads besides those that every kind has."""
        return {}

    def list_deliverables(self) -> list[str]:
        """Return the files that a run delivers besides those that every kind has."""
        return []

    def get_rule_costs(self) -> dict[str, RuleCost]:
        """Return the measured cost of each of the kind's own rules."""
        return {}

    def get_hook(self, module: str, function: str) -> CodeReference:
        """Return a reference to a function in the kind's package."""
        return CodeReference(f"fundusflow.studies.{self.kind}.{module}:{function}")

    def restrict_to(self, stage: Stage) -> Self:
        """Return a copy with only the keys of `stage`. Reading another raises AttributeError."""
        stage_config = self.model_copy()
        for key in type(self).model_fields.keys() - self.list_stage_keys(stage):
            vars(stage_config).pop(key, None)
        return stage_config

    @classmethod
    def list_stage_keys(cls, stage: Stage) -> set[str]:
        """Return the keys that `stage` may read."""
        return {"kind", "cohort", "label", *cls.stage_keys[stage]}

    def get_stage_settings(self, stage: Stage) -> dict[str, object]:
        """Return the keys of `stage` with their values, for `parse_stage_config` in its job.

        Rendering gets redacted values, which is all that it has when it runs from a release.
        """
        settings = self.redact() if stage in ("tables", "figures") else vars(self)
        return {key: value for key, value in settings.items() if key in self.list_stage_keys(stage)}


class NetworkStudyConfig(BaseStudyConfig):
    """A study that trains networks, which can then be validated on a second cohort."""

    test_cohort: str | None = Field(
        default=None,
        description="A second cohort, with the same labels, that the trained models score with "
        "nothing refitted.",
    )
    test_cohort_ignores: list[str] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="The names of the study's `include` and `exclude` conditions that do not hold "
        "in its `test_cohort`. The others do.",
    )
    splits: SplitsConfig = Field(
        default_factory=SplitsConfig,
        description="How patients are split. A patient, or a duplicate image, never crosses a "
        "split.",
    )

    def get_test_cohort(self) -> str | None:
        return self.test_cohort

    def get_external_eligibility(self, date_order: DateOrder | None) -> Eligibility:
        """Return the conditions that hold in the test cohort, whose dates are in `date_order`."""
        include, exclude = (
            {name: value for name, value in section.items() if name not in self.test_cohort_ignores}
            for section in (self.include, self.exclude)
        )
        return Eligibility(include=include, exclude=exclude, date_order=date_order)

    def classifies_exams(self) -> bool:
        """Return whether the models classify whole timed exams, as opposed to single images."""
        return any(arm.sequence for arm in self.get_arms().values())

    def uses_standard_splits(self) -> bool:
        """Return whether `splits` alone decides the split, so that `check` can preview it."""
        return True

    def get_holdout_count(self) -> int:
        """Return the number of independent holdouts that replace the folds, or 0."""
        return 0

    def count_training_passes(self, test_fractions: list[float]) -> float:
        """Return how many models of one run train on an average image.

        `test_fractions` has the held-out fraction of each fold.
        """
        return sum(1 - fraction for fraction in test_fractions)

    def get_model_selection(self) -> ModelSelection:
        """Return the rule that chooses `models/final`."""
        return ModelSelection(task=self.labels[0], metric="accuracy")

    def find_problems(self) -> Iterator[str]:
        conditions = [*self.include, *self.exclude]
        for name in self.test_cohort_ignores:
            if name not in conditions:
                suggestion = format_suggestion(name, conditions)
                yield f"test_cohort_ignores: the study has no condition '{name}'. {suggestion}"
        if FINAL_MODEL in self.get_arms():
            yield f"backbones: '{FINAL_MODEL}' is reserved for the study's own model. Rename it."
        phases = self.get_phases()
        if phases and phases.requires_embeddings and not phases.backbone.pretrained:
            yield "phases.backbone: calibration needs a pretrained network."
