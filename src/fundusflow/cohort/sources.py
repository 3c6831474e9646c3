"""The sources of a cohort's columns: its sheet, a layout's sheets, and a pattern over its paths.

This module imports no scientific library.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fundusflow.cohort.cells import SIDE_SPELLINGS, format_encoding_hint, normalize_text
from fundusflow.cohort.layouts import LAYOUTS, Layout, LayoutSheet
from fundusflow.cohort.listing import list_files, remove_image_suffix
from fundusflow.cohort.sheets import Sheet, load_sheet
from fundusflow.config.cohort import SourceConfig
from fundusflow.config.labels import Column
from fundusflow.core.errors import UserError, format_suggestion

# The name under which the config can refer to each of these columns of `read_image_headers`.
DICOM_COLUMNS = {f"DICOM {tag}": tag for tag in ("age", "sex", "camera", "series")}
OFFICIAL_SPLIT_COLUMN = "official split"
PLACEHOLDER_PATTERN = re.compile(r"\{([^{}/]+)\}")
DATE_REGEX = r"\d{4}[-_.]\d\d[-_.]\d\d|\d\d[-_.]\d\d[-_.]\d{4}"
# Placeholders that do not match arbitrary text. In `A_7_OD`, {patient} then cannot end at `A`.
PLACEHOLDER_REGEXES = {
    "eye": "|".join(map(re.escape, sorted(SIDE_SPELLINGS, key=len, reverse=True))),
    "visit": rf"{DATE_REGEX}|[^/]+?",
}
WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?"}


class SheetSegment(NamedTuple):
    """The rows that one of a layout's sheets contributes to the concatenated sheet."""

    row_indices: range
    layout_sheet: LayoutSheet
    path: Path | None


@dataclass
class SheetSource:
    """A cohort's sheet: the user's own, or the concatenation of a layout's sheets."""

    sheet: Sheet
    files: list[Path]  # every file that it was read from
    segments: list[SheetSegment] = field(default_factory=list)
    layout_columns: dict[str, Column] = field(default_factory=dict)  # added by a layout, by role


def list_placeholders(pattern: str | None) -> list[str]:
    """Return the names in braces in a path `pattern`, such as "{grade}/{patient}_{eye}_*"."""
    return PLACEHOLDER_PATTERN.findall(pattern or "")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a path `pattern` to a regex for the end of a path without its extension.

    The regex has one group per placeholder. Raises UserError if `pattern` is malformed.
    """
    placeholders = list_placeholders(pattern)
    has_stray_braces = set("{}") & set(PLACEHOLDER_PATTERN.sub("", pattern))
    if not placeholders or len(set(placeholders)) < len(placeholders) or has_stray_braces:
        raise UserError(
            f"'{pattern}' must name each of its fields once, in braces, as in "
            '"{patient}_{eye}_*".'
        )
    pattern = remove_image_suffix(pattern.replace("\\", "/")).removesuffix(".*")
    regex = ""
    for token in re.split(r"(\{[^{}/]+\}|\*\*/|\*\*|\*)", pattern):
        if match := PLACEHOLDER_PATTERN.fullmatch(token):
            group = f"({PLACEHOLDER_REGEXES.get(match[1].lower(), '[^/]+?')})"
            if match[1].lower() == "eye":  # beside a `*`, it must not match the `os` of `photos`
                group = "(?<![a-z])" * (f"*{token}" in pattern) + group
                group += "(?![a-z])" * (f"{token}*" in pattern)
            regex += group
        else:
            regex += WILDCARD_REGEXES.get(token, re.escape(token))
    return re.compile(f"(?:^|/){regex}$", re.IGNORECASE)


def parse_paths(images: list[str], pattern: str | None) -> Sheet:
    """Return a sheet with one row per image, and one column per placeholder of `pattern`.

    The cells are empty for a path that does not match.
    """
    columns: dict[str, list[str]] = {}
    if pattern:
        regex = compile_pattern(pattern)
        paths = (unicodedata.normalize("NFC", remove_image_suffix(image)) for image in images)
        matches = list(map(regex.search, paths))
        for group_number, name in enumerate(list_placeholders(pattern), 1):
            columns[name] = [match[group_number].strip() if match else "" for match in matches]
    return Sheet(Path(), columns, [(image, 0) for image in images])


def list_configured_columns(config: SourceConfig) -> dict[str, str]:
    """Return every column that `config` names, keyed by the dotted setting that names it."""
    roles = config.columns.get_assigned_roles()
    columns = {f"columns.{role}": column for role, column in roles.items()}
    for name, label in config.labels.items():
        if label.column is not None:
            columns[f"labels.{name}.column"] = label.column
        for index, grader_column in enumerate(label.graders or []):
            columns[f"labels.{name}.graders.{index}"] = grader_column
    return flatten_eye_columns(columns | config.eligibility.list_sheet_columns())


def flatten_eye_columns(columns: Mapping[str, Column]) -> dict[str, str]:
    """Replace each per-eye pair in `columns` with the entries `<key>.right` and `<key>.left`."""
    headers: dict[str, str] = {}
    for key, column in columns.items():
        if isinstance(column, str):
            headers[key] = column
        else:
            headers |= {f"{key}.right": column.right, f"{key}.left": column.left}
    return headers


def list_headers(column: Column) -> list[str]:
    """Return the header of `column`, or those of its right and its left eye."""
    return [column] if isinstance(column, str) else [column.right, column.left]


def find_missing_columns(
    source: SheetSource | None, config: SourceConfig, required_columns: Mapping[str, Column]
) -> Iterator[str]:
    """Yield a message for each of `required_columns` that neither the sheet nor the files supply.

    The keys of `required_columns` are the dotted settings that name them.
    """
    headers = list(source.sheet.columns) if source else []
    sheet_keys = set(map(normalize_text, headers))
    headers += list_placeholders(config.pattern)
    all_keys = set(map(normalize_text, [*headers, *DICOM_COLUMNS]))
    for setting, name in flatten_eye_columns(required_columns).items():
        is_path_column = re.search(r"\bcolumns\.(image|folder)\b", setting)
        if normalize_text(name) in (sheet_keys if is_path_column else all_keys):
            continue
        if source:
            hint = format_suggestion(name, headers) + format_encoding_hint(headers)
            yield f"{setting}: {source.sheet.path} has no column '{name}'. {hint}"
        else:
            yield (
                f"{setting}: add a `sheet` with the column '{name}', or a `pattern` with "
                f"{{{name}}}."
            )


def read_sheet_source(
    config: SourceConfig, extra_headers: Iterable[str] = ()
) -> SheetSource | None:
    """Read the cohort's sheet, or return None if it has neither `sheet` nor `layout`.

    The headers that `config` names, and `extra_headers`, help to locate the table in the file.
    """
    if config.sheet is not None and not config.sheet.is_file():
        raise UserError(f"there is no sheet {config.sheet}. Correct the path in 'sheet'.")
    if config.layout is not None:
        return read_layout(LAYOUTS[config.layout], config, list_csv_files(config.image_directory))
    if config.sheet is None:
        return None
    headers = [*list_configured_columns(config).values(), *extra_headers]
    sheet = load_sheet(config.sheet, headers, worksheet=config.worksheet, encoding=config.encoding)
    return SheetSource(sheet, [config.sheet])


def list_csv_files(directory: Path) -> list[Path]:
    """Return the CSV files under `directory`, in order of increasing depth."""
    names = list_files(directory, lambda path: path.lower().endswith(".csv"))
    return [directory / name for name in sorted(names, key=lambda name: name.count("/"))]


def read_layout(layout: Layout, config: SourceConfig, csv_paths: list[Path]) -> SheetSource:
    """Concatenate the sheets of `layout` among `csv_paths`, or read `config.sheet` if it is set."""
    required_headers = list(list_configured_columns(layout.defaults).values())
    if config.sheet is not None:
        layout_sheet = next(
            (entry for entry in layout.sheets if _matches_name(config.sheet, entry.name_pattern)),
            LayoutSheet(),
        )
        sheet = _load_layout_sheet(
            config.sheet, required_headers, layout, config.worksheet, config.encoding
        )
        sheets = [(layout_sheet, sheet)]
    else:
        sheets = [
            (entry, match)
            for entry in layout.sheets
            if (match := _find_sheet(csv_paths, entry.name_pattern, required_headers, layout))
        ]
    if not sheets:
        raise UserError(
            f"{config.images} holds no sheet of this layout, with the columns "
            f"{', '.join(required_headers)}. Point 'images' at the whole download, or name the "
            "'sheet'."
        )
    source = _concatenate_sheets(sheets)
    if layout.pair_sheet_pattern and (
        pair_sheet := _find_sheet(csv_paths, layout.pair_sheet_pattern, ["left", "right"], layout)
    ):
        _add_pair_columns(source, pair_sheet, str(layout.defaults.columns.image))
    return source


def _concatenate_sheets(sheets: list[tuple[LayoutSheet, Sheet]]) -> SheetSource:
    """Concatenate the rows of `sheets`. Several sheets also give a column with their splits."""
    target = Sheet(sheets[0][1].path, {}, [])
    source = SheetSource(target, [sheet.path for _, sheet in sheets])
    for layout_sheet, sheet in sheets:
        if len(sheets) > 1:
            sheet.columns[OFFICIAL_SPLIT_COLUMN] = [layout_sheet.split] * len(sheet)
            source.layout_columns["split"] = OFFICIAL_SPLIT_COLUMN
        for header in sheet.columns:
            target.columns.setdefault(target.find_header(header) or header, [""] * len(target))
        for header, cells in target.columns.items():
            cells += sheet[header] if sheet.find_header(header) else [""] * len(sheet)
        row_indices = range(len(target), len(target) + len(sheet))
        source.segments.append(SheetSegment(row_indices, layout_sheet, sheet.path))
        target.row_locations += sheet.row_locations
    return source


def _matches_name(path: Path, name_pattern: str) -> bool:
    return bool(re.fullmatch(name_pattern, path.name, re.IGNORECASE))


def _load_layout_sheet(
    path: Path,
    required_headers: list[str],
    layout: Layout,
    worksheet: str | None = None,
    encoding: str | None = None,
) -> Sheet:
    """Load the sheet at `path`, and rename the headers that are aliases in `layout`."""
    aliases = layout.header_aliases
    sheet = load_sheet(path, [*required_headers, *aliases], worksheet=worksheet, encoding=encoding)
    sheet.columns = {
        aliases.get(normalize_text(header), header): cells
        for header, cells in sheet.columns.items()
    }
    return sheet


def _find_sheet(
    paths: list[Path], name_pattern: str, required_headers: list[str], layout: Layout
) -> Sheet | None:
    """Load the first of `paths` that matches `name_pattern` and has all `required_headers`."""
    sheets = (
        _load_layout_sheet(path, required_headers, layout)
        for path in paths
        if _matches_name(path, name_pattern)
    )
    return next((sheet for sheet in sheets if all(map(sheet.find_header, required_headers))), None)


def _add_pair_columns(source: SheetSource, pair_sheet: Sheet, image_column: str) -> None:
    """Add `patient` and `eye` columns. Each pair is one patient, as is each unpaired image."""
    identity_by_stem = {
        normalize_text(remove_image_suffix(name)): (f"pair {pair_number}", eye)
        for eye in ("left", "right")
        for pair_number, name in enumerate(pair_sheet[eye], 1)
    }
    identities = [
        identity_by_stem.get(normalize_text(remove_image_suffix(name)), (name, ""))
        for name in source.sheet[image_column]
    ]
    for index, role in enumerate(("patient", "eye")):
        source.sheet.columns[role] = [identity[index] for identity in identities]
        source.layout_columns[role] = role
    source.files.append(pair_sheet.path)
