"""The arguments that a rule passes to its step. This module also loads under Python 3.9."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """A rule's named files and its execution context.

    `input` holds the inputs that are a single path. `inputs` holds every input, as a list.
    """

    input: dict[str, Path]
    output: dict[str, Path]
    cache: Path
    inputs: dict[str, list[Path]] = field(default_factory=dict)
    wildcards: dict[str, str] = field(default_factory=dict)
    threads: int = 1
    synthetic: bool = False

    def get_shard_mask(self, keys: Iterable[str], shard_count: int) -> list[bool]:
        """Return, for each key, whether it belongs to the shard in the job's `shard` wildcard."""
        shard_index = int(self.wildcards["shard"])
        return [zlib.crc32(key.encode()) % shard_count == shard_index for key in keys]


class CodeReference(str):
    """The `module:function` path of a function that a step receives as a setting.

    The workflow adds that function's code to the step's rerun hash.
    """

    __slots__ = ()
