import subprocess
import tomllib
from importlib.metadata import version

import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from fundusflow import __version__
from projects import CHECKOUT


def test_citation_matches_package_version():
    assert yaml.safe_load((CHECKOUT / "CITATION.cff").read_bytes())["version"] == __version__


def test_catalog_snakefile_plans_whole_workflow(tmp_path):
    (tmp_path / "config.yaml").write_text("cohorts: {synthetic: {phantom: {patients: 10}}}")
    usage = yaml.safe_load((CHECKOUT / ".snakemake-workflow-catalog.yml").read_bytes())["usage"]
    command = ["snakemake", "--snakefile", CHECKOUT / "workflow" / "Snakefile", "--dry-run"]
    command += usage["mandatory-flags"]["flags"].split()
    plan = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert "results/cohorts/synthetic/" in plan and "rule write_manifest:" in plan


def test_snakemake_requirement_spans_tested_major_version():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    [requirement] = [r for r in map(Requirement, project["dependencies"]) if r.name == "snakemake"]
    tested_version = Version(version("snakemake"))
    assert tested_version in requirement.specifier
    assert f"{tested_version.major}.{tested_version.minor + 1}" in requirement.specifier
    assert f"{tested_version.major + 1}.0" not in requirement.specifier
