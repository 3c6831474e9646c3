"""`fundusflow init`: write a config from the user's data or from an example."""

import json
import re
import textwrap
from pathlib import Path
from typing import Annotated

import typer
import yaml

from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.core.files import BUNDLE_DIRECTORY
from fundusflow.project.inputs import find_input_problems
from fundusflow.project.loading import load_config
from fundusflow.project.proposal import Proposal, propose_cohort
from fundusflow.runtime.machine import count_cpus

IMAGES_LINE_PATTERN = re.compile(r"(?m)^( +)images:.*$")
MAX_LINE_LENGTH = 100
CONFIG_HEADER = """\
# Proposed by `fundusflow init`. Read it through, then run `fundusflow check`.
# Relative paths start at this file. Your images and sheet are only ever read.
"""
ELIGIBILITY_EXAMPLE = """\
    # exclude:
    #   previous laser: {column: Laser, is: yes}
"""
STUDIES_HEADER = """
# Without a study, a run only describes the cohort. To add one, delete the # before its name.
# `fundusflow check` then says how long it will take here.
studies:
"""


def init_project(
    directory: Annotated[Path, typer.Argument(help="The project's directory; created if missing.")],
    images: Annotated[Path | None, typer.Option(help="The directory of images.")] = None,
    sheet: Annotated[Path | None, typer.Option(help="The sheet of grades.")] = None,
    example: Annotated[str | None, typer.Option(help="An example config to start from.")] = None,
    worksheet: Annotated[str | None, typer.Option(help="The workbook's tab.")] = None,
    encoding: Annotated[str | None, typer.Option(help="A text sheet's encoding.")] = None,
) -> None:
    """Write a config.yaml for your data. Without any, write the demo's."""
    config_path = directory / "config.yaml"
    if config_path.exists():
        raise UserError(f"{config_path} exists already. Edit it, or choose another directory.")
    if images and not images.is_dir():
        raise UserError(f"--images: there is no directory {images}. Correct the path.")
    if sheet and not sheet.is_file():
        raise UserError(f"--sheet: there is no file {sheet}. Correct the path.")
    if images and not example:
        proposal = propose_cohort(
            images, sheet, worksheet=worksheet or None, encoding=encoding or None
        )
        cohort_text = _render_cohort(proposal, directory)
        typer.echo(cohort_text)
        text = CONFIG_HEADER + cohort_text + ELIGIBILITY_EXAMPLE
        text += _render_cpu_threads() + _render_studies(proposal)
    elif sheet and not example:
        raise UserError("Add --images: the directory of the images that the sheet describes.")
    else:
        text = _render_example(example or "demo", images, sheet, directory)
        for key, value in (("worksheet", worksheet), ("encoding", encoding)):
            if value:
                text = _set_cohort_setting(text, key, _format_yaml(value))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        config_path.write_text(text, "utf-8")
    except OSError as error:
        raise UserError(f"{config_path} cannot be written: {error.strerror}.") from None
    typer.echo(f"Wrote {config_path}.")
    if example or not images:
        for problem in find_input_problems(load_config(config_path)):
            typer.echo(f"To edit there: {problem}")
    else:
        typer.echo(f"It lists {len(STUDY_KINDS)} kinds of study to choose from.")
    typer.echo(f"Next, in that directory: fundusflow {'check' if images or example else 'run'}")


def _get_cohort_name(proposal: Proposal) -> str:
    return proposal.config.layout or "clinic"


def _render_cohort(proposal: Proposal, project_directory: Path) -> str:
    """Return the config's `cohorts` section as YAML, with the proposal's comments."""
    config, comments = proposal.config, proposal.comments
    image_path = _format_path(config.image_directory, project_directory)
    lines = ["cohorts:", f"  {_get_cohort_name(proposal)}:"]
    lines.append(f"    images: {image_path}  # {proposal.file_count:,} files")
    if config.sheet:
        lines.append(f"    sheet: {_format_path(config.sheet, project_directory)}")
    settings = config.model_dump(mode="json", exclude={"images", "sheet"}, exclude_none=True)
    for key, value in settings.items():
        if not value:
            continue
        lines += _wrap_comment(comments.get(key, ""), 4)
        if not isinstance(value, dict):
            lines.append(f"    {key}: {_format_yaml(value)}")
            continue
        lines.append(f"    {key}:")
        for name, item in value.items():
            lines += _wrap_comment(comments.get(name, ""), 6)
            lines.append(f"      {name}: {_format_yaml(item)}")
    for warning in proposal.warnings:
        lines += _wrap_comment(warning, 4)
    return "\n".join(lines) + "\n"


def _render_studies(proposal: Proposal) -> str:
    """Return the config's `studies` section, with one commented-out study of each kind."""
    lines = []
    for kind, config_type in STUDY_KINDS.items():
        settings = {
            "kind": kind,
            "cohort": _get_cohort_name(proposal),
            "label": proposal.first_label_name,
            **config_type.get_example_settings(proposal.config.columns.camera),
        }
        lines.append(f"  ## {config_type.question}\n")
        lines.append(f"  #{config_type.example_name}: {_format_yaml(settings)}\n")
    return STUDIES_HEADER + "".join(lines)


def _render_cpu_threads() -> str:
    """Return a `cpu_threads` setting if this machine has fewer cores than the default.

    The count is stored, not detected on each run, so that another machine gives the same results.
    """
    cpu_count = count_cpus()
    if cpu_count >= ProjectConfig.model_fields["cpu_threads"].default:
        return ""
    comment = "this machine's cores: more threads than that would be far slower"
    return f"cpu_threads: {cpu_count}  # {comment}\n"


def _wrap_comment(text: str, indent: int) -> list[str]:
    """Return `text` as YAML comment lines, without non-printable characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    prefix = " " * indent + "# "
    return textwrap.wrap(text, MAX_LINE_LENGTH, initial_indent=prefix, subsequent_indent=prefix)


def _format_yaml(value: object) -> str:
    """Return `value` as one line of YAML, quoted so that any header or path stays a string."""
    line = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=10**6
    ).strip()[1:-1]
    return json.dumps(value) if "\n" in line else line


def _format_path(path: Path, project_directory: Path) -> str:
    """Return `path` as YAML. It is relative if inside the project, so that the project can move."""
    path, project_directory = path.absolute(), project_directory.absolute()
    if path.is_relative_to(project_directory):
        path = path.relative_to(project_directory)
    return _format_yaml(str(path))


def _render_example(
    name: str, image_directory: Path | None, sheet_path: Path | None, project_directory: Path
) -> str:
    """Return the text of the example config `name`, with the paths that are set."""
    example_paths = {"demo": BUNDLE_DIRECTORY / "config.yaml"}
    example_paths |= {path.stem: path for path in sorted(BUNDLE_DIRECTORY.glob("examples/*.yaml"))}
    if name not in example_paths:
        raise UserError(f"There is no example '{name}'. {format_suggestion(name, example_paths)}")
    text = example_paths[name].read_text("utf-8")
    if (image_directory or sheet_path) and not IMAGES_LINE_PATTERN.search(text):
        raise UserError(f"The example '{name}' makes its own data. Leave out --images and --sheet.")
    for key, path in (("images", image_directory), ("sheet", sheet_path)):
        if path is not None:
            text = _set_cohort_setting(text, key, _format_path(path, project_directory))
    return text


def _set_cohort_setting(text: str, key: str, value: str) -> str:
    """Replace the value of the cohort's `key` in the YAML `text`, or add it below `images`."""
    if match := re.search(rf"(?m)^ +{key}:(.*)$", text):
        return f"{text[: match.start(1)]} {value}{text[match.end(1) :]}"
    return IMAGES_LINE_PATTERN.sub(
        lambda match: f"{match[0]}\n{match[1]}{key}: {value}", text, count=1
    )
