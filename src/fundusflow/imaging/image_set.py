"""A set of ingested images, from a cohort or a bare directory, and their cached network inputs."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.config.cohort import TimerBoxes
from fundusflow.core.cache import Cache
from fundusflow.core.files import preallocate_file
from fundusflow.core.parallel import map_threads
from fundusflow.core.tables import select_images_by_id, select_included_images
from fundusflow.imaging.retina import RetinaGeometry, load_square

MAX_BYTES_IN_MEMORY = 2**30  # a larger array of squares is memory-mapped

SquareLoader = Callable[[Path, RetinaGeometry, int, float | None], np.ndarray]


@dataclass(frozen=True)
class ImageSet:
    """Rows of an `images` table, with all that is needed to load their pixels.

    Attributes
    ----------
    table
        One row per image, with at least `image`, `image_id`, `field` and `excluded`, as in IMAGES.
    directory
        The directory to which `image` is relative.
    cache
        The cache's root directory. With None, nothing is stored.
    thread_count
        The number of threads that decode images.
    timer_boxes
        The `timing.box` with which `field` was computed. It is saved with each trained model.
    """

    table: pd.DataFrame
    directory: Path
    cache: Path | None = None
    thread_count: int = 1
    timer_boxes: TimerBoxes | None = None

    def __len__(self) -> int:
        return len(self.table)

    def with_table(self, table: pd.DataFrame) -> ImageSet:
        """Return a set of the rows in `table`, with the same directory and settings."""
        return replace(self, table=table)

    def select_included(self) -> ImageSet:
        """Return the images that have no exclusion reason, with a new row index."""
        return self.with_table(select_included_images(self.table))

    def select_by_id(self, image_ids: Iterable[str]) -> ImageSet:
        """Return the included images with these IDs, in the order of `image_ids`."""
        return self.with_table(select_images_by_id(self.table, image_ids))

    def list_paths(self) -> list[Path]:
        """Return each image's path. That of a DICOM file's frame ends like `series.dcm#2`."""
        return [self.directory / name for name in self.table["image"]]

    def list_geometries(self) -> list[RetinaGeometry]:
        """Return each image's retina geometry. Every row must have one."""
        return [RetinaGeometry.from_json(text) for text in self.table["field"]]

    def list_content_keys(self) -> list[list[str]]:
        """Return each image's `[image_id, field]`: the cache key of a result on its pixels."""
        return list(map(list, zip(self.table["image_id"], self.table["field"], strict=True)))

    def load_squares(self, size: int, margin: float | None = None) -> np.ndarray:
        """Load the network inputs, as uint8 RGB of shape (N, size, size, 3).

        Each is the retina on a black square, without background or burned-in text. The fraction
        `margin` is cropped from each side.
        """
        return self.load_with(load_square, size, margin)

    def iterate_squares(self, size: int, margin: float | None = None) -> Iterator[np.ndarray]:
        """Yield `load_squares` in chunks that fit in memory, for a single pass over the images.

        An empty set yields one empty chunk.
        """
        chunk_size = max(1, MAX_BYTES_IN_MEMORY // (3 * size**2))
        for start in range(0, max(1, len(self)), chunk_size):
            chunk = self.with_table(self.table.iloc[start : start + chunk_size])
            yield chunk.load_squares(size, margin)

    def load_with(self, loader: SquareLoader, size: int, margin: float | None) -> np.ndarray:
        """Load each image's square with `loader`, through the cache."""
        cache = Cache(self.cache, loader, size, margin) if self.cache else None
        squares = self._allocate_array((len(self), size, size, 3))
        paths, content_keys = self.list_paths(), self.list_content_keys()

        def load_row(index: int) -> None:
            def decode_square() -> np.ndarray:
                geometry = RetinaGeometry.from_json(content_keys[index][1])
                return loader(paths[index], geometry, size, margin)

            squares[index] = (
                cache.get_array(content_keys[index], decode_square) if cache else decode_square()
            )

        map_threads(load_row, range(len(self)), self.thread_count)
        return squares

    def _allocate_array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialised uint8 array, backed by a temporary file if it is large."""
        byte_count = int(np.prod(shape))
        if byte_count <= MAX_BYTES_IN_MEMORY:
            return np.empty(shape, np.uint8)
        if self.cache:
            self.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.cache) as backing_file:
            preallocate_file(backing_file, byte_count)
            return np.memmap(backing_file, np.uint8, "w+", shape=shape)
