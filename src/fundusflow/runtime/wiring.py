"""The functions with which a rule finds its inputs and settings, and calls its step."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from fundusflow.cohort.listing import get_file_stamp
from fundusflow.config.cohort import CohortConfig, FeatureConfig
from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies.base import BaseStudyConfig, Stage, StudyFiles
from fundusflow.config.training import ArmConfig
from fundusflow.core.code_hash import COMPANION_SUFFIXES, hash_step
from fundusflow.core.files import (
    BUNDLE_DIRECTORY,
    PACKAGE_DIRECTORY,
    hash_file,
    hash_values,
    read_json,
    write_atomically,
    write_json,
)
from fundusflow.core.job import CodeReference
from fundusflow.core.records import convert_to_json, iterate_paths
from fundusflow.runtime.bootstrap import get_tool_home
from fundusflow.runtime.environments import LAUNCHER_PATH
from fundusflow.runtime.launch import StepCall

# `snakemake --report` prints this, so it holds no path, which would name the user's home directory.
RUN_STEP = (
    "exec python -I {params.launcher:q} {params.call:q} {threads} {log:q} {resources.attempt}"
)
RUN_PATTERN = "{arm}/{task}/seed{seed}"
# Relative to the working directory, which a cluster's nodes share.
CALL_DIRECTORY = Path(".snakemake", "fundusflow-calls")


class NamedValues[Value](Protocol):
    """A job's wildcards, inputs or outputs, as Snakemake passes them."""

    def items(self) -> Iterable[tuple[str, Value]]: ...


Wildcards = NamedValues[str]
InputFunction = Callable[[Wildcards], str]


class StepHashIndex:
    """`hash_step`, stored on disk for as long as no source file changes.

    Parsing the source of every step takes seconds, and a cluster's job plans again. Hashing the
    files' bytes takes milliseconds.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{_hash_package()}.json"
        self._hashes: dict[str, str] = {}
        self._is_modified = False
        with suppress(OSError, ValueError):
            self._hashes = read_json(self._path)

    def get_hash(self, target: str) -> str:
        """Return `hash_step(target)`."""
        if target not in self._hashes:
            self._hashes[target] = hash_step(target)
            self._is_modified = True
        return self._hashes[target]

    def save_hashes(self) -> None:
        """Store the hashes, unless a source file has changed since the index was opened."""
        with suppress(OSError):  # a site's shared directory may be read-only
            if self._is_modified and _hash_package() == self._path.stem:
                write_json(self._hashes, self._path)


class RuleContext:
    """Resolves a job's wildcards to sections of `config` and to paths."""

    def __init__(self, config: ProjectConfig) -> None:
        self.config = config
        self._user_files = set(config.list_input_files().values())
        self.step_hashes = StepHashIndex(get_tool_home() / "step-hashes")

    def get_study(self, wildcards: Wildcards) -> BaseStudyConfig:
        """Return the job's study."""
        return self.config.studies[_get_wildcard(wildcards, "study")]

    def get_cohort_name(self, wildcards: Wildcards) -> str:
        """Return the name of the job's cohort, or of its study's."""
        return _get_wildcard(wildcards, "cohort") or self.get_study(wildcards).cohort

    def get_cohort(self, wildcards: Wildcards) -> CohortConfig:
        """Return the job's cohort, or its study's."""
        return self.config.cohorts[self.get_cohort_name(wildcards)]

    def get_test_cohort(self, wildcards: Wildcards) -> CohortConfig:
        """Return the test cohort of the job's study, which must have one."""
        return self.config.cohorts[self._get_test_cohort_name(wildcards)]

    def get_cohort_studies(self, wildcards: Wildcards) -> dict[str, BaseStudyConfig]:
        """Return the studies of the job's cohort, by name."""
        return self.config.select_studies(self.get_cohort_name(wildcards))

    def get_image_directory(self, wildcards: Wildcards) -> Path:
        """Return the image directory of the job's cohort."""
        return self.get_cohort(wildcards).image_directory

    def get_feature_config(self, wildcards: Wildcards) -> FeatureConfig:
        """Return the feature table in the `name` wildcard."""
        return self.get_cohort(wildcards).features[_get_wildcard(wildcards, "name")]

    def get_arm(self, wildcards: Wildcards) -> ArmConfig:
        """Return the arm in the `arm` wildcard."""
        return self.get_study(wildcards).get_arms()[_get_wildcard(wildcards, "arm")]

    def get_cohort_file(self, wildcards: Wildcards, name: str) -> str:
        """Return the path of `name` in the directory of the job's cohort."""
        return str(self.config.get_cohort_directory(self.get_cohort_name(wildcards)) / name)

    def get_study_file(self, wildcards: Wildcards, name: str) -> str:
        """Return the path of `name` in the directory of the job's study."""
        return str(self.config.get_study_directory(_get_wildcard(wildcards, "study")) / name)

    def list_feature_files(self, wildcards: Wildcards) -> list[str]:
        """Return the feature tables that the job's study reads."""
        names = self.get_study(wildcards).list_feature_tables()
        return [self.get_cohort_file(wildcards, f"work/features/{name}.parquet") for name in names]

    def list_prediction_files(self, wildcards: Wildcards) -> list[str]:
        """Return the study's `predictions` tables: its runs', its own rules', then external."""
        study = self.get_study(wildcards)
        runs = study.list_training_runs(self.config.seed)
        names = [f"work/runs/{run}/predictions.parquet" for run in runs]
        names += study.list_prediction_files()
        names += ["work/external/predictions.parquet"] if study.get_test_cohort() else []
        return [self.get_study_file(wildcards, name) for name in names]

    def match_studies(self, config_type: type[BaseStudyConfig]) -> str:
        """Return a wildcard constraint that matches the studies of `config_type`."""
        studies = self.config.studies.items()
        return match_any(name for name, study in studies if isinstance(study, config_type))

    def bind_cohort_file(self, name: str) -> InputFunction:
        """Return an input function for the file `name` of the job's cohort."""
        return lambda wildcards: self.get_cohort_file(wildcards, name)

    def bind_test_cohort_file(self, name: str) -> InputFunction:
        """Return an input function for the file `name` of the study's test cohort."""
        return lambda wildcards: str(
            self.config.get_cohort_directory(self._get_test_cohort_name(wildcards)) / name
        )

    def bind_stage_inputs(self, stage: Stage) -> Callable[[Wildcards], StudyFiles]:
        """Return an input function, for `unpack`, for the kind's further inputs to `stage`."""
        return lambda wildcards: {
            key: self.get_study_file(wildcards, names)
            if isinstance(names, str)
            else [self.get_study_file(wildcards, name) for name in names]
            for key, names in self.get_study(wildcards).list_stage_inputs(stage).items()
        }

    def bind_run_files(self, pattern: str) -> Callable[[Wildcards], list[str]]:
        """Return an input function that expands `pattern` for each training run of the study."""
        return lambda wildcards: [
            pattern.format(study=_get_wildcard(wildcards, "study"), **vars(run))
            for run in self.get_study(wildcards).list_training_runs(self.config.seed)
        ]

    def bind_step(
        self, function: str, /, *watched_files: Callable[[Wildcards], object], **settings: object
    ) -> dict[str, Callable[..., str]]:
        """Return the `params` of a rule that calls `fundusflow.<function>(job, **settings)`.

        A setting may be a function of the wildcards. Snakemake reruns the rule after a change to a
        setting, to the code of the step or of a `CodeReference` setting, or to a user's file that
        a setting or one of `watched_files` names. It also reruns when the list from one of
        `watched_files` is reordered, which Snakemake does not count as a change of input.

        Libraries use one thread, or the setting `fixed_threads`, on any number of cores, because
        the order of their sums depends on it. A step distributes its own work over `job.threads`.
        """
        qualified_name = f"fundusflow.{function}"
        calls: dict[str, tuple[StepCall, str]] = {}

        def resolve_call(wildcards: Wildcards) -> tuple[StepCall, str]:
            if (key := repr(list(wildcards.items()))) not in calls:
                values = {k: v(wildcards) if callable(v) else v for k, v in settings.items()}
                paths = [get_paths(wildcards) for get_paths in watched_files]
                calls[key] = self._build_call(qualified_name, wildcards, values, paths)
            return calls[key]

        def get_fingerprint(wildcards: Wildcards) -> str:
            return resolve_call(wildcards)[1]

        # Snakemake tracks no param that takes `output`, so a moved installation reruns nothing.
        def get_launcher(wildcards: Wildcards, output: object) -> str:
            return str(LAUNCHER_PATH)

        def write_call(
            wildcards: Wildcards, input: NamedValues[str | list[str]], output: NamedValues[str]
        ) -> str:
            call = resolve_call(wildcards)[0].copy()
            call["input"] = {k: path for k, path in input.items() if isinstance(path, str)}
            call["inputs"] = {k: [v] if isinstance(v, str) else list(v) for k, v in input.items()}
            call["output"] = dict(output.items())
            return str(_write_call_file(call))

        return {"launcher": get_launcher, "fingerprint": get_fingerprint, "call": write_call}

    def _build_call(
        self,
        function: str,
        wildcards: Wildcards,
        settings: dict[str, object],
        watched_files: list[object],
    ) -> tuple[StepCall, str]:
        """Return the call without its files, and the hash whose change reruns it."""
        fixed_threads = settings.pop("fixed_threads", 1)
        assert fixed_threads is None or isinstance(fixed_threads, int)
        call = StepCall(
            function=function,
            settings={name: convert_to_json(value) for name, value in settings.items()},
            fixed_threads=fixed_threads,
            synthetic=self._is_synthetic(wildcards),
            input={},
            inputs={},
            output={},
            wildcards=dict(wildcards.items()),
            cache=str(self.config.cache),
        )
        references = [v for v in _iterate_strings(settings) if isinstance(v, CodeReference)]
        code_hashes = [self.step_hashes.get_hash(target) for target in (function, *references)]
        paths = {path for _, path in iterate_paths([settings, watched_files])}
        paths.update(map(Path, _iterate_strings(watched_files)))
        # Snakemake alone would miss an input that an older file replaced.
        stamps = [get_file_stamp(path) for path in sorted(paths & self._user_files)]
        # The order of a mapping's keys matters, as in `levels`, so the JSON text is hashed.
        arguments = [function, json.dumps(call["settings"]), fixed_threads, call["synthetic"]]
        return call, hash_values(arguments, code_hashes, stamps, convert_to_json(watched_files))

    def _get_test_cohort_name(self, wildcards: Wildcards) -> str:
        name = self.get_study(wildcards).get_test_cohort()
        assert name is not None
        return name

    def _is_synthetic(self, wildcards: Wildcards) -> bool:
        cohort_names: list[str | None] = [_get_wildcard(wildcards, "cohort")]
        if study := self.config.studies.get(_get_wildcard(wildcards, "study")):
            cohort_names += [study.cohort, study.get_test_cohort()]
        cohorts = self.config.cohorts.items()
        return any(cohort.phantom for name, cohort in cohorts if name in cohort_names)


def match_any(names: Iterable[str]) -> str:
    """Return a wildcard constraint that matches exactly `names`, which may be empty."""
    return "|".join(map(re.escape, names)) or "(?!)"


def get_source_commit() -> str | None:
    """Return the checkout's commit, with `-dirty` after an edit, or None for an installation."""
    if not (BUNDLE_DIRECTORY / ".git").exists():
        return None
    command = ["git", "-C", str(BUNDLE_DIRECTORY), "describe", "--always", "--abbrev=40", "--dirty"]
    return subprocess.run([*command, "--exclude=*"], capture_output=True, text=True).stdout.strip()


def _hash_package() -> str:
    """Hash the bytes of all source files, and the Python version, which decides their syntax."""
    suffixes = {".py", *COMPANION_SUFFIXES}
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*") if path.suffix in suffixes]
    hashes = {str(p.relative_to(PACKAGE_DIRECTORY)): hash_file(p) for p in paths if p.is_file()}
    return hash_values(hashes, sys.version)


def _get_wildcard(wildcards: Wildcards, name: str) -> str:
    return dict(wildcards.items()).get(name, "")


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield the strings in `value` and in its nested mappings, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def _write_call_file(call: StepCall) -> Path:
    """Write `call` to a file that only its owner can read, and return the path.

    The name is the content's hash, so planning an edited config never alters a queued job's call.
    """
    content = json.dumps(call)
    path = CALL_DIRECTORY / f"{hash_values(content)}.json"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_text(content)
    return path
