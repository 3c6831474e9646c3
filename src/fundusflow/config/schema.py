"""The JSON Schema of the config models, and the messages for a config that violates it.

A config is validated against the schema before pydantic parses it. JSON Schema's types are strict,
and each of its errors carries the key's description and the neighbouring keys, for the message.
"""

import copy
import re
from collections.abc import Iterator
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fundusflow.config.base import CONFIG_DIRECTORY, ConfigSection
from fundusflow.core.errors import format_suggestion, raise_problems

EXPONENT_PATTERN = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")
TYPE_DESCRIPTIONS = {
    "object": "a group of `key: value` settings",
    "array": "a list, such as [a, b]",
    "string": "text (put it in quotes)",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}


class _SchemaGenerator(GenerateJsonSchema):
    """A generator whose optional keys must be omitted, and whose tagged unions are conditionals."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        json_schema = super().default_schema(schema)
        if json_schema.get("default") is None:
            json_schema.pop("default", None)
        return json_schema

    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, ConfigSection):
            return dft.model_dump(mode="json", exclude_unset=True)
        if isinstance(dft, dict):
            return {key: self.encode_default(item) for key, item in dft.items()}
        return super().encode_default(dft)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        key = str(schema["discriminator"])
        branches = [
            {
                "if": {"required": [key], "properties": {key: {"const": tag}}},
                "then": self.generate_inner(choice),
            }
            for tag, choice in schema["choices"].items()
        ]
        tag_schema = {"description": f"The {key} of study.", "enum": list(schema["choices"])}
        properties = {key: tag_schema}
        return {"type": "object", "required": [key], "properties": properties, "allOf": branches}

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value  # defaults keep their order


@cache
def build_json_schema(section_type: type[ConfigSection]) -> JsonSchemaValue:
    """Return the JSON Schema of `section_type`, with every reference inlined."""
    schema = section_type.model_json_schema(schema_generator=_SchemaGenerator)
    definitions = schema.pop("$defs", {})

    def inline_references(node: Any) -> Any:
        if isinstance(node, list):
            return [inline_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            target = definitions[node["$ref"].rpartition("/")[2]]
            node = {k: v for k, v in (target | node).items() if k not in ("$ref", "title")}
        return {key: inline_references(value) for key, value in node.items()}

    return {"$schema": GenerateJsonSchema.schema_dialect, **inline_references(schema)}


def parse_section[Section: ConfigSection](
    section_type: type[Section], settings: object, config_path: Path
) -> Section:
    """Validate `settings` from the file `config_path`, and resolve its paths against that file.

    Raises one UserError that lists every violation of the schema.
    """
    settings = _convert_exponents(section_type, settings)
    raise_problems(find_violations(section_type, settings), config_path)
    context = {CONFIG_DIRECTORY: config_path.absolute().parent}
    return section_type.model_validate(settings, context=context)


def find_violations(section_type: type[ConfigSection], settings: object) -> list[str]:
    """Return a message for each way in which `settings` violates the schema of `section_type`."""
    errors = _list_errors(section_type, settings)
    # A misspelt key is also a missing one. Report it once.
    unknown_key_paths = {
        tuple(e.absolute_path) for e in errors if e.validator == "additionalProperties"
    }
    messages = [
        message
        for error in errors
        if not (error.validator == "required" and tuple(error.absolute_path) in unknown_key_paths)
        for message in _format_error(error)
    ]
    return list(dict.fromkeys(messages))


def _list_errors(section_type: type[ConfigSection], settings: object) -> list[ValidationError]:
    validator = Draft202012Validator(build_json_schema(section_type))
    errors = validator.iter_errors(settings)
    return [leaf for error in errors for leaf in _select_union_branch(error)]


def _select_union_branch(error: ValidationError) -> Iterator[ValidationError]:
    """Replace a union's error by those of the branch that has the value's type, if one has."""
    mismatched_branches = {e.schema_path[0] for e in error.context if _is_type_mismatch(e)}
    branch_errors = [e for e in error.context if e.schema_path[0] not in mismatched_branches]
    if not branch_errors:
        yield error
    for branch_error in branch_errors:
        yield from _select_union_branch(branch_error)


def _is_type_mismatch(error: ValidationError) -> bool:
    return error.validator == "type" and len(error.schema_path) == 2


def _convert_exponents(section_type: type[ConfigSection], settings: object) -> object:
    """Convert text such as `1e-4` where a number is expected. YAML 1.1 parses it as a string."""
    settings = copy.deepcopy(settings)
    for error in _list_errors(section_type, settings):
        expects_number = (error.validator, error.validator_value) == ("type", "number")
        if expects_number and EXPONENT_PATTERN.fullmatch(text := str(error.instance)):
            *parents, key = error.absolute_path
            container: Any = reduce(getitem, parents, settings)  # type: ignore[arg-type]
            container[key] = float(text)
    return settings


def _format_error(error: ValidationError) -> list[str]:
    path = [str(part) for part in error.absolute_path]
    location = ".".join(path) or "the config"
    schema: Any = error.schema
    expected: Any = error.validator_value
    value: Any = error.instance
    is_key_error = "propertyNames" in error.absolute_schema_path
    if error.validator == "additionalProperties":
        known_keys = schema.get("properties", {})
        return [
            f"Unknown key '{'.'.join([*path, str(key)])}'. {format_suggestion(key, known_keys)}"
            for key in value
            if key not in known_keys
        ]
    if error.validator == "required":
        return [
            f"Add '{key}' to {location}. {schema['properties'][key].get('description', '')}".strip()
            for key in expected
            if key not in value
        ]
    if error.validator == "enum":
        return [f"{location} cannot be '{value}'. {format_suggestion(value, expected)}"]
    if error.validator == "type" and is_key_error:
        return [f"The name {value} in {location} must be text. Put it in quotes."]
    if error.validator in ("type", "anyOf"):
        types = [branch["type"] for branch in schema.get("anyOf", [schema])]
        types = [name for name in types if name != "integer" or "number" not in types]
        alternatives = " or ".join(TYPE_DESCRIPTIONS[name] for name in types)
        return [f"{location} must be {alternatives}, not {_format_value(value)}."]
    if is_key_error and "\\w" in expected:
        return [f"The name '{value}' in {location} may hold only letters, digits, '_' and '-'."]
    return [f"{location}: {error.message}. {_find_description(error)}".strip()]


def _format_value(value: object) -> str:
    return "empty" if value is None else repr(value)


def _find_description(error: ValidationError) -> str:
    """Return the description of the violated schema, or else of the union that contains it."""
    schema: Any = error.schema
    if "description" in schema or error.parent is None:
        return str(schema.get("description", ""))
    return _find_description(error.parent)  # type: ignore[arg-type]
