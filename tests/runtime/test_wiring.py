"""What reruns a rule, how its settings reach the step, and what shared code may name."""

import json
import os
import re
from pathlib import Path

import pytest

from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.job import CodeReference
from fundusflow.project.loading import resolve_config
from fundusflow.runtime import wiring
from fundusflow.runtime.profiles import RENDERING_RULES
from fundusflow.runtime.resources import RULE_COSTS
from fundusflow.runtime.targets import Targets
from fundusflow.runtime.wiring import RuleContext, StepHashIndex
from projects import CHECKOUT

STEP = "steps.studies:gather_predictions"
# Packages that share a kind's name: the features, and the library that computes some of them.
UNRELATED_NAME_PATTERN = re.compile(r"fundusflow\.radiomics\b|pyradiomics|\bradiomics/")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUNDUSFLOW_HOME", str(tmp_path / "home"))
    study = {"kind": "staging", "cohort": "c", "label": "grade", "splits": {"keep": "splits.csv"}}
    cohort = {"images": ".", "layout": "deepdrid"}
    return resolve_config({"cohorts": {"c": cohort}, "studies": {"s": study}}, tmp_path / "c.yaml")


def get_fingerprint(config, *watched_files, **settings):
    return RuleContext(config).bind_step(STEP, *watched_files, **settings)["fingerprint"]({})


def write_call(config, **settings):
    return Path(RuleContext(config).bind_step(STEP, **settings)["call"]({}, {}, {}))


def read_shared_rules():
    return "".join(path.read_text() for path in CHECKOUT.glob("workflow/rules/*.smk"))


def test_reordering_watched_inputs_reruns_the_step(config):
    fingerprints = [
        get_fingerprint(config, lambda wildcards, paths=paths: paths)
        for paths in (["a", "b"], ["a", "b"], ["b", "a"])
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_replacing_user_file_with_older_one_reruns_only_its_readers(config):
    splits = config.studies["s"].splits

    def list_fingerprints():
        return [
            get_fingerprint(config, splits=splits),
            get_fingerprint(config, lambda wildcards: splits.keep),
            get_fingerprint(config, lambda wildcards: [str(splits.keep)]),
            get_fingerprint(config, seed=0),
        ]

    splits.keep.write_text("first")
    old_fingerprints = list_fingerprints()
    splits.keep.write_text("other")
    os.utime(splits.keep, (0, 0))
    is_changed = [
        old != new for old, new in zip(old_fingerprints, list_fingerprints(), strict=True)
    ]
    assert is_changed == [True, True, True, False]


def test_fingerprint_covers_code_references_and_key_order(config, monkeypatch):
    hook = CodeReference("fundusflow.core.files:hash_file")
    old_fingerprints = get_fingerprint(config, hook=hook), get_fingerprint(config, hook=str(hook))
    hash_step = wiring.hash_step
    monkeypatch.setattr(
        wiring, "hash_step", lambda name: "new" if name == hook else hash_step(name)
    )
    assert get_fingerprint(config, hook=hook) != old_fingerprints[0]
    assert get_fingerprint(config, hook=str(hook)) == old_fingerprints[1]
    reordered_levels = {"a": 1, "b": 2}, {"b": 2, "a": 1}
    assert len({get_fingerprint(config, levels=levels) for levels in reordered_levels}) == 2


def test_stored_step_hash_is_reused_until_source_changes(tmp_path, monkeypatch):
    source_path = tmp_path / "module.py"
    monkeypatch.setattr(wiring, "PACKAGE_DIRECTORY", tmp_path)

    def look_up_hash(source, computed_hash, source_at_save=None):
        source_path.write_text(source)
        monkeypatch.setattr(wiring, "hash_step", lambda target: computed_hash)
        index = StepHashIndex(tmp_path / "index")
        step_hash = index.get_hash(STEP)
        source_path.write_text(source_at_save or source)
        index.save_hashes()
        return step_hash

    assert look_up_hash("a = 1", "first") == look_up_hash("a = 1", "unused") == "first"
    assert look_up_hash("a = 2", "second", source_at_save="a = 3") == "second"
    assert look_up_hash("a = 2", "third") == "third"


def test_library_thread_count_is_fixed_for_every_rule(config):
    paths = write_call(config), write_call(config, fixed_threads=4)
    assert [json.loads(path.read_text())["fixed_threads"] for path in paths] == [1, 4]


def test_call_file_is_private_and_never_overwritten(config):
    first_path, second_path = (write_call(config, excluded=[value]) for value in ("A-1", "A-2"))
    assert first_path.stat().st_mode & 0o077 == 0
    assert "A-1" in first_path.read_text() and "A-2" in second_path.read_text()


@pytest.mark.parametrize(
    ("kind", "expected_files", "expected_environments"),
    [
        ("acquisition_effect", "phases.csv models/final", "pyradiomics r torch-cpu"),
        ("radiomics", "data examples", "r"),
        ("staging", "models/final", "torch-cpu"),
        ("temporal", "phases.csv frames.csv models/final", "torch-cpu"),
    ],
)
def test_targets_follow_from_config(tmp_path, kind, expected_files, expected_environments):
    studies = {"s": {"kind": kind, "cohort": "c", "label": "grade"}}
    raw_config = {"device": "cpu", "cohorts": {"c": {"phantom": {}}}, "studies": studies}
    targets = Targets(resolve_config(raw_config, tmp_path / "config.yaml"))
    study_files = {path.partition("studies/s/")[2] for path in targets.deliverables} - {""}
    common_files = ["splits.csv", "predictions.parquet", "tables", "figures"]
    assert study_files == {*common_files, *expected_files.split()}
    assert targets.environments == ["analysis", *expected_environments.split()]
    assert [section["title"] for section in targets.sections] == ["Cohort: c", "Study: s"]


def test_shared_code_names_no_study_kind():
    patterns = ("src/fundusflow/runtime/*.py", "src/fundusflow/steps/*.py", "workflow/rules/*.smk")
    names = [*STUDY_KINDS, *(config_type.__name__ for config_type in STUDY_KINDS.values())]
    kind_pattern = re.compile(rf"(?<![a-z])(?:{'|'.join(names)})(?![a-z])", re.IGNORECASE)
    violations = [
        f"{path.relative_to(CHECKOUT)}: {line.strip()}"
        for pattern in patterns
        for path in CHECKOUT.glob(pattern)
        for line in path.read_text().splitlines()
        if kind_pattern.search(UNRELATED_NAME_PATTERN.sub("", line))
    ]
    assert violations == []


def test_rule_costs_name_existing_rules():
    assert RULE_COSTS.keys() <= set(re.findall(r"^rule (\w+):", read_shared_rules(), re.MULTILINE))


def test_figures_target_forces_every_rendering_rule():
    rules = re.findall(
        r"^rule (\w+):(.*?)(?=^\S|\Z)", read_shared_rules(), re.MULTILINE | re.DOTALL
    )
    rendering_rules = {n for n, body in rules if re.search(r"(tables|figures)=directory", body)}
    assert rendering_rules == set(RENDERING_RULES)
