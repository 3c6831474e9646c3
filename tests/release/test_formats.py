"""A release of each format version must open, redraw and predict in this version.

`make_release_archive.py` made each `format-N.tar.xz`, from a study of each kind on synthetic
images. An archive is never replaced, since users hold releases like it. If a change fails here:

- a new setting that rendering reads needs a default, which describes what earlier runs did;
- an input, a data table or a model.json whose structure changed must still be read in its earlier
  structure, or be converted in `release/migration.py`.
"""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json
from fundusflow.models.metadata import MODEL_FORMAT_VERSION
from fundusflow.release.comparison import compare_manifests, compare_table
from fundusflow.release.manifest import FORMAT_VERSION
from fundusflow.release.migration import migrate_manifest
from fundusflow.release.store import open_release
from projects import run_fundusflow
from release.sample_project import predict_archived_images

FORMAT_VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.fixture(scope="module")
def archive_loader(tmp_path_factory):
    """A function that unpacks a format version's archive once, and returns its release."""

    def unpack_archive(format_version):
        name = f"format-{format_version}"
        directory = tmp_path_factory.getbasetemp() / name
        if not directory.exists():
            archive_path = Path(__file__).with_name(f"{name}.tar.xz")
            shutil.unpack_archive(archive_path, directory, filter="data")
        return directory / "releases" / name

    return unpack_archive


@pytest.fixture(scope="module", params=FORMAT_VERSIONS, ids="format-{}".format)
def release(request, archive_loader):
    return archive_loader(request.param)


@pytest.fixture
def format_1_manifest(archive_loader):
    return read_json(archive_loader(1) / "manifest.json")


@pytest.fixture(scope="module")
def redrawn_directory(release):
    project = release.parents[1]
    style = "style: {labels: {No DR: Healthy}, formats: [svg], dpi: 72}"
    (project / "style.yaml").write_text(style)
    run_fundusflow(project, "figures", release.name, "--style", "style.yaml")
    return project / "redrawn" / release.name


def test_archives_cover_every_study_kind_and_model_version(archive_loader):
    releases = list(map(archive_loader, FORMAT_VERSIONS))
    configs = [read_json(release / "manifest.json")["config"] for release in releases]
    kinds = {study["kind"] for config in configs for study in config["studies"].values()}
    assert kinds == STUDY_KINDS.keys()
    models = [read_json(path) for release in releases for path in release.rglob("model.json")]
    model_versions = {model["format_version"] for model in models}
    assert model_versions == set(range(1, MODEL_FORMAT_VERSION + 1))


def test_release_verifies_and_has_no_diff_with_itself(release):
    project, name = release.parents[1], release.name
    assert "intact" in run_fundusflow(project, "verify", name)
    assert "no number moved" in run_fundusflow(project, "diff", name, f"releases/{name}")
    assert f"Did you mean '{name}'" in run_fundusflow(
        project, "verify", name[1:], expect_success=False
    )


def test_stored_config_equals_its_current_redaction(release):
    manifest = open_release(release).manifest
    current_config = ProjectConfig.model_validate(manifest.config).redact()
    assert compare_manifests(manifest, manifest.replace(config=current_config))["Settings"] == []


def test_format_1_migration_normalizes_visits_and_file_keys(format_1_manifest):
    studies = format_1_manifest["config"]["studies"]
    studies["visits"]["follow_up"]["visits"] = studies["stage"]["splits"]["keep"] = "(private)"
    format_1_manifest["inputs"]["files"] = {"studies.stage.keep": "a"}
    manifest = migrate_manifest(format_1_manifest, 1)
    config = ProjectConfig.model_validate(manifest.config)
    assert config.redact() == manifest.config
    assert manifest.inputs.files == {"studies.stage.splits.keep": "a"}
    assert manifest.inputs.files.keys() <= config.list_input_files().keys()


def test_format_1_migration_rejects_unknown_module(format_1_manifest):
    format_1_manifest["drawings"][0]["module"] = "fundusflow.steps.other_tables"
    with pytest.raises(UserError, match="renders no table or figure"):
        migrate_manifest(format_1_manifest, 1)


def test_redraw_applies_style_and_keeps_every_value(release, redrawn_directory):
    table_paths = list(release.rglob("tables/*.csv"))
    assert len(table_paths) > 50
    for path in table_paths:
        difference = compare_table(path.name, path, redrawn_directory / path.relative_to(release))
        removal_notes = [note for note in difference.notes if "removed" in note]
        assert (difference.cells, removal_notes) == ([], [])
    for index_path in release.rglob("figures/index.json"):
        figures_directory = redrawn_directory / index_path.parent.relative_to(release)
        for figure in read_json(index_path)["figures"]:
            assert (figures_directory / f"{figure['name']}.png").exists()
    for path in (
        "studies/texture/figures/stages.svg",
        "studies/phase/figures/confusion_grade.svg",
        "studies/stage/figures/confusion_grade.svg",
        "studies/time/figures/roc_grade.svg",
        "cohorts/clinic/tables/cohort.tex",
        "report.html",
    ):
        text = (redrawn_directory / path).read_text()
        assert "Healthy" in text
        assert "No DR" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_tables_compile_and_fit_the_page(redrawn_directory, tmp_path):
    if subprocess.run(["kpsewhich", "adjustbox.sty"], capture_output=True).returncode:
        pytest.skip("LaTeX's adjustbox is not installed")
    body = "".join(f"{path.read_text()}\\clearpage\n" for path in redrawn_directory.rglob("*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs,adjustbox,longtable,pdflscape}"
    (tmp_path / "all.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "all.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    error_prefixes = ("!", "Overfull", "LaTeX Warning: Float too large")
    assert [line for line in process.stdout.splitlines() if line.startswith(error_prefixes)] == []
    assert process.returncode == 0


def test_redraw_rejects_nonempty_or_released_output_directory(release, tmp_path):
    for output, message in ((release.parent, "not empty"), (release / "new", "inside a release")):
        arguments = ("figures", release, "--output", output)
        assert message in run_fundusflow(tmp_path, *arguments, expect_success=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("font: Arial", "has no `style:`"),
        ("style: {colors: []}", "Unknown key 'style.colors'"),
        ("style: {labels: {'1': Mild}}", "style.labels: '1' has no letter"),
        ("style: {class_order: [Mild NPD]}", "Did you mean 'Mild NPDR'"),
    ],
)
def test_redraw_rejects_invalid_style_file(archive_loader, tmp_path, content, message):
    (tmp_path / "style.yaml").write_text(content)
    arguments = ("figures", archive_loader(1), "--style", "style.yaml")
    assert message in run_fundusflow(tmp_path, *arguments, expect_success=False)


def test_archived_models_reproduce_stored_predictions(release):
    project = release.parents[1]
    for study, actual in predict_archived_images(project, release).items():
        expected = pd.read_csv(project / f"{study}.csv")
        assert set(expected["status"]) == {"ok"}
        probabilities = expected.filter(regex="^p_")
        other_columns = expected.drop(columns=probabilities.columns)
        pd.testing.assert_frame_equal(actual[other_columns.columns], other_columns)
        np.testing.assert_allclose(
            np.log(actual[probabilities.columns]), np.log(probabilities), atol=0.05
        )
