"""A saved model's `model.json` and model card. This module imports no scientific library."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field, ValidationError

from fundusflow.config.cohort import DEFAULT_MAX_SECONDS, TimerBoxes
from fundusflow.config.labels import Label
from fundusflow.config.training import (
    BackboneConfig,
    Calibration,
    DecisionRule,
    FrameSelectionConfig,
    HeadConfig,
    TrainingConfig,
)
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file, read_json, write_json
from fundusflow.core.records import JsonObject, Record

MODEL_FORMAT_VERSION = 1
METADATA_FILE, WEIGHTS_FILE, MODEL_CARD_FILE = "model.json", "model.safetensors", "MODEL_CARD.md"

MODEL_CARD_TEMPLATE = """# Model card

**This is research software, not a medical device.** It is not approved for diagnosis or treatment,
and must not guide a patient's care.

{properties}

## Use

`fundusflow predict THIS_DIRECTORY IMAGES --output grades.csv`

{portability} `model.json` holds the preprocessing, classes and calibration.

## Limits

- It was trained on one cohort. Another camera, population or grading protocol can lower its
  accuracy and its calibration: validate it on such data first, with `test_cohort`.
- It was trained on one label, and does not detect other diseases.
- An out-of-distribution image gets no grade. That check detects the wrong type of image, not a
  poor-quality photograph of the right type.
- Its accuracy on held-out patients is in the report of the study that trained it.
"""
STANDALONE_NOTE = "The directory works on any machine."
HEAD_ONLY_NOTE = (
    "The directory holds only a head: the pretrained backbone is downloaded, or `--weights`."
)


class ModelKey(NamedTuple):
    """The columns that identify one of a study's models in its tables."""

    arm: str
    task: str
    trained_on: str
    fold: int
    seed: int


class Normalisation(Record):
    """The statistics of each channel that a network's input is scaled by, on a scale of 0 to 1."""

    mean: list[float]
    std: list[float]


class FloorGridBackbone(BackboneConfig):
    """The backbone of a model that was saved with timm before 1.1.

    Those versions rounded the grid of each Swin stage down, and later ones round it up. The grid
    bounds the attention window, so it matters for a `size` that is no multiple of 32.
    """


class OperatingPoint(Record):
    """Refer where the probability of class `lowest_positive` or higher reaches `threshold`."""

    lowest_positive: int
    sensitivity: float
    threshold: float


class Postprocessing(Record):
    """The steps from a network's logits to a grade and a referral. The default changes nothing."""

    calibration: Calibration | None = None
    decision: DecisionRule = "likeliest"
    operating_point: OperatingPoint | None = None
    centre: float | None = None  # these two parametrise the `stretched` decision rule
    stretch: float | None = None


class OodStatistics(Record):
    """The distribution of a sample of training images, for out-of-distribution detection."""

    mean: list[float]  # of each channel of the middle layer
    std: list[float] = Field(validation_alias="spread", serialization_alias="spread")
    limit: float  # the largest accepted distance, in root-mean-square standard deviations
    colour: list[bool]  # True if the sample had colour images, and False if it had grey ones


class SequenceMetadata(Record):
    """How a model that classifies exams selects its frames, and the size of its head."""

    frames: FrameSelectionConfig
    windows: dict[str, list[float]]  # by phase: [start, end] in seconds, or [start]
    phase: str  # the phase of a single-phase model, or empty
    feature_count: int = Field(validation_alias="features", serialization_alias="features")
    head: HeadConfig


class ModelMetadata(Postprocessing):
    """The content of `model.json`. A field that was never set is not stored."""

    model_config = ConfigDict(extra="ignore")  # an optional key does not change the format

    format_version: int
    saved_with: dict[str, str] = {}
    backbone: BackboneConfig
    normalisation: Normalisation
    timer_boxes: TimerBoxes | None = None  # the training cohort's `timing.box`
    max_seconds: float = DEFAULT_MAX_SECONDS  # its `timing.longest`, for a model of exams
    pretrained_licence: str | None = None
    pretrained_sha256: str | None = None  # set if the model holds only a head

    classes: list[str]
    codes: list[str]
    scale: str
    per_exam: bool
    ordinal: bool

    arm: str
    task: str
    trained_on: str
    fold: int
    seed: int

    unit: Literal["image", "exam"]
    mirror_views: bool = False
    sequence: SequenceMetadata | None = None
    ood_statistics: OodStatistics = Field(
        validation_alias="familiar", serialization_alias="familiar"
    )
    trained_with: str
    training: TrainingConfig | None = None
    synthetic: bool
    weights_sha256: str = ""

    @property
    def key(self) -> ModelKey:
        """The model's identity within its study."""
        return ModelKey(self.arm, self.task, self.trained_on, self.fold, self.seed)

    @property
    def label(self) -> Label:
        """The label that the model predicts."""
        return Label(**{name: getattr(self, name) for name in Label.model_fields})

    @property
    def saved_backbone(self) -> BackboneConfig:
        """`backbone`, marked so that it is rebuilt as it was when the model was saved."""
        is_floor_grid = self.saved_with.get("timm", "").startswith(("0.", "1.0."))
        return FloorGridBackbone(**vars(self.backbone)) if is_floor_grid else self.backbone

    def to_json(self) -> JsonObject:
        values = self.model_dump(mode="json", include=self.model_fields_set)
        # The path of the pretrained weights is private. A model of exams is always pretrained.
        omitted_keys = {"weights", "pretrained"} if self.sequence else {"weights"}
        values["backbone"] = self.backbone.model_dump(exclude=omitted_keys, exclude_none=True)
        return {"format_version": self.format_version} | values


def read_model_metadata(directory: Path) -> ModelMetadata:
    """Read the metadata of the saved model in `directory`."""
    try:
        values = read_json(directory / METADATA_FILE)
        if values["format_version"] > MODEL_FORMAT_VERSION:
            raise UserError(f"{directory} was saved by a newer fundusflow. Upgrade to use it.")
        return ModelMetadata.model_validate(values)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"{directory / METADATA_FILE} is damaged: '{key}' is missing or invalid. Copy the "
            "model's whole directory again."
        ) from None
    except OSError, ValueError, KeyError, TypeError:
        raise UserError(
            f"{directory} is not a saved model: it has no readable model.json. Name a directory "
            "such as results/studies/NAME/models/final."
        ) from None


def write_model_metadata(metadata: ModelMetadata, directory: Path) -> None:
    """Write `model.json`, with the hash of the weights in `directory`, and the model card."""
    metadata = metadata.replace(weights_sha256=hash_file(directory / WEIGHTS_FILE))
    write_json(metadata.to_json(), directory / METADATA_FILE)
    (directory / MODEL_CARD_FILE).write_text(render_model_card(metadata), "utf-8")


def list_saved_models(run_directories: Iterable[Path]) -> dict[Path, ModelMetadata]:
    """Return the metadata of each model of these training runs, by the model's directory.

    The runs keep their order, and each run's models are sorted by path.
    """
    return {
        path.parent: read_model_metadata(path.parent)
        for run_directory in run_directories
        for path in sorted(run_directory.glob(f"*/{METADATA_FILE}"))
    }


def find_saved_model(run_directories: Iterable[Path], row: Mapping[str, object]) -> Path:
    """Return the directory of the model that `row` identifies, by the fields of ModelKey."""
    key = tuple(row[name] for name in ModelKey._fields)
    models = list_saved_models(run_directories)
    return next(directory for directory, metadata in models.items() if metadata.key == key)


def render_model_card(metadata: ModelMetadata) -> str:
    """Return the model card, as Markdown."""
    has_temperature = metadata.calibration and metadata.calibration.temperature != 1
    properties = {
        "Label": metadata.task,
        "Classes": ", ".join(metadata.classes),
        "Grades": f"an {metadata.unit}",
        "Network": f"{metadata.backbone.model} at {metadata.backbone.size} px",
        "Licence of the pretrained weights": metadata.pretrained_licence,
        "Input": "the retina on a black square, with burned-in text removed",
        "Trained on": metadata.trained_with,
        "Data": "synthetic; of no use on real images" if metadata.synthetic else None,
        "Calibration": "a temperature, set on validation patients" if has_temperature else "none",
    }
    if point := metadata.operating_point:
        properties["Referral"] = (
            f"where the probability of {metadata.classes[point.lowest_positive]} or worse "
            f"reaches {point.threshold:.3f}, set on validation patients for a sensitivity "
            f"of {point.sensitivity:.0%}"
        )
    lines = (f"- {name}: {_format_code_span(value)}" for name, value in properties.items() if value)
    portability_note = HEAD_ONLY_NOTE if metadata.pretrained_sha256 else STANDALONE_NOTE
    return MODEL_CARD_TEMPLATE.format(properties="\n".join(lines), portability=portability_note)


def _format_code_span(text: str) -> str:
    """Wrap `text` in a code span, where a user's class name cannot become a link or a tag."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
