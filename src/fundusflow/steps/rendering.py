"""The steps that render a study's tables and figures and the report, in a run or from a release."""

import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd
from pydantic import ImportString

from fundusflow import __version__
from fundusflow.config.project import StyleConfig
from fundusflow.config.studies import STUDY_KINDS, parse_stage_config
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import JsonObject, read_record, validate_settings, write_record
from fundusflow.release.manifest import (
    RENDER_RECORD_NAME,
    RENDER_STAGES,
    Manifest,
    RenderRecord,
    ReportSection,
    join_within,
)
from fundusflow.report.figures import Plot, write_figures
from fundusflow.report.page import (
    INDEX_NAME,
    FigureIndex,
    TableIndex,
    read_section,
    write_report_page,
)
from fundusflow.report.rendering import render_directory, use_style
from fundusflow.report.shared_figures import build_flow_figure
from fundusflow.report.tables import ReportText, Table, typeset_tables, write_tables
from fundusflow.steps.packages import read_package_versions
from fundusflow.studies.base import StudyInputs, load_study_inputs

# The second parameter is the kind's own config class.
BuildTables = Callable[[StudyInputs, Any], list[Table]]
BuildText = Callable[[StudyInputs, Any], ReportText]
BuildFigures = Callable[[StudyInputs, Any], list[Plot]]


@validate_settings
def render_tables(
    job: Job,
    *,
    build_tables: ImportString[BuildTables],
    build_text: ImportString[BuildText],
    config: JsonObject,
    style: StyleConfig,
) -> None:
    """Write a study's tables and generated text, from its stored results."""
    study, directory = parse_stage_config(config, "tables"), job.output["tables"]
    inputs = load_study_inputs(job.input, job.inputs)
    with render_directory(style, directory):
        tables, text = build_tables(inputs, study), build_text(inputs, study)
        write_tables(tables, text, directory, synthetic=job.synthetic)
    write_record(RenderRecord.from_job(job, "tables"), directory / RENDER_RECORD_NAME)


@validate_settings
def render_figures(
    job: Job, *, build_figures: ImportString[BuildFigures], config: JsonObject, style: StyleConfig
) -> None:
    """Write a study's figures, from its stored results."""
    study, directory = parse_stage_config(config, "figures"), job.output["figures"]
    inputs = load_study_inputs(job.input, job.inputs)
    with render_directory(style, directory):
        write_figures(build_figures(inputs, study), directory, synthetic=job.synthetic)
    write_record(RenderRecord.from_job(job, "figures"), directory / RENDER_RECORD_NAME)


@validate_settings
def write_report(job: Job, *, sections: list[ReportSection], snakemake_version: str) -> None:
    """Assemble `report.html` from the tables and figures of every section."""
    contents = [
        read_section(section.title, section.tables, section.figures) for section in sections
    ]
    packages = read_package_versions(job.inputs["packages"], snakemake_version)
    write_report_page(contents, packages, __version__, job.output["report"])


@validate_settings
def redraw_release(job: Job, *, manifest: Manifest, style: StyleConfig) -> None:
    """Render the tables, figures and report of the release that `manifest` describes."""
    source_root, output_root = job.input["release"], job.output["directory"]
    # Forked workers inherit the package, which the launcher loaded by its path.
    with ProcessPoolExecutor(job.threads, multiprocessing.get_context("fork")) as pool:
        list(pool.map(partial(_repeat_render_job, job, manifest, style), manifest.render_records))
    for name, cohort in manifest.inputs.cohorts.items():
        source_directory = join_within(source_root, f"cohorts/{name}")
        output_directory = join_within(output_root, f"cohorts/{name}")
        with use_style(style):
            _restyle_cohort(source_directory, output_directory, cohort.has_patient_ids)
    contents = [
        read_section(
            section.title,
            join_within(output_root, section.tables),
            join_within(output_root, section.figures) if section.figures else None,
        )
        for section in manifest.sections
    ]
    write_report_page(contents, manifest.packages, manifest.fundusflow, output_root / "report.html")


def _repeat_render_job(
    redraw_job: Job, manifest: Manifest, style: StyleConfig, record: RenderRecord
) -> None:
    """Run the job that `record` describes. The study's config class names the functions to call."""
    settings = manifest.get_study_settings(record.study)
    if settings.get("kind") not in STUDY_KINDS:
        raise UserError(
            f"The release's study '{record.study}' is of a kind that this fundusflow lacks. "
            "Upgrade to redraw it."
        )
    study = parse_stage_config(settings, record.stage)
    job = record.build_job(
        redraw_job.input["release"], redraw_job.output["directory"], redraw_job.cache
    )
    if record.stage == "tables":
        render_tables(
            job,
            build_tables=resolve_name(study.get_hook("tables", "build_tables")),
            build_text=resolve_name(study.get_hook("text", "build_text")),
            config=settings,
            style=style,
        )
    else:
        build_figures = resolve_name(study.get_hook("figures", "build_figures"))
        render_figures(job, build_figures=build_figures, config=settings, style=style)


def _restyle_cohort(source_directory: Path, output_directory: Path, has_patient_ids: bool) -> None:
    """Copy a cohort's tables and figures, and apply the current style to those that allow it.

    A cohort's rendering jobs read private tables, so this starts from their outputs.
    """
    for stage in RENDER_STAGES:
        shutil.copytree(
            source_directory / stage, output_directory / stage, copy_function=shutil.copyfile
        )
    tables_directory, figures_directory = output_directory / "tables", output_directory / "figures"
    typeset_tables(tables_directory)
    synthetic = read_record(TableIndex, tables_directory / INDEX_NAME).synthetic
    figure_index = read_record(FigureIndex, figures_directory / INDEX_NAME)
    flow = pd.read_csv(figures_directory / "flow.csv", keep_default_na=False)
    for path in figures_directory.glob("flow.*"):
        path.unlink()
    flow_figure = build_flow_figure(flow, has_patient_ids=has_patient_ids)
    write_figures([flow_figure], figures_directory, synthetic=synthetic)
    write_record(figure_index, figures_directory / INDEX_NAME)  # it lists the copied figures too
