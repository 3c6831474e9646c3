"""The default settings of public data sets as downloaded, and of the phantom.

To add a data set, list it here and in `LayoutName`. This module imports no scientific library.
"""

from dataclasses import dataclass, field

from fundusflow.config.cohort import LayoutName, PhantomConfig, SourceConfig
from fundusflow.config.labels import Column, ColumnsConfig, Condition, EyeColumns, LabelConfig


@dataclass(frozen=True)
class LayoutSheet:
    """One sheet of a download. Its patterns are case-insensitive regular expressions."""

    name_pattern: str = ""  # matches the sheet's file name
    split: str = ""  # the official split of its rows
    image_pattern: str = ""  # found in its images' paths, if other directories reuse their names


@dataclass(frozen=True)
class Layout:
    """The sheets of a download, and how to interpret them."""

    sheets: list[LayoutSheet]
    defaults: SourceConfig  # a cohort's own settings override those in its `model_fields_set`
    header_aliases: dict[str, str] = field(default_factory=dict)  # headers in redistributed copies
    pair_sheet_pattern: str = ""  # matches a sheet with each patient's `left` and `right` image


def _build_icdr_labels(column: Column) -> dict[str, LabelConfig]:
    return {"grade": LabelConfig(column=column, scale="icdr", starts_at=0)}


LAYOUTS: dict[LayoutName, Layout] = {
    "idrid": Layout(
        [
            LayoutSheet(r".*training.*labels\.csv", "train", r"training[^/]*set/"),
            LayoutSheet(r".*testing.*labels\.csv", "test", r"testing[^/]*set/"),
        ],
        SourceConfig(
            columns=ColumnsConfig(image="Image name"),
            labels=_build_icdr_labels("Retinopathy grade"),
        ),
    ),
    "deepdrid": Layout(
        [
            LayoutSheet(r"(regular-fundus-training|train)\.csv", "train", r"^(?!.*ultra-wide)"),
            LayoutSheet(
                r"(regular-fundus-validation|val\w*)\.csv", "validation", r"^(?!.*ultra-wide)"
            ),
        ],
        SourceConfig(
            columns=ColumnsConfig(image="image_id", patient="patient_id"),
            pattern="*_{eye}{orientation}",
            labels=_build_icdr_labels(
                EyeColumns(right="right_eye_DR_Level", left="left_eye_DR_Level")
            ),
        ),
    ),
    "messidor2": Layout(
        [LayoutSheet(r".*(messidor|grades).*\.csv")],
        SourceConfig(
            columns=ColumnsConfig(image="image_id"),
            labels=_build_icdr_labels("adjudicated_dr_grade"),
            exclude={"ungradable": Condition(column="adjudicated_gradable", equals=0)},
        ),
        header_aliases={"id_code": "image_id", "diagnosis": "adjudicated_dr_grade"},
        pair_sheet_pattern=r".*(messidor|pair).*\.csv",
    ),
    "aptos2019": Layout(
        [LayoutSheet(r"(train|aptos2019)\.csv")],
        SourceConfig(
            columns=ColumnsConfig(image="id_code"), labels=_build_icdr_labels("diagnosis")
        ),
    ),
    "eyepacs": Layout(
        [
            LayoutSheet(r"(trainLabels|eyepacs)\.csv", "train"),
            LayoutSheet(r"retinopathy_solution\.csv", "test"),
        ],
        SourceConfig(
            columns=ColumnsConfig(image="image"),
            pattern="{patient}_{eye}",
            labels=_build_icdr_labels("level"),
        ),
    ),
    "jichi": Layout(
        [LayoutSheet(r"list\.csv")],
        SourceConfig(
            columns=ColumnsConfig(image="Image"),
            pattern="{patient}_*_{eye}",
            # The data set has no dates, and an eye's photographs may be years apart.
            labels={
                name: LabelConfig(column=column, scale="davis", per_exam=False)
                for name, column in (
                    ("grade", "Davis_grading_of_concatenated_figures"),
                    ("grade_single_field", "Davis_grading_of_one_figure"),
                )
            },
        ),
    ),
    "aptos2023": Layout(
        [
            LayoutSheet(
                r"train\.csv", image_pattern=r"^(?!.*(^|/)(val|validation|test)/[^/]+/[^/]+$)"
            )
        ],
        SourceConfig(
            columns=ColumnsConfig(folder="Folder"),
            pattern="{patient}_{eye}/*",
            labels={"HyperF_Type": LabelConfig(column="HyperF_Type", scale="hyperfluorescence")},
        ),
    ),
}


def get_phantom_defaults(phantom: PhantomConfig) -> SourceConfig:
    """Return the `columns` and `labels` that describe the sheet of `phantom`."""
    columns = {"image": "File", "patient": "Patient", "eye": "Eye", "age": "Age", "sex": "Sex"}
    labels = _build_icdr_labels("DR grade")
    match phantom.modality:
        case "angiography":
            columns |= {"orientation": "Field"}
        case "colour":
            columns |= {"orientation": "Field", "visit": "Visit"}
        case "four_fields":
            columns |= {"orientation": "Field"}
            labels = {
                "grade": LabelConfig(column="Davis grade", scale="davis"),
                "grade_single_field": LabelConfig(
                    column="Davis grade of field", scale="davis", per_exam=False
                ),
                "prognosis": LabelConfig(column="Prognosis", scale="prognosis", starts_at=0),
            }
        case "hyperfluorescence":
            labels = {
                "hyperfluorescence": LabelConfig(
                    column="Hyperfluorescence", scale="hyperfluorescence"
                ),
                "fovea": LabelConfig(column="Fovea involved", scale=["no", "yes"]),
            }
    return SourceConfig(columns=ColumnsConfig(**columns), labels=labels)
