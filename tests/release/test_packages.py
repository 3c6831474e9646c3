"""The list of an environment's packages, from a mock environment."""

import sys
from importlib.metadata import distributions

import yaml

from fundusflow.core.files import read_json, write_json
from fundusflow.core.job import Job
from fundusflow.steps import packages


def install_python_package(prefix, name, version):
    directory = prefix / "site-packages" / f"{name}-{version}.dist-info"
    directory.mkdir(parents=True)
    (directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (directory / "INSTALLER").write_text("pip\n")


def write_conda_record(prefix, name, version):
    files = [f"site-packages/{name}-{version}.dist-info/METADATA"]
    record = {"name": name, "version": version, "build": "h0", "files": files}
    write_json(record, prefix / "conda-meta" / f"{name}.json")


def test_pip_version_overrides_the_replaced_conda_package(tmp_path, monkeypatch):
    write_conda_record(tmp_path, "numpy", "2.0")
    install_python_package(tmp_path, "numpy", "2.0")  # a conda package may name pip as installer
    write_conda_record(tmp_path, "pillow", "11.0")
    install_python_package(tmp_path, "pillow", "12.0")
    install_python_package(tmp_path, "timm", "1.0")
    search_path = [str(tmp_path / "site-packages")]
    job = Job({}, {"packages": tmp_path / "e.json", "lock": tmp_path / "e.yaml"}, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(tmp_path))
        patch.setattr(packages, "distributions", lambda: distributions(path=search_path))
        packages.list_packages(job)
    assert read_json(job.output["packages"]) == {"numpy": "2.0", "pillow": "12.0", "timm": "1.0"}
    dependencies = yaml.safe_load(job.output["lock"].read_text())["dependencies"]
    assert dependencies == [
        "numpy=2.0=h0",
        "pillow=11.0=h0",
        {"pip": ["pillow==12.0", "timm==1.0"]},
    ]
