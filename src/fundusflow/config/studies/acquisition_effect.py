"""The settings of an acquisition-effect study."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, SerializationInfo, field_serializer

from fundusflow.config.base import (
    NAME_KEYS,
    PRIVATE,
    UNIQUE_ITEMS,
    ConfigSection,
    Fraction,
    TextKey,
    is_redacting,
)
from fundusflow.config.labels import Column
from fundusflow.config.studies.base import (
    NetworkStudyConfig,
    PhasesConfig,
    RuleCost,
    Stage,
    StudyFiles,
)
from fundusflow.config.training import MIN_SEED_COUNT, ArmConfig, BackboneConfig, TrainingConfig
from fundusflow.core.errors import format_suggestion
from fundusflow.core.records import JsonObject

PHASE_FACTOR = "phase"

TrainingScope = Literal["all", "each", "both"]
AccuracyByLevel = Annotated[dict[TextKey, Fraction], Field(min_length=1)]
AccuracyByBackbone = Annotated[dict[TextKey, AccuracyByLevel], Field(min_length=1)]


class SaliencyConfig(ConfigSection):
    """Which layer and how many images Grad-CAM maps."""

    layer: Literal["auto", "final"] = Field(
        default="auto",
        description="`auto` maps the third stage of ConvNeXt and Swin, which localises lesions "
        "better than their last, and the final features of other networks. `final` is plain "
        "Grad-CAM, as published.",
    )
    images: int = Field(
        default=60, ge=10, description="The maximum test images to map at each level of the factor."
    )


class EffectConfig(NetworkStudyConfig):
    """A comparison of grading accuracy between the levels of an acquisition factor."""

    question = "Does phase, or a factor such as camera or quality, change how well a model grades?"
    example_name = "effect"
    stage_keys = {
        "sample": ("factor", "levels", "balance", "train_on", "include", "exclude", "splits"),
        "analysis": ("margin", "resamples"),
        "tables": ("backbones", "training", "published"),
        "figures": (),
    }

    kind: Literal["acquisition_effect"]
    factor: str = Field(
        default=PHASE_FACTOR,
        description="`phase`, from the timers, or a sheet column such as camera, site or quality.",
    )
    levels: dict[TextKey, str] = Field(
        default={},
        description="The factor's values in the order to show them, each with its name in tables. "
        "Images with other values are excluded.",
    )
    train_on: TrainingScope = Field(
        default="all",
        description="`all` trains one model on every level. `each` trains one model per level and "
        "tests it on all of them, which needs 3 seeds. `both` does both.",
    )
    balance: list[str] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="The labels whose classes are undersampled to equal sizes, within each level "
        "and split.",
    )
    margin: float = Field(
        default=5, gt=0, description="Accuracies within this many points count as equivalent."
    )
    features: list[str] = Field(
        default=["texture", "pyradiomics"],
        json_schema_extra=UNIQUE_ITEMS,
        description="The cohort's feature tables to compare across the factor and to use for the "
        "baseline model.",
    )
    phases: PhasesConfig = Field(
        default_factory=PhasesConfig, description="How times become phases."
    )
    saliency: SaliencyConfig = Field(
        default_factory=SaliencyConfig,
        description="Grad-CAM of each backbone, for the first label and seed.",
    )
    backbones: dict[str, BackboneConfig] = Field(
        default={
            "ConvNeXt-T": BackboneConfig(model="convnext_tiny.fb_in22k", size=224),
            "Swin-T": BackboneConfig(
                model="swin_tiny_patch4_window7_224.ms_in22k_ft_in1k", size=256
            ),
        },
        min_length=1,
        json_schema_extra=NAME_KEYS,
        description="The networks to train, by a name of your choice.",
    )
    training: TrainingConfig = Field(
        default_factory=TrainingConfig, description="The training hyperparameters."
    )
    published: dict[TextKey, AccuracyByBackbone] = Field(
        default={},
        description="Accuracies from 0 to 1 to print beside this run's, by label, backbone and "
        "level, as `{grade: {Swin-T: {Venous: 0.84}}}`.",
    )

    @property
    def is_by_phase(self) -> bool:
        """Whether the factor is the angiographic phase, as opposed to a sheet column."""
        return self.factor == PHASE_FACTOR

    @field_serializer("levels")
    def _redact_levels(self, levels: dict[str, str], info: SerializationInfo) -> dict[str, str]:
        """Redact the keys, which are cells of the sheet."""
        if not is_redacting(info):
            return levels
        return {f"{PRIVATE} {index}": name for index, name in enumerate(levels.values(), 1)}

    @classmethod
    def get_example_settings(cls, camera_column: str | None) -> JsonObject:
        return {"factor": camera_column or PHASE_FACTOR}

    def list_sheet_columns(self) -> dict[str, Column]:
        columns = super().list_sheet_columns()
        return columns if self.is_by_phase else columns | {"factor": self.factor}

    def list_feature_tables(self) -> list[str]:
        return self.features

    def requires_timestamps(self) -> bool:
        return self.is_by_phase

    def get_phases(self) -> PhasesConfig | None:
        return self.phases if self.is_by_phase else None

    def get_arms(self) -> dict[str, ArmConfig]:
        return {
            name: ArmConfig(backbone=backbone, training=self.training)
            for name, backbone in self.backbones.items()
        }

    def count_training_passes(self, test_fractions: list[float]) -> float:
        # Together, the models of single levels train on every image once.
        return super().count_training_passes(test_fractions) * (2 if self.train_on == "both" else 1)

    def list_environments(self) -> list[str]:
        return ["r"]

    def list_prediction_files(self) -> list[str]:
        return ["work/baseline.parquet"] if self.features else []

    def list_stage_inputs(self, stage: Stage) -> StudyFiles:
        if stage == "analysis":
            return {"mixed": [f"work/mixed/{task}" for task in self.labels]}
        files: StudyFiles = {"saliency": [f"saliency/{arm}" for arm in self.backbones]}
        files["subgroups"] = "subgroups.parquet"
        if self.is_by_phase:
            files["calibration"] = "calibration"
        if stage == "figures":
            files["history"] = "work/history.parquet"
        elif self.test_cohort:
            files["external"] = "external"
        return files

    def get_rule_costs(self) -> dict[str, RuleCost]:
        return {
            "fit_mixed_models": RuleCost(496, 24),
            "train_baseline": RuleCost(204, 3),
            "map_saliency": RuleCost(891, 17, runs_network=True),
        }

    def find_problems(self) -> Iterator[str]:
        yield from super().find_problems()
        for label in self.balance:
            if label not in self.labels:
                suggestion = format_suggestion(label, self.labels)
                yield f"balance: '{label}' is not in the study's `label`. {suggestion}"
        if self.train_on != "all" and self.training.seeds < MIN_SEED_COUNT:
            yield (
                f"training.seeds: use at least {MIN_SEED_COUNT} with `train_on: {self.train_on}`, "
                "or the variance between training seeds would pass for a difference between levels."
            )
        if self.levels and self.is_by_phase:
            yield "levels: name the sheet column that holds them in `factor`."
