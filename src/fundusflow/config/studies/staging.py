"""The settings of a staging study."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from fundusflow.config.base import NAME_KEYS, UNIQUE_ITEMS, Fraction, TextKey
from fundusflow.config.labels import Column
from fundusflow.config.studies.base import (
    LabelNames,
    NetworkStudyConfig,
    RuleCost,
    Stage,
    StudyFiles,
)
from fundusflow.config.training import (
    ArmConfig,
    Augment,
    BackboneConfig,
    BatchSize,
    ClassBalance,
    ClipNorm,
    Epochs,
    FrozenStages,
    GradingConfig,
    InputSize,
    KeepEpoch,
    LearningRate,
    Loss,
    MirrorViews,
    SeedCount,
    TrainingConfig,
    WeightDecay,
)


class StagingBackboneConfig(BackboneConfig):
    """A backbone whose defaults resolve small lesions."""

    size: InputSize = 384
    frozen_stages: FrozenStages = 0


class StagingTrainingConfig(TrainingConfig):
    """Hyperparameters whose defaults suit ordinal grading of photographs."""

    epochs: Epochs = 8
    batch_size: BatchSize = 16
    learning_rate: LearningRate = 0.00015
    weight_decay: WeightDecay = 0.05
    loss: Loss = "ordinal"
    balance: ClassBalance = 0.5
    clip_norm: ClipNorm = 1
    mirror_views: MirrorViews = True
    augment: Augment = True
    keep_epoch: KeepEpoch = "last"
    seeds: SeedCount = 1


class StagingConfig(NetworkStudyConfig):
    """Networks that grade single photographs, compared with baselines and graders."""

    question = "How well does a photograph predict the eye's stage or prognosis?"
    example_name = "stage"
    stage_keys = {
        "sample": (
            *("include", "exclude", "baseline_label", "graders", "grading"),
            *("splits", "holdouts", "holdout_from", "refit"),
        ),
        "analysis": ("resamples",),
        "tables": ("backbones", "training", "published"),
        "figures": (),
    }

    kind: Literal["staging"]
    label: LabelNames = Field(
        description="The label to predict, or a list of them. Labels with the same classes are "
        "scored on each other too."
    )
    baseline_label: str | None = Field(
        default=None,
        description="A label, such as today's grade, from which alone a baseline predicts the "
        "study's.",
    )
    graders: list[str] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="Sheet columns with human graders' answers for the first label, coded as it "
        "is. Results call them Grader 1, Grader 2 and so on.",
    )
    holdouts: int = Field(
        default=0,
        ge=0,
        description="In place of folds, this many independent holdouts of the fraction "
        "`splits.test`, with the median network.",
    )
    holdout_from: Literal["all", "photographed_once"] = Field(
        default="all",
        description="`photographed_once` samples holdouts from patients with one image of each "
        "eye.",
    )
    refit: bool = Field(
        default=True,
        description="With several folds or holdouts, retrain `models/final` on all patients but "
        "a validation fraction. With false it is the best of the folds' models on validation.",
    )
    backbones: dict[str, StagingBackboneConfig] = Field(
        default={
            "ConvNeXt-T": StagingBackboneConfig(
                model="convnext_tiny.fb_in22k", frozen_stages=2, drop_path=0.1
            )
        },
        min_length=1,
        json_schema_extra=NAME_KEYS,
        description="The networks to train, by a name of your choice.",
    )
    training: StagingTrainingConfig = Field(
        default_factory=StagingTrainingConfig, description="The training hyperparameters."
    )
    grading: GradingConfig = Field(
        default_factory=GradingConfig,
        description="From a network's output to a grade. Whatever is fitted sees only validation "
        "patients.",
    )
    published: dict[TextKey, Fraction] = Field(
        default={},
        description="A published accuracy for each label, from 0 to 1, to print beside the run's.",
    )

    def list_sheet_columns(self) -> dict[str, Column]:
        graders = {f"graders.{index}": column for index, column in enumerate(self.graders)}
        return {**super().list_sheet_columns(), **graders}

    def list_auxiliary_labels(self) -> dict[str, str]:
        return {"baseline_label": self.baseline_label} if self.baseline_label else {}

    def get_arms(self) -> dict[str, ArmConfig]:
        return {
            name: ArmConfig(backbone=backbone, training=self.training, grading=self.grading)
            for name, backbone in self.backbones.items()
        }

    def uses_standard_splits(self) -> bool:
        return not self.holdouts

    def get_holdout_count(self) -> int:
        return self.holdouts

    def count_training_passes(self, test_fractions: list[float]) -> float:
        is_refitted = self.refit and len(test_fractions) > 1
        return super().count_training_passes(test_fractions) + is_refitted

    def list_stage_inputs(self, stage: Stage) -> StudyFiles:
        if stage == "analysis":
            return {"final_model": "models/final"}
        files: StudyFiles = {"subgroups": "subgroups.parquet"}
        if stage == "figures":
            files |= {"maps": "maps", "history": "work/history.parquet"}
        elif self.test_cohort:
            files["external"] = "external"
        return files

    def get_rule_costs(self) -> dict[str, RuleCost]:
        return {"map_layers": RuleCost(524, 5, runs_network=True)}

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        if self.holdouts and self.splits.keep:
            yield "splits.keep: it keeps folds, not `holdouts`. Remove one of them."
