import shutil

import pandas as pd
import pytest

from projects import run_fundusflow

pytestmark = pytest.mark.slow
CONFIG = """
cohorts:
  clinic:
    images: images
    sheet: grades.csv
    columns: {image: File, patient: MRN}
    labels:
      grade: {column: Grade, scale: icdr}
studies:
  camera: {kind: acquisition_effect, cohort: clinic, label: grade, factor: Camera}
"""
MARKUP_FILE_NAME = "[red]x[/blue] $(id).jpg"


@pytest.fixture
def project(phantom, tmp_path):
    root, ground_truth = phantom
    (tmp_path / "images").mkdir()
    files = ground_truth["File"][::2].tolist()
    sheet = pd.DataFrame({"File": [f"{n}.jpg" for n in range(len(files))]})
    for file, name in zip(files, sheet["File"], strict=True):
        shutil.copy(root / "images" / file, tmp_path / "images" / name)
    sheet["MRN"], sheet["Camera"] = [file.split("/")[0] for file in files], "A"
    sheet["Grade"] = pd.factorize(sheet["MRN"])[0] % 2 * 4
    sheet.loc[len(sheet)] = [MARKUP_FILE_NAME, "nobody", "A", 0]
    sheet.to_csv(tmp_path / "grades.csv", index=False)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path


def test_check_prints_findings_class_counts_and_plan(project):
    shutil.copy(project / "images/0.jpg", project / "images/4.jpg")
    (project / "images/1.jpg").write_bytes((project / "images/1.jpg").read_bytes()[:4000])
    output = " ".join(run_fundusflow(project, "check", "--cores", 1).split())
    assert "Found 40 images" in output and "Usable: 10 patients" in output
    assert "0.jpg and 4.jpg: The files are identical. 'grade' is 0 here and 4 there." in output
    assert "truncated: 1, excluded 1.jpg" in output
    assert MARKUP_FILE_NAME in output
    assert "No DR 5 / 18" in output and "Fold 5" in output
    assert "train_network 6" in output and "roughly" in output


def test_excess_invalid_images_stop_run_and_keep_audit(project):
    for index in range(8):
        (project / f"images/{index}.jpg").write_bytes(b"")
    for command in ("check", "run"):
        target = ["results/cohorts/clinic/figures"] * (command == "run")
        output = run_fundusflow(project, command, *target, "--cores", 1, expect_success=False)
        assert "8 of 40 images (20%) are bad" in output
    audit = pd.read_csv(project / "results/cohorts/clinic/audit.csv")
    assert (audit["problem"] == "unreadable").sum() == 8


@pytest.mark.parametrize("missing_column", [None, "MRN", "File", "Camera"])
def test_check_reports_column_cell_and_image_problems_together(project, missing_column):
    (project / "images/1.jpg").write_bytes((project / "images/1.jpg").read_bytes()[:4000])
    if missing_column:
        (project / "config.yaml").write_text(CONFIG.replace(missing_column, "Absent"))
    sheet = project / "grades.csv"
    sheet.write_text(sheet.read_text().replace(",A,4\n", ",A,worse\n", 1))
    output = run_fundusflow(project, "check", "--cores", 1, expect_success=False)
    assert "grades.csv" in output and "Grade" in output and "'worse'" in output
    assert output.count("'worse'") == 1 and "truncated: 1, excluded\n  1.jpg" in output
    assert output.count("has no column 'Absent'") == bool(missing_column)
    assert "Traceback" not in output and "Error in rule" not in output
