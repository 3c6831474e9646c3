"""A release's directory: writing it, and opening it with every hash verified."""

import re
import shutil
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import yaml

from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file, read_json
from fundusflow.core.records import read_record, write_record
from fundusflow.release.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest, ReleaseDescription
from fundusflow.release.migration import migrate_manifest

DESCRIPTION_NAME, CHECKSUMS_NAME, CONFIG_NAME = "release.json", "SHA256SUMS", "config.yaml"
LOCKS_DIRECTORY = "environments/locks"
RELEASE_NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}")
# Patterns of shareable results, each with the template of its release path. All else is private.
SHAREABLE_PATHS = (
    (r"(studies/.+|report\.html|cohorts/[^/]+/(?:tables|figures)/.+)", r"\1"),
    (r"(cohorts/[^/]+)/work/(features/[^/]+\.parquet)", r"\1/\2"),
    (r"work/packages/([^/]+\.yaml)", r"environments/\1"),
)
# File managers and office programs create these files when a directory or document is opened.
IGNORED_NAME_PATTERN = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.+|~\$.+|\.~lock\..+")
MAX_LISTED_PATHS = 20
WRITE_PERMISSION_BITS = 0o222


@dataclass(frozen=True)
class Release:
    """A verified release, with its manifest in the current format."""

    directory: Path
    description: ReleaseDescription
    manifest: Manifest
    hashes: dict[str, str]  # SHA-256 by path, relative to `directory`


def get_new_release_directory(releases_directory: Path, name: str) -> Path:
    """Return the directory for a release called `name`, which must be valid and unused."""
    if not RELEASE_NAME_PATTERN.fullmatch(name):
        raise UserError(
            f"'{name}' cannot name a release. Use up to 100 letters, digits, '.', '_' and '-', "
            "such as v1.0 or submission."
        )
    directory = releases_directory / name
    if directory.exists():
        raise UserError(
            f"{directory} exists, and a release is never overwritten. Choose another name."
        )
    return directory


def write_release(results_directory: Path, directory: Path, lock_paths: list[Path]) -> None:
    """Copy the shareable results and the environments' `lock_paths` to `directory`, atomically."""
    temporary_directory = directory.with_name(f".partial.{uuid.uuid4().hex}")
    try:
        (temporary_directory / LOCKS_DIRECTORY).mkdir(parents=True)
        _write_files(results_directory, temporary_directory, directory.name, lock_paths)
        temporary_directory.rename(directory)  # fails if another process took the name meanwhile
    except OSError as error:
        raise UserError(f"Could not write {directory}, and nothing was released: {error}") from None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _write_files(
    results_directory: Path, directory: Path, name: str, lock_paths: list[Path]
) -> None:
    manifest = read_record(Manifest, results_directory / MANIFEST_NAME)
    hashes = _copy_results(manifest, results_directory, directory)
    description = ReleaseDescription(
        format_version=FORMAT_VERSION,
        name=name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        fundusflow=manifest.fundusflow,
    )
    write_record(description, directory / DESCRIPTION_NAME)
    write_record(manifest, directory / MANIFEST_NAME)
    config_text = yaml.safe_dump(manifest.config, sort_keys=False, allow_unicode=True)
    (directory / CONFIG_NAME).write_text(config_text, "utf-8")
    for path in (DESCRIPTION_NAME, MANIFEST_NAME, CONFIG_NAME):
        hashes[path] = hash_file(directory / path)
    for lock_path in lock_paths:
        path = f"{LOCKS_DIRECTORY}/{lock_path.name}"
        hashes[path] = hash_file(shutil.copyfile(lock_path, directory / path))
    checksum_lines = [f"{hashes[path]}  {path}\n" for path in sorted(hashes)]
    (directory / CHECKSUMS_NAME).write_text("".join(checksum_lines), "utf-8")
    for path in (*hashes, CHECKSUMS_NAME):
        (directory / path).chmod((directory / path).stat().st_mode & ~WRITE_PERMISSION_BITS)


def _copy_results(manifest: Manifest, results_directory: Path, directory: Path) -> dict[str, str]:
    """Copy the manifest's shareable outputs, and return their hashes by path in the release.

    Raises UserError if one differs from its hash in the manifest.
    """
    hashes, modified_paths = {}, []
    for path, expected_hash in manifest.outputs.items():
        if not (release_path := _get_release_path(path)):
            continue
        if (source_path := results_directory / path).is_file():
            (directory / release_path).parent.mkdir(parents=True, exist_ok=True)
            hashes[release_path] = hash_file(shutil.copyfile(source_path, directory / release_path))
        if hashes.get(release_path) != expected_hash:
            modified_paths.append(path)
    if modified_paths:
        raise UserError(
            f"These files in {results_directory} were edited or deleted after the run:"
            f"{_format_lines(modified_paths)}\n"
            "`fundusflow run figures` restores tables and figures. For another file, use "
            "`fundusflow run --forcerun FILE all`."
        )
    return hashes


def _get_release_path(results_path: str) -> str | None:
    """Return the path in a release of a file in the results, or None if the file is private."""
    for pattern, template in SHAREABLE_PATHS:
        if match := re.fullmatch(pattern, results_path):
            return match.expand(template)
    return None


def open_release(directory: Path) -> Release:
    """Verify every file in `directory` against its hash, and return the release."""
    try:
        stored_description = read_json(directory / DESCRIPTION_NAME)
        # A newer format may have other keys, so its version is tested before validation.
        if (format_version := stored_description["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format version {format_version}, and this fundusflow reads up "
                f"to {FORMAT_VERSION}. Upgrade to open it."
            )
        description = ReleaseDescription.model_validate(stored_description)
        checksum_lines = (directory / CHECKSUMS_NAME).read_text("utf-8").splitlines()
        hashes = {path: sha256 for sha256, path in (line.split("  ", 1) for line in checksum_lines)}
    except OSError, ValueError, KeyError, TypeError:
        raise UserError(
            f"{directory} is damaged or is not a release: it needs a readable {DESCRIPTION_NAME} "
            f"and {CHECKSUMS_NAME}."
        ) from None
    if problems := _find_modified_files(directory, hashes):
        raise UserError(f"{directory} is not as it was released:{_format_lines(problems)}")
    try:
        manifest = migrate_manifest(read_json(directory / MANIFEST_NAME), format_version)
    except ValueError, KeyError, TypeError:
        raise UserError(
            f"{directory / MANIFEST_NAME} is not a manifest of format version {format_version}."
        ) from None
    return Release(directory, description, manifest, hashes)


def _find_modified_files(directory: Path, hashes: dict[str, str]) -> list[str]:
    """Return one line per file that was changed, is missing or was added."""
    actual_paths = {
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_file() and not IGNORED_NAME_PATTERN.fullmatch(path.name)
    } - {CHECKSUMS_NAME}
    common_paths = actual_paths & hashes.keys()
    paths_by_status = {
        "changed": {path for path in common_paths if hash_file(directory / path) != hashes[path]},
        "missing": {*hashes, MANIFEST_NAME} - actual_paths,
        "added": actual_paths - hashes.keys(),
    }
    return [
        f"{status}: {path}" for status, paths in paths_by_status.items() for path in sorted(paths)
    ]


def _format_lines(lines: list[str]) -> str:
    """Indent the first MAX_LISTED_PATHS of `lines`, and count the others."""
    omitted_count = len(lines) - MAX_LISTED_PATHS
    summary = [f"and {omitted_count:,} more"] if omitted_count > 0 else []
    return "".join(f"\n  {line}" for line in lines[:MAX_LISTED_PATHS] + summary)
