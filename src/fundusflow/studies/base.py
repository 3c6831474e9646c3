"""The interface between the shared steps and a study kind.

The package `fundusflow.studies.<kind>` provides these functions, where `config` is the kind's
config class, restricted to the keys in its `stage_keys`:

    sample.select_sample(cohort, config, context) -> StudySample
    sample.plan_study(inputs, config, context) -> StudyPlan
    analysis.analyse_study(inputs, config, context) -> StudyResults
    tables.build_tables(inputs, config) -> list[Table]
    text.build_text(inputs, config) -> ReportText
    figures.build_figures(inputs, config) -> list[Plot]

Any further rules of the kind are in `rules.smk` in that package.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.config.labels import DateOrder
from fundusflow.core.errors import UserError
from fundusflow.core.records import Record, read_record
from fundusflow.core.tables import (
    ALL_LEVELS,
    ASSIGNMENTS,
    REFIT_FOLD,
    UNITS,
    TableSchema,
    read_table,
    read_table_directory,
)

# Inputs that are directories of tables, each of which is loaded under its file's stem.
TABLE_DIRECTORIES = ("sample", "data")
DESIGN_FILE = "design.json"

ResultTables = dict[str, pd.DataFrame]


class StudyDesign(Record):
    """What a study resolved from its config and its sample. Each kind adds its own fields.

    It is stored with the results, so that generated text describes what ran.
    """


@dataclass(frozen=True)
class StudyContext:
    """The settings of a study that are not in its own section of the config."""

    name: str
    seed: int


@dataclass(frozen=True)
class CohortData:
    """A cohort's private tables, from which a study selects its sample."""

    images: pd.DataFrame  # IMAGES, including the excluded rows
    metadata: CohortMetadata
    date_order: DateOrder | None = None
    timestamps: pd.DataFrame | None = None  # TIMESTAMPS, if the study requires them
    feature_tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # FEATURES, by name
    user_files: dict[str, Path] = field(default_factory=dict)  # from `list_user_files`


@dataclass(frozen=True)
class StudySample:
    """A study's images under opaque IDs, and the split of its patients."""

    units: pd.DataFrame
    splits: pd.DataFrame  # SPLITS
    flow: pd.DataFrame  # FLOW
    unit_schema: TableSchema = UNITS
    # Further tables of the kind, which its later stages find in `StudyInputs.tables`.
    extra_tables: dict[str, tuple[pd.DataFrame, TableSchema]] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyPlan:
    """The models to train, decided once phases are known."""

    design: StudyDesign
    flow: pd.DataFrame  # FLOW: the sample's, then any exclusions of this stage
    assignments: pd.DataFrame | None = None  # ASSIGNMENTS; None if the study trains no network


@dataclass
class StudyResults:
    """Tidy result tables by name, with the design that rendering needs to describe them."""

    design: StudyDesign | None = None
    _parts: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))

    def add_tables(self, tables: Mapping[str, pd.DataFrame], **keys: object) -> None:
        """Append each non-empty table to the one of its name, with `keys` as leading columns."""
        for name, table in tables.items():
            if len(table):
                self._parts[name].append(table.assign(**keys)[[*keys, *table]])

    def set_table(self, name: str, table: pd.DataFrame) -> None:
        """Store `table` under `name`, even if it is empty."""
        self._parts[name] = [table]

    def get_tables(self) -> ResultTables:
        """Return each table, with its appended parts concatenated."""
        return {name: pd.concat(parts) for name, parts in self._parts.items()}


@dataclass(frozen=True)
class StudyInputs:
    """The named inputs of a study's job. Parquet tables are loaded; the rest are paths."""

    tables: ResultTables
    paths: dict[str, list[Path]] = field(default_factory=dict)

    def get_path(self, name: str) -> Path:
        """Return the path of the single input `name`."""
        [path] = self.paths[name]
        return path

    def find_path(self, name: str) -> Path | None:
        """Return the path of the single input `name`, or None if the job lacks it."""
        return self.get_path(name) if self.paths.get(name) else None

    def read_cohort_metadata(self) -> CohortMetadata:
        """Read the cohort's metadata, which planning and analysis have."""
        return read_record(CohortMetadata, self.get_path("metadata"))

    def read_design[Design: StudyDesign](self, design_type: type[Design]) -> Design:
        """Read the design: the plan's during analysis, and the results' during rendering."""
        return read_record(
            design_type, self.find_path("design") or self.get_path("data") / DESIGN_FILE
        )


def load_study_inputs(
    single_paths: Mapping[str, Path], path_lists: Mapping[str, list[Path]]
) -> StudyInputs:
    """Load a job's `input` and `inputs`."""
    tables: ResultTables = {}
    for name, path in single_paths.items():
        if name in TABLE_DIRECTORIES:
            tables |= read_table_directory(path)
        elif path.suffix == ".parquet":
            tables[name] = read_table(path)
    return StudyInputs(
        tables, {name: [path] for name, path in single_paths.items()} | {**path_lists}
    )


def build_assignments(rows: pd.DataFrame, task: str, trained_on: str = ALL_LEVELS) -> pd.DataFrame:
    """Return the ASSIGNMENTS rows of one task's models, and check that each can be trained.

    `rows` has one row per image and fold, with the SPLITS columns, `label.<task>` and any optional
    ASSIGNMENTS columns. Images without that label are dropped. Raises UserError if a fold has under
    two classes to train on.
    """
    assignments = rows.assign(task=task, trained_on=trained_on, truth=rows[f"label.{task}"])
    assignments = assignments.dropna(subset="truth").astype({"truth": int})
    training_rows = assignments[assignments["split"] == "train"]
    class_counts = training_rows.groupby("fold")["truth"].nunique()
    for fold in rows["fold"].unique():
        if class_counts.get(fold, 0) < 2:
            level = "" if trained_on == ALL_LEVELS else f" of level '{trained_on}'"
            model = "the refitted model" if fold == REFIT_FOLD else f"fold {fold}"
            raise UserError(
                f"the training images{level} of {model} have fewer than two classes of '{task}'. "
                "Use fewer `splits.folds`, merge rare classes or levels, or omit the label."
            )
    optional_columns = [name for name in ASSIGNMENTS.optional if name in assignments]
    return assignments[[*ASSIGNMENTS.names, *optional_columns]]
