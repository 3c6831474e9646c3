"""How a cohort's sheet is interpreted: its columns, labels and eligibility conditions."""

from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_serializer,
)

from fundusflow.config.base import (
    PRIVATE,
    TEXT_KEYS,
    UNIQUE_ITEMS,
    CellValue,
    ClassName,
    ConfigSection,
    TextKey,
    is_redacting,
)
from fundusflow.core.records import Record

MIN_IDENTIFYING_BOUND = 10_000  # a larger bound may be a record number, or a date as a number

DateOrder = Literal["dmy", "mdy", "ymd"]


class EyeColumns(ConfigSection):
    """A pair of sheet columns, one per eye."""

    right: str = Field(description="The right eye's column.")
    left: str = Field(description="The left eye's column.")


Column = str | EyeColumns
ClassGroups = dict[TextKey, Annotated[list[ClassName], Field(min_length=1)]]
CellValues = CellValue | Annotated[list[CellValue], Field(min_length=1)]
Bound = int | float | str


class ColumnsConfig(ConfigSection):
    """The sheet column that has each role."""

    image: Column | None = Field(
        default=None,
        description="The image's path or file name, or `{right: ..., left: ...}` for one column "
        "per eye.",
    )
    folder: str | None = Field(
        default=None, description="The directory whose images the row describes."
    )
    patient: str | None = Field(default=None, description="The patient's ID.")
    eye: str | None = Field(default=None, description="OD/OS, R/L or right/left.")
    visit: str | None = Field(default=None, description="The visit's date or name.")
    orientation: str | None = Field(
        default=None, description="The photographic field or direction of gaze."
    )
    age: str | None = Field(default=None, description="The age in years.")
    sex: str | None = Field(default=None, description="The sex.")
    camera: str | None = Field(default=None, description="The camera.")
    split: str | None = Field(
        default=None,
        description="Your own split: train, validation or test. It is refused if a patient "
        "crosses it.",
    )

    def get_assigned_roles(self) -> dict[str, Column]:
        """Return the column of each role that is set."""
        return {role: column for role, column in vars(self).items() if column is not None}


class LabelConfig(ConfigSection):
    """A label that is read from the sheet, or derived from another label."""

    column: Column | None = Field(
        default=None,
        description="The sheet column with the grade, or `{right: ..., left: ...}` for one column "
        "per eye. With `graders`, it is the adjudicated grade.",
    )
    scale: (
        str | Annotated[list[ClassName], Field(min_length=2, json_schema_extra=UNIQUE_ITEMS)] | None
    ) = Field(
        default=None,
        description="`icdr`, `chinese`, `davis`, `prognosis`, `hyperfluorescence`, or a list of "
        "your own classes from lowest to highest.",
    )
    starts_at: Literal[0, 1] | None = Field(
        default=None,
        description="The number that means the lowest class. It is needed only where the sheet "
        "does not show it.",
    )
    codes: list[CellValue] | None = Field(
        default=None,
        json_schema_extra=UNIQUE_ITEMS,
        description="How the sheet writes each class, in the scale's order, if not by name or by "
        "consecutive numbers.",
    )
    ungradable: list[str | int | float] | None = Field(
        default=None, description="Further values that mean ungradable, such as `[9]`."
    )
    graders: list[Column] | None = Field(
        default=None,
        min_length=2,
        json_schema_extra=UNIQUE_ITEMS,
        description="The columns of several graders. Their agreement is reported.",
    )
    disagreement: Literal["majority", "drop"] | None = Field(
        default=None,
        description="Where graders differ and nobody adjudicated, take the `majority` (the "
        "default) or `drop` the grade.",
    )
    per_exam: bool | None = Field(
        default=None,
        description="Set it to false if the label describes the single image, so that an exam's "
        "images may differ.",
    )
    source_label: str | None = Field(
        default=None,
        validation_alias="from",
        serialization_alias="from",
        description="The label that this one is derived from, by `task` or `groups`.",
    )
    task: Literal["npdr_vs_pdr", "any_dr", "referable_dr"] | None = Field(
        default=None, description="The derived task."
    )
    groups: ClassGroups | None = Field(
        default=None,
        min_length=2,
        description="Your own derived classes, each with a list of the classes it joins. Classes "
        "in no group get no label.",
    )


class Label(Record):
    """A label resolved against the sheet: its classes in order, and the sheet's code for each."""

    classes: list[str]
    codes: list[str]
    scale: str = "own"
    per_exam: bool = True
    ordinal: bool = True

    @property
    def is_severity_scale(self) -> bool:
        """Whether each class is worse than the previous. Prognosis classes are only numbered."""
        return self.ordinal and self.scale != "prognosis"


class Condition(ConfigSection):
    """Tests on one sheet column or on the visit. Every test that is set must hold."""

    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    column: Column | None = Field(
        default=None,
        description="The sheet column to test, or `{right: ..., left: ...}`. Every test given "
        "must hold.",
    )
    equals: CellValues | None = Field(
        default=None,
        validation_alias="is",
        serialization_alias="is",
        description="The cell is this value, or one of this list.",
    )
    is_not: CellValues | None = Field(
        default=None, description="The cell is filled with another value."
    )
    contains: CellValues | None = Field(
        default=None, description="The cell holds this text, or one of this list."
    )
    at_least: Bound | None = Field(
        default=None, description='A number, or a date in quotes such as "2024-03-31".'
    )
    at_most: Bound | None = Field(default=None, description="A number or a date in quotes.")
    above: Bound | None = Field(default=None, description="A number or a date in quotes.")
    below: Bound | None = Field(default=None, description="A number or a date in quotes.")
    empty: bool | None = Field(default=None, description="Whether the cell is empty.")
    visit: Literal["first", "last"] | None = Field(
        default=None,
        description="The image is of its patient's first or last visit. It needs no `column`.",
    )

    @field_serializer("equals", "is_not", "contains", mode="wrap")
    def _redact_values(
        self, values: object, serialize: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        return PRIVATE if is_redacting(info) else serialize(values)

    @field_serializer("at_least", "at_most", "above", "below")
    def _redact_bound(self, bound: Bound | None, info: SerializationInfo) -> Bound | None:
        if bound is None or not is_redacting(info):
            return bound
        return PRIVATE if isinstance(bound, str) or bound >= MIN_IDENTIFYING_BOUND else bound


IncludeConditions = Annotated[
    dict[str, Condition],
    Field(
        json_schema_extra=TEXT_KEYS,
        description="Conditions that an image must meet. The flow diagram counts the others as "
        '"not <name>".',
    ),
]
ExcludeConditions = Annotated[
    dict[str, Condition],
    Field(
        json_schema_extra=TEXT_KEYS,
        description="Conditions that exclude an image. The flow diagram counts each under its "
        "name.",
    ),
]


class Eligibility(Record):
    """The conditions of a cohort or study, with the order in which the sheet writes dates."""

    include: dict[str, Condition] = {}
    exclude: dict[str, Condition] = {}
    date_order: DateOrder | None = None

    def list_sheet_columns(self) -> dict[str, Column]:
        """Return each tested column, keyed by the setting that names it."""
        return {
            f"{section}.{name}.column": condition.column
            for section, conditions in (("include", self.include), ("exclude", self.exclude))
            for name, condition in conditions.items()
            if condition.column is not None
        }
