"""The settings of a temporal study."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fundusflow.config.base import UNIQUE_ITEMS, ConfigPath, ConfigSection, Fraction, TextKey
from fundusflow.config.studies.base import (
    NetworkStudyConfig,
    PhaseScheme,
    PhasesConfig,
    RuleCost,
    Stage,
    StudyFiles,
)
from fundusflow.config.training import (
    SEQUENCE_ARCHITECTURES,
    ArmConfig,
    BackboneConfig,
    CheckpointPath,
    ClassBalance,
    ClipNorm,
    DropPath,
    Epochs,
    FrameSelectionConfig,
    FrozenStages,
    HeadConfig,
    InputSize,
    KeepEpoch,
    LearningRate,
    Loss,
    ModelName,
    ModelSelection,
    Schedule,
    SeedCount,
    SequenceConfig,
    TrainingConfig,
    TrainingPrecision,
    WeightDecay,
)

ArmName = Literal[
    "times_only",
    "frame_frozen",
    "phase_frozen",
    "mean_frozen",
    "attention_frozen",
    "gru_frozen",
    "gru_pca",
    "frame_finetuned",
    "gru_joint",
    "gru_shuffled",
    "gru_time",
]
ExamBatchSize = Annotated[int, Field(ge=1, description="Exams per step.")]
AucByClass = Annotated[dict[TextKey, Fraction], Field(min_length=1)]


class TemporalPhasesConfig(PhasesConfig):
    """Phase settings that default to the published boundaries."""

    scheme: PhaseScheme = "aptos2023"


class FrameBackboneConfig(ConfigSection):
    """The pretrained network that embeds each frame."""

    model: ModelName = Field(
        default="vit_small_patch14_reg4_dinov2.lvd142m",
        description="A timm model name with its weights' tag, or `retfound_green` with your own "
        "`weights`.",
    )
    size: InputSize = 224
    weights: CheckpointPath = None
    frozen_stages: FrozenStages = Field(
        default=0,
        description="How many of a ConvNeXt's, Swin's or ResNet's four stages stay frozen in the "
        "fine-tuned arms.",
    )
    drop_path: DropPath = Field(
        default=None,
        description="The stochastic depth rate in the fine-tuned arms. Unset, the model's own.",
    )

    def find_problems(self) -> Iterator[str]:
        if self.model == "retfound_green" and not self.weights:
            yield (
                "weights: add your own copy of retfoundgreen_statedict.pth, whose licence is "
                "non-commercial."
            )


class HeadTrainingConfig(ConfigSection):
    """The hyperparameters of a head on frozen embeddings."""

    epochs: Epochs = 40
    batch_size: ExamBatchSize = 32
    learning_rate: LearningRate = 0.001
    weight_decay: WeightDecay = 0.005


class FineTuningConfig(ConfigSection):
    """The hyperparameters of the arms that train the backbone."""

    epochs: Epochs = 15
    batch_size: ExamBatchSize = 16
    learning_rate: LearningRate = 0.00001
    weight_decay: WeightDecay = 0.005
    warm_start: bool = Field(
        default=True,
        description="Train the head on frozen embeddings first, so that a random head does not "
        "disturb the backbone.",
    )
    loss: Loss = "cross_entropy"
    balance: ClassBalance = 0
    clip_norm: ClipNorm = 1
    precision: TrainingPrecision = "mixed"
    schedule: Schedule = "cosine"
    augment: bool = Field(
        default=False,
        description="Flip, rotate, zoom and re-expose training exams, all their frames alike.",
    )
    keep_epoch: KeepEpoch = "best"
    seeds: SeedCount = 3


class TemporalConfig(NetworkStudyConfig):
    """A comparison of models that classify an angiogram sequence with those that see one frame."""

    question = "Does the whole angiogram grade better than one frame?"
    example_name = "time"
    stage_keys = {
        "sample": ("include", "exclude", "schedule", "splits", "frames"),
        "analysis": ("resamples",),
        "tables": (
            *("arms", "frames", "backbone", "head", "head_training", "training"),
            *("test_cohort", "margin", "published", "resamples"),
        ),
        "figures": (),
    }

    kind: Literal["temporal"]
    schedule: ConfigPath | None = Field(
        default=None,
        description="Your copy of `temporal_hyperftype.json`. Its split and frame times replace "
        "the cohort's, and frames that it omits are excluded.",
    )
    arms: list[ArmName] = Field(
        default=[
            "times_only",
            "frame_frozen",
            "gru_frozen",
            "frame_finetuned",
            "gru_joint",
            "gru_shuffled",
        ],
        min_length=1,
        json_schema_extra=UNIQUE_ITEMS,
        description="The models to compare. The temporal study's page describes them.",
    )
    frames: FrameSelectionConfig = Field(
        default_factory=FrameSelectionConfig,
        description="Which of an exam's frames the models see.",
    )
    phases: TemporalPhasesConfig = Field(
        default_factory=TemporalPhasesConfig, description="How times become phases."
    )
    backbone: FrameBackboneConfig = Field(
        default_factory=FrameBackboneConfig, description="The network that embeds each frame."
    )
    head: HeadConfig = Field(
        default_factory=HeadConfig, description="What turns the frames' embeddings into a grade."
    )
    head_training: HeadTrainingConfig = Field(
        default_factory=HeadTrainingConfig,
        description="The hyperparameters of a head on frozen embeddings (AdamW, cosine schedule).",
    )
    training: FineTuningConfig = Field(
        default_factory=FineTuningConfig,
        description="The hyperparameters of the fine-tuned arms (AdamW). `seeds`, `loss`, "
        "`balance` and `keep_epoch` apply to every arm.",
    )
    margin: float = Field(
        default=0.02,
        gt=0,
        le=0.5,
        description="A gain in macro AUC whose confidence interval is below this counts as none.",
    )
    published: dict[ArmName, AucByClass] = Field(
        default={},
        description="ROC-AUCs to print beside this run's for the first label, by arm and then "
        "class, as `{gru_joint: {macro: 0.87}}`.",
    )

    def requires_timestamps(self) -> bool:
        return self.schedule is None

    def get_phases(self) -> PhasesConfig | None:
        return self.phases

    def get_frame_backbone(self) -> BackboneConfig:
        """Return the backbone that all arms share."""
        return BackboneConfig(**vars(self.backbone))

    def get_arms(self) -> dict[str, ArmConfig]:
        training = TrainingConfig(**self.training.model_dump(exclude={"warm_start"}))
        shared_settings = self.training.model_dump(include={"loss", "balance", "keep_epoch"})
        head_training = TrainingConfig(**vars(self.head_training), **shared_settings)
        return {
            name: ArmConfig(
                backbone=self.get_frame_backbone(),
                training=training,
                sequence=SequenceConfig(
                    architecture=SEQUENCE_ARCHITECTURES[name],
                    frames=self.frames,
                    head=self.head,
                    head_training=head_training,
                    warm_start=self.training.warm_start,
                ),
            )
            for name in self.arms
        }

    def uses_standard_splits(self) -> bool:
        return self.schedule is None

    def get_model_selection(self) -> ModelSelection:
        control_arms = [name for name, arm in self.get_arms().items() if arm.is_control]
        return ModelSelection(
            task=self.labels[0], metric="auc", control_arms=control_arms, default_arm="gru_joint"
        )

    def list_user_files(self) -> dict[str, Path]:
        return {"schedule": self.schedule} if self.schedule else {}

    def list_stage_inputs(self, stage: Stage) -> StudyFiles:
        if stage == "analysis":
            return (
                {"external_flow": "work/external/scored_flow.parquet"} if self.test_cohort else {}
            )
        files: StudyFiles = {"calibration": "calibration", "subgroups": "subgroups.parquet"}
        if stage == "figures":
            files["filmstrips"] = "filmstrips.parquet"
        return files

    def list_deliverables(self) -> list[str]:
        return ["frames.csv"]

    def get_rule_costs(self) -> dict[str, RuleCost]:
        return {
            "list_frames": RuleCost(134, 2),
            "compute_filmstrips": RuleCost(551, 5, runs_network=True),
        }
