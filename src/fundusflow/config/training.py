"""The settings of networks and their training, for single images and for whole exams."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from fundusflow.config.base import ConfigPath, ConfigSection
from fundusflow.core.records import Record

MIN_SEED_COUNT = 3  # to estimate the variance between training seeds

Device = Literal["cpu", "cuda"]
DecisionRule = Literal["stretched", "expected", "likeliest"]
Precision = Literal["mixed", "full"]

# Sections that share a key with different defaults share its type.
ModelName = Annotated[
    str,
    Field(
        pattern=r"^[\w.-]+$", description="A timm model name with its weights' tag, or `googlenet`."
    ),
]
InputSize = Annotated[int, Field(ge=32, description="The side of the network's input, in pixels.")]
FrozenStages = Annotated[
    int,
    Field(
        ge=0,
        le=4,
        description="How many of the network's four stages keep their pretrained weights.",
    ),
]
CheckpointPath = Annotated[
    ConfigPath | None,
    Field(description="A local weights file, in place of the download from huggingface.co."),
]
DropPath = Annotated[
    float | None,
    Field(ge=0, le=0.9, description="The stochastic depth rate. Unset, the model's own."),
]
Epochs = Annotated[int, Field(ge=1, description="Passes over the training set.")]
BatchSize = Annotated[int, Field(ge=1, description="Images per step.")]
LearningRate = Annotated[float, Field(gt=0, description="The peak learning rate.")]
WeightDecay = Annotated[float, Field(ge=0, description="The weight decay.")]
Loss = Annotated[
    Literal["cross_entropy", "ordinal"],
    Field(
        description="`ordinal` adds a penalty that grows with the distance from the true grade. "
        "It applies where the classes are ordered by severity."
    ),
]
ClassBalance = Annotated[
    float,
    Field(
        ge=0,
        le=1,
        description="Weights each class by its count to minus this power. 0 weights images "
        "equally, and 1 classes.",
    ),
]
ClipNorm = Annotated[float, Field(ge=0, description="The largest gradient norm. 0 is no limit.")]
TrainingPrecision = Annotated[
    Precision,
    Field(
        description="`mixed` trains in 16 bits on a GPU, and on a CPU that has bfloat16 "
        "instructions. Predictions are always made in 32 bits."
    ),
]
MirrorViews = Annotated[
    bool,
    Field(description="Test-time augmentation: average over an image and its three flips."),
]
Schedule = Annotated[
    Literal["cosine", "constant"],
    Field(description="`cosine` warms up and then decays the learning rate."),
]
Augment = Annotated[
    bool,
    Field(
        description="Flip, rotate, zoom, re-expose and tint training images. Frozen stages must "
        "then run every epoch, which is slower."
    ),
]
KeepEpoch = Annotated[
    Literal["best", "last"],
    Field(description="`best` keeps the epoch with the best accuracy on validation patients."),
]
SeedCount = Annotated[int, Field(ge=1, description="Repeats of each training with another seed.")]


class BackboneConfig(ConfigSection):
    """A network that classifies or embeds one image."""

    model: ModelName
    size: InputSize = 224
    frozen_stages: FrozenStages = 2
    weights: CheckpointPath = None
    pretrained: bool = Field(
        default=True,
        description="With false the network starts from random weights, and no stage is frozen.",
    )
    pooling: Literal["avg", "max", "avgmax"] | None = Field(
        default=None,
        description="How the last feature map is pooled. `avgmax` lets one small lesion count. "
        "Unset, the model's own pooling.",
    )
    drop_path: DropPath = None
    margin: float | None = Field(
        default=None,
        ge=0,
        le=0.25,
        description="The fraction of the retina's bounding square to crop from each side before "
        "resizing.",
    )

    @property
    def requires_download(self) -> bool:
        """Whether the pretrained weights come from the model hub."""
        return self.pretrained and self.weights is None

    def find_problems(self) -> Iterator[str]:
        if self.model == "googlenet" and self.pretrained:
            yield "pretrained: `googlenet` starts from random weights. Set it to false."


class TrainingConfig(ConfigSection):
    """The hyperparameters of the training loop."""

    epochs: Epochs = 15
    batch_size: BatchSize = 32
    learning_rate: LearningRate = 0.0001
    weight_decay: WeightDecay = 0.00001
    optimiser: Literal["adamw", "sgd"] = Field(
        default="adamw", description="`sgd` has a momentum of 0.9."
    )
    loss: Loss = "cross_entropy"
    balance: ClassBalance = 0
    clip_norm: ClipNorm = 0
    precision: TrainingPrecision = "mixed"
    mirror_views: MirrorViews = False
    schedule: Schedule = "cosine"
    augment: Augment = False
    keep_epoch: KeepEpoch = "best"
    seeds: SeedCount = 3


class GradingConfig(ConfigSection):
    """The post-processing from logits to a grade."""

    calibrate: bool = Field(
        default=True,
        description="Undo the class weighting, and scale the logits by a temperature.",
    )
    decision: DecisionRule = Field(
        default="stretched",
        description="For ordered grades, `expected` gives the one nearest the expected grade, "
        "which has the least squared error. `stretched` first spreads expected grades as widely "
        "as the true ones, which gives the highest quadratic kappa.",
    )
    refer_from: str | int | None = Field(
        default=None,
        description="The lowest class to refer. Unset, referable DR on a DR scale, and else any "
        "class above the lowest.",
    )
    sensitivity: float = Field(
        default=0.9, gt=0, le=1, description="The target sensitivity of referral."
    )


class Calibration(Record):
    """The transform `(logits + offsets) / temperature`, with one offset per class."""

    offsets: list[float]
    temperature: float


class FrameSelectionConfig(ConfigSection):
    """Which frames of an exam a sequence model receives."""

    selection: Literal["per_phase", "uniform", "last"] = Field(
        default="per_phase",
        description="`per_phase` divides `count` equally between the phases; `uniform` spreads it "
        "over the exam; `last` takes the last frames.",
    )
    count: int = Field(
        default=12, ge=2, le=300, description="The maximum frames per exam. None is repeated."
    )


class HeadConfig(ConfigSection):
    """The layers that map an exam's frame embeddings to logits."""

    width: int = Field(
        default=256, ge=1, description="The width of the GRU, and of attention pooling."
    )
    layers: int = Field(default=2, ge=1, description="The GRU's layers.")
    dropout: float = Field(
        default=0.2,
        ge=0,
        le=0.9,
        description="Dropout between the GRU's layers and before the linear layer.",
    )
    components: int = Field(
        default=64, ge=1, description="The principal components that `gru_pca` keeps."
    )


class SequenceArchitecture(Record):
    """The structure of a model that classifies a whole exam."""

    frames: Literal["last", "phase", "ordered", "shuffled"]
    pooling: Literal["mean", "attention", "gru"]  # the mean of one frame is that frame
    backbone: Literal["none", "frozen", "tuned"]
    uses_times: bool = False  # each frame's time is an input
    uses_pca: bool = False  # the embeddings are reduced to their principal components

    @property
    def is_control(self) -> bool:
        """Whether the model is a negative control, which lacks the pixels or their order."""
        return self.backbone == "none" or self.frames == "shuffled"

    @property
    def is_sequence(self) -> bool:
        """Whether the model receives more than one frame."""
        return self.frames in ("ordered", "shuffled")


# A saved model names its architecture by one of these keys.
SEQUENCE_ARCHITECTURES = {
    "times_only": SequenceArchitecture(
        frames="ordered", pooling="gru", backbone="none", uses_times=True
    ),
    "frame_frozen": SequenceArchitecture(frames="last", pooling="mean", backbone="frozen"),
    "phase_frozen": SequenceArchitecture(frames="phase", pooling="mean", backbone="frozen"),
    "mean_frozen": SequenceArchitecture(frames="ordered", pooling="mean", backbone="frozen"),
    "attention_frozen": SequenceArchitecture(
        frames="ordered", pooling="attention", backbone="frozen"
    ),
    "gru_frozen": SequenceArchitecture(frames="ordered", pooling="gru", backbone="frozen"),
    "gru_pca": SequenceArchitecture(
        frames="ordered", pooling="gru", backbone="frozen", uses_pca=True
    ),
    "frame_finetuned": SequenceArchitecture(frames="last", pooling="mean", backbone="tuned"),
    "gru_joint": SequenceArchitecture(frames="ordered", pooling="gru", backbone="tuned"),
    "gru_shuffled": SequenceArchitecture(frames="shuffled", pooling="gru", backbone="tuned"),
    "gru_time": SequenceArchitecture(
        frames="ordered", pooling="gru", backbone="tuned", uses_times=True
    ),
}


class SequenceConfig(Record):
    """What a model that classifies whole exams needs besides its backbone."""

    architecture: SequenceArchitecture
    frames: FrameSelectionConfig
    head: HeadConfig
    head_training: TrainingConfig  # for the head on frozen embeddings
    warm_start: bool  # whether that precedes fine-tuning


class ArmConfig(Record):
    """All that training needs to know about one of a study's models, whatever the study's kind."""

    backbone: BackboneConfig
    training: TrainingConfig
    grading: GradingConfig | None = None  # None takes the most probable class, uncalibrated
    sequence: SequenceConfig | None = None  # None classifies single images

    @property
    def trains_backbone(self) -> bool:
        """Whether gradients reach the backbone, as opposed to a head on stored embeddings."""
        return self.sequence is None or self.sequence.architecture.backbone == "tuned"

    @property
    def is_control(self) -> bool:
        """Whether the arm is a negative control."""
        return self.sequence is not None and self.sequence.architecture.is_control


class ModelSelection(Record):
    """How a study chooses `models/final`, on validation patients alone."""

    task: str
    metric: Literal["accuracy", "auc"]
    control_arms: list[str] = []  # chosen only if no other arm ran
    default_arm: str | None = None  # wins a tie, as when there are no validation patients
