"""Conversion of a stored release's manifest to the current format. The release is not modified.

A format-1 manifest differs in three ways:

- Its `drawings` name a module and its keyword arguments, in place of a study and a stage.
- Its config has a derived key, and redacts a list as a string.
- It keys an input file by the last component of the setting that names it.
"""

from collections.abc import Iterator
from copy import deepcopy

from pydantic import JsonValue

from fundusflow.config.base import PRIVATE
from fundusflow.core.errors import UserError
from fundusflow.core.records import JsonObject, Record
from fundusflow.release.manifest import Manifest, RenderRecord, RenderStage, get_object

# These are opaque IDs that format 1 stores. They are never imported.
FORMAT_1_STAGES: dict[str, RenderStage] = {
    "fundusflow.studies.acquisition_effect.tables": "tables",
    "fundusflow.studies.acquisition_effect.figures": "figures",
    "fundusflow.studies.radiomics.tables": "tables",
    "fundusflow.studies.radiomics.figures": "figures",
    "fundusflow.studies.staging.tables": "tables",
    "fundusflow.studies.staging.figures": "figures",
    "fundusflow.studies.temporal.tables": "tables",
    "fundusflow.studies.temporal.figures": "figures",
}


class Format1RenderRecord(Record):
    """An entry of a format-1 manifest's `drawings`. Paths are relative to the release."""

    module: str
    settings: JsonObject  # a copy of part of the manifest's config
    synthetic: bool
    wildcards: dict[str, str]
    input: dict[str, str]
    inputs: dict[str, list[str]]
    output: dict[str, str]


def migrate_manifest(stored_manifest: JsonObject, format_version: int) -> Manifest:
    """Parse the `manifest.json` of a release whose format is `format_version`."""
    if format_version == 1:
        stored_manifest = _convert_format_1(stored_manifest)
    return Manifest.model_validate(stored_manifest)


def _convert_format_1(stored_manifest: JsonObject) -> JsonObject:
    manifest = deepcopy(stored_manifest)
    format_1_records = manifest.pop("drawings")
    if not isinstance(format_1_records, list):
        raise TypeError("`drawings` must be a list")
    manifest["render_records"] = [
        _convert_render_record(Format1RenderRecord.model_validate(format_1_record)).to_json()
        for format_1_record in format_1_records
    ]
    config, inputs = get_object(manifest, "config"), get_object(manifest, "inputs")
    for study_name in get_object(config, "studies"):
        _normalize_study(get_object(config, "studies", study_name))
    inputs["files"] = {
        _expand_file_key(key, config): sha256 for key, sha256 in get_object(inputs, "files").items()
    }
    return manifest


def _convert_render_record(format_1_record: Format1RenderRecord) -> RenderRecord:
    if format_1_record.module not in FORMAT_1_STAGES:
        raise UserError(
            f"The release names {format_1_record.module}, which renders no table or figure."
        )
    study_name = format_1_record.wildcards["study"]
    prefix = f"studies/{study_name}/"
    inputs = {
        name: [path.removeprefix(prefix) for path in paths]
        for name, paths in format_1_record.inputs.items()
    }
    # Format 1 stores an optional table as a list of at most one path.
    single_inputs = {
        name: paths[0]
        for name, paths in inputs.items()
        if name in format_1_record.input or (len(paths) == 1 and paths[0].endswith(".parquet"))
    }
    return RenderRecord(
        study=study_name,
        stage=FORMAT_1_STAGES[format_1_record.module],
        synthetic=format_1_record.synthetic,
        input=single_inputs,
        inputs=inputs,
    )


def _normalize_study(settings: JsonObject) -> None:
    """Edit a study's `settings` in place, to match what `ProjectConfig.redact` returns."""
    settings.pop("labels", None)  # derived from `label`
    follow_up = get_object(settings, "follow_up")
    if follow_up.get("visits") == PRIVATE:
        follow_up["visits"] = [PRIVATE]


def _expand_file_key(key: str, config: JsonObject) -> str:
    """Return the full key of a path setting, as "studies.a.splits.keep" for "studies.a.keep".

    If several settings match, format 1 stored the hash of the last.
    """
    *parent_keys, last_key = key.split(".")
    parent_section = get_object(config, *parent_keys)
    matches = [
        full_key
        for full_key in _iterate_private_keys(parent_section, ".".join(parent_keys))
        if full_key.endswith(f".{last_key}")
    ]
    return matches[-1] if matches else key


def _iterate_private_keys(value: JsonValue, key: str) -> Iterator[str]:
    """Yield the dotted key of each redacted value inside `value`, whose own key is `key`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_private_keys(item, f"{key}.{name}")
    elif value == PRIVATE:
        yield key
