"""The scope of a rendering job: the style that holds in it, and the record of the files it wrote.

Rendering code reads the style when it is called, so the order of imports does not matter.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fundusflow.config.project import StyleConfig
from fundusflow.core.files import hash_file
from fundusflow.core.records import Record, read_record, write_record

# Okabe and Ito's colour-blind-safe palette.
DEFAULT_PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7"),
    *("#E69F00", "#56B4E9", "#000000", "#F0E442"),
)
DEFAULT_STYLE = StyleConfig()
FILE_HASHES_NAME = ".hashes.json"

_current_style = ContextVar("current_style", default=DEFAULT_STYLE)


class RenderedFiles(Record):
    """The SHA-256 of each file that a rendering job wrote, by file name."""

    hashes: dict[str, str]


@contextmanager
def use_style(style: StyleConfig) -> Iterator[None]:
    """Apply `style` to the tables and figures that are built or written inside the context."""
    token = _current_style.set(style)
    try:
        yield
    finally:
        _current_style.reset(token)


@contextmanager
def render_directory(style: StyleConfig, directory: Path) -> Iterator[None]:
    """Apply `style` inside the context, and then record the hash of each file in `directory`.

    The manifest lists these hashes, so a release detects a file that was edited after its job.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with use_style(style):
        yield
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    rendered_files = RenderedFiles(hashes={path.name: hash_file(path) for path in paths})
    write_record(rendered_files, directory / FILE_HASHES_NAME)


def read_rendered_hashes(directory: Path) -> dict[Path, str]:
    """Return the hash of each file in `directory` as its job wrote it, ignoring later changes."""
    rendered_files = read_record(RenderedFiles, directory / FILE_HASHES_NAME)
    return {directory / name: sha256 for name, sha256 in rendered_files.hashes.items()}


def get_style() -> StyleConfig:
    """Return the style of the innermost `use_style` context, or else the default style."""
    return _current_style.get()


def get_palette() -> list[str]:
    """Return the series colours: those of `style.colours`, then the remaining default ones."""
    style_colours = [colour.upper() for colour in get_style().colours]
    return [*style_colours, *(colour for colour in DEFAULT_PALETTE if colour not in style_colours)]


def apply_labels(text: str) -> str:
    """Replace the whole words and phrases of `style.labels` in `text`, the longest first.

    A phrase also matches across a line break, and its replacement is then wrapped.
    """
    labels = {" ".join(phrase.split()): label for phrase, label in get_style().labels.items()}
    if not labels:
        return text
    patterns = (
        r"\s+".join(map(re.escape, phrase.split())) for phrase in sorted(labels, key=len)[::-1]
    )

    def get_replacement(match: re.Match[str]) -> str:
        label = labels[" ".join(match[0].split())]
        line_width = max(map(len, text.splitlines()))
        is_wrapped = "\n" in match[0]
        return textwrap.fill(label, line_width, break_long_words=False) if is_wrapped else label

    return re.sub(rf"(?<!\w)(?:{'|'.join(patterns)})(?!\w)", get_replacement, text)


def get_display_order(names: Iterable[object]) -> list[int]:
    """Return the indices of `names` in display order.

    The names in `style.class_order` are permuted among their positions. The others do not move.
    """
    rank_by_name = {str(name): rank for rank, name in enumerate(get_style().class_order)}
    ranks = [rank_by_name.get(str(name)) for name in names]
    ranked_indices = iter(
        sorted((rank, index) for index, rank in enumerate(ranks) if rank is not None)
    )
    return [index if rank is None else next(ranked_indices)[1] for index, rank in enumerate(ranks)]


def sort_class_indices(class_indices: Iterable[int], classes: list[str]) -> list[int]:
    """Return `class_indices`, which index `classes`, in display order."""
    indices = list(class_indices)
    return [indices[position] for position in get_display_order(classes[i] for i in indices)]
