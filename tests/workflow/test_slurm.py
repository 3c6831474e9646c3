"""The default config on a real one-node SLURM without a network."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from projects import CHECKOUT, assert_same_tables, list_planned_rules, run_fundusflow

pytestmark = pytest.mark.slow

PACKAGES = ["slurmctld", "slurmd", "slurm-client", "munge", "iproute2"]
TOOLS = ["slurmctld", "slurmd", "sbatch", "munged", "ip"]
TRAINING_RULES = ["train_network"]


@pytest.fixture(scope="module")
def slurm_script():
    if os.geteuid() or not Path("/etc/debian_version").exists():
        pytest.skip("starting SLURM needs root on Debian")
    if subprocess.run(["unshare", "--mount", "--net", "--pid", "--fork", "true"]).returncode:
        pytest.skip("this machine allows no namespaces to keep SLURM in")
    if not all(map(shutil.which, TOOLS)):
        subprocess.run(["apt-get", "update"], check=True)
        install_command = ["apt-get", "install", "--yes", "--no-install-recommends", *PACKAGES]
        subprocess.run(
            install_command, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        )
    return Path(__file__).with_name("one-node-slurm")


def test_cluster_tables_match_local_run(slurm_script, demo_run, tmp_path):
    project, state_directory = tmp_path / "étude 研究", tmp_path / "slurm"
    run_fundusflow(tmp_path, "init", project, "--example", "demo")
    # The local run has built the environments and stored the weights.
    command = [slurm_script, state_directory, CHECKOUT / "scripts/with-env", "fundusflow", "run"]
    command += ["--profile", "slurm", "--slurm-init-seconds-before-status-checks", "2"]
    command += ["--default-resources", "slurm_partition=gpus"]
    # Training holds the GPU, and computes on the CPU as the local run did.
    command += [
        "--config",
        "device=cpu",
        "--set-resources",
        *(f"{r}:gpu=1" for r in TRAINING_RULES),
    ]
    subprocess.run(command, cwd=project, check=True)

    jobs = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in (state_directory / "jobs").open()]
    assert {(job["JobState"], job["Partition"]) for job in jobs} == {("COMPLETED", "gpus")}
    rules = {job["JobId"]: re.match(r"rule_(\w+)_wildcards", job["Comment"])[1] for job in jobs}
    for job in jobs:
        assert ("gpu" in job.get("TresPerJob", "")) == (rules[job["JobId"]] in TRAINING_RULES)
    assert {*TRAINING_RULES, "scan_images", "fit_mixed_models"} <= set(rules.values())
    assert not {"write_report", "render_tables"} & set(rules.values())
    assert list_planned_rules(project) == set()  # without the profile
    assert_same_tables(project / "results", demo_run / "results")
