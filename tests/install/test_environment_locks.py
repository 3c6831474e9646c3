import os
import re
import subprocess

import pytest
from conda.models.match_spec import MatchSpec
from conda.models.records import PackageRecord
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fundusflow.runtime.bootstrap import get_pin_file, get_post_deploy_script, read_requirements
from projects import CHECKOUT

ENVIRONMENT_FILES = [CHECKOUT / "environment.yaml", *sorted(CHECKOUT.glob("envs/*.yaml"))]
PUBLIC_URL_PATTERN = re.compile(
    r"https://conda\.anaconda\.org/conda-forge/(?:linux-64|noarch)/"
    r"(?P<name>[^/]+)-(?P<version>[^-]+)-(?P<build>[^-]+)\.(?:conda|tar\.bz2)#[0-9a-f]{64}"
)
FAILURE_HINT = "Run scripts/lock on it."


def read_locked_records(environment_file):
    lines = get_pin_file(environment_file).read_text().partition("@EXPLICIT\n")[2].splitlines()
    assert [line for line in lines if not PUBLIC_URL_PATTERN.fullmatch(line)] == []
    return [
        PackageRecord(**PUBLIC_URL_PATTERN.match(line).groupdict(), build_number=0)
        for line in lines
    ]


@pytest.mark.parametrize(
    "environment_file", ENVIRONMENT_FILES, ids=lambda environment_file: environment_file.stem
)
def test_lock_satisfies_yaml_with_public_packages(environment_file):
    conda_specs, pip_specs = read_requirements(environment_file)
    records = read_locked_records(environment_file)
    assert [s for s in conda_specs if not any(map(MatchSpec(s).match, records))] == [], FAILURE_HINT
    script = get_post_deploy_script(environment_file).read_text()
    pins = dict(re.findall(r"([\w-]+)==(\S+)", script))
    assert not any("+" in version for version in pins.values())  # PyPI has no local versions
    versions = {canonicalize_name(record.name): record.version for record in records} | pins
    for requirement in map(Requirement, pip_specs):
        assert versions.get(canonicalize_name(requirement.name), "") in requirement.specifier, (
            FAILURE_HINT
        )
    assert not any("microarch" in name or name == "cuda-version" for name in versions)


def run_post_deploy(environment_file, prefix, records, machine="Linux x86_64", **variables):
    """Run the post-deploy script in a mock environment, whose Python prints its arguments."""
    (prefix / "conda-meta").mkdir(parents=True)
    for record in records:
        (prefix / "conda-meta" / f"{record.name}-{record.version}-{record.build}.json").touch()
    (prefix / "bin").mkdir()
    for name, output in (("python", "$*"), ("uname", machine)):
        (prefix / "bin" / name).write_text(f'#!/bin/sh\necho "{output}"\n')
        (prefix / "bin" / name).chmod(0o755)
    variables |= {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    command = ["bash", get_post_deploy_script(environment_file)]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    "environment_file", ENVIRONMENT_FILES, ids=lambda environment_file: environment_file.stem
)
def test_post_deploy_rejects_unlocked_environment(environment_file, tmp_path):
    assert (
        run_post_deploy(
            environment_file, tmp_path / "locked", read_locked_records(environment_file)
        ).returncode
        == 0
    )
    process = run_post_deploy(
        environment_file, tmp_path / "other", read_locked_records(environment_file)[1:]
    )
    assert process.returncode and "locked packages" in process.stderr and not process.stdout


def test_pip_pins_apply_only_to_locked_packages(tmp_path):
    environment_file = CHECKOUT / "envs" / "pyradiomics.yaml"
    assert (
        "simpleitk=="
        in run_post_deploy(
            environment_file, tmp_path / "locked", read_locked_records(environment_file)
        ).stdout
    )
    arm_process = run_post_deploy(environment_file, tmp_path / "arm", [], machine="Linux aarch64")
    unlocked_process = run_post_deploy(
        environment_file, tmp_path / "accepted", [], FUNDUSFLOW_UNLOCKED="1"
    )
    for process in (arm_process, unlocked_process):
        assert (process.returncode, process.stdout) == (0, "")
