"""A cohort's image files: list them, read their DICOM headers, and look them up by name.

This module imports no scientific library.
"""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

from fundusflow.cohort.cells import normalize_identifier, normalize_text
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_values

RASTER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
IMAGE_SUFFIXES = (*RASTER_SUFFIXES, ".dcm", ".dicom")
# An image's extension, with the frame number of a multi-frame file ("a.dcm#2").
SUFFIX_PATTERN = re.compile(
    f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:#\\d+)?$", re.IGNORECASE
)
# Archives name DICOM files without an extension (IM00001), or by their UID (1.2.840.1).
DICOM_NAME_PATTERN = re.compile(r"(?!DICOMDIR$)[^.]+|.*\.\d+")
SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")  # Python's escapes for a name's undecodable bytes
E2E_EXPORT_MESSAGE = (
    "Heidelberg's .e2e format cannot be read. In Heidelberg Eye Explorer, select the images and "
    "export them as pictures (TIFF or PNG, with the timer shown) or as DICOM."
)
MAX_DICOM_FRAMES = 5000
HEADER_COLUMNS = ["image", "patient", "eye", "visit", "age", "sex", "camera", "series", "excluded"]
# OCT volumes, thickness maps and visual fields.
NON_PHOTOGRAPHIC_MODALITIES = {"OPT", "OPTBSV", "OPM", "OPV"}

PathNormalizer = Callable[[str], str]
PathsByKey = dict[str, list[str]]


def list_files(
    directory: Path,
    predicate: Callable[[str], bool],
    skipped_directories: Iterable[str | Path] = (),
) -> list[str]:
    """Return the sorted relative paths of the files under `directory` that satisfy `predicate`.

    Symbolic links are followed. Hidden files and `skipped_directories` are omitted.
    """
    visited_directories = {os.path.realpath(path) for path in skipped_directories}
    relative_paths = []
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        visited_directories.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not name.startswith(".")
            and os.path.realpath(f"{parent}/{name}") not in visited_directories
        ]
        prefix = Path(parent).relative_to(directory).as_posix()
        relative_paths += [
            f"{prefix}/{name}".removeprefix("./")
            for name in file_names
            if not name.startswith((".", "~$")) and predicate(f"{parent}/{name}")
        ]
    return sorted(relative_paths)


def list_images(directory: Path, skipped_directories: Iterable[str | Path] = ()) -> list[str]:
    """Return the sorted relative paths of the image files under `directory`."""
    return list_files(directory, _is_image, skipped_directories)


def list_e2e_files(directory: Path, skipped_directories: Iterable[str | Path] = ()) -> list[str]:
    """Return the sorted relative paths of the Heidelberg .e2e files under `directory`."""
    return list_files(directory, lambda path: path.lower().endswith(".e2e"), skipped_directories)


def require_images(directory: Path, skipped_directories: Iterable[str | Path] = ()) -> list[str]:
    """Return `list_images`, or raise UserError if it is empty or has a name that is not UTF-8."""
    images = list_images(directory, skipped_directories)
    if undecodable_names := [name for name in images if SURROGATE_PATTERN.search(name)]:
        raise UserError(
            f"{directory} has file names ({len(undecodable_names):,}) that are not in UTF-8, such "
            f"as {SURROGATE_PATTERN.sub('?', undecodable_names[0])}. Unpack the archive again in "
            "its own encoding (`unzip -O gbk` or `-O cp850`), or convert the names with `convmv`."
        )
    if images:
        return images
    has_e2e_files = list_e2e_files(directory, skipped_directories)
    hint = E2E_EXPORT_MESSAGE if has_e2e_files else "Name the directory that contains them."
    raise UserError(f"There are no JPEG, PNG, BMP, TIFF or DICOM images in {directory}. {hint}")


def _is_image(path: str) -> bool:
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    if not (DICOM_NAME_PATTERN.fullmatch(os.path.basename(path)) and os.path.isfile(path)):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def get_file_stamp(path: str | Path) -> tuple[int, ...]:
    """Return the file's size, mtime and ctime. The ctime changes even if a copy keeps the mtime."""
    try:
        status = os.stat(path)
    except OSError:  # a broken link, which decoding reports
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_image_directory(directory: Path, skipped_directories: Iterable[str | Path] = ()) -> str:
    """Return a hash that changes when an image is added, removed, renamed or replaced."""
    images = list_images(directory, skipped_directories)
    return hash_values([(name, get_file_stamp(f"{directory}/{name}")) for name in images])


def read_image_headers(directory: Path, files: list[str]) -> dict[str, list[str]]:
    """Return the HEADER_COLUMNS of `files`, with one row per frame.

    The frames of a multi-frame DICOM file are named `file#1`, `file#2` and so on. For other
    formats, every column but `image` is empty.
    """
    rows = []
    for name in files:
        is_raster = name.lower().endswith(RASTER_SUFFIXES)
        frame_count, values = (1, {}) if is_raster else _read_dicom_header(directory / name)
        frame_names = [name]
        if frame_count > 1:
            frame_names = [f"{name}#{frame_number}" for frame_number in range(1, frame_count + 1)]
        rows += [values | {"image": frame_name} for frame_name in frame_names]
    return {column: [row.get(column, "") for row in rows] for column in HEADER_COLUMNS}


def _read_dicom_header(path: Path) -> tuple[int, dict[str, str]]:
    """Return the frame count of a DICOM file, and its values for HEADER_COLUMNS."""
    import pydicom  # slow to import, and most cohorts have no DICOM files

    def get_tag(*tags: str) -> str:
        return next((str(header.get(tag)).strip() for tag in tags if header.get(tag)), "")

    try:
        with warnings.catch_warnings(action="ignore"):  # warnings would quote private values
            header = pydicom.dcmread(path, stop_before_pixels=True)
            visit_date = _parse_dicom_date(
                get_tag("StudyDate", "AcquisitionDateTime", "AcquisitionDate", "ContentDate")
            )
            birth_date = _parse_dicom_date(get_tag("PatientBirthDate"))
            side, age = get_tag("ImageLaterality", "Laterality"), get_tag("PatientAge")
            if visit_date and birth_date and not age:
                age = str(_compute_age(birth_date, visit_date))
            values = {
                "patient": get_tag("PatientID"),
                "eye": side if side in ("R", "L") else "",
                "visit": visit_date.isoformat() if visit_date else "",
                "age": str(int(age.rstrip("Y"))) if age.rstrip("Y").isdecimal() else "",
                "sex": get_tag("PatientSex"),
                "camera": f"{get_tag('Manufacturer')} {get_tag('ManufacturerModelName')}".strip(),
                "series": get_tag("SeriesDescription"),
            }
            frame_count = max(1, int(get_tag("NumberOfFrames") or 1))
            is_photograph = (
                get_tag("Modality") not in NON_PHOTOGRAPHIC_MODALITIES
                and "EncapsulatedDocument" not in header
            )
    except Exception:  # pydicom raises many types; decoding reports the problem
        return 1, {}
    if not is_photograph:
        return 1, values | {"excluded": "not a photograph"}
    if frame_count > MAX_DICOM_FRAMES:
        return 1, values | {"excluded": "too large"}
    return frame_count, values


def _parse_dicom_date(text: str) -> date | None:
    with suppress(ValueError):
        return datetime.strptime(text[:8], "%Y%m%d").date()
    return None


def _compute_age(birth_date: date, visit_date: date) -> int:
    is_before_birthday = (visit_date.month, visit_date.day) < (birth_date.month, birth_date.day)
    return visit_date.year - birth_date.year - is_before_birthday


def remove_image_suffix(name: str) -> str:
    """Remove the image extension from `name`, with any frame number after it."""
    return SUFFIX_PATTERN.sub("", name)


def _normalize_unicode(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _normalize_stem(path: str) -> str:
    return normalize_text(path if "#" in path else remove_image_suffix(path))


def _normalize_numeric_stem(path: str) -> str:
    return normalize_identifier(_normalize_stem(path))


class PathIndex:
    """An index of relative paths, in which to look up the names that a sheet's cells hold."""

    # From the strictest to the most lenient. The first one that gives a match is used.
    NORMALIZERS = (_normalize_unicode, normalize_text, _normalize_stem, _normalize_numeric_stem)

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._indexes: dict[PathNormalizer, tuple[PathsByKey, PathsByKey]] = {}

    def find_paths(self, name: str) -> list[str]:
        """Return the paths that equal `name` or end with it, or else that `name` ends with."""
        segments = [
            segment for segment in name.replace("\\", "/").split("/") if segment not in ("", ".")
        ]
        for normalizer in self.NORMALIZERS if segments else ():
            paths_by_key, paths_by_suffix = self._get_index(normalizer)
            key = normalizer("/".join(segments))
            if matches := paths_by_key.get(key) or paths_by_suffix.get(key):
                return matches
            # A suffix of `name` must match a complete path: visit2/a.jpg is not visit1/a.jpg.
            while key := key.partition("/")[2]:
                if matches := paths_by_key.get(key):
                    return matches
        return []

    def _get_index(self, normalizer: PathNormalizer) -> tuple[PathsByKey, PathsByKey]:
        if normalizer not in self._indexes:
            paths_by_key, paths_by_suffix = defaultdict(list), defaultdict(list)
            for path in self._paths:
                key = normalizer(path)
                paths_by_key[key].append(path)
                while key := key.partition("/")[2]:
                    paths_by_suffix[key].append(path)
            self._indexes[normalizer] = paths_by_key, paths_by_suffix
        return self._indexes[normalizer]


def group_by_file(images: list[str]) -> dict[str, list[int]]:
    """Map each image, and each multi-frame file, to its indices in `images`."""
    indices_by_path = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_path[image].append(index)
        if match := re.fullmatch(r"(.+)#\d+", image):
            indices_by_path[match[1]].append(index)
    return indices_by_path


def group_by_directory(images: list[str]) -> dict[str, list[int]]:
    """Map each directory to the indices of the `images` in it or in its subdirectories."""
    indices_by_path = defaultdict(list)
    for index, path in enumerate(images):
        while path := path.rpartition("/")[0]:
            indices_by_path[path].append(index)
    return indices_by_path
