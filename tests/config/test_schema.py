from pathlib import Path
from typing import get_args

import pytest
import yaml
from jsonschema import Draft202012Validator

from fundusflow.config.base import collect_problems
from fundusflow.config.project import ProjectConfig
from fundusflow.config.reference import render_generated_files
from fundusflow.config.schema import build_json_schema, find_violations, parse_section
from fundusflow.config.studies import STUDY_KINDS, parse_stage_config
from fundusflow.config.studies.base import Stage
from fundusflow.config.studies.temporal import ArmName
from fundusflow.config.training import SEQUENCE_ARCHITECTURES
from fundusflow.core.records import convert_to_json


def build_settings(kind="staging", study="{}", cohort="{}"):
    return {
        "cohorts": {"c": {"images": "."} | yaml.safe_load(cohort)},
        "studies": {"s": {"kind": kind, "cohort": "c", "label": "grade"} | yaml.safe_load(study)},
    }


def parse_settings(*arguments, **options):
    return parse_section(ProjectConfig, build_settings(*arguments, **options), Path("config.yaml"))


@pytest.mark.parametrize("kind", STUDY_KINDS)
def test_schema_accepts_the_defaults(kind):
    Draft202012Validator.check_schema(build_json_schema(ProjectConfig))
    assert find_violations(ProjectConfig, parse_settings(kind).redact()) == []


def test_generated_files_are_up_to_date():
    for path, content in render_generated_files().items():
        assert path.read_text("utf-8") == content, "Run python -m fundusflow.config.reference"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            build_settings(study="{refti: no}"),
            "Unknown key 'studies.s.refti'. Did you mean 'refit'",
        ),
        (build_settings("stagin"), "studies.s.kind cannot be 'stagin'. Did you mean 'staging'?"),
        (build_settings(study="{refit: 1}"), "studies.s.refit must be true or false, not 1."),
        (build_settings(study="{holdouts: yes}"), "holdouts must be a whole number, not True."),
        (
            build_settings(study="{test_cohort: }"),
            "test_cohort must be text (put it in quotes), no",
        ),
        (build_settings(study="{label: 3}"), "in quotes) or a list, such as [a, b], not 3."),
        (build_settings(study="{splits: {test: 2}}"), "maximum of 0.5. The fraction of patients"),
        (build_settings(study="{backbones: {A: {}}}"), "Add 'model' to studies.s.backbones.A. A"),
        (build_settings(study="{subgroups: [{colum: Age}]}"), "subgroups.0.colum'. Did you mean"),
        (build_settings("temporal", "{phases: {scheme: clinicl}}"), "Did you mean 'clinical'?"),
        (build_settings("temporal", "{phases: {scheme: [0]}}"), "scheme.0: 0 is less than or"),
        (build_settings("temporal", "{published: {gru_jont: {a: 1}}}"), "mean 'gru_joint'?"),
        (build_settings(cohort="{columns: {image: {right: R}}}"), "Add 'left' to cohorts.c.col"),
        (build_settings(cohort="{timing: {box: [1, 2]}}"), "too short. Where the timer is"),
        (build_settings(cohort="{timing: {box: {wide: [1, 2, 3, 4]}}}"), "as in `{768x434"),
        (build_settings(cohort="{exclude: {a: {equals: 1}}}"), "Unknown key 'cohorts.c.exclude"),
        (build_settings(cohort="{exclude: {a: {above: 2024-01-31}}}"), "text (put it in quotes)"),
        (
            {"cohorts": {"../c": {"images": "."}}},
            "The name '../c' in cohorts may hold only letters",
        ),
        ({"cohorts": {2024: {"images": "."}}}, "The name 2024 in cohorts must be text. Put it in"),
        (None, "the config must be a group of `key: value` settings, not empty."),
    ],
)
def test_violation_gives_one_message_that_names_the_fix(settings, message):
    [violation] = find_violations(ProjectConfig, settings)
    assert message in violation


@pytest.mark.parametrize(
    ("kind", "study", "cohort", "message"),
    [
        ("staging", "{backbones: {A: {model: googlenet}}}", "{}", "backbones.A.pretrained: "),
        ("temporal", "{backbone: {model: retfound_green}}", "{}", "backbone.weights: add your"),
        ("radiomics", "{}", "{features: {f: {set: texture, parameters: p}}}", "f.parameters: only"),
        ("radiomics", "{}", "{features: {f: {set: pyradiomics, scale: yes}}}", "f.scale: the"),
    ],
)
def test_invalid_combination_is_reported_with_its_key(kind, study, cohort, message):
    assert any(message in text for text in collect_problems(parse_settings(kind, study, cohort)))
    assert not any(message in text for text in collect_problems(parse_settings(kind)))


def test_numeric_keys_become_text():
    config = parse_settings("acquisition_effect", "{factor: Quality, levels: {0: Bad, 1: Good}}")
    assert config.studies["s"].levels == {"0": "Bad", "1": "Good"}


def test_redaction_removes_identifying_values_and_stays_valid():
    conditions = "{a: {column: MRN, is: [7741]}, b: {column: Day, above: '2024-03-01'}"
    conditions += ", c: {column: MRN, below: 7741000}, d: {column: Age, at_least: 18}}"
    cohort = f"{{exclude: {conditions}, pattern: Quorn_*, worksheet: Quorn, sheet: Quorn.csv}}"
    redacted_config = parse_settings("radiomics", "{follow_up: {visits: [Quorn]}}", cohort).redact()
    assert not any(identifier in str(redacted_config) for identifier in ("7741", "2024", "Quorn"))
    assert redacted_config["cohorts"]["c"]["exclude"]["d"] == {"column": "Age", "at_least": 18}
    assert find_violations(ProjectConfig, redacted_config) == []


@pytest.mark.parametrize("stage", get_args(Stage))
@pytest.mark.parametrize("kind", STUDY_KINDS)
def test_stage_config_round_trips_and_hides_other_keys(kind, stage):
    study = parse_settings(kind, "{resamples: 123, exclude: {a: {column: A, is: 0}}}").studies["s"]
    stage_config = parse_stage_config(convert_to_json(study.get_stage_settings(stage)), stage)
    for key in type(study).model_fields:
        if key in study.list_stage_keys(stage):
            assert getattr(stage_config, key) == getattr(study, key)
        else:
            assert not hasattr(stage_config, key)


def test_every_arm_name_has_an_architecture():
    assert list(get_args(ArmName)) == list(SEQUENCE_ARCHITECTURES)
