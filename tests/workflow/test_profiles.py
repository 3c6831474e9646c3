"""What the profiles plan, and which failures they retry."""

import os
import re
import signal
import subprocess
import time

import psutil
import pytest

from fundusflow.runtime.machine import get_machine_limits
from projects import CHECKOUT, run_fundusflow

CONFIG = """
shards: 1
cohorts: {phantom: {phantom: {patients: 1, frames: 1}}}
studies: {s: {kind: staging, cohort: phantom, label: grade}}
"""
SHEET = "results/cohorts/phantom/phantom/sheet.csv"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project on a machine with a GPU, whose nvidia-smi creates the file `gpu_queried`."""
    mock_path = tmp_path / "nvidia-smi"
    mock_path.write_text(f"#!/bin/sh\ntouch '{tmp_path}/gpu_queried'; echo 'GPU 0: A'\n")
    mock_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user_config"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path


def plan_resources(project, *arguments):
    """Return the resources of each rule that a dry run plans."""
    output = run_fundusflow(project, "run", "--dry-run", *arguments)
    jobs = re.findall(r"^(?:local)?rule (\w+):.*?resources: ([^\n]*)", output, re.M | re.S)
    return {rule: dict(re.findall(r"(\w+)=([^,]*)", resource_text)) for rule, resource_text in jobs}


def wait_for_path(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.02)


def test_slurm_profile_limits_every_job_and_gives_gpus_to_networks_only(project):
    (project / "config.yaml").write_bytes((CHECKOUT / "config.yaml").read_bytes())
    (project / "site.yaml").write_text(
        "default-resources: {slurm_partition: a, gpu_partition: b-1}"
    )
    rules = plan_resources(project, "--profile", "slurm", "--profile=site.yaml")
    del rules["all"]
    assert not (project / "gpu_queried").exists()
    assert "list_packages_torch_cuda" in rules
    gpu_rules = {rule for rule, resources in rules.items() if resources.get("gpu") == "1"}
    network_rules = {"train_network", "embed_units", "embed_frames", "map_saliency", "map_layers"}
    assert gpu_rules == network_rules
    for rule, resources in rules.items():
        assert resources["slurm_partition"] == ("b-1" if rule in gpu_rules else "a")
        assert int(resources["mem_mb"]) > 0 < int(resources["runtime"])


def test_user_cluster_profile_takes_precedence_and_ignores_login_node_gpu(project):
    profile_directory = project / "user_config/snakemake/slurm"
    profile_directory.mkdir(parents=True)
    (profile_directory / "config.yaml").write_text("{executor: slurm, jobs: 3}")
    assert "gpu" not in plan_resources(project, "--profile", "slurm")["train_network"]
    assert not (project / "gpu_queried").exists()


def test_laptop_profile_caps_memory_request(project):
    resources = plan_resources(project, "--profile=laptop")["train_network"]
    assert "gpu" not in resources
    assert int(resources["mem_mb"]) <= 8000


def test_memory_request_is_capped_by_machine_with_or_without_resources_option(project):
    expected = str(get_machine_limits()["mem_mb"])
    for arguments in ([], ["--resources", "gpu=0"]):
        rules = plan_resources(project, "--set-resources=make_phantom:mem_mb=99999999", *arguments)
        assert rules["make_phantom"]["mem_mb"] == expected


@pytest.mark.slow
def test_remote_job_inherits_device_of_main_process(project, monkeypatch):
    monkeypatch.setenv("FUNDUSFLOW_JOB_DEVICE", "cpu")
    assert "list_packages_torch_cpu" in plan_resources(project, "--mode", "remote")
    assert not (project / "gpu_queried").exists()


@pytest.mark.slow
def test_killed_job_is_retried_with_double_memory_and_not_rerun(project):
    command = [CHECKOUT / "scripts/with-env", "fundusflow", "run", SHEET, "--profile", "laptop"]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as process:
        wait_for_path(project / "fundusflow-cache/logs/cohorts/phantom/make_phantom.log", process)
        psutil.Process(process.pid).children(recursive=True)[-1].kill()
        output = process.communicate()[1]
    assert process.returncode == 0, output
    first_mb, second_mb = map(int, re.findall(r" resources: tmpdir.*mem_mb=(\d+)", output))
    assert second_mb == 2 * first_mb
    slurm_arguments = ["--profile", "slurm", "--set-resources", "make_phantom:mem_mb=77"]
    assert plan_resources(project, SHEET, *slurm_arguments) == {}


@pytest.mark.slow
def test_rejected_cohort_is_not_retried(project):
    (project / "images").mkdir()
    (project / "images/a.jpg").write_text("not an image")
    (project / "config.yaml").write_text("{shards: 1, cohorts: {c: {images: images}}}")
    output = run_fundusflow(project, "run", "--profile", "laptop", expect_success=False)
    assert len(re.findall(r"^(?:local)?rule accept_cohort:", output, re.M)) == 1
    assert "Trying to restart" not in output


@pytest.mark.slow
def test_plain_snakemake_resumes_after_kill(project):
    (project / "config.yaml").write_text(CONFIG.replace("patients: 1", "patients: 8"))
    command = [CHECKOUT / "scripts/with-env", "snakemake", SHEET, "-s", CHECKOUT / "Snakefile"]
    command += ["--configfile", "config.yaml", "--profile", CHECKOUT / "workflow/profiles/laptop"]
    with subprocess.Popen(command, cwd=project, start_new_session=True) as process:
        wait_for_path(project / "results/cohorts/phantom/phantom/images", process)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (project / SHEET).exists()
    subprocess.run(command, cwd=project, check=True)
    assert (project / SHEET).exists()
