"""The records of a run and a release: `manifest.json`, `release.json` and render jobs."""

import os
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import Field

from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import JsonObject, Record

# Increment it when a reader of the previous version could misread a new release, and extend
# `migration`. Every earlier version must still open: tests/release/ has an archive of each.
FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
RENDER_RECORD_NAME = ".job.json"
DRIVER_ENVIRONMENT = "driver"

RenderStage = Literal["tables", "figures"]
RENDER_STAGES: tuple[RenderStage, ...] = ("tables", "figures")


class ReleaseDescription(Record):
    """The content of `release.json`."""

    format_version: int
    name: str
    created: str  # ISO 8601, in UTC
    fundusflow: str  # the version that computed the results


class ReportSection(Record):
    """The directories from which one cohort's or study's section of the report is assembled."""

    title: str
    tables: Path
    figures: Path | None = None

    @property
    def directories(self) -> list[Path]:
        """`tables`, and `figures` if there is one."""
        return [self.tables, self.figures] if self.figures else [self.tables]

    def make_relative_to(self, root: Path) -> ReportSection:
        """Return the section with its directories relative to `root`."""
        figures = self.figures.relative_to(root) if self.figures else None
        return self.replace(tables=self.tables.relative_to(root), figures=figures)


class RenderRecord(Record):
    """The inputs of a study's rendering job, from which a release repeats that job.

    It names no code and no setting: both follow from the study's entry in the manifest's config.
    Paths are relative to the study's directory.
    """

    study: str
    stage: RenderStage
    synthetic: bool
    input: dict[str, str]  # the inputs that are a single path
    inputs: dict[str, list[str]]  # every input, as a list

    @classmethod
    def from_job(cls, job: Job, stage: RenderStage) -> RenderRecord:
        """Describe `job`, whose output `stage` is a subdirectory of its study's directory."""

        def get_relative_path(path: Path) -> str:
            return Path(os.path.relpath(path, job.output[stage].parent)).as_posix()

        return cls(
            study=job.wildcards["study"],
            stage=stage,
            synthetic=job.synthetic,
            input={name: get_relative_path(path) for name, path in job.input.items()},
            inputs={
                name: list(map(get_relative_path, paths)) for name, paths in job.inputs.items()
            },
        )

    def list_input_paths(self) -> list[PurePosixPath]:
        """Return every input, relative to the results directory.

        Raises ValueError for an input outside the study's directory, which may be private.
        """
        paths = [PurePosixPath(path) for paths in self.inputs.values() for path in paths]
        if external_paths := [str(path) for path in paths if ".." in path.parts]:
            raise ValueError(
                f"The {self.stage} of study '{self.study}' must be rendered from the study's own "
                f"directory, not from {external_paths}."
            )
        return ["studies" / PurePosixPath(self.study) / path for path in paths]

    def build_job(self, source_root: Path, output_root: Path, cache: Path) -> Job:
        """Return the job that reads a release at `source_root`, and writes under `output_root`."""
        study_path = f"studies/{self.study}"

        def resolve_input(path: str) -> Path:
            return join_within(source_root, f"{study_path}/{path}")

        return Job(
            input={name: resolve_input(path) for name, path in self.input.items()},
            inputs={name: list(map(resolve_input, paths)) for name, paths in self.inputs.items()},
            output={self.stage: join_within(output_root, f"{study_path}/{self.stage}")},
            cache=cache,
            wildcards={"study": self.study},
            synthetic=self.synthetic,
        )


class CohortInputs(Record):
    """What identifies a cohort's images and sheet, without naming any."""

    file_count: int = Field(validation_alias="images", serialization_alias="images")
    images_hash: str
    sheet_sha256: str | None
    has_patient_ids: bool


class RunInputs(Record):
    """The inputs of a run, by their hashes."""

    cohorts: dict[str, CohortInputs]
    weights: list[str]  # the SHA-256 of each pretrained checkpoint
    files: dict[str, str]  # the SHA-256 of any other file, by the config key that names it
    diameters: dict[str, int | str]  # the resolved `diameter`, by "cohort/feature table"


class Manifest(Record):
    """The content of `manifest.json`: the inputs, software and outputs of a run.

    Paths are relative to the results directory.
    """

    fundusflow: str  # the version
    commit: str | None
    synthetic_cohorts: list[str]
    config: JsonObject  # from `ProjectConfig.redact`, with `device` resolved
    inputs: RunInputs
    packages: dict[str, dict[str, str]]  # versions by environment and package
    code: dict[str, str]  # hashes by source file
    sections: list[ReportSection]
    render_records: list[RenderRecord]
    outputs: dict[str, str]  # SHA-256 by path

    def get_study_settings(self, study_name: str) -> JsonObject:
        """Return the redacted settings of one study."""
        return get_object(self.config, "studies", study_name)


def get_object(value: JsonObject, *keys: str) -> JsonObject:
    """Return the JSON object at the path `keys` in `value`, or an empty one if there is none."""
    for key in keys:
        item = value.get(key)
        value = item if isinstance(item, dict) else {}
    return value


def join_within(root: Path, path: str | Path) -> Path:
    """Return `root / path`. Raises UserError if `path`, which a release names, leaves `root`."""
    if not (root / path).resolve().is_relative_to(root.resolve()):
        raise UserError(f"The release names {path}, which is outside it.")
    return root / path
