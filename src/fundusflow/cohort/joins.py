"""Join a cohort's images to the rows of its sheet, by path or by patient, eye and visit."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fundusflow.cohort.cells import normalize_identifier, normalize_value
from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.layouts import LayoutSheet
from fundusflow.cohort.listing import PathIndex, group_by_directory, group_by_file
from fundusflow.cohort.roles import BOTH_EYES, ROLE_COLUMNS, parse_roles, resolve_similar_ids
from fundusflow.cohort.sheets import ProblemLog, Sheet
from fundusflow.cohort.sources import SheetSegment, SheetSource, list_configured_columns
from fundusflow.config.cohort import SourceConfig
from fundusflow.config.labels import Column

PATH_ROLES = ("image", "folder")
KEY_ROLES = ("patient", "eye", "visit")
MAX_CONFLICT_FRACTION = 0.25  # more conflicts indicate a missing join key, not data-entry errors
NO_ROW = -1


class RowMatch(NamedTuple):
    """An image, and a sheet row that describes it."""

    image_index: int
    row_index: int
    side: str = ""  # set if the sheet has one column of file names per eye


def join_sheet(
    images: pd.DataFrame,
    path_sheet: Sheet,
    source: SheetSource,
    config: SourceConfig,
    problems: ProblemLog,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `images` with the sheet's roles, and each image's row index in the sheet or NO_ROW.

    `images` has the columns `image` and `excluded`, and the roles that paths and DICOM headers
    give, which the sheet's override. `path_sheet` is the result of `parse_paths`.
    """
    sheet, image_names = source.sheet, list(images["image"])
    columns = source.layout_columns | config.columns.get_assigned_roles()
    if columns.keys() & PATH_ROLES:
        matches = list(
            _match_by_path(image_names, source, config.image_directory, columns, problems)
        )
        matched_rows = sorted({match.row_index for match in matches})
        sheet_roles = parse_roles(sheet, columns, matched_rows, config.date_order, problems)
    else:
        sheet_roles = parse_roles(sheet, columns, range(len(sheet)), config.date_order, problems)
        role_tables = [(sheet, sheet_roles), (path_sheet, images)]
        resolve_similar_ids(role_tables, config.similar_ids, problems)
        matches = list(_match_by_keys(images, sheet, sheet_roles, problems))
    if not matches and not problems.errors:
        first_cells = (cells[0] for cells in list(sheet.columns.values())[:5])
        problems.errors.append(
            f"No row of {sheet.path} matches a file. The first row begins "
            f"'{', '.join(filter(None, first_cells))}', and the first file is {image_names[0]}. "
            "Correct `images`, `columns` or `pattern`."
        )
    compared_headers = [
        header
        for setting, header in list_configured_columns(config).items()
        if not setting.startswith(("columns.image", "columns.folder")) and sheet.find_header(header)
    ]
    match_by_image, conflict_indices = _select_first_matches(
        matches, image_names, sheet, compared_headers, problems
    )
    matches = [match_by_image.get(index, RowMatch(index, NO_ROW)) for index in range(len(images))]
    row_indices = np.array([match.row_index for match in matches])
    sheet_roles = sheet_roles.reindex(row_indices, fill_value="").reset_index(drop=True)
    sheet_roles["eye"] = sheet_roles["eye"].mask(
        sheet_roles["eye"].isin(["", BOTH_EYES]), [match.side for match in matches]
    )
    images = exclude_images(images, pd.Series(row_indices == NO_ROW), "file without a row")
    images = exclude_images(
        images, pd.Series(images.index.isin(conflict_indices)), "conflicting rows"
    )
    images = _merge_roles(images, sheet_roles, sheet, row_indices, problems)
    row_locations = [
        path_sheet.row_locations[image_index]
        if row_index == NO_ROW
        else sheet.row_locations[row_index]
        for image_index, row_index, _ in matches
    ]
    role_tables = [(Sheet(sheet.path, {}, row_locations), images)]
    resolve_similar_ids(role_tables, config.similar_ids, problems)
    return images, row_indices


def _merge_roles(
    images: pd.DataFrame,
    sheet_roles: pd.DataFrame,
    sheet: Sheet,
    row_indices: np.ndarray,
    problems: ProblemLog,
) -> pd.DataFrame:
    """Overwrite the roles of `images` with `sheet_roles`, and exclude those whose eyes conflict."""
    has_eye_conflict = (sheet_roles["eye"] + images["eye"]).isin(["RL", "LR"])
    has_eye_conflict &= images["excluded"] == ""
    for image_index in np.flatnonzero(has_eye_conflict):
        location = sheet.format_location([row_indices[image_index]])
        detail = f"{location}: the file's name or header gives the other eye."
        problems.add_finding(images.at[image_index, "image"], "conflicting eye", "excluded", detail)
    images = exclude_images(images, has_eye_conflict, "conflicting eye")
    if sheet_roles["patient"].ne("").any():  # the files may use another system of patient IDs
        is_sheet_patient = images["patient"].isin(sheet_roles["patient"])
        images["patient"] = images["patient"].where(is_sheet_patient, "")
    return images.assign(**sheet_roles.where(sheet_roles != "", images[list(ROLE_COLUMNS)]))


def _match_by_path(
    images: list[str],
    source: SheetSource,
    image_directory: Path,
    columns: Mapping[str, Column],
    problems: ProblemLog,
) -> Iterator[RowMatch]:
    """Yield the matches of a sheet that names each row's image file or directory."""
    sheet = source.sheet
    role = "image" if "image" in columns else "folder"
    column = columns[role]
    header_by_side = (
        {"": column} if isinstance(column, str) else {"R": column.right, "L": column.left}
    )
    indices_by_path = group_by_file(images) if role == "image" else group_by_directory(images)
    hint_columns = [
        sheet[name]
        for name in map(columns.get, (*KEY_ROLES, "split"))
        if isinstance(name, str) and sheet.find_header(name)
    ]
    ambiguity_errors = []
    root_name = image_directory.absolute().name
    segments = source.segments or [SheetSegment(range(len(sheet)), LayoutSheet(), None)]
    for row_indices, layout_sheet, sheet_path in segments:
        image_pattern = re.compile(layout_sheet.image_pattern, re.IGNORECASE)
        path_index = PathIndex(
            path
            for path, image_indices in indices_by_path.items()
            if image_pattern.search(f"{root_name}/{images[image_indices[0]]}")
        )
        directory_filter = _DirectoryFilter()
        for side, header in header_by_side.items():
            cells = sheet[header]
            for row_index in row_indices:
                paths = path_index.find_paths(cells[row_index])
                if len(paths) > 1 and sheet_path:  # a download can repeat images for other tasks
                    paths = _select_nearest(paths, os.path.relpath(sheet_path, image_directory))
                if len(paths) > 1:
                    hints = [hint_column[row_index] for hint_column in hint_columns]
                    paths = directory_filter.filter_paths(paths, hints)
                if len(paths) == 1:
                    for image_index in indices_by_path[paths[0]]:
                        yield RowMatch(image_index, row_index, side)
                elif paths:
                    location = sheet.format_location([row_index], sheet.find_header(header))
                    ambiguity_errors.append(
                        f"{location}: '{cells[row_index]}' could be {paths[0]} or {paths[1]}. Give "
                        "its directory and extension too."
                    )
                elif cells[row_index] or not side:
                    location = sheet.format_location([row_index])
                    problems.add_finding(
                        cells[row_index], "row without a file", "ignored", location
                    )
    problems.add_errors(ambiguity_errors)


def _select_nearest(paths: list[str], sheet_path: str) -> list[str]:
    """Return the `paths` that have the longest common prefix with `sheet_path`."""
    depths = [len(Path(os.path.commonpath([path, sheet_path])).parts) for path in paths]
    return [path for path, depth in zip(paths, depths, strict=True) if depth == max(depths)]


class _DirectoryFilter:
    """Distinguishes files of one name by a directory that is named after a row's role values."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, int], dict[str, list[str]]] = {}

    def filter_paths(self, paths: list[str], hints: list[str]) -> list[str]:
        """Restrict `paths` by each of `hints` in turn that names a directory of any of them."""
        for hint in hints:
            cache_key = paths[0], len(paths)  # thousands of rows can have one name, such as OD.jpg
            if cache_key not in self._cache:
                self._cache[cache_key] = defaultdict(list)
                for path in paths:
                    for name in set(map(normalize_identifier, path.split("/")[:-1])):
                        self._cache[cache_key][name].append(path)
            paths = self._cache[cache_key].get(normalize_identifier(hint), paths)
        return paths


def _match_by_keys(
    file_roles: pd.DataFrame, sheet: Sheet, sheet_roles: pd.DataFrame, problems: ProblemLog
) -> Iterator[RowMatch]:
    """Yield the matches on those KEY_ROLES that both the files and the sheet supply."""
    key_roles = [
        role
        for role in KEY_ROLES
        if file_roles[role].ne("").any() and sheet_roles[role].ne("").any()
    ]
    if "patient" not in key_roles:
        problems.errors.append(
            f"No column joins the rows of {sheet.path} to the files. Name the column of file "
            "names, as in `columns: {image: File}`. Or name the `patient` column, and say where "
            'the files\' names hold the ID, as in `pattern: "{patient}_{eye}_*"`.'
        )
        return
    if "eye" not in key_roles and sheet_roles["eye"].ne("").any():
        problems.errors.append(
            f"The rows of {sheet.path} describe eyes, but the files do not identify the eye. "
            "Add {eye} to `pattern`, or name the column of file names in `columns.image`."
        )
        return

    def iterate_keys(roles: pd.DataFrame) -> Iterator[tuple[str, ...]]:
        key_columns = (
            map(normalize_value, roles[role]) if role == "visit" else roles[role].tolist()
            for role in key_roles
        )
        return zip(*key_columns, strict=True)

    indices_by_key = defaultdict(list)
    for image_index, key in enumerate(iterate_keys(file_roles)):
        if all(key):
            indices_by_key[key].append(image_index)
            if "eye" in key_roles:
                indices_by_key[(key[0], BOTH_EYES, *key[2:])].append(image_index)
    for row_index, key in enumerate(iterate_keys(sheet_roles)):
        yield from (RowMatch(index, row_index) for index in indices_by_key.get(key, []))
        if key not in indices_by_key:
            location = sheet.format_location([row_index])
            detail = f"{location}: no file is of {', '.join(filter(None, key))}."
            problems.add_finding("", "row without a file", "ignored", detail)
    if "visit" not in key_roles and (file_roles.groupby(key_roles)["visit"].nunique() > 1).any():
        detail = "The files are of several visits, but the sheet names none. Add `columns.visit`."
        problems.add_finding("", "one grade for several visits", "warning", detail)


def _select_first_matches(
    matches: list[RowMatch],
    images: list[str],
    sheet: Sheet,
    compared_headers: list[str],
    problems: ProblemLog,
) -> tuple[dict[int, RowMatch], set[int]]:
    """Return the first match by image index, and the indices of the images whose rows conflict.

    Rows conflict if they differ in the eye or in one of `compared_headers`.
    """
    matches_by_image = defaultdict(list)
    for match in matches:
        matches_by_image[match.image_index].append(match)
    columns = {header: sheet[header] for header in compared_headers}
    conflicts = {}
    for image_index, image_matches in matches_by_image.items():
        if len(image_matches) == 1:
            continue
        row_indices = [match.row_index for match in image_matches]
        conflict_headers = [
            header
            for header, cells in columns.items()
            if len({normalize_value(cells[index]) for index in row_indices}) > 1
        ]
        if conflict_headers or len({match.side for match in image_matches}) > 1:
            location = sheet.format_location(row_indices, next(iter(conflict_headers), None))
            conflicts[image_index] = f"{location}: they describe {images[image_index]} differently."
        else:
            location = sheet.format_location(row_indices)
            problems.add_finding(images[image_index], "repeated row", "kept once", location)
    if len(conflicts) > max(2, MAX_CONFLICT_FRACTION * len(matches_by_image)):
        problems.errors.append(
            f"{len(conflicts)} images have several rows, such as {next(iter(conflicts.values()))} "
            "Keep one row for each, or add the eye or visit to `columns` and `pattern`."
        )
    for image_index, detail in conflicts.items():
        problems.add_finding(
            images[image_index], "conflicting rows", "excluded", f"{detail} Keep one."
        )
    first_matches = {index: image_matches[0] for index, image_matches in matches_by_image.items()}
    return first_matches, set(conflicts)
