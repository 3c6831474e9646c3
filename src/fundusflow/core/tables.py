"""The tables that stages pass to each other: their schemas, and their Parquet and CSV files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fundusflow.core.files import write_atomically

TEXT, INTEGER, NUMBER, BOOLEAN = pa.string(), pa.int64(), pa.float64(), pa.bool_()
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

Columns = Mapping[str, pa.DataType]


@dataclass(frozen=True)
class TableSchema:
    """Every column that a table may have, with its type.

    `prefixes` declares families of columns whose names come from the config, such as `label.`.
    """

    required: Columns
    optional: Columns = field(default_factory=dict)
    prefixes: Columns = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The required columns, in order."""
        return list(self.required)

    def extend(
        self,
        required: Columns | None = None,
        optional: Columns | None = None,
        prefixes: Columns | None = None,
    ) -> TableSchema:
        """Return this schema with further columns."""
        return TableSchema(
            {**self.required, **(required or {})},
            {**self.optional, **(optional or {})},
            {**self.prefixes, **(prefixes or {})},
        )

    def resolve_columns(self, columns: Iterable[str]) -> pa.Schema:
        """Return the Arrow schema of a table with `columns`: the required ones, then the others."""
        extra_columns = [name for name in columns if name not in self.required]
        return pa.schema([*self.required.items(), *((n, self._get_type(n)) for n in extra_columns)])

    def _get_type(self, column: str) -> pa.DataType:
        if column in self.optional:
            return self.optional[column]
        for prefix, data_type in self.prefixes.items():
            if column.startswith(prefix):
                return data_type
        raise ValueError(f"The table's schema does not declare the column '{column}'.")


# Private. One row per image file.
IMAGES = TableSchema(
    {
        "image": TEXT,  # path relative to the cohort's directory
        "image_id": TEXT,  # hash of the file's content
        "patient": TEXT,  # serial number; `eye` and `exam` extend it
        "eye": TEXT,
        "exam": TEXT,
        "side": TEXT,  # R, L or empty
        "patient_id": TEXT,  # as in the sheet
        "visit": TEXT,  # as in the sheet
        "group": TEXT,  # the unit of splitting: patients joined by duplicate images
        "given_split": TEXT,  # train, validation, test or empty
        "width": INTEGER,
        "height": INTEGER,
        "camera": TEXT,  # from the sheet, or else from the file's tags
        "field": TEXT,  # the retina's geometry, as JSON
        "excluded": TEXT,  # the reason; empty for an included image
    },
    optional={"orientation": TEXT, "age": NUMBER, "sex": TEXT},
    prefixes={"label.": INTEGER, "sheet.": TEXT},  # a class index, and a cell of the sheet
)
# Private. One row per audit finding.
AUDIT = TableSchema(dict.fromkeys(("image", "problem", "other_image", "action", "detail"), TEXT))
# Private. One row per frame. `excluded` is the reason why the frame has no usable time, or empty.
TIMESTAMPS = TableSchema(
    {
        "image": TEXT,
        "image_id": TEXT,
        "seconds": NUMBER,
        "source": TEXT,
        "status": TEXT,
        "excluded": TEXT,
    }
)
# One row per image. Every other column is a feature.
FEATURES = TableSchema({"image_id": TEXT}, prefixes={"": NUMBER})
# One row per image of a study, with opaque IDs. A study kind extends it with its own columns.
UNITS = TableSchema(
    dict.fromkeys(("image_id", "patient", "eye", "exam", "side", "group", "given_split"), TEXT),
    optional={"orientation": TEXT, "seconds": NUMBER},
    prefixes={"label.": INTEGER},
)
# One row per exclusion: the counts that remain after it, and the images that it removed.
FLOW = TableSchema(
    {"step": TEXT, "patients": INTEGER, "eyes": INTEGER, "images": INTEGER, "removed": INTEGER}
)
# One row per image and fold. `split` is train, validation or test.
SPLITS = TableSchema({"image_id": TEXT, "patient": TEXT, "fold": INTEGER, "split": TEXT})
# One row per image and fold, since calibrated boundaries differ by fold. In a gap, `phase` is "".
PHASES = TableSchema({"image_id": TEXT, "fold": INTEGER, "seconds": NUMBER, "phase": TEXT})
# One row per image and model. A model is trained for each `task`, `trained_on` and `fold`.
ASSIGNMENTS = TableSchema(
    {
        "task": TEXT,
        "trained_on": TEXT,  # ALL_LEVELS, or one level
        "fold": INTEGER,
        "image_id": TEXT,
        "patient": TEXT,
        "split": TEXT,
        "truth": INTEGER,
    },
    optional={
        "level": TEXT,  # where a study trains or tests by the level of a factor
        "exam": TEXT,  # these three where models classify whole exams
        "seconds": NUMBER,
        "phase": TEXT,
    },
)
ALL_LEVELS = "all"
REFIT_FOLD = -1  # the model for deployment, trained on all patients but a validation fraction
# One row per model and scored image or exam.
PREDICTIONS = TableSchema(
    {
        "cohort": TEXT,
        "unit": TEXT,  # image or exam
        "unit_id": TEXT,
        "patient": TEXT,
        "task": TEXT,
        "arm": TEXT,
        "trained_on": TEXT,
        "fold": INTEGER,
        "seed": INTEGER,
        "split": TEXT,  # validation, test or external
        "truth": INTEGER,
        "logits": pa.list_(NUMBER),
    },
    optional={
        "predicted": INTEGER,  # the class index by the model's own decision rule
        "centre": NUMBER,  # these two parametrise the `stretched` decision rule
        "stretch": NUMBER,
    },
)


def write_table(
    frame: pd.DataFrame, path: Path, schema: TableSchema, *, synthetic: bool = False
) -> None:
    """Write `frame` as Parquet. A missing or undeclared column is an error."""
    arrow_schema = schema.resolve_columns(frame.columns)
    _write_parquet(pa.Table.from_pandas(frame, arrow_schema, preserve_index=False), path, synthetic)


def write_result_tables(
    tables: Mapping[str, pd.DataFrame], directory: Path, *, synthetic: bool
) -> None:
    """Write an analysis's tidy results to `directory`, one Parquet file per name.

    Only rendering reads them, and their columns follow from the analysis, so they have no schema.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in tables.items():
        table = pa.Table.from_pandas(frame, preserve_index=False)
        _write_parquet(table, directory / f"{name}.parquet", synthetic)


def _write_parquet(table: pa.Table, path: Path, synthetic: bool) -> None:
    if synthetic:
        table = table.replace_schema_metadata({**table.schema.metadata, b"synthetic": b"true"})
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path)


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    """Read a Parquet file, or only its `columns`."""
    return pq.ParquetFile(path).read(columns).to_pandas()


def read_tables(paths: Iterable[Path], columns: list[str] | None = None) -> pd.DataFrame:
    """Read Parquet files and concatenate their rows."""
    frames = [read_table(path, columns) for path in paths]
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def read_table_directory(directory: Path) -> dict[str, pd.DataFrame]:
    """Read each Parquet file in `directory`, keyed by its stem."""
    return {path.stem: read_table(path) for path in sorted(directory.glob("*.parquet"))}


def select_included_images(images: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `images` that have no exclusion reason."""
    return images[images["excluded"] == ""].reset_index(drop=True)


def select_images_by_id(images: pd.DataFrame, image_ids: Iterable[str]) -> pd.DataFrame:
    """Return the included rows of `images` with these IDs, in the order of `image_ids`."""
    return select_included_images(images).set_index("image_id").loc[list(image_ids)].reset_index()


def write_csv(frame: pd.DataFrame, path: Path, *, synthetic: bool = False) -> None:
    """Write `frame` as CSV. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    escaped_frame = frame.rename(columns=_escape_formula)
    for column in escaped_frame.select_dtypes(exclude=["number", "bool"]):
        escaped_frame[column] = escaped_frame[column].map(_escape_formula)
    if synthetic:
        escaped_frame = escaped_frame.assign(synthetic=True)
    with write_atomically(path) as temporary_path:
        escaped_frame.to_csv(temporary_path, index=False, lineterminator="\n")


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value
