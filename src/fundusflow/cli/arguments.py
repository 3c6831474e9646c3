"""Argument handling and terminal output that several commands share."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fundusflow.cohort.listing import require_images
from fundusflow.core.errors import UserError
from fundusflow.core.files import find_write_problem, write_json

DEFAULT_CONFIG_PATH = Path("config.yaml")


def resolve_image_paths(path: Path) -> tuple[Path, list[str]]:
    """Return a directory and the image names in it, for `path`: one image or a directory."""
    if path.is_file():
        return path.parent, [path.name]
    if not path.is_dir():
        raise UserError(f"There is no directory {path}.")
    return path, require_images(path)


def check_output_path(output_path: Path) -> None:
    """Raise UserError unless `output_path` names a CSV file that can be written."""
    if output_path.suffix.lower() != ".csv" or output_path.is_dir():
        raise UserError(f"--output must name a .csv file, not {output_path}.")
    if problem := find_write_problem(output_path.absolute().parent):
        raise UserError(f"Cannot write {output_path}: {problem}")


def sanitize_terminal_text(text: str) -> str:
    """Replace control characters, so that a cell or a file name cannot send escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def write_temporary_json(value: object) -> Iterator[Path]:
    """Yield the path of `value` as a JSON file, in a temporary directory of its own."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "input.json")
        write_json(value, path)
        yield path
