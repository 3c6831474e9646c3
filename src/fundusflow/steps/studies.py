"""The steps that every study runs. Each calls the kind's function that its rule names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
from pydantic import ImportString

from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.config.labels import DateOrder
from fundusflow.config.studies import parse_stage_config
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import JsonObject, read_record, validate_settings, write_record
from fundusflow.core.tables import (
    ASSIGNMENTS,
    FLOW,
    PREDICTIONS,
    SPLITS,
    read_table,
    read_tables,
    write_csv,
    write_result_tables,
    write_table,
)
from fundusflow.studies.base import (
    DESIGN_FILE,
    CohortData,
    StudyContext,
    StudyInputs,
    StudyPlan,
    StudyResults,
    StudySample,
    load_study_inputs,
)

# The second parameter is the kind's own config class.
SelectSample = Callable[[CohortData, Any, StudyContext], StudySample]
PlanStudy = Callable[[StudyInputs, Any, StudyContext], StudyPlan]
AnalyseStudy = Callable[[StudyInputs, Any, StudyContext], StudyResults]


@validate_settings
def select_sample(
    job: Job,
    *,
    hook: ImportString[SelectSample],
    config: JsonObject,
    date_order: DateOrder | None,
    seed: int,
) -> None:
    """Select the study's images from its cohort, and split its patients."""
    context = StudyContext(job.wildcards["study"], seed)
    study = parse_stage_config(config, "sample")
    cohort = CohortData(
        images=read_table(job.input["images"]),
        metadata=read_record(CohortMetadata, job.input["metadata"]),
        date_order=date_order,
        timestamps=read_table(job.input["timestamps"]) if "timestamps" in job.input else None,
        feature_tables={path.stem: read_table(path) for path in job.inputs.get("features", [])},
        user_files=study.list_user_files(),
    )
    with prefix_errors(context.name):
        sample = hook(cohort, study, context)
    write_table(sample.units, job.output["units"], sample.unit_schema)
    write_table(sample.splits, job.output["splits"], SPLITS)
    write_csv(sample.splits, job.output["splits_csv"], synthetic=job.synthetic)
    write_table(sample.flow, job.output["flow"], FLOW)
    job.output["sample"].mkdir(parents=True, exist_ok=True)
    for name, (table, schema) in sample.extra_tables.items():
        write_table(table, job.output["sample"] / f"{name}.parquet", schema)


@validate_settings
def plan_study(job: Job, *, hook: ImportString[PlanStudy], config: JsonObject, seed: int) -> None:
    """Resolve the study's design, and assign its images to the models to train."""
    context = StudyContext(job.wildcards["study"], seed)
    inputs = load_study_inputs(job.input, job.inputs)
    with prefix_errors(context.name):
        plan = hook(inputs, parse_stage_config(config, "sample"), context)
    no_assignments = pd.DataFrame(columns=ASSIGNMENTS.names)
    assignments = no_assignments if plan.assignments is None else plan.assignments
    write_table(assignments, job.output["assignments"], ASSIGNMENTS)
    write_table(plan.flow, job.output["flow"], FLOW)
    write_record(plan.design, job.output["design"])


def gather_predictions(job: Job) -> None:
    """Concatenate the predictions of all of a study's models."""
    predictions = read_tables(job.inputs["predictions"])
    write_table(predictions, job.output["predictions"], PREDICTIONS, synthetic=job.synthetic)


@validate_settings
def analyse_study(
    job: Job, *, hook: ImportString[AnalyseStudy], config: JsonObject, seed: int
) -> None:
    """Compute the study's statistics, and store them as tidy tables."""
    context = StudyContext(job.wildcards["study"], seed)
    inputs = load_study_inputs(job.input, job.inputs)
    results = hook(inputs, parse_stage_config(config, "analysis"), context)
    write_result_tables(results.get_tables(), job.output["data"], synthetic=job.synthetic)
    if results.design:
        write_record(results.design, job.output["data"] / DESIGN_FILE)


@contextmanager
def prefix_errors(study_name: str) -> Iterator[None]:
    """Start the message of any UserError with the study's key in the config."""
    try:
        yield
    except UserError as error:
        raise UserError(f"studies.{study_name}: {error}") from None
