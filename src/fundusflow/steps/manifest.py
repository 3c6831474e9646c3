"""The step that writes `manifest.json`: the inputs, software and outputs of a run."""

from pathlib import Path

from fundusflow import __version__
from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.core.code_hash import COMPANION_SUFFIXES
from fundusflow.core.files import BUNDLE_DIRECTORY, PACKAGE_DIRECTORY, hash_file, read_json
from fundusflow.core.job import Job
from fundusflow.core.records import JsonObject, read_record, validate_settings, write_record
from fundusflow.release.manifest import (
    RENDER_RECORD_NAME,
    CohortInputs,
    Manifest,
    RenderRecord,
    ReportSection,
    RunInputs,
    get_object,
)
from fundusflow.report.rendering import read_rendered_hashes
from fundusflow.steps.packages import read_package_versions

SOURCE_SUFFIXES = {".py", ".smk", *COMPANION_SUFFIXES}
SOURCE_HASH_LENGTH = 16


@validate_settings
def write_manifest(
    job: Job,
    *,
    config: JsonObject,
    input_files: dict[str, Path],
    sections: list[ReportSection],
    commit: str | None,
    snakemake_version: str,
) -> None:
    """Write the manifest. `config` is redacted, and `input_files` are the files that it names."""
    root = job.output["manifest"].parent
    rendered_directories = [path for section in sections for path in section.directories]
    render_records = [
        read_record(RenderRecord, directory / RENDER_RECORD_NAME)
        for directory in rendered_directories
        if directory.is_relative_to(root / "studies")
    ]
    output_paths = [*job.inputs["results"], *job.inputs["features"], *job.inputs["locks"]]
    # A release must contain every input of a rendering job, to repeat that job.
    output_paths += [root / path for record in render_records for path in record.list_input_paths()]
    output_hashes = _hash_outputs(output_paths, rendered_directories)
    manifest = Manifest(
        fundusflow=__version__,
        commit=commit,
        synthetic_cohorts=[
            name
            for name in get_object(config, "cohorts")
            if "phantom" in get_object(config, "cohorts", name)
        ],
        config=config,
        inputs=_describe_inputs(job, input_files),
        packages=read_package_versions(job.inputs["packages"], snakemake_version),
        code=_hash_source(PACKAGE_DIRECTORY) | _hash_source(BUNDLE_DIRECTORY / "workflow"),
        sections=[section.make_relative_to(root) for section in sections],
        render_records=render_records,
        outputs={
            path.relative_to(root).as_posix(): output_hashes[path] for path in sorted(output_hashes)
        },
    )
    write_record(manifest, job.output["manifest"])


def _describe_inputs(job: Job, input_files: dict[str, Path]) -> RunInputs:
    cohorts = {}
    for path in job.inputs["metadata"]:  # cohorts/NAME/work/metadata.json
        metadata = read_record(CohortMetadata, path)
        cohorts[path.parents[1].name] = CohortInputs(
            file_count=metadata.file_count,
            images_hash=metadata.images_hash,
            sheet_sha256=metadata.sheet_sha256,
            has_patient_ids=metadata.has_patient_ids,
        )
    return RunInputs(
        cohorts=cohorts,
        weights=sorted({hash_file(path) for path in job.inputs["weights"]}),
        files={
            key: hash_file(path)
            for key, path in input_files.items()
            if not key.endswith(".weights")
        },
        diameters={
            f"{path.parents[1].name}/{path.stem}": read_json(path)["diameter"]
            for path in job.inputs["feature_settings"]  # cohorts/NAME/features/TABLE.json
        },
    )


def _hash_outputs(paths: list[Path], rendered_directories: list[Path]) -> dict[Path, str]:
    """Return the SHA-256 of each file at or under `paths`, and in `rendered_directories`.

    The latter keep the hashes that their jobs recorded, so a file edited since is not adopted.
    """
    hashes = {
        file: hash_file(file)
        for path in set(paths) - set(rendered_directories)
        for file in _list_files(path)
    }
    for directory in rendered_directories:
        hashes |= read_rendered_hashes(directory)
    return hashes


def _hash_source(directory: Path) -> dict[str, str]:
    """Return a hash of each source file in `directory`, by its path from the parent."""
    relative_paths = (file.relative_to(directory.parent) for file in sorted(_list_files(directory)))
    return {
        path.as_posix(): hash_file(directory.parent / path)[:SOURCE_HASH_LENGTH]
        for path in relative_paths
        if path.suffix in SOURCE_SUFFIXES and "bundle" not in path.parts
    }


def _list_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the files under it, without hidden ones."""
    candidates = path.rglob("*") if path.is_dir() else [path]
    return [file for file in candidates if file.is_file() and not file.name.startswith(".")]
