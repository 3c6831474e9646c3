"""The commands that work on releases: `release`, `verify`, `diff` and `figures`."""

import math
import shutil
import tempfile
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from fundusflow.cli.arguments import DEFAULT_CONFIG_PATH, sanitize_terminal_text
from fundusflow.config.base import ConfigSection, collect_problems
from fundusflow.config.project import ProjectConfig, StyleConfig
from fundusflow.config.schema import parse_section
from fundusflow.core.errors import UserError, format_suggestion, raise_problems
from fundusflow.core.files import BUNDLE_DIRECTORY, read_json
from fundusflow.core.records import read_record
from fundusflow.project.inputs import check_inputs
from fundusflow.project.loading import (
    find_class_order_problems,
    list_class_names,
    load_config,
    read_yaml,
)
from fundusflow.release.comparison import (
    CellDifference,
    compare_manifests,
    compare_tables,
    list_changed_figure_data,
    list_changed_results,
)
from fundusflow.release.manifest import DRIVER_ENVIRONMENT, MANIFEST_NAME, Manifest
from fundusflow.release.store import (
    DESCRIPTION_NAME,
    Release,
    get_new_release_directory,
    open_release,
    write_release,
)
from fundusflow.runtime.bootstrap import get_pin_file, get_post_deploy_script
from fundusflow.runtime.engine import list_pending_jobs
from fundusflow.runtime.environments import run_step

MAX_LINES_PER_HEADING = 12

ReleaseName = Annotated[str, typer.Argument(help="A release's name, or its directory.")]


class StyleFile(ConfigSection):
    """The part of a YAML file that `figures --style` reads."""

    style: StyleConfig


def create_release(
    name: Annotated[str, typer.Argument(help="A new name, such as v1.0 or submission.")],
    config_path: Annotated[
        Path, typer.Option("--configfile", help="The config that made the results.")
    ] = DEFAULT_CONFIG_PATH,
) -> None:
    """Freeze the finished results in releases/NAME, without anything that names a patient."""
    config = load_config(config_path)
    directory = get_new_release_directory(_get_releases_directory(config), name)
    _check_results_are_current(config, config_path)
    manifest = read_record(Manifest, config.output / MANIFEST_NAME)
    environment_files = [
        BUNDLE_DIRECTORY / "environment.yaml"
        if environment == DRIVER_ENVIRONMENT
        else BUNDLE_DIRECTORY / "envs" / f"{environment}.yaml"
        for environment in manifest.packages
    ]
    lock_paths = [
        *map(get_pin_file, environment_files),
        *map(get_post_deploy_script, environment_files),
    ]
    write_release(config.output, directory, lock_paths)
    typer.echo(f"Released {directory}.")


def _get_releases_directory(config: ProjectConfig) -> Path:
    return config.output.parent / "releases"


def _check_results_are_current(config: ProjectConfig, config_path: Path) -> None:
    """Raise UserError unless the workflow has no pending job."""
    manifest_path = config.output / MANIFEST_NAME
    if not manifest_path.exists():
        raise UserError(
            f"The results are unfinished: there is no {manifest_path}. Finish with "
            "`fundusflow run`."
        )
    check_inputs(config, config_path)
    # A cluster's profile, or another machine, may have resolved `auto`. Stale results can have a
    # manifest of an earlier format, so only this key is read.
    device = read_json(manifest_path)["config"]["device"] if config.device == "auto" else None
    # The manifest lists the packages that ran, wherever they were installed.
    pending_jobs = list_pending_jobs(config_path, device=device, ignore_environments=True)
    if pending_rules := list(dict.fromkeys(job.rule for job in pending_jobs)):
        raise UserError(
            "The results are stale or unfinished: an input, a setting or the code has changed, or "
            f"a job did not finish. Pending rules: {', '.join(pending_rules)}. Use "
            "`fundusflow run` first."
        )


def find_release(name: str) -> Release:
    """Open a release by its name or directory. The config is read only if neither is found."""
    for directory in (Path("releases", name), Path(name)):
        if (directory / DESCRIPTION_NAME).exists():
            return open_release(directory)
    releases_directory = Path("releases")
    if DEFAULT_CONFIG_PATH.exists():
        releases_directory = _get_releases_directory(load_config(DEFAULT_CONFIG_PATH))
    if not (releases_directory / name).is_dir():
        description_paths = releases_directory.glob(f"[!.]*/{DESCRIPTION_NAME}")
        suggestion = format_suggestion(name, sorted(path.parent.name for path in description_paths))
        raise UserError(
            f"There is no release '{name}' in {releases_directory}. "
            f"{suggestion or 'Name its directory, or make one with `fundusflow release`.'}"
        )
    return open_release(releases_directory / name)


def verify_release(name: ReleaseName) -> None:
    """Check that no file of a release has been changed, removed or added."""
    release = find_release(name)
    description = release.description
    typer.echo(
        f"{release.directory} is intact: all {len(release.hashes):,} files match their hashes. It "
        f"was made on {description.created[:10]} by fundusflow {description.fundusflow}, in format "
        f"version {description.format_version}."
    )


def diff_releases(
    old: ReleaseName,
    new: ReleaseName,
    list_all: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
) -> None:
    """List the numbers, inputs, settings and code that differ between two releases."""
    old_release, new_release = find_release(old), find_release(new)
    max_lines = None if list_all else MAX_LINES_PER_HEADING
    differences, table_count = compare_tables(old_release, new_release)
    if differences:
        cell_count = sum(len(difference.cells) for difference in differences)
        summary = f"{len(differences)} of {table_count} tables differ, in {cell_count:,} cells"
    else:
        summary = f"no number moved in any of the {table_count} tables"
    typer.echo(f"{old} → {new}: {summary}.")
    lines_by_heading = compare_manifests(old_release.manifest, new_release.manifest)
    unchanged_headings = [heading for heading, lines in lines_by_heading.items() if not lines]
    if unchanged_headings:
        typer.echo(f"Unchanged: {', '.join(unchanged_headings).lower()}.")
    if differences and not any(lines_by_heading.values()):
        typer.echo("The cause is the hardware, or a value that releases keep private.")
    lines_by_heading |= {
        "Stored results that differ": list_changed_results(old_release, new_release),
        "Figures' data that differ": list_changed_figure_data(old_release, new_release),
    }
    for heading, lines in lines_by_heading.items():
        _print_section(heading, lines, None if heading in ("Inputs", "Settings") else max_lines)
    for difference in differences:
        lines = [*difference.notes, *map(_format_cell_difference, difference.cells)]
        _print_section(difference.table, lines, max_lines)


def _print_section(heading: str, lines: list[str], max_lines: int | None) -> None:
    if lines:
        typer.secho(f"\n{sanitize_terminal_text(heading)}", bold=True)
    for line in lines[:max_lines]:
        typer.echo(f"  {sanitize_terminal_text(line)}")
    if max_lines and len(lines) > max_lines:
        typer.echo(f"  and {len(lines) - max_lines:,} more, which --all lists")


def _format_cell_difference(cell: CellDifference) -> str:
    location = f"{cell.row}: {cell.column}"
    if math.isnan(cell.change):
        return f"{location}  {cell.old or 'empty'} → {cell.new or 'empty'}"
    return f"{location}  {float(cell.old):.6g} → {float(cell.new):.6g}  ({cell.change:+.3g})"


def redraw_release(
    name: ReleaseName,
    output_directory: Annotated[
        Path | None, typer.Option("--output", help="A new directory. The default is redrawn/NAME.")
    ] = None,
    style_path: Annotated[
        Path | None,
        typer.Option(
            "--style", help="A config, or any YAML file, whose `style` replaces the release's."
        ),
    ] = None,
) -> None:
    """Render a release's tables, figures and report again, from the release alone."""
    release = find_release(name)
    if style_path:
        style = _load_style(style_path, ProjectConfig.model_validate(release.manifest.config))
    else:
        style = StyleConfig.model_validate(release.manifest.config["style"])
    default_directory = Path("redrawn", release.directory.resolve().name)
    output_directory = output_directory or _find_unused_path(default_directory)
    temporary_directory = _create_temporary_sibling(output_directory)
    try:
        run_step(
            "analysis",
            "steps.rendering:redraw_release",
            input={"release": release.directory},
            output={"directory": temporary_directory / "output"},
            manifest=release.manifest,
            style=style,
        )
        (temporary_directory / "output").rename(output_directory)
    finally:
        shutil.rmtree(temporary_directory)
    typer.echo(f"Wrote the tables, figures and report.html in {output_directory}.")


def _load_style(path: Path, config: ProjectConfig) -> StyleConfig:
    """Read `style` from the YAML file at `path`, and check it against the classes of `config`."""
    settings = read_yaml(path)
    if not (isinstance(settings, dict) and "style" in settings):
        raise UserError(f"{path} has no `style:`. Put the settings under that key.")
    style_file = parse_section(StyleFile, {"style": settings["style"]}, path)
    class_order_problems = find_class_order_problems(style_file.style, list_class_names(config))
    raise_problems([*collect_problems(style_file), *class_order_problems], path)
    return style_file.style


def _find_unused_path(path: Path) -> Path:
    """Return `path`, numbered if it exists: an earlier output may have been edited by hand."""
    if not path.exists():
        return path
    candidates = (path.with_name(f"{path.name}-{index}") for index in count(2))
    return next(candidate for candidate in candidates if not candidate.exists())


def _create_temporary_sibling(output_directory: Path) -> Path:
    """Check that `output_directory` may be written, and create a temporary directory beside it."""
    if any((parent / DESCRIPTION_NAME).exists() for parent in output_directory.resolve().parents):
        raise UserError(
            f"{output_directory} is inside a release, which must not change. Use --output."
        )
    try:
        if output_directory.exists() and any(output_directory.iterdir()):
            raise UserError(f"{output_directory} is not empty. Name a new directory with --output.")
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".partial.", dir=output_directory.parent))
    except OSError as error:
        raise UserError(f"Cannot write {output_directory}: {error}") from None
