"""Generate `docs/config.md` and the published JSON Schema from the config models.

Run `scripts/with-env python -m fundusflow.config.reference` after changing a model.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.json_schema import JsonSchemaValue

from fundusflow.config.cohort import CohortConfig
from fundusflow.config.project import ProjectConfig, StyleConfig
from fundusflow.config.schema import build_json_schema
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.files import BUNDLE_DIRECTORY

INTRODUCTION = """# Config reference

Generated from the models in `src/fundusflow/config/` by
`scripts/with-env python -m fundusflow.config.reference`, which also writes the JSON Schema
`workflow/schemas/config.schema.json` for editors.
Paths are relative to the config file, and an unknown key is an error.
"""


def render_generated_files() -> dict[Path, str]:
    """Return the content of each generated file, keyed by its path."""
    schema = json.dumps(build_json_schema(ProjectConfig), indent=1, ensure_ascii=False) + "\n"
    return {
        BUNDLE_DIRECTORY / "docs/config.md": render_reference(),
        BUNDLE_DIRECTORY / "workflow/schemas/config.schema.json": schema,
    }


def render_reference() -> str:
    """Return a Markdown page with every key, its default and its description."""
    sections = [
        INTRODUCTION,
        _render_section("Top level", build_json_schema(ProjectConfig), is_recursive=False),
        _render_section("`style`", build_json_schema(StyleConfig)),
        _render_section("`cohorts.<name>`", build_json_schema(CohortConfig)),
    ]
    for kind, config_type in STUDY_KINDS.items():
        title = f"`studies.<name>` with `kind: {kind}`\n\n{config_type.question}"
        sections.append(_render_section(title, build_json_schema(config_type)))
    return "\n".join(sections)


def _render_section(title: str, schema: JsonSchemaValue, *, is_recursive: bool = True) -> str:
    header = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    return "\n".join([*header, *_render_rows(schema, "", is_recursive), ""])


def _render_rows(schema: JsonSchemaValue, prefix: str, is_recursive: bool) -> Iterator[str]:
    for key, property_schema in schema.get("properties", {}).items():
        if "const" in property_schema:
            continue
        default = "required" if key in schema.get("required", []) else ""
        if property_schema.get("default", {}) != {}:
            default = json.dumps(property_schema["default"], ensure_ascii=False).replace('"', "")
            default = f"`{default}`"
        description = property_schema.get("description", "")
        if "enum" in property_schema:
            choices = (json.dumps(choice).strip('"') for choice in property_schema["enum"])
            description += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
        cells = (f"`{prefix}{key}`", default, description)
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        if is_recursive:
            yield from _render_rows(property_schema, f"{prefix}{key}.", is_recursive)
    for branch in schema.get("anyOf", []):
        yield from _render_rows(branch, prefix, is_recursive)
    if isinstance(value_schema := schema.get("additionalProperties"), dict):
        yield from _render_rows(value_schema, f"{prefix}<name>.", is_recursive)


if __name__ == "__main__":
    for path, content in render_generated_files().items():
        path.write_text(content, "utf-8")
