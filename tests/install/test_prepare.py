import os
import time
from pathlib import Path

import pytest

from fundusflow.cli.run import list_required_models
from fundusflow.core.parallel import map_threads
from fundusflow.project.loading import load_config
from fundusflow.runtime import bootstrap, environments

COHORT = """
cohorts:
  clinic: {images: missing, sheet: missing.xlsx, labels: {grade: {column: Grade, scale: icdr}}}
"""
STUDIES = """
studies:
  stage:
    kind: staging
    cohort: clinic
    label: grade
    backbones:
      Hub: {model: resnet18.a1_in1k}
      Local: {model: resnet50, weights: local.safetensors}
      Random: {model: resnet34, pretrained: false}
  phase:
    kind: acquisition_effect
    cohort: clinic
    label: grade
    phases: {scheme: calibrated, backbone: {model: resnet26.bt_in1k}}
    backbones: {Hub: {model: resnet18.a1_in1k}}
"""


def list_models(text, directory):
    (directory / "config.yaml").write_text(text)
    return list_required_models([load_config(directory / "config.yaml")])


def test_required_models_are_listed_without_images(tmp_path):
    assert list_models(COHORT + STUDIES, tmp_path) == {"resnet18.a1_in1k", "resnet26.bt_in1k"}


@pytest.mark.parametrize("kind", ["staging", "temporal", "acquisition_effect"])
def test_config_without_study_covers_default_models(kind, tmp_path):
    study = f"studies: {{study: {{kind: {kind}, cohort: clinic, label: grade}}}}"
    assert set() < list_models(COHORT + study, tmp_path) < list_models(COHORT, tmp_path)


@pytest.fixture
def link_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(bootstrap, "LINK_DIRECTORY", tmp_path_factory.mktemp("tmp") / "user")
    return bootstrap.LINK_DIRECTORY


@pytest.mark.parametrize("name", ["John Smith", "Дом", "it's", "x" * 90])
def test_unsafe_home_path_is_replaced_by_link(name, tmp_path, link_directory, monkeypatch):
    monkeypatch.setenv("FUNDUSFLOW_HOME", str(tmp_path / name))
    home = bootstrap.get_tool_home()
    assert home.parent == link_directory and home.resolve() == tmp_path / name
    home.unlink()  # as when the system clears its temporary files
    assert bootstrap.get_tool_home() == home and home.resolve() == tmp_path / name


def test_shell_safe_home_path_is_unchanged(link_directory, monkeypatch):
    monkeypatch.setenv("FUNDUSFLOW_HOME", "/opt/lab-2/fundusflow")
    assert (
        bootstrap.get_tool_home() == Path("/opt/lab-2/fundusflow") and not link_directory.exists()
    )


def test_world_writable_link_directory_is_rejected(tmp_path, link_directory):
    link_directory.mkdir()
    link_directory.chmod(0o777)
    with pytest.raises(SystemExit, match="Set FUNDUSFLOW_HOME"):
        bootstrap.get_shell_safe_path(tmp_path / "John Smith")
    assert os.listdir(link_directory) == []


def test_concurrent_projects_build_environment_once(tmp_path, monkeypatch):
    events = []

    def build_environment(name, pointer_path):
        events.append("start")
        time.sleep(0.1)
        (tmp_path / "bin").mkdir()
        pointer_path.write_text(str(tmp_path))
        events.append("end")

    monkeypatch.setattr(environments, "_build_environment", build_environment)
    monkeypatch.setattr(environments, "get_conda_prefix", lambda: tmp_path)
    assert map_threads(environments.get_environment_prefix, ["analysis"] * 2, 2) == [tmp_path] * 2
    assert events == ["start", "end"]
