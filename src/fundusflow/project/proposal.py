"""Propose a cohort's settings: recognise a layout, or infer its columns, labels and pattern."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fundusflow.cohort.cells import (
    BILATERAL_SPELLINGS,
    SIDE_SPELLINGS,
    SPLIT_SPELLINGS,
    is_missing,
    normalize_text,
    parse_age,
)
from fundusflow.cohort.layouts import LAYOUTS
from fundusflow.cohort.listing import (
    RASTER_SUFFIXES,
    SUFFIX_PATTERN,
    PathIndex,
    group_by_directory,
    list_files,
    require_images,
)
from fundusflow.cohort.sheets import SHEET_SUFFIXES, Sheet, load_sheet
from fundusflow.cohort.sources import (
    SheetSource,
    find_missing_columns,
    flatten_eye_columns,
    list_configured_columns,
    list_csv_files,
    list_headers,
    parse_paths,
    read_layout,
)
from fundusflow.config.cohort import LayoutName, SourceConfig
from fundusflow.config.labels import Column, ColumnsConfig, EyeColumns
from fundusflow.core.errors import UserError
from fundusflow.project.inference import (
    find_eye_pairs,
    infer_labels,
    infer_pattern,
    normalize_header,
)

# Regular expressions for each role's normalised header, in order of decreasing likelihood.
HEADER_REGEXES = {
    "patient": [
        r"(patient|pat|pt|subject|participant|person) ?(id|no|nr|number|code)|mrn|pid"
        r"|(medical )?(record|hospital|chart) (id|no|number)"
        r"|(患者|病人) ?(编号|id)|(病历|病案|住院|门诊)号",
        r"patient|subject|participant|患者",
        r"(study|case) ?(id|no|number)|case|id|编号",
    ],
    "eye": [r"eye|side|eye side|laterality|眼别", r".*"],
    "visit": [
        r"((visit|exam|examination|study|acquisition|photo|image|imaging) ?)?date"
        r"|date of (visit|exam|examination)|(检查|就诊)?日期",
        r"visit( no| number| name| id)?|time ?point",
    ],
    "orientation": [r"field|view|orientation|gaze"],
    "age": [r"age( .*)?|(patient )age|年龄"],
    "sex": [r"(patient )?(sex|gender)|性别"],
    "camera": [r"(camera|device)( model| type)?|相机|设备"],
    "split": [r".*"],
}
# A column can have one of these roles only if it holds these values.
ROLE_VALUES = {"eye": {*SIDE_SPELLINGS, *BILATERAL_SPELLINGS}, "split": set(SPLIT_SPELLINGS)}
COMMON_HEADERS = ["file", "filename", "image", "patient", "patient id", "mrn", "eye", "grade"]
MAX_CANDIDATE_SHEETS = 5


@dataclass
class Proposal:
    """A cohort's inferred settings, with notes for the user who reviews them."""

    config: SourceConfig  # without the defaults of its `layout`
    file_count: int
    comments: dict[str, str] = field(default_factory=dict)  # by the name of a setting or a label
    warnings: list[str] = field(default_factory=list)  # settings that the user must add
    is_joined: bool = True  # whether the settings join the sheet's rows to the files

    @property
    def first_label_name(self) -> str:
        """The name of the first label, or "grade" if there is none."""
        config = LAYOUTS[self.config.layout].defaults if self.config.layout else self.config
        return next(iter(config.labels), "grade")


def propose_cohort(
    image_directory: Path,
    sheet_path: Path | None,
    *,
    worksheet: str | None = None,
    encoding: str | None = None,
) -> Proposal:
    """Infer the settings of the cohort in `image_directory`.

    Without `sheet_path`, a sheet inside `image_directory` is used if it grades the images.
    """
    images = require_images(image_directory)
    if layout_name := _recognise_layout(image_directory, sheet_path, images):
        # Naming one of a download's sheets would hide the others, and with them the official split.
        if sheet_path and sheet_path.resolve() in _list_layout_files(image_directory, layout_name):
            sheet_path = None
        config = SourceConfig(images=image_directory, sheet=sheet_path, layout=layout_name)
        return Proposal(config, len(images))
    if sheet_path:
        sheet = load_sheet(sheet_path, COMMON_HEADERS, worksheet=worksheet, encoding=encoding)
        proposal = _build_proposal(image_directory, images, sheet)
        proposal.config = proposal.config.replace(worksheet=worksheet, encoding=encoding)
        return proposal
    sheet_names = list_files(image_directory, lambda path: path.lower().endswith(SHEET_SUFFIXES))
    for name in sorted(sheet_names, key=lambda name: name.count("/"))[:MAX_CANDIDATE_SHEETS]:
        with suppress(UserError):
            sheet = load_sheet(image_directory / name, COMMON_HEADERS)
            proposal = _build_proposal(image_directory, images, sheet)
            if proposal.config.labels and proposal.is_joined:
                return proposal
    return _build_proposal(image_directory, images, None)


def _recognise_layout(
    image_directory: Path, sheet_path: Path | None, images: list[str]
) -> LayoutName | None:
    """Return the first layout whose columns are all present and whose pattern matches a file."""
    csv_paths = list_csv_files(image_directory)
    for name, layout in LAYOUTS.items():
        config = layout.defaults.replace(images=image_directory, sheet=sheet_path)
        with suppress(UserError):
            if _has_all_columns(read_layout(layout, config, csv_paths), config, images):
                return name
    return None


def _list_layout_files(image_directory: Path, layout_name: LayoutName) -> list[Path]:
    """Return the resolved paths of the layout's sheets inside `image_directory`."""
    config = SourceConfig(images=image_directory)
    try:
        source = read_layout(LAYOUTS[layout_name], config, list_csv_files(image_directory))
    except UserError:
        return []
    return [path.resolve() for path in source.files]


def _has_all_columns(source: SheetSource, config: SourceConfig, images: list[str]) -> bool:
    if any(find_missing_columns(source, config, list_configured_columns(config))):
        return False
    return all(map(any, parse_paths(images, config.pattern).columns.values()))


def _build_proposal(image_directory: Path, images: list[str], sheet: Sheet | None) -> Proposal:
    """Infer the columns and labels from `sheet`, and a pattern for whatever the sheet lacks."""
    roles = _infer_roles(sheet, images) if sheet else {}
    columns = ColumnsConfig.model_validate(roles)
    has_path_column = bool(columns.image or columns.folder)
    has_eye_column = bool(columns.eye) or isinstance(columns.image, EyeColumns)
    labels = infer_labels(sheet, flatten_eye_columns(roles).values()) if sheet else {}
    is_dicom = not any(image.lower().endswith(RASTER_SUFFIXES) for image in images)
    pattern, comments = "", {}
    if not (has_path_column and labels and columns.patient and has_eye_column):
        patient_ids = set(sheet[columns.patient]) - {""} if sheet and columns.patient else set()
        pattern = infer_pattern(images, patient_ids, detect_grade=not labels)
    if is_dicom:  # DICOM headers are more reliable than paths
        pattern = re.sub(r"\{(patient|eye|visit)\}\*?", "*", pattern)
    if "{" in pattern:
        path_sheet = parse_paths(images, pattern)
        comments["pattern"] = _format_pattern_example(path_sheet, images)
        labels = labels or infer_labels(path_sheet, set(path_sheet.columns) - {"grade"})
    if re.fullmatch(HEADER_REGEXES["patient"][-1], normalize_header(columns.patient or "")):
        comments["patient"] = "Check that this identifies patients, not rows or eyes."
    comments |= {name: label.comment for name, label in labels.items()}
    config = SourceConfig(
        images=image_directory,
        sheet=sheet.path if sheet else None,
        pattern=pattern if "{" in pattern else None,
        columns=columns,
        labels={name: label.config for name, label in labels.items()},
    )
    proposal = Proposal(config, len(images), comments)
    if not labels:
        proposal.warnings.append(
            "No grades were found. Add `labels: {grade: {column: …, scale: icdr}}`."
        )
    files_have_ids = is_dicom or "{patient}" in pattern
    if sheet and not has_path_column and not (columns.patient and files_have_ids):
        proposal.is_joined = False
        proposal.warnings.append(
            "No column names the files. Add `image: …` to `columns`, or a `pattern` such as "
            '"{patient}_{eye}_*".'
        )
    elif not columns.patient and not files_have_ids:
        proposal.warnings.append(
            "No patient IDs were found, so a patient's images may fall on both sides of a split. "
            "Add `patient: …` to `columns`, or {patient} to a `pattern`."
        )
    return proposal


def _format_pattern_example(path_sheet: Sheet, images: list[str]) -> str:
    """Return a sentence with the values that the pattern extracts from the first matching path."""
    first_column = next(iter(path_sheet.columns.values()))
    row_index = next(index for index, cell in enumerate(first_column) if cell)
    values = ", ".join(f"{name} {cells[row_index]}" for name, cells in path_sheet.columns.items())
    return f"Check: {images[row_index]} gives {values}."


def _infer_roles(sheet: Sheet, images: list[str]) -> dict[str, Column]:
    """Return the column of each role that `sheet` appears to have, from a sample of its rows."""
    stride = 1 + len(sheet) // 2000
    samples = {
        header: [cell for cell in cells[::stride] if not is_missing(cell)]
        for header, cells in sheet.columns.items()
    }
    roles: dict[str, str] = {}
    for role, regexes in HEADER_REGEXES.items():
        candidates = (
            header
            for regex in regexes
            for header, cells in samples.items()
            if re.fullmatch(regex, normalize_header(header))
            and header not in roles.values()
            and _has_role_values(role, cells)
        )
        if header := next(candidates, None):
            roles[role] = header
    unassigned_samples = {
        header: cells for header, cells in samples.items() if header not in roles.values()
    }
    path_roles = _infer_path_role(unassigned_samples, images)
    if not path_roles and normalize_header(roles.get("patient", "")) in ("id", "case"):
        # An ID that equals each file's name identifies the image, not the patient.
        path_roles = _infer_path_role({roles["patient"]: samples[roles["patient"]]}, images)
        if "image" not in path_roles:
            return {**roles}
        del roles["patient"]
    return {**path_roles, **roles}


def _has_role_values(role: str, cells: list[str]) -> bool:
    """Return whether more than 70% of `cells` are valid for `role`."""
    if role in ROLE_VALUES:
        valid_count = sum(normalize_text(cell) in ROLE_VALUES[role] for cell in cells)
    else:
        valid_count = sum(role != "age" or parse_age(cell) is not None for cell in cells)
    return valid_count > 0.7 * len(cells)


def _infer_path_role(samples: dict[str, list[str]], images: list[str]) -> dict[str, Column]:
    """Return the column whose cells name the most files, or else directories, under its role.

    A column of grades can also name a few paths, but it repeats them, so it does not qualify.
    """
    for role, paths in (("image", images), ("folder", list(group_by_directory(images)))):
        path_index, scores = PathIndex(paths), {}
        for header, cells in samples.items():
            path_cells = {cell for cell in set(cells) if path_index.find_paths(cell)}
            has_path_header = re.search(
                r"file|image|path|folder|photo|文件|图", normalize_header(header)
            )
            has_suffix = role == "image" and any(map(SUFFIX_PATTERN.search, path_cells))
            is_numeric = all(cell.isdecimal() for cell in path_cells)
            is_mostly_unique = len(set(cells)) > len(cells) / 2 and len(path_cells) > 1
            if path_cells and (
                has_suffix or has_path_header or (is_mostly_unique and not is_numeric)
            ):
                unique_count = sum(len(path_index.find_paths(cell)) == 1 for cell in path_cells)
                scores[header] = unique_count, len(path_cells)
        if scores:
            best_header = max(scores, key=scores.__getitem__)
            eye_pair = next(
                (pair for pair in find_eye_pairs(scores) if best_header in list_headers(pair)), None
            )
            return {role: eye_pair if eye_pair and role == "image" else best_header}
    return {}
