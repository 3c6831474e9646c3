import csv
from collections import Counter
from typing import get_args

import pytest

from cohorts import build_index, create_empty_files, get_column, get_exclusions
from fundusflow.cohort.layouts import LAYOUTS
from fundusflow.config.cohort import LayoutName, SourceConfig
from fundusflow.core.errors import UserError
from fundusflow.project.proposal import propose_cohort

IDRID_SHEETS = "B. Disease Grading/2. Groundtruths"
IDRID_IMAGES = "B. Disease Grading/1. Original Images"
IDRID_HEADER = "Image name,Retinopathy grade,Risk of macular edema ,,,\r\n"
DEEPDRID_HEADER = "patient_id,image_id,image_path,left_eye_DR_Level,right_eye_DR_Level\n"
DEEPDRID_PREFIX = "regular_fundus_images/regular-fundus"
# Each download's sheets, and each file's patient, side, split and class, or None if excluded.
DOWNLOADS = {
    "idrid": (
        {
            f"{IDRID_SHEETS}/a. IDRiD_Disease Grading_Training Labels.csv": IDRID_HEADER
            + "IDRiD_001,3,2,,,\r\n",
            f"{IDRID_SHEETS}/b. IDRiD_Disease Grading_Testing Labels.csv": IDRID_HEADER
            + "IDRiD_001,1,0,,,\r\n",
        },
        {
            f"{IDRID_IMAGES}/a. Training Set/IDRiD_001.jpg": ("", "", "train", 3),
            f"{IDRID_IMAGES}/b. Testing Set/IDRiD_001.jpg": ("", "", "test", 1),
            "C. Localization/1. Original Images/a. Training Set/IDRiD_001.jpg": None,
        },
    ),
    "deepdrid": (
        {
            f"{DEEPDRID_PREFIX}-training/regular-fundus-training.csv": DEEPDRID_HEADER
            + "1,1_l1,\\regular-fundus-training\\1\\1_l1.jpg,2,\n",
            f"{DEEPDRID_PREFIX}-training/regular-fundus-source-training.csv": (
                "patient_id,Source\n1,a\n"
            ),
            f"{DEEPDRID_PREFIX}-validation/regular-fundus-validation.csv": DEEPDRID_HEADER
            + "265,265_r2,\\regular-fundus-validation\\265\\265_r2.jpg,,4\n",
        },
        {
            f"{DEEPDRID_PREFIX}-training/Images/1/1_l1.jpg": ("1", "L", "train", 2),
            f"{DEEPDRID_PREFIX}-validation/Images/265/265_r2.jpg": ("265", "R", "validation", 4),
            "ultra-widefield_images/ultra-widefield-training/Images/1/1_l1.jpg": None,
        },
    ),
    "aptos2019": (
        {"train.csv": "id_code,diagnosis\n0024e5,2\n", "test.csv": "id_code\nff01\n"},
        {"train_images/0024e5.png": ("", "", "", 2), "test_images/ff01.png": None},
    ),
    "eyepacs": (
        {
            "trainLabels.csv": "image,level\n10_left,1\n",
            "retinopathy_solution.csv": "image,level,Usage\n1_right,4,Private\n",
            "sampleSubmission.csv": "image,level\n1_right,0\n",
        },
        {"train/10_left.jpeg": ("10", "L", "train", 1), "test/1_right.jpeg": ("1", "R", "test", 4)},
    ),
    "messidor2": (
        {
            "messidor_data.csv": "image_id,adjudicated_dr_grade,adjudicated_gradable\n"
            "a_PP.png,1,1\nIM01.jpg,2,1\nIM02.jpg,,0\n",
            "messidor-2.csv": "left;right \na_PP.png;IM01.JPG \n",
        },
        {
            "IMAGES/a_PP.png": ("pair 1", "L", "", 1),
            "IMAGES/IM01.JPG": ("pair 1", "R", "", 2),
            "IMAGES/IM02.JPG": None,
        },
    ),
    "jichi": (
        {
            "dmr/list.csv": "Image,Davis_grading_of_concatenated_figures,"
            "Davis_grading_of_one_figure\n7_1_L.jpg,ppdr,sdr\n"
        },
        {"dmr/7_1_L.jpg": ("7", "L", "", 2)},
    ),
    "aptos2023": (
        {
            "Train/Train.csv": "Impression,HyperF_Type,ID,Folder\n"
            '"a,b,","window defect,",2,2_L\nc,no,3,3_R\nd,leakage,4,4_R\n'
        },
        {
            "Train/Train/2_L/0.jpg": ("2", "L", "", 4),
            "Train/Train/2_L/10.jpg": ("2", "L", "", 4),
            "Train/Train/3_R/0.jpg": ("3", "R", "", 0),
            "Val/Val/4_R/0.jpg": None,
        },
    ),
}


def create_download(root, name):
    sheets, files = DOWNLOADS[name]
    create_empty_files(root / "images", [*sheets, *files])
    for path, text in sheets.items():
        (root / "images" / path).write_text(text)
    return files


def test_layout_names_match_the_layouts():
    assert set(get_args(LayoutName)) == set(LAYOUTS) == set(DOWNLOADS)


@pytest.mark.parametrize("name", DOWNLOADS)
def test_download_is_recognised_and_indexed(tmp_path, name):
    expected = create_download(tmp_path, name)
    index = build_index(tmp_path, f"layout: {name}")
    label = next(iter(index.labels))
    column_names = ("patient_id", "side", "given_split", f"label.{label}")
    columns = [get_column(index, column_name) for column_name in column_names]
    actual = {image: tuple(values[image] for values in columns) for image in columns[0]}
    assert actual | dict.fromkeys(get_exclusions(index)) == expected
    proposal = propose_cohort(tmp_path / "images", None)
    assert proposal.config == SourceConfig(images=tmp_path / "images", layout=name)


def test_jichi_has_both_davis_grades(tmp_path):
    create_download(tmp_path, "jichi")
    rows = build_index(tmp_path, "layout: jichi").rows
    assert rows[["label.grade", "label.grade_single_field"]].values.tolist() == [[2, 1]]


def test_test_split_row_does_not_match_a_training_image(tmp_path):
    files = create_download(tmp_path, "idrid")
    (tmp_path / "images" / list(files)[1]).unlink()
    index = build_index(tmp_path, "layout: idrid")
    assert get_column(index, "label.grade")[next(iter(files))] == 3
    assert index.findings["problem"].tolist() == ["row without a file"]


def test_missing_layout_sheet_error_lists_the_required_columns(tmp_path):
    with pytest.raises(UserError, match=r"no sheet of this layout.*id_code"):
        build_index(tmp_path, "layout: aptos2019", ["a.png"])


def test_real_deepdrid_has_eight_grades_in_the_other_eyes_column(real_data, tmp_path):
    index = build_index(tmp_path, f"{{layout: deepdrid, images: {real_data / 'deepdrid'}}}")
    findings = index.findings[index.findings["problem"] == "grade in the other eye's column"]
    expected_stems = {"56_l3", "56_r3", "77_l3", "77_l4", "77_r3", "77_r4", "167_l3", "167_r3"}
    assert {
        image.split("/")[-1].removesuffix(".jpg") for image in findings["image"]
    } == expected_stems
    assert len(index.findings) == len(get_exclusions(index)) == 8
    assert index.rows["label.grade"].count() == 1192
    assert index.rows["patient_id"].nunique() == 300


def test_real_idrid_has_its_official_split(real_data, tmp_path):
    index = build_index(tmp_path, f"{{layout: idrid, images: {real_data / 'idrid'}}}")
    assert Counter(index.rows["given_split"]) == {"train": 152, "test": 10}
    assert index.findings.empty
    assert index.rows["label.grade"].count() == 162


@pytest.mark.parametrize(
    ("layout", "sheet", "path_template", "grade_column"),
    [
        ("aptos2019", "sheets/aptos2019.csv", "train_images/{id_code}.png", "diagnosis"),
        ("messidor2", "sheets/messidor2.csv", "IMAGES/{id_code}", "diagnosis"),
        ("aptos2023", "aptos2023/labels_rebuilt.csv", "Train/Train/{Folder}/0.jpg", "HyperF_Type"),
        pytest.param(
            "eyepacs", "sheets/eyepacs.csv", "train/{image}.jpeg", "level", marks=pytest.mark.slow
        ),
    ],
)
def test_real_sheet_grades_round_trip(
    real_data, tmp_path, layout, sheet, path_template, grade_column
):
    with (real_data / sheet).open() as stream:
        expected = {
            path_template.format(**row): row[grade_column] for row in csv.DictReader(stream)
        }
    index = build_index(tmp_path, f"{{layout: {layout}, sheet: {real_data / sheet}}}", expected)
    [(name, label)] = index.labels.items()
    grades = get_column(index, f"label.{name}")
    assert {image: label.codes[grade] for image, grade in grades.items()} == expected
    assert index.findings.empty
