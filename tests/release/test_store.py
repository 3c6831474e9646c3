"""Writing and verifying a release, from a results directory of a few small files."""

import json
import shutil
import subprocess

import pytest

from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file
from fundusflow.core.records import write_record
from fundusflow.project.loading import resolve_config
from fundusflow.release.manifest import RenderRecord
from fundusflow.release.store import get_new_release_directory, open_release, write_release
from release.manifests import build_manifest

SHAREABLE_PATHS = ["report.html", "studies/s/tables/a.csv", "cohorts/c/tables/flow.csv"]
PRIVATE_PATHS = ["cohorts/c/images.csv", "cohorts/c/features/t.csv", "cohorts/c/timers/review.html"]


@pytest.fixture
def results_directory(tmp_path):
    directory, hashes = tmp_path / "results", {}
    for path in (*SHAREABLE_PATHS, *PRIVATE_PATHS, "cohorts/c/work/features/t.parquet"):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(path)
        hashes[path] = hash_file(directory / path)
    write_record(build_manifest(outputs=hashes), directory / "manifest.json")
    return directory


@pytest.fixture
def release_directory(results_directory, tmp_path):
    write_release(results_directory, tmp_path / "releases/v1", [])
    return tmp_path / "releases/v1"


def test_release_is_an_independent_copy_of_shareable_files(results_directory, release_directory):
    shutil.rmtree(results_directory)
    metadata_paths = ["release.json", "manifest.json", "config.yaml"]
    expected_paths = {*SHAREABLE_PATHS, *metadata_paths, "cohorts/c/features/t.parquet"}
    assert open_release(release_directory).hashes.keys() == expected_paths


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="sha256sum is not on PATH")
def test_checksums_are_valid_for_sha256sum(release_directory):
    command = ["sha256sum", "--check", "--strict", "SHA256SUMS"]
    subprocess.run(command, cwd=release_directory, check=True)


def test_verification_lists_changed_missing_and_added_files(release_directory):
    (release_directory / "studies/s/tables/a.csv").chmod(0o644)
    (release_directory / "studies/s/tables/a.csv").write_text("studies/s/tables/b.csv")
    (release_directory / "report.html").unlink()
    (release_directory / "notes.txt").touch()
    for ignored_name in (".DS_Store", "._report.html", "~$a.docx", ".~lock.a.csv#"):
        (release_directory / ignored_name).touch()
    with pytest.raises(UserError) as error:
        open_release(release_directory)
    assert str(error.value).split("\n  ")[1:] == [
        "changed: studies/s/tables/a.csv",
        "missing: report.html",
        "added: notes.txt",
    ]


def test_newer_format_version_requires_upgrade(release_directory):
    (release_directory / "release.json").unlink()
    (release_directory / "release.json").write_text('{"format_version": 999}')
    with pytest.raises(UserError, match="Upgrade"):
        open_release(release_directory)


def test_concurrent_release_with_same_name_overwrites_nothing(results_directory, release_directory):
    original_release = open_release(release_directory)
    with pytest.raises(UserError, match="never overwritten"):
        get_new_release_directory(release_directory.parent, "v1")
    with pytest.raises(UserError, match="nothing was released"):
        write_release(results_directory, release_directory, [])
    assert open_release(release_directory) == original_release
    assert list(release_directory.parent.iterdir()) == [release_directory]


def test_full_disk_leaves_no_partial_release(results_directory, tmp_path, monkeypatch):
    copy_file = shutil.copyfile

    def copy_until_full(source_path, target_path):
        if source_path.name == "flow.csv":
            raise OSError(28, "No space left on device")
        return copy_file(source_path, target_path)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(UserError, match="No space"):
        write_release(results_directory, tmp_path / "releases/v1", [])
    assert not list((tmp_path / "releases").iterdir())


@pytest.mark.parametrize("name", ["", "..", "../v1", "a/b", ".hidden"])
def test_release_name_cannot_be_a_path(tmp_path, name):
    with pytest.raises(UserError, match="cannot name a release"):
        get_new_release_directory(tmp_path, name)


def test_render_record_rejects_inputs_outside_the_study_or_release(tmp_path):
    inputs = {"images": ["../../cohorts/c/work/images.parquet"]}
    record = RenderRecord(study="s", stage="tables", synthetic=False, input={}, inputs=inputs)
    with pytest.raises(ValueError, match="study's own directory"):
        record.list_input_paths()
    external_record = record.replace(inputs={"data": ["../../../data"]})
    with pytest.raises(UserError, match="outside it"):
        external_record.build_job(tmp_path / "release", tmp_path / "output", tmp_path / "cache")


def test_redacted_config_has_no_identifying_value(tmp_path):
    exclude = {"withdrew": {"column": "MRN", "is": [7741]}, "young": {"column": "Age", "below": 18}}
    cohort = {"images": "7741", "layout": "idrid", "pattern": "7741/{eye}_*", "exclude": exclude}
    cohort["worksheet"] = "Clinic of 7741-01-01"
    backbones = {"Net": {"model": "resnet18", "weights": "7741.pth"}}
    staging = {"kind": "staging", "cohort": "c", "label": "grade", "backbones": backbones}
    staging["include"] = {"recent": {"column": "Date", "above": "7741-01-01", "below": 77410102}}
    effect = {"kind": "acquisition_effect", "cohort": "c", "label": "grade", "factor": "Date"}
    effect["levels"] = {"7741-01-01": "Before", "7741-02-01": "After"}
    settings = {"cohorts": {"c": cohort}, "studies": {"s": staging, "e": effect}}
    config = resolve_config(settings, tmp_path / "c.yaml")
    redacted_config = config.redact()
    assert "7741" not in json.dumps(redacted_config)
    assert list(redacted_config["studies"]["e"]["levels"].values()) == ["Before", "After"]
    assert redacted_config["cohorts"]["c"]["exclude"]["young"] == exclude["young"]
    table_settings = config.studies["s"].get_stage_settings("tables")
    assert table_settings["backbones"] == redacted_config["studies"]["s"]["backbones"]
