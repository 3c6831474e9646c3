"""The settings of one cohort."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fundusflow.config.base import NAME_KEYS, ConfigPath, ConfigSection, Fraction, PrivateText
from fundusflow.config.labels import (
    ColumnsConfig,
    DateOrder,
    Eligibility,
    ExcludeConditions,
    IncludeConditions,
    LabelConfig,
)
from fundusflow.core.records import JsonObject

DEFAULT_MAX_SECONDS = 3600

FeatureSet = Literal["texture", "pyfeats", "pyradiomics"]
FEATURE_SETS: tuple[FeatureSet, ...] = ("texture", "pyfeats", "pyradiomics")
FRAME_SIZE_KEYS: JsonObject = {"propertyNames": {"type": "string", "pattern": "^[0-9]+x[0-9]+$"}}

# [left, top, right, bottom] in pixels; or one such box per frame size, keyed by "WIDTHxHEIGHT".
PixelBox = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=4, max_length=4)]
TimerBoxes = PixelBox | Annotated[dict[str, PixelBox], Field(json_schema_extra=FRAME_SIZE_KEYS)]


class AuditConfig(ConfigSection):
    """How the audit treats the problems that it finds."""

    max_bad_share: Fraction = Field(
        default=0.1,
        description="The run stops if more than this fraction of the eligible images, and more "
        "than three, are unreadable, truncated, too large or blank. With 0, one is enough.",
    )
    conflicts: Literal["exclude", "keep"] = Field(
        default="exclude",
        description="What happens to duplicates, and to an exam's images, whose labels disagree. "
        "With `keep`, identical files are still reduced to one.",
    )
    similarity: float = Field(
        default=0.8,
        ge=0.7,
        le=1,
        description="The correlation of fine detail at which two images count as duplicates.",
    )


class PhantomConfig(ConfigSection):
    """A synthetic cohort."""

    modality: Literal["angiography", "colour", "four_fields", "hyperfluorescence"] = Field(
        default="angiography",
        description="`angiography` makes timed fluorescein frames of diabetic eyes; `colour` makes "
        "a photograph for each eye and visit; `four_fields` makes four photographs per eye, with "
        "Davis grades and a prognosis; `hyperfluorescence` makes angiograms with leakage, "
        "staining, pooling or a window defect.",
    )
    seed: int | None = Field(
        default=None,
        ge=0,
        description="Another seed simulates other patients, as for a test cohort. Unset, the "
        "config's `seed`.",
    )
    patients: int = Field(default=60, ge=1, le=100_000, description="Patients, with two eyes each.")
    frames: int = Field(default=9, ge=1, le=300, description="Frames per angiogram.")
    size: int = Field(default=384, ge=256, le=2048, description="The images' side, in pixels.")
    cuts: list[Annotated[float, Field(gt=30, lt=600)]] = Field(
        default=[110, 400],
        min_length=2,
        max_length=2,
        description="The planted phase boundaries, in seconds.",
    )
    transition: Literal["steps", "smooth"] = Field(
        default="steps",
        description="`steps` changes the appearance at the boundaries; `smooth` drifts, with no "
        "distinct phases.",
    )
    late_contrast_loss: Fraction = Field(
        default=0.7,
        description="The fraction of lesion contrast that the late phase loses. 0 plants no "
        "effect.",
    )
    evolving: bool = Field(
        default=True,
        description="Whether hyperfluorescent lesions change during the exam. With false they "
        "keep their late appearance, so time adds no information.",
    )
    follow_up: Fraction = Field(
        default=0.4,
        description="The fraction of patients who return for a second colour photograph.",
    )
    progression: float = Field(
        default=0.5,
        ge=0,
        le=5,
        description="The haemorrhages and exudates that the second visit adds, as a multiple of "
        "the first visit's. The grade stays. 0 plants no change.",
    )


class TimingConfig(ConfigSection):
    """The sources of each frame's time since injection."""

    enabled: Literal["auto", True] = Field(
        default="auto",
        description="`auto` reads the timers when a study needs them; `true` reads them anyway.",
    )
    corrections: ConfigPath | None = Field(
        default=None,
        description="A sheet with columns `image` and `true_time` (or `seconds`). It overrides "
        "every other source.",
    )
    column: str | None = Field(
        default=None,
        description="The sheet's column of times, in seconds or mm:ss. It overrides DICOM tags "
        "and OCR.",
    )
    box: TimerBoxes | None = Field(
        default=None,
        description="Where the timer is, as `[left, top, right, bottom]` in pixels; or a box for "
        "each frame size, as in `{768x434: [0, 384, 384, 434]}`. Without one, the timer is "
        "searched for.",
    )
    longest: float = Field(
        default=DEFAULT_MAX_SECONDS, gt=0, description="The longest valid time, in seconds."
    )
    sample: int = Field(default=150, ge=0, description="How many frames to sample for checking.")
    checked: ConfigPath | None = Field(
        default=None,
        description="Your filled-in copy of `timers/sample.csv`, from which the accuracy is "
        "reported.",
    )


class FeatureConfig(ConfigSection):
    """One table of radiomic features."""

    set: FeatureSet = Field(description="Which features to compute.")
    region: Literal["retina", "whole"] = Field(
        default="retina", description="The retina alone, or the whole frame with its surround."
    )
    channel: Literal["grey", "red", "green", "blue"] = Field(
        default="grey", description="Which channel of a colour image to measure."
    )
    grey: Literal["bt601", "bt709", "mean"] = Field(
        default="bt601", description="How `channel: grey` weights red, green and blue."
    )
    scale: bool = Field(
        default=False,
        description="Map the levels 0 to 255 onto −0.5 to 0.5 for the Gabor filters.",
    )
    diameter: Annotated[int, Field(ge=64, le=8192)] | Literal["auto", "native"] = Field(
        default="auto",
        description="Texture depends on scale. Give a number of pixels to resample each retina "
        "to, `native` to leave the images as they are, or `auto` to resample only a cohort of "
        "mixed resolutions.",
    )
    parameters: ConfigPath | None = Field(
        default=None, description="A pyradiomics parameter file, for `set: pyradiomics`."
    )

    @property
    def environment(self) -> str:
        """The conda environment in which the features are computed."""
        return "analysis" if self.set == "texture" else self.set

    def find_problems(self) -> Iterator[str]:
        if self.parameters and self.set != "pyradiomics":
            yield "parameters: only `set: pyradiomics` takes a parameter file."
        if self.scale and self.set == "pyradiomics":
            yield "scale: the scaling is for Gabor filters, which pyradiomics lacks."


LayoutName = Literal["idrid", "deepdrid", "aptos2019", "eyepacs", "messidor2", "jichi", "aptos2023"]


class SourceConfig(ConfigSection):
    """The settings that ingest reads: a cohort's files, and how its sheet describes them."""

    images: ConfigPath | None = Field(
        default=None,
        description="The directory of images, searched recursively. It is only ever read.",
    )
    sheet: ConfigPath | None = Field(
        default=None, description="The sheet of grades (CSV, TSV or Excel)."
    )
    worksheet: PrivateText | None = Field(
        default=None,
        description="The workbook's tab. It is needed only if several have the same columns.",
    )
    encoding: str | None = Field(
        default=None,
        description="A text sheet's encoding, such as `big5`, `shift_jis` or `cp1251`. Unicode, "
        "simplified Chinese and Western Windows files need none.",
    )
    layout: LayoutName | None = Field(
        default=None,
        description="A public data set as downloaded. It supplies `sheet`, `columns`, `labels` "
        "and the official split.",
    )
    pattern: PrivateText | None = Field(
        default=None,
        description='What the end of each path says, such as "{grade}/{patient}_{eye}_*". Each '
        "placeholder is a column, and one named like a key of `columns` needs no entry there.",
    )
    columns: ColumnsConfig = Field(
        default_factory=ColumnsConfig,
        description="Which column of the sheet holds what. Without `image` or `folder`, rows join "
        "the files on patient, eye and visit.",
    )
    date_order: DateOrder | None = Field(
        default=None,
        description="The order of day, month and year. It is needed only where the dates do not "
        "show it.",
    )
    similar_ids: Literal["same", "different"] | None = Field(
        default=None,
        description="Whether IDs that differ only by leading zeros, case or `.0` are the same "
        "patient. If there are any, the run stops until this is set.",
    )
    labels: dict[str, LabelConfig] = Field(
        default={},
        json_schema_extra=NAME_KEYS,
        description="What is graded, by a name of your choice.",
    )
    include: IncludeConditions = {}
    exclude: ExcludeConditions = {}

    @property
    def image_directory(self) -> Path:
        """`images`, which is always set once the config has been loaded."""
        assert self.images is not None
        return self.images

    @property
    def eligibility(self) -> Eligibility:
        """The cohort's own conditions."""
        return Eligibility(include=self.include, exclude=self.exclude, date_order=self.date_order)


class CohortConfig(SourceConfig):
    """Labelled images, with the settings of the stages that process them."""

    audit: AuditConfig = Field(
        default_factory=AuditConfig,
        description="What the audit does about the problems that it finds.",
    )
    phantom: PhantomConfig | None = Field(
        default=None,
        description="Simulate this cohort, in place of `images` and `sheet`. All its outputs are "
        "marked synthetic.",
    )
    timing: TimingConfig = Field(
        default_factory=TimingConfig,
        description="How the time since injection is found. See docs/timing.md.",
    )
    features: dict[str, FeatureConfig] = Field(
        default={},
        json_schema_extra=NAME_KEYS,
        description="Feature tables, by a name of your choice. Each is computed when a study names "
        "it. Three exist by default: `texture` (52 features), `pyfeats` (the same 52, as the "
        "pyfeats library computes them) and `pyradiomics` (its 2-D features).",
    )

    @field_validator("features")
    @classmethod
    def _add_default_features(cls, tables: dict[str, FeatureConfig]) -> dict[str, FeatureConfig]:
        return {name: FeatureConfig(set=name) for name in FEATURE_SETS} | tables

    def get_source(self) -> SourceConfig:
        """Return the settings without those of later stages, whose edits must not rerun ingest."""
        return SourceConfig(**{name: getattr(self, name) for name in SourceConfig.model_fields})
