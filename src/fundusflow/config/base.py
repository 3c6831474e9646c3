"""The base class of config sections, and the field types that they share."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    WrapSerializer,
)

from fundusflow.core.records import JsonObject, Record

PRIVATE = "(private)"
NAME_PATTERN = r"^\w[\w-]*$"
# Keys of pydantic's validation and serialisation contexts.
CONFIG_DIRECTORY, REDACT = "config_directory", "redact"


class ConfigSection(Record):
    """A mapping in the config. An optional key that is omitted has the value None."""

    def find_problems(self) -> Iterator[str]:
        """Yield a message for each combination of individually valid settings that is invalid.

        A message starts with the key that it concerns, relative to this section.
        """
        yield from ()

    def redact(self) -> JsonObject:
        """Return the settings with every path and patient-identifying value replaced by PRIVATE.

        A path can name a hospital, a user or a patient. So can the values in a condition, such as
        the record numbers of patients who withdrew.
        """
        return self.model_dump(mode="json", exclude_none=True, context={REDACT: True})


def is_redacting(info: SerializationInfo) -> bool:
    """Return whether a serialiser was called by `ConfigSection.redact`."""
    return bool(info.context and info.context.get(REDACT))


def collect_problems(value: object, prefix: str = "") -> Iterator[str]:
    """Yield the problems of every section inside `value`, each prefixed with its dotted key."""
    if isinstance(value, ConfigSection):
        yield from (f"{prefix}{problem}" for problem in value.find_problems())
        value = vars(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from collect_problems(item, f"{prefix}{key}.")


def _redact_value(
    value: object, serialize: SerializerFunctionWrapHandler, info: SerializationInfo
) -> Any:
    return PRIVATE if is_redacting(info) else serialize(value)


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the config's directory, if the validation context names one.

    The result is relative inside the working directory, so that a moved project reruns nothing.
    """
    if not (info.context and CONFIG_DIRECTORY in info.context):
        return path
    path = Path(os.path.abspath(info.context[CONFIG_DIRECTORY] / path.expanduser()))
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _convert_key(key: object) -> object:
    """Spell a number or a Boolean as JSON does, since YAML allows either as a key."""
    return json.dumps(key) if key is None or isinstance(key, int | float) else key


ConfigPath = Annotated[Path, AfterValidator(_resolve_path), WrapSerializer(_redact_value)]
PrivateText = Annotated[str, WrapSerializer(_redact_value)]
TextKey = Annotated[str, BeforeValidator(_convert_key)]
ClassName = str | int | bool
CellValue = str | int | float | bool
Fraction = Annotated[float, Field(ge=0, le=1)]

# JSON Schema keywords that pydantic has no argument for.
UNIQUE_ITEMS: JsonObject = {"uniqueItems": True}
TEXT_KEYS: JsonObject = {"propertyNames": {"type": "string"}}
NAME_KEYS: JsonObject = {"propertyNames": {"type": "string", "pattern": NAME_PATTERN}}
