"""Load the config that `init` writes, and compare its index with the files."""

import pytest
import yaml

from cohorts import create_empty_files, get_column, get_exclusions
from fundusflow.cli.init import init_project
from fundusflow.cohort.index import index_cohort
from fundusflow.core.errors import UserError
from fundusflow.core.files import BUNDLE_DIRECTORY
from fundusflow.project.inputs import check_inputs
from fundusflow.project.loading import load_config

EYES = [(patient, eye) for patient in ("A-01", "A-02", "B-13") for eye in ("OD", "OS")]
GRADES = [0, 1, 2, 3, 4, 2]
GRADE_NAMES = ["No DR", "Mild", "Moderate", "Severe", "PDR", "Moderate"]


def run_init(root, files, sheet=None):
    create_empty_files(root / "images", files)
    if sheet:
        (root / "grades.csv").write_text("\n".join(sheet))
    init_project(root / "project", root / "images", root / "grades.csv" if sheet else None)
    return root / "project" / "config.yaml"


def index_project(path):
    config = load_config(path)
    check_inputs(config, path)
    [cohort] = config.cohorts.values()
    return index_cohort(cohort)


def format_rows(header, template):
    records = zip(EYES, GRADES, GRADE_NAMES, strict=True)
    return [header] + [
        template.format(patient=patient, eye=eye, grade=grade, grade_name=grade_name, row=row)
        for row, ((patient, eye), grade, grade_name) in enumerate(records, 1)
    ]


PATIENT_GRADES = [("A-01", 0, 1), ("A-02", 2, 3), ("B-13", 4, 2)]
CASES = {
    "one row per image": (
        "img{row}.jpg",
        [
            "Export;;",
            *format_rows(
                "No;MRN;Side;Datei;Quality grade;DR grade",
                "{row};{patient};{eye};img{row};2;{grade}",
            ),
        ],
    ),
    "Chinese headers": (
        "img{row}.jpg",
        format_rows("文件名,患者编号,眼别,分级", "img{row}.jpg,{patient},{eye},{grade}"),
    ),
    "headers that YAML would misread": (
        "img{row}.jpg",
        format_rows("no,PatientID,#: x,{yes}", "img{row}.jpg,{patient},{eye},{grade_name}"),
    ),
    "one row per exam": (
        "{patient}/2024-03-0{row}/{eye}_1.jpg",
        format_rows("Patient,Eye,Date,Grade", "{patient},{eye},0{row}.Mar.2024,{grade}"),
    ),
    "one row per directory": (
        "exam{row}/1.jpg",
        format_rows("Folder,Patient,Eye,Grade", "exam{row},{patient},{eye},{grade}"),
    ),
    "a grade for each eye": (
        "{patient}_{eye}_macula.png",
        [
            "ID,DR OD,DR OS",
            *(f"{patient},{right},{left}" for patient, right, left in PATIENT_GRADES),
        ],
    ),
    "a file for each eye": (
        "{eye}{patient}.jpg",
        ["ID,Left-Fundus,Right-Fundus,Right grade,Left grade"]
        + [
            f"{patient},OS{patient}.jpg,OD{patient}.jpg,{right},{left}"
            for patient, right, left in PATIENT_GRADES
        ],
    ),
    "graders": (
        "img{row}.jpg",
        format_rows(
            "File,Patient,Eye,Grader 1,Grader 2,Grader 3",
            "img{row},{patient},{eye},0,{grade},{grade}",
        ),
    ),
    "class directories": ("{grade_name}/{patient}_{eye}.jpg", None),
    "numbered class directories": ("all/{grade}/{patient}/{eye}.jpg", None),
}


@pytest.mark.parametrize("case", CASES)
def test_proposed_config_indexes_the_cohort_unedited(tmp_path, case):
    path, sheet = CASES[case]
    files = format_rows("", path)[1:]
    index = index_project(run_init(tmp_path, files, sheet))
    assert not get_exclusions(index)
    assert [get_column(index, "label.grade")[file] for file in files] == GRADES
    assert [get_column(index, "side")[file] for file in files] == ["R", "L"] * 3
    patient_ids = [get_column(index, "patient_id")[file] for file in files]
    assert patient_ids[::2] == patient_ids[1::2]
    assert len(set(patient_ids)) == 3
    assert list(index.labels) == ["grade"]


def test_sheet_in_the_image_directory_is_detected(tmp_path):
    create_empty_files(tmp_path / "images", ["notes.txt"])
    (tmp_path / "images/labels.csv").write_text("file,grade\na.jpg,0\nb.jpg,3\n")
    path = run_init(tmp_path, ["a.jpg", "b.jpg"])
    assert get_column(index_project(path), "label.grade") == {"a.jpg": 0, "b.jpg": 3}
    assert "No patient IDs were found" in path.read_text()


def test_ambiguous_numbering_is_left_unresolved(tmp_path):
    path = run_init(tmp_path, ["a.jpg", "b.jpg"], ["file,grade", "a.jpg,1", "b.jpg,3"])
    assert "To resolve" in path.read_text()
    with pytest.raises(UserError, match="starts_at"):
        index_project(path)


@pytest.mark.parametrize("study", ["texture", "stage", "effect", "time"])
def test_uncommenting_a_line_adds_a_valid_study(tmp_path, study):
    sheet = ["file,grade,Camera", "a.jpg,0,A", "b.jpg,3,B"]
    path = run_init(tmp_path, ["a.jpg", "b.jpg"], sheet)
    assert load_config(path).studies == {}
    path.write_text(path.read_text().replace(f"#{study}:", f"{study}:"))
    check_inputs(config := load_config(path), path)
    assert config.studies[study].labels == ["grade"]
    assert getattr(config.studies[study], "factor", "Camera") == "Camera"


@pytest.mark.parametrize(
    "example", sorted(BUNDLE_DIRECTORY.glob("examples/*.yaml")), ids=lambda path: path.stem
)
def test_every_example_initialises_a_valid_config(tmp_path, example, capsys):
    is_phantom = example.stem.startswith("phantom")
    init_project(tmp_path / "p", None if is_phantom else tmp_path, example=example.stem)
    [cohort] = load_config(tmp_path / "p/config.yaml").cohorts.values()
    assert is_phantom or cohort.images == tmp_path
    assert ("To edit there" in capsys.readouterr().out) != is_phantom  # the directory has no sheet


def test_example_paths_are_replaced_by_the_options(tmp_path):
    create_empty_files(tmp_path, ["my: images/a.jpg", "own.csv"])
    init_project(tmp_path / "p", tmp_path / "my: images", tmp_path / "own.csv", "deepdrid-quality")
    cohort = yaml.safe_load((tmp_path / "p/config.yaml").read_text())["cohorts"]["deepdrid"]
    assert cohort["images"] == str(tmp_path / "my: images")
    assert cohort["sheet"] == str(tmp_path / "own.csv")


def test_default_writes_the_demo_and_never_overwrites(tmp_path):
    init_project(tmp_path)
    assert "phantom" in load_config(tmp_path / "config.yaml").cohorts
    with pytest.raises(UserError, match="exists already"):
        init_project(tmp_path)


def test_e2e_files_raise_with_export_instructions(tmp_path):
    with pytest.raises(UserError, match=r"\.e2e.*export"):
        run_init(tmp_path, ["scan.E2E"])
    assert not (tmp_path / "project").exists()


@pytest.mark.parametrize(("cpu_count", "thread_count"), [(2, 2), (64, 4)])
def test_cpu_threads_is_capped_at_the_cpu_count(tmp_path, monkeypatch, cpu_count, thread_count):
    monkeypatch.setattr("fundusflow.cli.init.count_cpus", lambda: cpu_count)
    path = run_init(tmp_path, ["a.jpg", "b.jpg"], ["File,Grade", "a.jpg,0", "b.jpg,1"])
    assert load_config(path).cpu_threads == thread_count
