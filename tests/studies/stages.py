"""Run a study's shared steps in this process, on the files that the workflow would give them."""

from dataclasses import dataclass
from pathlib import Path

from fundusflow.cohort.metadata import CohortMetadata, CohortSize
from fundusflow.config.project import StyleConfig
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.config.studies.base import BaseStudyConfig
from fundusflow.core.job import Job
from fundusflow.core.records import convert_to_json, write_record
from fundusflow.steps import evaluation, studies

STUDY_NAME = "s"
# Input names, and their paths relative to `StudyRunner.root`.
COHORT_FILES = {
    "images": "cohort/images.parquet",
    "metadata": "cohort/metadata.json",
    "timestamps": "cohort/timestamps.parquet",
}
STUDY_FILES = {
    "units": "work/units.parquet",
    "splits": "work/splits.parquet",
    "splits_csv": "splits.csv",
    "selection_flow": "work/selection_flow.parquet",
    "sample": "work/sample",
    "phases": "work/phases.parquet",
    "windows": "work/phase_windows.json",
    "assignments": "work/assignments.parquet",
    "design": "work/design.json",
    "flow": "work/flow.parquet",
    "predictions": "predictions.parquet",
    "history": "work/history.parquet",
    "external_units": "work/external/units.parquet",
    "groups": "work/groups.parquet",
    "subgroups": "subgroups.parquet",
    "data": "data",
    "tables": "tables",
    "figures": "figures",
}


def build_study_config(kind, **settings):
    return STUDY_KINDS[kind].model_validate({"kind": kind, "cohort": "c", **settings})


@dataclass
class StudyRunner:
    """A study whose directory is `root`. The test writes the COHORT_FILES that it needs."""

    root: Path
    config: BaseStudyConfig
    seed: int = 0

    def get_path(self, name):
        return self.root / (COHORT_FILES | STUDY_FILES)[name]

    def get_feature_path(self, table_name):
        return self.root / "cohort/features" / f"{table_name}.parquet"

    def write_metadata(self, labels, has_patient_ids=True):
        metadata = CohortMetadata(
            labels=labels,
            agreement={},
            warnings=[],
            has_patient_ids=has_patient_ids,
            sheet_sha256=None,
            file_count=0,
            images_hash="",
            size=CohortSize(),
        )
        write_record(metadata, self.get_path("metadata"))

    def build_job(self, inputs, outputs, **wildcards):
        """Build a job. `inputs` maps each name to a path, or to a list of paths."""
        single_inputs = {name: path for name, path in inputs.items() if not isinstance(path, list)}
        input_lists = inputs | {name: [path] for name, path in single_inputs.items()}
        wildcards = {"study": STUDY_NAME} | wildcards
        return Job(single_inputs, outputs, self.root / "cache", input_lists, wildcards)

    def get_paths(self, *names):
        return {name: self.get_path(name) for name in names}

    def get_existing_paths(self, *names):
        return {name: path for name, path in self.get_paths(*names).items() if path.exists()}

    def select_sample(self, date_order=None):
        inputs = self.get_existing_paths("images", "metadata", "timestamps")
        inputs |= self._list_features() if self.config.requires_features() else {}
        outputs = self.get_paths("units", "splits", "splits_csv", "sample")
        job = self.build_job(inputs, outputs | {"flow": self.get_path("selection_flow")})
        studies.select_sample(job, date_order=date_order, **self._bind("sample", "select_sample"))

    def plan_study(self):
        names = ("metadata", "units", "splits", "sample", "phases", "windows")
        inputs = self.get_existing_paths(*names) | {"flow": self.get_path("selection_flow")}
        job = self.build_job(inputs, self.get_paths("assignments", "design", "flow"))
        studies.plan_study(job, **self._bind("sample", "plan_study"))

    def gather_predictions(self, paths):
        job = self.build_job({"predictions": list(paths)}, self.get_paths("predictions"))
        studies.gather_predictions(job)

    def analyse_study(self):
        names = ("metadata", "units", "sample", "assignments", "design", "flow", "predictions")
        inputs = self.get_existing_paths(*names, "history", "external_units")
        inputs |= self._list_features() | self._list_stage_inputs("analysis")
        job = self.build_job(inputs, self.get_paths("data"))
        studies.analyse_study(job, **self._bind("analysis", "analyse_study"))

    def score_subgroups(self):
        job = self.build_job(self.get_paths("images", "units"), self.get_paths("groups"))
        evaluation.assign_subgroups(job, subgroups=self.config.list_subgroups())
        inputs = self.get_paths("predictions", "groups", "assignments")
        job = self.build_job(inputs, {"metrics": self.get_path("subgroups")})
        evaluation.score_subgroups(job, resample_count=self.config.resamples, seed=self.seed)

    def render_tables(self, style=None):
        from fundusflow.steps.rendering import render_tables

        render_tables(
            self._build_render_job("tables"),
            build_tables=self.config.get_hook("tables", "build_tables"),
            build_text=self.config.get_hook("text", "build_text"),
            config=self.config.get_stage_settings("tables"),
            style=style or StyleConfig(),
        )

    def render_figures(self, style=None):
        from fundusflow.steps.rendering import render_figures

        render_figures(
            self._build_render_job("figures"),
            build_figures=self.config.get_hook("figures", "build_figures"),
            config=self.config.get_stage_settings("figures"),
            style=style or StyleConfig(),
        )

    def _bind(self, stage, function_name):
        return {
            "hook": str(self.config.get_hook(stage, function_name)),
            "config": convert_to_json(self.config.get_stage_settings(stage)),
            "seed": self.seed,
        }

    def _build_render_job(self, stage):
        inputs = self.get_paths("data", "flow") | self._list_stage_inputs(stage)
        return self.build_job(inputs, self.get_paths(stage))

    def _list_features(self):
        return {"features": list(map(self.get_feature_path, self.config.list_feature_tables()))}

    def _list_stage_inputs(self, stage):
        return {
            name: self.root / files if isinstance(files, str) else [self.root / f for f in files]
            for name, files in self.config.list_stage_inputs(stage).items()
        }
