"""A real run of a tiny config in conda environments, and what later edits rerun."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from projects import copy_checkout, list_planned_rules, run_fundusflow

CONFIG = """
shards: 1
cohorts:
  clinic:
    images: frames of the clinic
    sheet: grades.csv
    columns: {image: File, patient: Patient, eye: Eye}
    labels:
      grade: {column: DR grade, scale: icdr}
    features:
      texture: {set: texture, diameter: 96}
      pyradiomics: {set: pyradiomics, diameter: 64}
  simulated:
    phantom: {patients: 2, frames: 1, size: 256}
studies:
  phase:
    kind: acquisition_effect
    cohort: clinic
    label: grade
    phases:
      backbone: {model: convnext_atto.d2_in1k, size: 64}
    splits: {folds: 2}
    backbones:
      Atto: {model: convnext_atto.d2_in1k, size: 64}
    training: {epochs: 1, seeds: 1}
    resamples: 100
"""
NEW_STATEMENT = "assert True"  # it runs on import, so it is part of every hash of its module
FINAL_RULES = {"write_report", "write_manifest"}


@pytest.fixture(scope="module")
def project(tmp_path_factory, phantom):
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    directory = tmp_path_factory.mktemp("project") / "my étude"
    root, ground_truth = phantom
    shutil.copytree(root / "images", directory / "frames of the clinic")
    ground_truth[["File", "Patient", "Eye", "DR grade"]].to_csv(
        directory / "grades.csv", index=False
    )
    (directory / "config.yaml").write_text(CONFIG)
    run_fundusflow(directory, "run", checkout=checkout)
    return SimpleNamespace(directory=directory, checkout=checkout, results=directory / "results")


@contextmanager
def append_to_module(project, module, line):
    """Append `line` to a module of the project's checkout, for the duration of the context."""
    path = project.checkout / "src" / "fundusflow" / module
    original_source = path.read_text()
    path.write_text(f"{original_source}\n{line}\n")
    try:
        yield
    finally:
        path.write_text(original_source)


def test_timestamps_match_ground_truth(project, phantom):
    times = pd.read_csv(project.results / "cohorts/clinic/timestamps.csv").set_index("image")
    expected = phantom[1].set_index("File")["seconds"]
    np.testing.assert_allclose(times["seconds"][expected.index], expected)


def test_each_patient_is_in_exactly_one_test_fold(project):
    study = project.results / "studies/phase"
    splits, predictions = pd.read_csv(study / "splits.csv"), study / "predictions.parquet"
    assert (splits.groupby(["fold", "patient"])["split"].nunique() == 1).all()
    assert str(pq.read_schema(predictions).field("logits").type.value_type) == "double"
    test_rows = pd.read_parquet(predictions).query("split == 'test'")
    assert set(test_rows["arm"]) == {"Atto", "Radiomics baseline"}
    assert test_rows["patient"].nunique() == 10
    assert not test_rows.duplicated(["arm", "unit_id"]).any()


def test_manifest_hashes_match_outputs(project):
    manifest = json.loads((project.results / "manifest.json").read_text())
    assert "studies/phase/tables/glmm_structures.docx" in manifest["outputs"]
    for name, digest in manifest["outputs"].items():
        assert hashlib.sha256((project.results / name).read_bytes()).hexdigest() == digest
    assert manifest["packages"]["r"]["r-glmmtmb"] == "1.1.14"


def test_no_identifier_appears_outside_cohorts_directory(project):
    for path in project.results.rglob("*"):
        if path.is_file() and "cohorts" not in path.relative_to(project.results).parts:
            is_table = path.suffix == ".parquet"
            content = pd.read_parquet(path).to_csv().encode() if is_table else path.read_bytes()
            for identifier in (b"SYN0001", b"frames of the clinic", b"OD_001"):
                assert identifier not in content, path


def test_only_phantom_outputs_are_marked_synthetic(project):
    assert pd.read_csv(project.results / "cohorts/simulated/images.csv")["synthetic"].all()
    assert "synthetic" in (project.results / "cohorts/simulated/tables/flow.tex").read_text()
    assert "synthetic" not in pd.read_csv(project.results / "cohorts/clinic/images.csv")


def test_added_comment_reruns_nothing(project):
    with append_to_module(project, "models/training.py", "# a comment"):
        assert list_planned_rules(project.directory, project.checkout) == set()


def test_editing_figure_code_reruns_only_figures(project):
    with append_to_module(project, "studies/acquisition_effect/figures.py", NEW_STATEMENT):
        assert list_planned_rules(project.directory, project.checkout) == {
            "render_figures",
            *FINAL_RULES,
        }


def test_editing_training_loop_reruns_training_but_not_ingest(project):
    with append_to_module(project, "models/training.py", NEW_STATEMENT):
        rules = list_planned_rules(project.directory, project.checkout)
    assert {"train_network", "analyse_study"} <= rules
    assert not rules & {"scan_images", "read_timers", "gather_features"}


def test_moved_project_with_new_sheet_column_retrains_nothing(project, tmp_path):
    moved_project = tmp_path / "moved"
    shutil.copytree(project.directory, moved_project)
    sheet = pd.read_csv(moved_project / "grades.csv")
    sheet.assign(Remark="none").to_csv(moved_project / "grades.csv", index=False)
    target = "results/studies/phase/predictions.parquet"
    output = run_fundusflow(
        moved_project, "run", "--until", "gather_predictions", checkout=project.checkout
    )
    assert "rule train_network" in output
    assert "epoch 1/1" not in output
    assert pd.read_parquet(moved_project / target).equals(
        pd.read_parquet(project.directory / target)
    )


def test_replacing_one_image_recomputes_only_it_and_its_dependents(project):
    name = "SYN0003/OD_001.jpg"
    table_path = project.results / "cohorts/clinic/features/texture.csv"
    scan_directory = project.directory / "fundusflow-cache" / "imaging.scan.scan_image"
    old_features, old_scan_paths = (
        pd.read_csv(table_path, index_col="image"),
        set(scan_directory.rglob("*.json")),
    )
    path = project.directory / "frames of the clinic" / name
    Image.open(path).point(lambda value: min(255, value * 1.2)).save(path, quality=92)
    output = run_fundusflow(project.directory, "run", checkout=project.checkout)
    is_changed = (pd.read_csv(table_path, index_col="image") != old_features).any(axis=1)
    assert is_changed.index[is_changed].tolist() == [name]
    assert len(set(scan_directory.rglob("*.json")) - old_scan_paths) == 1
    assert "epoch 1/1" in output
    assert "rule make_phantom" not in output
