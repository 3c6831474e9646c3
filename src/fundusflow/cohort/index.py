"""Build a cohort's index: one row per image, with its roles, labels and exclusion reason."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.cohort.cells import normalize_text
from fundusflow.cohort.eligibility import apply_conditions
from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.grading import JoinedSheet, grade_images
from fundusflow.cohort.joins import KEY_ROLES, PATH_ROLES, join_sheet
from fundusflow.cohort.listing import (
    E2E_EXPORT_MESSAGE,
    list_e2e_files,
    read_image_headers,
    require_images,
)
from fundusflow.cohort.metadata import GraderAgreement, SheetMetadata
from fundusflow.cohort.roles import BOTH_EYES, ROLE_COLUMNS, parse_roles, resolve_similar_ids
from fundusflow.cohort.sheets import ProblemLog, Sheet
from fundusflow.cohort.sources import (
    DICOM_COLUMNS,
    SheetSource,
    find_missing_columns,
    list_configured_columns,
    parse_paths,
    read_sheet_source,
)
from fundusflow.config.cohort import SourceConfig
from fundusflow.config.labels import ColumnsConfig, Label
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file, hash_values
from fundusflow.core.tables import AUDIT, INTEGER, NUMBER, TEXT, TableSchema

# Private. One row per image, with the columns of IMAGES that need no pixels.
INDEX_ROWS = TableSchema(
    {
        "image": TEXT,
        "excluded": TEXT,
        **{column: NUMBER if column == "age" else TEXT for column in ROLE_COLUMNS.values()},
    },
    prefixes={"label.": INTEGER, "sheet.": TEXT},
)


@dataclass
class CohortIndex:
    """What the sheet, the paths and the DICOM headers state about a cohort's images."""

    rows: pd.DataFrame  # INDEX_ROWS
    findings: pd.DataFrame  # AUDIT
    labels: dict[str, Label]
    agreement: dict[str, GraderAgreement]
    sheet_paths: list[Path]

    def build_metadata(self) -> SheetMetadata:
        """Return the cohort-level results, with a hash of the sheets' content."""
        hashes = [hash_file(path) for path in self.sheet_paths]
        return SheetMetadata(
            labels=self.labels,
            agreement=self.agreement,
            warnings=self.findings["detail"][self.findings["action"] == "warning"].tolist(),
            has_patient_ids=bool((self.rows["patient_id"] != "").any()),
            sheet_sha256=hash_values(hashes) if len(hashes) > 1 else next(iter(hashes), None),
        )


def index_cohort(
    config: SourceConfig,
    skipped_directories: Sequence[str | Path] = (),
    *,
    files: list[str] | None = None,
) -> CohortIndex:
    """Index the images under `config.images`, or only the relative paths in `files`.

    Raises one UserError that lists every problem that the user must fix.
    """
    source, problems = read_sheet_source(config), ProblemLog()
    problems.add_errors(find_missing_columns(source, config, list_configured_columns(config)))
    problems.raise_errors()
    if files is None:
        files = _list_cohort_files(config, skipped_directories, problems)
    index = _build_index(config, source, files, problems)
    problems.raise_errors()
    return index


def _list_cohort_files(
    config: SourceConfig, skipped_directories: Sequence[str | Path], problems: ProblemLog
) -> list[str]:
    files = require_images(config.image_directory, skipped_directories)
    for name in list_e2e_files(config.image_directory, skipped_directories):
        problems.add_finding(name, "unsupported format", "ignored", E2E_EXPORT_MESSAGE)
    return files


def _build_index(
    config: SourceConfig, source: SheetSource | None, files: list[str], problems: ProblemLog
) -> CohortIndex:
    """Index `files`. The result is valid only if no error is added to `problems`."""
    headers = read_image_headers(config.image_directory, files)
    path_sheet, file_roles = _read_file_roles(headers, config, problems)
    rows = pd.DataFrame({"image": headers["image"], "excluded": headers["excluded"]})
    rows = rows.join(file_roles)
    sheets = [JoinedSheet(path_sheet, np.arange(len(rows)))]
    if source:
        rows, row_indices = join_sheet(rows, path_sheet, source, config, problems)
        sheets.insert(0, JoinedSheet(source.sheet, row_indices))
    else:
        resolve_similar_ids([(path_sheet, rows)], config.similar_ids, problems)
    rows = _exclude_unidentified(rows, path_sheet, config).rename(columns=ROLE_COLUMNS)
    rows = rows.assign(age=pd.to_numeric(rows["age"]).astype(float)).join(_collect_cells(sheets))
    with problems.capture_errors():
        rows = apply_conditions(rows, config.eligibility)

    def find_sheet(name: str) -> JoinedSheet:
        return next((entry for entry in sheets if entry.sheet.find_header(name)), sheets[-1])

    result = grade_images(rows, find_sheet, config.labels, problems)
    if config.columns.split is not None or path_sheet.find_header("split"):
        _check_split_leakage(result.rows, find_sheet(config.columns.split or "split"), problems)
    findings = pd.DataFrame(problems.findings, columns=AUDIT.names, dtype="str")
    sheet_paths = source.files if source else []
    return CohortIndex(result.rows, findings, result.labels, result.agreement, sheet_paths)


def _read_file_roles(
    headers: dict[str, list[str]], config: SourceConfig, problems: ProblemLog
) -> tuple[Sheet, pd.DataFrame]:
    """Return the columns that paths and DICOM `headers` supply, and the roles parsed from them.

    A value from the path overrides one from the header.
    """
    path_sheet = parse_paths(headers["image"], config.pattern)
    if path_sheet.columns and not any(map(any, path_sheet.columns.values())):
        problems.errors.append(
            f"No file matches the pattern '{config.pattern}'; one is {headers['image'][0]}. "
            "Correct `pattern`."
        )
        problems.raise_errors()
    default_columns = {role: role for role in ROLE_COLUMNS}
    path_columns = default_columns | {
        role: column
        for role, column in config.columns.get_assigned_roles().items()
        if role in ROLE_COLUMNS and isinstance(column, str) and path_sheet.find_header(column)
    }
    path_roles = parse_roles(
        path_sheet, path_columns, range(len(path_sheet)), config.date_order, problems
    )
    tags = {tag: cells for tag, cells in headers.items() if any(cells)}
    header_sheet = Sheet(Path(), tags, path_sheet.row_locations)
    header_roles = parse_roles(header_sheet, default_columns, [], config.date_order, problems)
    configured_keys = set(map(normalize_text, list_configured_columns(config).values()))
    for column, tag in DICOM_COLUMNS.items():
        if tag in tags or normalize_text(column) in configured_keys:
            path_sheet.columns[column] = headers[tag]
    return path_sheet, path_roles.where(path_roles != "", header_roles)


def _exclude_unidentified(
    rows: pd.DataFrame, path_sheet: Sheet, config: SourceConfig
) -> pd.DataFrame:
    """Exclude images without a patient ID if others have one, since they could cross a split."""
    if config.pattern is not None and config.sheet is None and config.layout is None:
        is_unmatched = pd.Series(next(iter(path_sheet.columns.values()))) == ""
        rows = exclude_images(rows, is_unmatched, "name does not fit the pattern")
    rows["eye"] = rows["eye"].replace(BOTH_EYES, "")
    is_included, has_id = rows["excluded"] == "", rows["patient"] != ""
    return exclude_images(rows, ~has_id, "no patient ID") if (is_included & has_id).any() else rows


def _collect_cells(sheets: list[JoinedSheet]) -> pd.DataFrame:
    """Return each image's raw cells as `sheet.<header>`, from the first sheet with that header."""
    columns: dict[str, tuple[str, list[str]]] = {}
    for sheet, row_indices in sheets:
        for header, cells in sheet.select_rows(row_indices.tolist()).columns.items():
            columns.setdefault(normalize_text(header), (f"sheet.{header}", cells))
    return pd.DataFrame(dict(columns.values()))


def _check_split_leakage(
    rows: pd.DataFrame, split_sheet: JoinedSheet, problems: ProblemLog
) -> None:
    """Add an error for each patient whom the cohort's own split puts in several splits."""
    sheet, row_indices = split_sheet
    assignments = rows[
        (rows["excluded"] == "") & (rows["patient_id"] != "") & (rows["given_split"] != "")
    ].drop_duplicates(["patient_id", "given_split"])
    leaking_rows = assignments[assignments.duplicated("patient_id", keep=False)]
    problems.add_errors(
        f"{sheet.format_location(row_indices[patient_rows.index])}: patient '{patient_id}' is in "
        f"{' and '.join(patient_rows['given_split'])}. Put each patient in one split, or remove "
        "`split` to have the data split at the patient level."
        for patient_id, patient_rows in leaking_rows.groupby("patient_id")
    )


def build_partial_index(
    config: SourceConfig, skipped_directories: Sequence[str | Path], problems: ProblemLog
) -> pd.DataFrame:
    """Return the index's rows without the settings whose columns are missing.

    This lets one `check` report the problems that follow the first. Missing columns and an
    unreadable sheet are not added to `problems`, since the check of the inputs reports them.
    """
    with suppress(UserError):
        source = read_sheet_source(config)
        partial_config = _remove_missing_columns(config, source)
        roles = config.columns.get_assigned_roles().keys()
        join_roles = roles & PATH_ROLES or roles & KEY_ROLES
        if source is None or join_roles <= partial_config.columns.get_assigned_roles().keys():
            files = _list_cohort_files(config, skipped_directories, problems)
            return _build_index(partial_config, source, files, problems).rows
        _check_unjoined_sheet(source.sheet, partial_config, problems)
    file_config = SourceConfig(images=config.images, similar_ids="different")
    files = _list_cohort_files(config, skipped_directories, problems)
    return _build_index(file_config, None, files, problems).rows


def _remove_missing_columns(config: SourceConfig, source: SheetSource | None) -> SourceConfig:
    """Return `config` without the roles, labels and conditions that name a missing column."""

    def has_columns(section: str, name: str, value: object) -> bool:
        columns = list_configured_columns(SourceConfig.model_validate({section: {name: value}}))
        return not any(find_missing_columns(source, config, columns))

    def filter_section[Entry](section: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        return {name: value for name, value in entries.items() if has_columns(section, name, value)}

    roles = filter_section("columns", config.columns.get_assigned_roles())
    return config.replace(
        columns=ColumnsConfig.model_validate(roles),
        labels=filter_section("labels", config.labels),
        include=filter_section("include", config.include),
        exclude=filter_section("exclude", config.exclude),
    )


def _check_unjoined_sheet(sheet: Sheet, config: SourceConfig, problems: ProblemLog) -> None:
    """Validate the roles and grades of every row, for a sheet that cannot be joined to files."""
    row_indices = np.arange(len(sheet))
    columns = config.columns.get_assigned_roles()
    roles = parse_roles(sheet, columns, range(len(sheet)), config.date_order, problems)
    resolve_similar_ids([(sheet, roles)], config.similar_ids, problems)
    label_configs = {
        name: label.replace(graders=None)
        for name, label in config.labels.items()
        if isinstance(label.column, str) and sheet.find_header(label.column)
    }
    rows = roles.rename(columns=ROLE_COLUMNS).assign(excluded="")
    grade_images(rows, lambda _: JoinedSheet(sheet, row_indices), label_configs, problems)
