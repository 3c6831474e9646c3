"""Typed records: the base class of every structure that is stored as JSON or passed to a step."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, JsonValue, validate_call

from fundusflow.core.files import read_json, write_json

# JSON without a fixed structure: unvalidated input, or the config of a stored release.
JsonObject = dict[str, JsonValue]


class Record(BaseModel):
    """An immutable, validated structure. A field's alias, if it has one, is its stored key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
        protected_namespaces=(),
        defer_build=True,  # a job validates few of the classes that it imports
    )

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes` applied. The keys are field names."""
        if unknown_fields := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {sorted(unknown_fields)}")
        return self.model_copy(update=changes)

    def to_json(self) -> JsonObject:
        """Return the record as JSON-serialisable values, under its stored keys."""
        return self.model_dump(mode="json")


def read_record[RecordType: Record](record_type: type[RecordType], path: Path) -> RecordType:
    """Read the JSON file at `path` as a `record_type`."""
    return record_type.model_validate(read_json(path))


def write_record(record: Record, path: Path) -> None:
    """Write `record` to `path` atomically, as JSON."""
    write_json(record.to_json(), path)


def convert_to_json(value: object) -> JsonValue:
    """Convert the records, paths and tuples inside `value` to JSON-serialisable values."""
    if isinstance(value, Record):
        return value.to_json()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{type(value).__name__} is not JSON-serialisable")


def iterate_paths(value: object, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield each `Path` inside `value`, with its dotted key."""
    if isinstance(value, Path):
        yield prefix.removesuffix("."), value
    elif isinstance(value, Record):
        yield from iterate_paths(vars(value), prefix)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from iterate_paths(item, f"{prefix}{key}.")
    elif isinstance(value, list | tuple):
        yield from iterate_paths(dict(enumerate(value)), prefix)


def validate_settings[StepFunction: Callable[..., Any]](step: StepFunction) -> StepFunction:
    """Decorate a step, so that the JSON settings of its rule arrive as their annotated types."""
    return validate_call(config=ConfigDict(defer_build=True))(step)
