"""The wheel, with no conda on the PATH, and with spaces and non-Latin letters in paths."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml

from fundusflow.runtime.bootstrap import get_pin_file, get_post_deploy_script
from installs import Installation, build_wheel, create_git_snapshot
from projects import CHECKOUT, assert_same_tables

pytestmark = pytest.mark.slow
PROJECT_NAME = "my étude 研究"
STUDY_YAML = """
studies:
  stage:
    kind: staging
    cohort: clinic
    label: grade
    splits: {folds: 2}
    refit: false
    backbones: {Net: {model: convnext_atto.d2_in1k, size: 64, frozen_stages: 3}}
    training: {epochs: 1}
"""
COHORT_YAML = """
shards: 1
cohorts:
  clinic:
    images: снимки глаз
    sheet: 評価 表.csv
    columns: {image: File, patient: Patient, eye: Eye}
    labels: {grade: {column: DR grade, scale: icdr}}
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return create_git_snapshot(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def installation(repository, tmp_path_factory):
    wheel = build_wheel(repository, tmp_path_factory.mktemp("wheel"))
    return Installation(tmp_path_factory.mktemp("installation")).install_package(wheel)


@pytest.fixture(scope="module")
def demo(installation):
    """The demo, prepared while connected and then run on one core with no network."""
    project = installation.directory / PROJECT_NAME
    installation.run_fundusflow("init", project, "--example", "demo")
    installation.run_fundusflow("prepare", cwd=project)
    installation.run_fundusflow("run", "--cores", "1", cwd=project, offline=True)
    return project


def create_clinic_project(phantom, directory, study):
    root, ground_truth = phantom
    shutil.copytree(root / "images", directory / "снимки глаз")
    ground_truth[["File", "Patient", "Eye", "DR grade"]].to_csv(
        directory / "評価 表.csv", index=False
    )
    (directory / "config.yaml").write_text(COHORT_YAML + study, "utf-8")
    return directory


def test_offline_single_core_wheel_matches_checkout_tables(demo, demo_run):
    assert_same_tables(demo / "results", demo_run / "results")


def test_git_url_installation_matches_wheel_tables(repository, demo, tmp_path):
    installation = Installation(tmp_path).install_package(f"git+{repository.as_uri()}")
    project = tmp_path / PROJECT_NAME
    installation.run_fundusflow("init", project, "--example", "demo")
    shutil.copytree(demo / "fundusflow-cache", project / "fundusflow-cache")  # to skip training
    installation.run_fundusflow("run", cwd=project)
    assert_same_tables(project / "results", demo / "results")


def test_offline_release_contains_locked_packages(installation, demo):
    for command in ("release", "verify", "figures"):
        installation.run_fundusflow(command, "v1", cwd=demo, offline=True)
    assert (demo / "redrawn/v1/report.html").is_file()
    for name in ("analysis", "pyradiomics", "r", "torch-cpu"):
        environment_file = CHECKOUT / "envs" / f"{name}.yaml"
        released_environment = yaml.safe_load(
            (demo / f"releases/v1/environments/{name}.yaml").read_text()
        )
        conda_specs = [
            entry for entry in released_environment["dependencies"] if isinstance(entry, str)
        ]
        locked_packages = re.findall(
            r"/([^/]+)\.(?:conda|tar\.bz2)#", get_pin_file(environment_file).read_text()
        )
        assert {entry.replace("=", "-") for entry in conda_specs} == set(locked_packages)
        pip_specs = [
            pin
            for e in released_environment["dependencies"]
            if isinstance(e, dict)
            for pin in e["pip"]
        ]
        pins = re.findall(r"\S+==\S+", get_post_deploy_script(environment_file).read_text())
        assert {re.sub(r"[._](?=.*==)", "-", pin) for pin in pip_specs} == set(pins)


def test_directory_commands_work_offline(installation, demo, phantom, tmp_path):
    root, ground_truth = phantom
    frames = tmp_path / "снимки глаз"
    frames.mkdir()
    shutil.copy(root / "images" / ground_truth["File"][0], frames)

    def read_first_row(*arguments):
        output = tmp_path / "表 1.csv"
        output.unlink(missing_ok=True)
        installation.run_fundusflow(*arguments, frames, "--output", output, offline=True)
        return pd.read_csv(output).iloc[0]

    assert read_first_row("timestamps")["seconds"] == pytest.approx(ground_truth["seconds"][0])
    assert read_first_row("predict", demo / "results/studies/phase/models/final")["status"] == "ok"
    for name in ("texture", "pyfeats", "pyradiomics"):
        assert read_first_row("features", "--set", name, "--diameter", 64).notna().sum() > 40


def test_second_project_reuses_weights_offline(installation, demo, phantom, tmp_path):
    project = create_clinic_project(phantom, tmp_path / PROJECT_NAME, STUDY_YAML)
    installation.run_fundusflow("run", cwd=project, offline=True)
    assert (project / "results/report.html").is_file()


def test_missing_weights_error_suggests_prepare(installation, demo, phantom, tmp_path):
    model = "test_resnet.r160_in1k"
    project = create_clinic_project(
        phantom, tmp_path / PROJECT_NAME, STUDY_YAML.replace("convnext_atto.d2_in1k", model)
    )
    output = installation.run_fundusflow("run", cwd=project, offline=True, expect_success=False)
    assert re.search(rf"fundusflow: .*weights of '{model}'.*`fundusflow prepare`", output)


def test_missing_environment_error_suggests_prepare(installation, demo, tmp_path):
    installation.run_fundusflow("init", tmp_path, "--example", "demo")
    empty_directories = {"FUNDUSFLOW_HOME": "conda", "SNAKEMAKE_CONDA_PREFIX": "envs"}
    for variable, directory in empty_directories.items():
        command = ["env", f"{variable}={tmp_path / directory}", f"CONDA_PKGS_DIRS={tmp_path}/pkgs"]
        command += [installation.bin_directory / "fundusflow", "run"]
        output = installation.run_command(
            *command, cwd=tmp_path, offline=True, expect_success=False
        )
        assert re.match(r"fundusflow: Could not build.*prepare", output.splitlines()[-1])


def test_environments_work_in_home_path_with_spaces(installation, phantom, tmp_path):
    default_home_installation = Installation(installation.directory, tool_home=None)
    project = create_clinic_project(phantom, tmp_path / PROJECT_NAME, study="")
    build_script = (
        "from fundusflow.runtime.environments import *; print(get_environment_prefix('r'))"
    )
    load_script = "from rpy2.robjects import r; r('library(glmmTMB); library(glmnet)')"
    try:
        default_home_installation.run_fundusflow("run", cwd=project)
        assert (project / "results/report.html").is_file()
        prefix = Path(
            default_home_installation.run_command(
                default_home_installation.bin_directory / "python", "-c", build_script
            ).splitlines()[-1]
        )
        assert prefix.resolve().is_relative_to(default_home_installation.home)
        default_home_installation.run_command(
            "env", f"PATH={prefix}/bin:/usr/bin:/bin", "python", "-c", load_script
        )
    finally:
        shutil.rmtree(default_home_installation.home / ".cache")  # gigabytes


@pytest.mark.skipif(not shutil.which("python3.15"), reason="python3.15 is not on PATH")
def test_command_runs_on_newest_python(repository, phantom, tmp_path):
    """The other tests install on the environments' Python, which conda-forge holds at 3.14."""
    command = ["python3.15", "-c", "import sys; print(sys.executable)"]
    interpreter = subprocess.check_output(command, cwd=tmp_path, text=True).strip()
    installation = Installation(tmp_path).install_package(repository, interpreter)
    project = create_clinic_project(phantom, tmp_path / PROJECT_NAME, "")
    assert "Usable: 10 patients" in installation.run_fundusflow("check", cwd=project)
    for arguments in (["run"], ["release", "v1"], ["verify", "v1"]):
        installation.run_fundusflow(*arguments, cwd=project)
    assert (project / "releases/v1/report.html").is_file()


def test_slurm_executor_is_installed(installation):
    assert "--slurm-no-account" in installation.run_command(
        installation.bin_directory / "snakemake", "--help"
    )


def test_features_extra_measures_array(repository, tmp_path):
    installation = Installation(tmp_path).install_package(f"{repository}[features]")
    script = (
        "import numpy as np; from fundusflow.features import image_features\n"
        "ramp = np.tile(np.arange(100, dtype=np.uint8), (100, 1))\n"
        "print(image_features(ramp, region='whole')['FOS_Mean'])"
    )
    output = installation.run_command(
        installation.bin_directory / "python", "-c", script, offline=True
    )
    assert float(output.split()[-1]) == pytest.approx(49.5)
