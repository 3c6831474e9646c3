"""Index and scan image files, for a cohort or for a directory without a config."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.index import index_cohort
from fundusflow.cohort.listing import get_file_stamp, read_image_headers
from fundusflow.config.cohort import SourceConfig, TimerBoxes
from fundusflow.core.cache import Cache
from fundusflow.core.files import hash_file, hash_values, read_json, write_json
from fundusflow.core.parallel import map_threads, retain_freed_memory
from fundusflow.core.tables import INTEGER, TEXT, TableSchema
from fundusflow.imaging.decode import split_frame_path
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.layout import TimerBoxError
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.imaging.scan import EMPTY_SCAN, ImageScan, scan_image

IMAGE_ID_LENGTH = 16
RETAINED_MEMORY_BYTES = 256 * 2**20
UNLISTED_FILE = "file without a row"
# Private. One row per image, with the keys of ImageScan.
SCANS = TableSchema(
    {"image": TEXT, "image_id": TEXT}
    | {key: INTEGER if isinstance(value, int) else TEXT for key, value in EMPTY_SCAN.items()}
)

# Receives an image's name, its full-size pixels, and its geometry (None for a blank frame).
DecodeCallback = Callable[[str, np.ndarray, RetinaGeometry | None], None]


def index_directory(
    directory: Path, names: Sequence[str], source: SourceConfig | None = None
) -> pd.DataFrame:
    """Return one row per file in `names`, or per DICOM frame, with `image` and `excluded`.

    `source` adds the columns of a cohort's index, such as `patient_id`, `side`, `visit` and the
    sheet's cells. Only a DICOM header excludes an image. A cohort also excludes those that have no
    sheet row or patient ID, to protect its split, but they can still be measured and graded.
    """
    headers = read_image_headers(directory, list(names))
    rows = pd.DataFrame({"image": headers["image"], "excluded": headers["excluded"]}, dtype="str")
    if source is None:
        return rows
    # The whole directory is indexed, since a sheet must match a file, but not one in `names`.
    cohort_rows = index_cohort(source.replace(images=directory)).rows.drop(columns="excluded")
    rows = rows.merge(cohort_rows, "left", "image")
    return rows.fillna(dict.fromkeys(cohort_rows.select_dtypes(exclude="number"), ""))


def ingest_directory(
    directory: Path,
    names: Sequence[str],
    source: SourceConfig | None = None,
    *,
    timer_boxes: TimerBoxes | None = None,
    cache: Path | None = None,
    thread_count: int = 1,
    on_decode: DecodeCallback | None = None,
) -> ImageSet:
    """Index and scan the files `names` in `directory`, as a cohort's are.

    The table has the columns of `index_directory`, then `image_id`, `width`, `height`, `field` and
    `detail`. `excluded` also names a scan's problem, which `detail` explains. Duplicates stay.

    `timer_boxes` may come from another camera's cohort, so a box outside a frame is ignored.
    `on_decode` is called in a worker thread for each indexed image that decodes; with it, cached
    scans are not used.
    """
    rows = index_directory(directory, names, source)
    scanner = _Scanner(directory, timer_boxes, cache, on_decode=on_decode, strict_boxes=False)
    scans = scanner.scan_all(rows["image"], rows["excluded"] != "", thread_count)
    table = rows.join(scans[["image_id", "width", "height", "field", "detail"]])
    table = exclude_images(table, scans["problem"] != "", scans["problem"])
    return ImageSet(table, directory, cache, thread_count, timer_boxes)


def scan_rows(
    rows: pd.DataFrame,
    directory: Path,
    *,
    timer_boxes: TimerBoxes | None = None,
    cache: Path | None = None,
    thread_count: int = 1,
    shard: str = "",
) -> pd.DataFrame:
    """Return the SCANS table for `rows` of a cohort's index, which are the job's `shard`.

    A file that the sheet omits is not opened: a sheet may name a hundred images of a large archive.
    """
    scanner = _Scanner(directory, timer_boxes, cache, shard=shard)
    return scanner.scan_all(rows["image"], rows["excluded"] == UNLISTED_FILE, thread_count)


class _FileHashIndex:
    """Content hashes of files, which are reused while a file's path and stamp are unchanged.

    The index is one file per shard: an entry per image would cost more than hashing a small image.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.previous_hashes: dict[str, str] = read_json(path) if path and path.exists() else {}
        self.hashes: dict[str, str] = {}

    def get_hash(self, file_path: Path) -> str:
        """Return the hash of the file's content. Raises OSError if it cannot be read."""
        key = hash_values(str(file_path), get_file_stamp(file_path))
        if key not in self.hashes:
            content_hash = self.previous_hashes.get(key) or hash_file(file_path)
            self.hashes[key] = content_hash[:IMAGE_ID_LENGTH]
        return self.hashes[key]

    def save(self) -> None:
        """Replace the stored index with the hashes that were requested."""
        if self.path:
            write_json(self.hashes, self.path)


class _Scanner:
    """Computes the `image_id` and the scan of images in one directory, through the cache."""

    def __init__(
        self,
        directory: Path,
        timer_boxes: TimerBoxes | None,
        cache: Path | None,
        *,
        shard: str = "",
        on_decode: DecodeCallback | None = None,
        strict_boxes: bool = True,
    ) -> None:
        self.directory, self.timer_boxes = directory, timer_boxes
        self.on_decode, self.strict_boxes = on_decode, strict_boxes
        self.scan_cache = Cache(cache, scan_image, timer_boxes) if cache and not on_decode else None
        self.hash_index = _FileHashIndex(
            Cache(cache, hash_file).get_path([str(directory), shard], ".json") if cache else None
        )

    def scan_all(self, names: pd.Series, is_skipped: pd.Series, thread_count: int) -> pd.DataFrame:
        """Return the SCANS table for `names`, without opening the files in `is_skipped`."""

        def build_row(task: tuple[str, bool]) -> dict[str, object]:
            name, skip_file = task
            image_id, scan = (None, EMPTY_SCAN) if skip_file else self._identify_and_scan(name)
            # A file that was not read is identified by its name.
            image_id = image_id or hash_values(name)[:IMAGE_ID_LENGTH]
            return {"image": name, "image_id": image_id, **scan}

        retain_freed_memory(RETAINED_MEMORY_BYTES)
        scans = map_threads(build_row, zip(names, is_skipped, strict=True), thread_count)
        self.hash_index.save()
        return pd.DataFrame(scans, columns=SCANS.names)

    def _identify_and_scan(self, name: str) -> tuple[str | None, ImageScan]:
        path = self.directory / name
        file_path, frame_number = split_frame_path(path)
        try:
            image_id = self.hash_index.get_hash(file_path)
        except OSError:
            return None, scan_image(path)  # its `problem` has the cause
        if frame_number is not None:
            image_id = hash_values(image_id, frame_number)[:IMAGE_ID_LENGTH]
        callback = partial(self.on_decode, name) if self.on_decode else None
        compute_scan = partial(scan_image, path, self.timer_boxes, callback)
        try:
            if self.scan_cache:
                return image_id, self.scan_cache.get_json(image_id, compute_scan)
            return image_id, compute_scan()
        except TimerBoxError:
            if self.strict_boxes:
                raise
            return image_id, scan_image(path, None, callback)
