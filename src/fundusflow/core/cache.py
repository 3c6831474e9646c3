"""The content-keyed cache of expensive results.

Snakemake deletes a job's outputs before it reruns the job, so per-image results and training state
are stored here, outside any rule's outputs. An entry is a file that is written atomically. That
survives a kill and, unlike a database, is safe on a cluster's shared file system.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from fundusflow.core.code_hash import hash_computation, list_libraries
from fundusflow.core.files import hash_values, read_json, write_buffered, write_json
from fundusflow.core.records import (
    Record,
    convert_to_json,
    read_record,
    write_record,
)


class Cache:
    """The results of one computation under one set of settings.

    `computation` is the top-level function or class whose code decides the results. A change to
    it, to a definition that it uses, or to a library's version starts a new cache directory.
    `settings` are records or JSON values, and keys are JSON values. Both identify a file by its
    hash, never by its path, so that a moved project keeps its cache.
    """

    def __init__(self, root: Path, computation: Callable[..., object], *settings: object) -> None:
        name = computation.__qualname__.partition(".")[0]
        target = f"{computation.__module__}:{name}"
        versions = {
            library: str(getattr(sys.modules.get(library), "__version__", ""))
            for library in list_libraries(target)
        }
        version_hash = hash_values(hash_computation(target), versions, convert_to_json(settings))
        module = computation.__module__.removeprefix("fundusflow.")
        self.directory = root / f"{module}.{name}" / version_hash

    def get_path(self, key: object, suffix: str = "") -> Path:
        """Return the path of the entry for `key`, whether or not it exists."""
        name = hash_values(key)
        return self.directory / name[:2] / f"{name}{suffix}"

    def get_json[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        """Return the JSON value stored under `key`, computing it on a miss."""
        path = self.get_path(key, ".json")
        if not path.exists():
            write_json(compute(), path)
        return cast(Value, read_json(path))

    def get_record[RecordType: Record](
        self, key: object, record_type: type[RecordType], compute: Callable[[], RecordType]
    ) -> RecordType:
        """Return the record stored under `key`, computing it on a miss."""
        path = self.get_path(key, ".json")
        if not path.exists():
            write_record(compute(), path)
        return read_record(record_type, path)

    def get_array(self, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array stored under `key`, computing it on a miss."""
        path = self.get_path(key, ".npy")
        if path.exists():
            return cast(np.ndarray, np.load(path))
        array = compute()
        write_array(array, path)
        return array


def write_array(array: np.ndarray, path: Path) -> None:
    """Write `array` to `path` atomically, in NumPy's format."""
    with write_buffered(path) as file:
        np.save(file, array)
