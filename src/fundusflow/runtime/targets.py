"""The files, report sections and environments of a run, derived from its config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies.base import FINAL_MODEL, BaseStudyConfig
from fundusflow.config.training import BackboneConfig
from fundusflow.project.inputs import TIMER_REVIEW_FILES

BASE_ENVIRONMENT = "analysis"
COHORT_DELIVERABLES = ("images.csv", "audit.csv", "tables", "figures")
STUDY_DELIVERABLES = ("splits.csv", "predictions.parquet", "tables", "figures")


class Section(TypedDict):
    """A section of the report, with the directories that it shows."""

    title: str
    tables: str
    figures: str


@dataclass(frozen=True)
class Targets:
    """What a run of `config` produces. `config.device` must be resolved."""

    config: ProjectConfig

    @property
    def report_file(self) -> str:
        """The HTML report."""
        return str(self.config.output / "report.html")

    @property
    def manifest_file(self) -> str:
        """The manifest, which a run writes last."""
        return str(self.config.output / "manifest.json")

    @cached_property
    def deliverables(self) -> list[str]:
        """The results that the manifest hashes, besides the report."""
        paths = [
            self.config.get_cohort_directory(name) / file
            for name in self.config.cohorts
            for file in self._iterate_cohort_deliverables(name)
        ]
        paths += [
            self.config.get_study_directory(name) / file
            for name, study in self.config.studies.items()
            for file in _iterate_study_deliverables(study)
        ]
        return list(dict.fromkeys(map(str, paths)))

    @cached_property
    def sections(self) -> list[Section]:
        """The report's sections: the cohorts and then the studies, in the config's order."""
        config = self.config
        directories = {f"Cohort: {n}": config.get_cohort_directory(n) for n in config.cohorts}
        directories |= {f"Study: {n}": config.get_study_directory(n) for n in config.studies}
        return [
            Section(title=title, tables=str(path / "tables"), figures=str(path / "figures"))
            for title, path in directories.items()
        ]

    @cached_property
    def environments(self) -> list[str]:
        """The sorted names of the conda environments that the run uses."""
        names = {BASE_ENVIRONMENT}
        for study in self.config.studies.values():
            tables = self.config.cohorts[study.cohort].features
            names.update(study.list_environments())
            names.update(tables[name].environment for name in study.list_feature_tables())
            if study.list_backbones():
                names.add(f"torch-{self.config.device}")
        return sorted(names)

    @property
    def package_files(self) -> list[str]:
        """The list of installed packages of each environment."""
        directory = self.config.output / "work" / "packages"
        return [str(directory / f"{name}.json") for name in self.environments]

    @property
    def metadata_files(self) -> list[str]:
        """The `CohortMetadata` of each cohort."""
        directories = map(self.config.get_cohort_directory, self.config.cohorts)
        return [str(directory / "work" / "metadata.json") for directory in directories]

    @property
    def feature_tables(self) -> list[str]:
        """The feature tables that the studies read."""
        return [
            str(self.config.get_cohort_directory(cohort) / "work" / "features" / f"{name}.parquet")
            for cohort in self.config.cohorts
            for name in self._list_feature_names(cohort)
        ]

    @property
    def feature_settings(self) -> list[str]:
        """The settings with which each of `feature_tables` was measured."""
        cohort_names = sorted(self.config.cohorts)
        return [path for name in cohort_names for path in self.list_feature_settings(name)]

    @property
    def weights_files(self) -> list[str]:
        """The pretrained weights of all backbones."""
        paths = map(self.get_weights_file, self.config.list_backbones())
        return list(dict.fromkeys(path for path in paths if isinstance(path, str)))

    def list_feature_settings(self, cohort_name: str) -> list[str]:
        """Return the settings files of the feature tables that the cohort's studies read."""
        directory = self.config.get_cohort_directory(cohort_name) / "features"
        return [str(directory / f"{name}.json") for name in self._list_feature_names(cohort_name)]

    def get_weights_file(self, backbone: BackboneConfig) -> str | list[str]:
        """Return the pretrained weights of `backbone`, or `[]`, which is no input to a rule."""
        if not backbone.pretrained:
            return []
        download_path = self.config.cache / "weights" / f"{backbone.model}.safetensors"
        return str(backbone.weights or download_path)

    def _list_feature_names(self, cohort_name: str) -> list[str]:
        studies = self.config.select_studies(cohort_name).values()
        return sorted({name for study in studies for name in study.list_feature_tables()})

    def _iterate_cohort_deliverables(self, cohort_name: str) -> Iterator[str]:
        yield from COHORT_DELIVERABLES
        yield from (f"features/{name}.csv" for name in self._list_feature_names(cohort_name))
        if self.config.requires_timestamps(cohort_name):
            yield "timestamps.csv"
            yield from (f"timers/{name}" for name in TIMER_REVIEW_FILES)


def _iterate_study_deliverables(study: BaseStudyConfig) -> Iterator[str]:
    yield from STUDY_DELIVERABLES
    if study.get_phases():
        yield "phases.csv"
    if study.get_arms():
        yield f"models/{FINAL_MODEL}"
    yield from study.list_deliverables()
