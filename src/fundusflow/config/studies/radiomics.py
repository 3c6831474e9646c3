"""The settings of a radiomics study."""

from typing import Annotated, Literal

from pydantic import Field, SerializationInfo, WithJsonSchema, field_serializer

from fundusflow.config.base import (
    PRIVATE,
    UNIQUE_ITEMS,
    ClassName,
    ConfigSection,
    TextKey,
    is_redacting,
)
from fundusflow.config.labels import ClassGroups
from fundusflow.config.studies.base import BaseStudyConfig, RuleCost, Stage, StudyFiles

DEFAULT_CASE_GROUP = "NPDR"
LASSO_SECONDS_PER_IMAGE = 0.012  # in one repeat

PublishedTable = Literal[
    "two_groups", "stages", "follow_up", "lasso", "trends_without_pdr", "trends", "multinomial"
]
# A count stays an integer, so that the CSV file has it as it was given.
PublishedValue = Annotated[int | float, WithJsonSchema({"type": "number", "minimum": 0})]
PublishedRows = Annotated[dict[TextKey, PublishedValue], Field(min_length=1)]
VisitName = str | int | float


class FollowUpConfig(ConfigSection):
    """The eyes and visits of the longitudinal comparison."""

    visits: list[VisitName] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="The visits to use, earliest first. Dates and numbered visits need no list.",
    )
    stages: list[ClassName] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="Follow only the eyes that start in these classes.",
    )
    same_stage: bool = Field(
        default=False, description="Follow only the eyes whose grade is the same at both visits."
    )

    @field_serializer("visits")
    def _redact_visits(self, visits: list[VisitName], info: SerializationInfo) -> list[VisitName]:
        return [PRIVATE] if visits and is_redacting(info) else visits


class RadiomicsConfig(BaseStudyConfig):
    """Tests and classifiers on radiomic features. It trains no network."""

    question = (
        "Which texture features differ between stages and visits, and how well do they classify?"
    )
    default_class_names = (DEFAULT_CASE_GROUP,)
    example_name = "texture"
    stage_keys = {
        "sample": ("include", "exclude", "compare", "follow_up", "folds", "inner_folds"),
        "analysis": ("resamples",),
        "tables": ("repeats", "folds", "inner_folds", "permutations", "resamples", "published"),
        "figures": (),
    }

    kind: Literal["radiomics"]
    label: str = Field(description="The name of the cohort's label that gives the stage.")
    features: list[str] = Field(
        default=["texture"],
        min_length=1,
        json_schema_extra=UNIQUE_ITEMS,
        description="The cohort's feature tables to analyse, side by side.",
    )
    compare: ClassGroups | None = Field(
        default=None,
        min_length=2,
        max_length=2,
        description="The two groups for the rank-sum tests and the LASSO, controls first, each "
        "with a list of its classes. By default, the lowest class against the others below PDR.",
    )
    repeats: int = Field(
        default=50, ge=1, le=1000, description="Repeats of the LASSO's nested cross-validation."
    )
    folds: int = Field(
        default=5,
        ge=2,
        description="Outer folds of the LASSO, and the folds of the multinomial regression.",
    )
    inner_folds: int = Field(
        default=5, ge=3, description="Folds that choose the LASSO's penalty and threshold."
    )
    lambda_min_ratio: float = Field(
        default=0.01,
        gt=0,
        lt=1,
        description="The smallest penalty to try, as a fraction of the one that selects nothing. "
        "Lower is slower.",
    )
    permutations: int = Field(
        default=999,
        ge=99,
        le=99_999,
        description="Permutations of the labels, against which the multinomial regression is "
        "tested.",
    )
    follow_up: FollowUpConfig = Field(
        default_factory=FollowUpConfig,
        description="Which eyes and visits to compare over time. By default, every eye's first "
        "and last visit.",
    )
    examples: bool = Field(
        default=True,
        description="Show a typical photograph of each stage, and one eye at both visits. With "
        "false, no retina appears in the study's results.",
    )
    published: dict[PublishedTable, PublishedRows] = Field(
        default={},
        description="A paper's values to print beside this run's, by table and then row, as "
        "`{lasso: {AUC: 0.742}, trends: {FOS: 0.024}}`. `two_groups`, `stages` and `follow_up` "
        "take counts of features.",
    )

    def list_class_names(self) -> list[str]:
        return list(self.compare or ())

    def list_feature_tables(self) -> list[str]:
        return self.features

    def requires_features(self) -> bool:
        return True

    def list_environments(self) -> list[str]:
        return ["r"]

    def list_prediction_files(self) -> list[str]:
        return ["work/classifiers/predictions.parquet"]

    def list_stage_inputs(self, stage: Stage) -> StudyFiles:
        if stage == "analysis":
            names = ("lasso_fits", "multinomial_scores", "null_accuracies")
            return {name: f"work/classifiers/{name}.parquet" for name in names}
        files: StudyFiles = {"subgroups": "subgroups.parquet"} if self.subgroups else {}
        if stage == "figures" and self.examples:
            files["examples"] = "examples"
        return files

    def list_deliverables(self) -> list[str]:
        return ["data", "examples"] if self.examples else ["data"]

    def get_rule_costs(self) -> dict[str, RuleCost]:
        lasso_seconds = self.repeats * LASSO_SECONDS_PER_IMAGE
        return {
            "fit_lasso": RuleCost(366, 13, forks=True, seconds_per_image=lasso_seconds),
            "fit_multinomial": RuleCost(210, 3),
            "gather_classifiers": RuleCost(210, 2),
            "select_examples": RuleCost(182, 2),
        }
