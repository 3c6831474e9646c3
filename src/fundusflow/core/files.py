"""File locations, hashing and atomic writes. This module also loads under Python 3.9."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# The Snakefile, rules, environments and examples: inside a wheel, or at the root of a checkout.
BUNDLE_DIRECTORY = (
    PACKAGE_DIRECTORY / "bundle"
    if (PACKAGE_DIRECTORY / "bundle").is_dir()
    else PACKAGE_DIRECTORY.parents[1]
)

TEMPORARY_NAME_PATTERN = re.compile(
    r"\.partial\.(?P<host_id>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{32}(\..*)?"
)
# A process on another host cannot be polled, so its temporary files expire by age.
MAX_TEMPORARY_AGE_SECONDS = 7 * 24 * 3600


def hash_values(*values: object) -> str:
    """Return a stable 24-digit hash of JSON-serialisable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_write_problem(directory: Path) -> str | None:
    """Return a message if `directory` can be neither created nor written to."""
    candidates = (directory, *directory.absolute().parents)
    ancestor = next(path for path in candidates if os.path.exists(path))
    if ancestor.is_dir() and os.access(ancestor, os.W_OK):
        return None
    return f"{ancestor} is not a writable directory."


def check_disk_space(directory: Path) -> None:
    """Raise OSError if the disk is full, which libraries report inconsistently or not at all."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe_file:
            probe_file.write(os.urandom(2**16))  # a compressing file system stores zeros for free
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from None


def preallocate_file(file: IO[bytes], byte_count: int) -> None:
    """Allocate `file` before it is memory-mapped: on a full disk, a sparse write raises SIGBUS."""
    os.posix_fallocate(file.fileno(), 0, byte_count)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so no reader sees a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer_id = f"{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex}"
    temporary_path = path.with_name(f".partial.{writer_id}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except Exception:
        check_disk_space(path.parent)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_buffered(path: Path) -> Iterator[io.BytesIO]:
    """Yield a buffer that is written atomically to `path`.

    On a full disk, NumPy and Pillow can truncate a file without raising.
    """
    buffer = io.BytesIO()
    yield buffer
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def remove_abandoned_files(*directories: str | Path) -> None:
    """Delete the temporary files of killed processes, and keep those of running ones."""
    for directory in directories:
        for parent, _, names in os.walk(directory):
            for match in filter(None, map(TEMPORARY_NAME_PATTERN.fullmatch, names)):
                temporary_path = Path(parent, match[0])
                with suppress(OSError):  # renamed meanwhile, or owned by another user
                    if _is_abandoned(temporary_path, match["host_id"], int(match["pid"])):
                        temporary_path.unlink()


def _is_abandoned(temporary_path: Path, host_id: str, pid: int) -> bool:
    if host_id == _get_host_id():
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
    return time.time() - temporary_path.stat().st_mtime > MAX_TEMPORARY_AGE_SECONDS


def _get_host_id() -> str:
    return hash_values(socket.gethostname())[:8]


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. For a file with a fixed structure, use `read_record`."""
    return json.loads(path.read_bytes())


def write_json(value: object, path: Path) -> None:
    """Write `value` to `path` atomically, as UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")
