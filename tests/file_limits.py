"""A limit on file size, which simulates a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]
