"""The top level of the config, with the style of tables and figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fundusflow.config.base import NAME_KEYS, TEXT_KEYS, UNIQUE_ITEMS, ConfigPath, ConfigSection
from fundusflow.config.cohort import CohortConfig
from fundusflow.config.studies import StudyConfig
from fundusflow.config.studies.base import BaseStudyConfig, NetworkStudyConfig
from fundusflow.config.training import BackboneConfig, Device
from fundusflow.core.errors import format_suggestion
from fundusflow.core.records import iterate_paths

DEFAULT_CPU_THREADS = 4
TABLE_STYLE_KEYS = ("table_font", "labels", "class_order")
# Path settings that name a directory or a sheet. Ingest tracks those; every other names one file.
TRACKED_BY_INGEST = ("output", "cache", "images", "sheet")

HexColour = Annotated[
    str, Field(pattern="^#[0-9A-Fa-f]{6}$", description='Write a colour as "#1B9E77".')
]


class StyleConfig(ConfigSection):
    """The appearance of tables and figures."""

    font: str = Field(
        default="DejaVu Sans",
        description="The figures' font. It must be installed where they are rendered.",
    )
    font_size: float = Field(
        default=8,
        ge=5,
        le=12,
        description="The size of the figures' titles and axis labels, in points. Other text keeps "
        "its proportion.",
    )
    table_font: str = Field(default="Times New Roman", description="The font of the Word tables.")
    colours: list[HexColour] = Field(
        default=[],
        description='The series\' colours, in quotes, such as ["#1B9E77", "#D95F02"]. Okabe and '
        "Ito's colour-blind-safe set follows them.",
    )
    labels: dict[str, str] = Field(
        default={},
        json_schema_extra=TEXT_KEYS,
        description="Words or phrases to replace wherever they are printed, such as `{No DR: No "
        "retinopathy}`. Each needs a letter, so that no number is replaced. CSV files keep the "
        "originals.",
    )
    class_order: list[str] = Field(
        default=[],
        json_schema_extra=UNIQUE_ITEMS,
        description="Classes by their original names, in the order in which to show them. "
        "Statistics keep the scale's order.",
    )
    formats: list[Literal["pdf", "png", "svg", "tiff"]] = Field(
        default=["pdf", "png"],
        description="The figures' formats, from `pdf`, `png`, `svg` and `tiff`. PNG is always "
        "written, for the report.",
    )
    dpi: int = Field(
        default=300,
        ge=72,
        le=1200,
        description="The resolution of PNG and TIFF files, and of photographs inside the other "
        "formats.",
    )

    def get_table_style(self) -> StyleConfig:
        """Return the style with figure settings reset, so that a new colour reruns no table."""
        return StyleConfig(**{key: getattr(self, key) for key in TABLE_STYLE_KEYS})

    def get_figure_style(self) -> StyleConfig:
        """Return the style with table settings reset, so that a new table font reruns no figure."""
        return StyleConfig(**self.model_dump(exclude={"table_font"}))

    def find_problems(self) -> Iterator[str]:
        for phrase in self.labels:
            if not any(map(str.isalpha, phrase)):
                yield (
                    f"labels: '{phrase}' has no letter, and replacing it could alter numbers. "
                    "Name numbered classes in the label's `scale`, with `codes`."
                )


class ProjectConfig(ConfigSection):
    """A fundusflow config. Paths are relative to the config file."""

    seed: int = Field(
        default=0, ge=0, description="Seeds the splits, the training and all resampling."
    )
    device: Literal["auto", Device] = Field(
        default="auto",
        description="Where networks run. `auto` takes CUDA if this machine has it. On a cluster, "
        "let the profile decide.",
    )
    cpu_threads: int = Field(
        default=DEFAULT_CPU_THREADS,
        ge=1,
        le=256,
        description="The threads that a network uses on a CPU, however many cores there are. Sums "
        "are split among them, so another number gives slightly different models.",
    )
    output: ConfigPath = Field(default=Path("results"), description="The directory for results.")
    cache: ConfigPath = Field(
        default=Path("fundusflow-cache"),
        description="The directory for logs, weights, per-image results and training state. It is "
        "private, and safe to delete between runs.",
    )
    shards: int = Field(
        default=2, ge=1, le=256, description="The number of jobs that share each per-image stage."
    )
    style: StyleConfig = Field(
        default_factory=StyleConfig,
        description="How tables and figures look. A change renders them again and recomputes "
        "nothing.",
    )
    cohorts: dict[str, CohortConfig] = Field(
        min_length=1,
        json_schema_extra=NAME_KEYS,
        description="Images with labels, by a name of your choice.",
    )
    studies: dict[str, StudyConfig] = Field(
        default={},
        json_schema_extra=NAME_KEYS,
        description="Questions put to a cohort, by a name of your choice.",
    )

    def get_cohort_directory(self, cohort_name: str) -> Path:
        """Return the directory of a cohort's private results."""
        return self.output / "cohorts" / cohort_name

    def get_study_directory(self, study_name: str) -> Path:
        """Return the directory of a study's shareable results."""
        return self.output / "studies" / study_name

    def select_studies(self, cohort_name: str) -> dict[str, BaseStudyConfig]:
        """Return the studies whose `cohort` is `cohort_name`."""
        return {name: study for name, study in self.studies.items() if study.cohort == cohort_name}

    def requires_timestamps(self, cohort_name: str) -> bool:
        """Return whether the cohort's frame times are read."""
        if self.cohorts[cohort_name].timing.enabled is True:
            return True
        if any(study.requires_timestamps() for study in self.select_studies(cohort_name).values()):
            return True
        return any(
            study.test_cohort == cohort_name and study.classifies_exams()
            for study in self.studies.values()
            if isinstance(study, NetworkStudyConfig)
        )

    def list_backbones(self) -> list[BackboneConfig]:
        """Return the backbones of all studies."""
        return [backbone for study in self.studies.values() for backbone in study.list_backbones()]

    def list_input_files(self) -> dict[str, Path]:
        """Return each file that a setting names, besides the sheets, keyed by that setting."""
        return {
            key: path
            for key, path in iterate_paths(self)
            if key.rpartition(".")[2] not in TRACKED_BY_INGEST
        }

    def find_problems(self) -> Iterator[str]:
        for name, study in self.studies.items():
            yield from (f"studies.{name}.{text}" for text in self._find_broken_references(study))

    def _find_broken_references(self, study: BaseStudyConfig) -> Iterator[str]:
        cohort_names = {"cohort": study.cohort, "test_cohort": study.get_test_cohort()}
        for key, cohort_name in cohort_names.items():
            if cohort_name is None:
                continue
            if cohort_name not in self.cohorts:
                suggestion = format_suggestion(cohort_name, self.cohorts)
                yield f"{key}: there is no cohort '{cohort_name}'. {suggestion}"
                continue
            # The setting, the cohort's section that it refers to, and the name that it expects.
            references = [("label", "labels", label) for label in study.labels]
            if key == "cohort":
                references += [("features", "features", t) for t in study.list_feature_tables()]
                references += [(k, "labels", v) for k, v in study.list_auxiliary_labels().items()]
            for setting, section, name in references:
                if name not in (known_names := getattr(self.cohorts[cohort_name], section)):
                    suggestion = format_suggestion(name, known_names) or "Add it there."
                    yield (
                        f"{setting}: cohorts.{cohort_name}.{section} has no '{name}'. {suggestion}"
                    )
