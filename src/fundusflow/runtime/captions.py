"""Captions for `snakemake --report`, read from the `index.json` of tables and figures."""

import re
from collections.abc import Mapping
from pathlib import Path

from fundusflow.core.files import read_json
from fundusflow.release.manifest import RenderStage

REPORTED_SUFFIXES = {"tables": "csv", "figures": "png"}


class Captions:
    """A lookup of captions at report time, since a directory's files are unknown before its job.

    Snakemake passes a caption only the wildcards of its file, so each directory gets its own
    wildcard name.
    """

    def __init__(self) -> None:
        self._directory_by_wildcard: dict[str, tuple[RenderStage, Path]] = {}

    def __repr__(self) -> str:
        return "from index.json"

    def register_directory(self, stage: RenderStage, directory: str) -> str:
        """Register a directory of tables or figures, and return the pattern of its files."""
        wildcard = f"{stage}{len(self._directory_by_wildcard)}"
        self._directory_by_wildcard[wildcard] = stage, Path(directory)
        return f"{{{wildcard}}}.{REPORTED_SUFFIXES[stage]}"

    def format_caption(self, wildcards: Mapping[str, str]) -> str:
        """Return the caption of the file that matched `wildcards`, as reStructuredText."""
        [(wildcard, name)] = wildcards.items()
        stage, directory = self._directory_by_wildcard[wildcard]
        entries = {entry["name"]: entry for entry in read_json(directory / "index.json")[stage]}
        entry = entries.get(name, {"title": name})  # a user may have saved a file there
        description = entry.get("caption") or entry.get("note", "")
        return f"**{_escape_markup(entry['title'])}.** {_escape_markup(description)}"


def _escape_markup(text: str) -> str:
    """Escape all ASCII punctuation, so that a user's text has no meaning in reStructuredText."""
    return re.sub(r"([^a-zA-Z0-9 \x80-\U0010ffff])", r"\\\1", " ".join(text.split()))
