import os
import shutil
import sys

import numpy as np
import pydicom
import pytest
from statsmodels.stats.inter_rater import aggregate_raters, fleiss_kappa

from cohorts import build_config, build_index, create_empty_files, get_column, get_exclusions
from fundusflow.cohort.grading import compute_agreement
from fundusflow.cohort.index import INDEX_ROWS, build_partial_index, index_cohort
from fundusflow.cohort.metadata import SheetMetadata
from fundusflow.cohort.sheets import ProblemLog
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file
from fundusflow.core.tables import read_table, write_table

GRADE_SETTINGS = "labels: {grade: {column: Grade, scale: icdr, starts_at: 0}}"
PATH_JOIN_SETTINGS = f"columns: {{image: File, patient: ID, eye: Eye}}\n{GRADE_SETTINGS}\n"
KEY_JOIN_SETTINGS = 'pattern: "{patient}_{eye}_{visit}"\ncolumns: {patient: ID, visit: Date%s}\n'


def get_grades(index):
    return get_column(index, "label.grade")


@pytest.mark.parametrize(
    "name",
    ["a/b/007.jpg", "b\\007.JPG", "007", "7", "007.png", "D:\\export\\a\\b\\007.jpg", "./a/b/007"],
)
def test_path_variants_match_the_same_file(tmp_path, name):
    index = build_index(
        tmp_path, PATH_JOIN_SETTINGS, ["a/b/007.jpg"], f"File,ID,Eye,Grade\n{name},NA,o.d.,2"
    )
    assert get_grades(index) == {"a/b/007.jpg": 2}
    assert index.rows[["patient_id", "side"]].values.tolist() == [["NA", "R"]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_file_name_is_reported(tmp_path):
    with pytest.raises(UserError, match=r"not in UTF-8, such as M\?ller.jpg"):
        build_index(tmp_path, files=["a.jpg", os.fsdecode("Müller.jpg".encode("cp1252"))])


def test_unmatched_rows_and_files_are_reported(tmp_path):
    sheet = "File,ID,Eye,Grade\nv1/a,1,R,1\nv2/b,1,??,junk\n"
    index = build_index(tmp_path, PATH_JOIN_SETTINGS, ["v1/a.jpg", "v1/b.jpg", "old.e2e"], sheet)
    assert get_exclusions(index) == {"v1/b.jpg": "file without a row"}
    findings = index.findings.set_index("image")
    assert findings.loc["v2/b"].tolist() == [
        "row without a file",
        "",
        "ignored",
        "grades.csv, row 3",
    ]
    assert "export" in findings.at["old.e2e", "detail"]


def test_duplicate_file_name_is_resolved_by_patient_directory_or_rejected(tmp_path):
    files, sheet = ["P1/OD.jpg", "P2/OD.jpg"], "File,ID,Eye,Grade\nOD,P2,R,1\nOD,P1,R,3\n"
    assert get_grades(build_index(tmp_path, PATH_JOIN_SETTINGS, files, sheet)) == {
        "P1/OD.jpg": 3,
        "P2/OD.jpg": 1,
    }
    with pytest.raises(UserError, match=r"row 2, column 'File': 'OD' could be P1/OD\.jpg or P2"):
        build_index(tmp_path, PATH_JOIN_SETTINGS, files, sheet.replace("P2", "P3"))


def test_all_errors_are_reported_together(tmp_path):
    sheet = "Title\nFile,ID,Eye,Grade\na,007,X,1\n\nb,7,L,mld\nc,1.2E+11,X,7\n"
    with pytest.raises(UserError) as error_info:
        build_index(tmp_path, PATH_JOIN_SETTINGS, ["a.jpg", "b.jpg", "c.jpg"], sheet)
    lines = str(error_info.value).splitlines()
    expected = [
        "grades.csv, row 6, column 'ID': '1.2E+11' is a number that Excel has rounded",
        "grades.csv, rows 3, 6, column 'Eye': 'X' is not an eye. Write OD/OS",
        "'007' (grades.csv, row 3) and '7' (grades.csv, row 5) may be one patient",
        "grades.csv, row 5, column 'Grade': 'mld' is none of No DR",
    ]
    assert lines[0] == "The cohort has 4 problems:"
    assert all(text in line for text, line in zip(expected, lines[1:], strict=True))


@pytest.mark.parametrize(("first_id", "second_id"), [("007", "7"), ("ab1", "AB1"), ("12.0", "12")])
def test_similar_ids_require_the_setting(tmp_path, first_id, second_id):
    files_and_sheet = ["a.jpg", "b.jpg"], f"File,ID,Eye,Grade\na,{first_id},R,1\nb,{second_id},L,1"
    with pytest.raises(UserError, match="may be one patient"):
        build_index(tmp_path, PATH_JOIN_SETTINGS, *files_and_sheet)
    for similar_ids, patient_count in (("same", 1), ("different", 2)):
        index = build_index(
            tmp_path, f"{PATH_JOIN_SETTINGS}similar_ids: {similar_ids}", *files_and_sheet
        )
        assert index.rows["patient_id"].nunique() == patient_count


def test_ids_without_leading_zeros_join_only_with_similar_ids_same(tmp_path):
    files_and_sheet = ["007_OD_2024-03-01.jpg"], "ID,Date,Grade\n7,2024-03-01,2"
    with pytest.raises(UserError, match=r"'7' \(grades.csv, row 2\) and '007' \(the file 007_"):
        build_index(tmp_path, KEY_JOIN_SETTINGS % "" + GRADE_SETTINGS, *files_and_sheet)
    index = build_index(
        tmp_path, KEY_JOIN_SETTINGS % "" + GRADE_SETTINGS + "\nsimilar_ids: same", *files_and_sheet
    )
    assert list(get_grades(index).values()) == [2]


def test_inconsistent_rows_are_excluded_with_a_reason(tmp_path):
    sheet = "File,ID,Eye,Grade\na,1,R,1\na,1,R,1.0\nb,1,L,1\nb,1,L,2\nc,,R,1\nd_OS,2,R,1\ne,3,R,U"
    files = ["a.jpg", "b.jpg", "c.jpg", "d_OS.jpg", "e.jpg"]
    index = build_index(tmp_path, PATH_JOIN_SETTINGS + 'pattern: "*_{eye}"', files, sheet)
    assert get_exclusions(index) == {
        "b.jpg": "conflicting rows",
        "c.jpg": "no patient ID",
        "d_OS.jpg": "conflicting eye",
        "e.jpg": "ungradable",
    }
    assert list(index.findings["problem"]) == [
        "repeated row",
        "conflicting rows",
        "conflicting eye",
    ]


VISIT_FILES = [f"A_7_{eye}_2024-{day}.jpg" for day in ("02-01", "03-15") for eye in ("OD", "OS")]


def test_key_join_with_one_row_per_exam(tmp_path):
    sheet = "ID,Eye,Date,Grade\nA_7,left,01/02/2024,1\nA_7,R,01/02/2024,0\nA_7,OU,15/03/2024,3\n"
    index = build_index(
        tmp_path, KEY_JOIN_SETTINGS % ", eye: Eye" + GRADE_SETTINGS, VISIT_FILES, sheet
    )
    assert [get_grades(index)[file] for file in VISIT_FILES] == [0, 1, 3, 3]
    assert [get_column(index, "side")[file] for file in VISIT_FILES] == ["R", "L", "R", "L"]
    assert set(index.rows["visit"]) == {"2024-02-01", "2024-03-15"}


def test_key_join_with_one_row_per_visit_and_per_eye_columns(tmp_path):
    settings = KEY_JOIN_SETTINGS % "" + (
        "labels: {grade: {column: {right: OD, left: OS}, scale: icdr}}\n"
        "exclude: {laser: {column: {right: Laser OD, left: Laser OS}, is: yes}}"
    )
    sheet = "ID,Date,OD,OS,Laser OD,Laser OS\nA_7,20240201,0,1,n,n\nA_7,20240315,4,,Y,n\n"
    index = build_index(tmp_path, settings, VISIT_FILES, sheet)
    assert [get_grades(index)[file] for file in VISIT_FILES] == [0, 1, 4, None]
    assert get_exclusions(index) == {VISIT_FILES[2]: "laser"}


def test_ambiguous_date_requires_date_order(tmp_path):
    sheet = "ID,Date,Grade\nA_7,01/02/2024,1\n"
    with pytest.raises(UserError, match=r"row 2, column 'Date'.*01/02/2024.*date_order"):
        build_index(tmp_path, KEY_JOIN_SETTINGS % "" + GRADE_SETTINGS, VISIT_FILES, sheet)
    index = build_index(
        tmp_path, KEY_JOIN_SETTINGS % "" + GRADE_SETTINGS + "\ndate_order: dmy", VISIT_FILES, sheet
    )
    assert [get_grades(index)[file] for file in VISIT_FILES] == [1, 1, None, None]


def test_join_with_a_missing_key_raises(tmp_path):
    sheet = "ID,Eye,Date,Grade\nA_7,R,2024-02-01,0\nA_7,L,2024-02-01,1\n"
    sheet += "A_7,R,2024-03-15,2\nA_7,L,2024-03-15,3\n"
    with pytest.raises(UserError, match="4 images have several rows"):
        build_index(tmp_path, KEY_JOIN_SETTINGS % "" + GRADE_SETTINGS, VISIT_FILES, sheet)
    with pytest.raises(UserError, match=r"Add \{eye\}"):
        settings = 'pattern: "{patient}_O*"\ncolumns: {patient: ID, eye: Eye}'
        build_index(tmp_path, settings, VISIT_FILES, sheet)


def test_pattern_supplies_roles_and_labels_without_a_sheet(tmp_path):
    settings = 'pattern: "{split}/{grade}/{patient}-{eye}*.jpg"\n' + GRADE_SETTINGS
    files = ["Train/No_DR/5-left.jpg", "test/Proliferate_DR/6-R2.png", "test/stray.jpg"]
    index = build_index(tmp_path, settings, files)
    column_names = ["patient_id", "side", "given_split", "label.grade"]
    assert index.rows[column_names].values.tolist()[:2] == [
        ["5", "L", "train", 0],
        ["6", "R", "test", 4],
    ]
    assert get_exclusions(index) == {"test/stray.jpg": "name does not fit the pattern"}


def test_eye_placeholder_does_not_match_inside_a_word(tmp_path):
    index = build_index(tmp_path, 'pattern: "*{eye}*"', ["photos_OD2.jpg", "retina_L.jpg"])
    assert index.rows["side"].tolist() == ["R", "L"]


def test_split_with_a_patient_in_two_sets_is_rejected(tmp_path):
    settings, files = "columns: {image: File, patient: ID, split: Set}", ["a.jpg", "b.jpg"]
    index = build_index(tmp_path, settings, files, "File,ID,Set\na,1,Training\nb,2,VAL")
    assert index.rows["given_split"].tolist() == ["train", "validation"]
    with pytest.raises(UserError, match="rows 2, 3: patient '1' is in train and test"):
        build_index(tmp_path, settings, files, "File,ID,Set\na,1,train\nb,1,test")


def test_descriptive_roles_are_standardized_and_raw_cells_are_preserved(tmp_path):
    sheet = (
        "File;Age;Sex;Camera;Time\na;63,5;female;Topcon;1:05\nb;>89;男;TOPCON;065\nc;old;;Topcon;"
    )
    settings = "columns: {image: File, age: Age, sex: Sex, camera: Camera}"
    index = build_index(tmp_path, settings, ["a.jpg", "b.jpg", "c.jpg"], sheet)
    assert list(get_column(index, "age").values()) == [63.5, 89, None]
    assert index.rows["sex"].tolist() == ["F", "M", ""]
    assert set(index.rows["camera"]) == {"Topcon"}
    assert index.rows["sheet.Time"].tolist() == ["1:05", "065", ""]
    assert index.findings["detail"].tolist() == [
        "grades.csv, row 4, column 'Age': 'old' is no age. Write it in years."
    ]


def write_dicom(path, **tags):
    header = pydicom.Dataset()
    header.update({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.77.1.5.1", "SOPInstanceUID": "1.2"})
    header.update({"PatientID": "P1", "StudyDate": "20240301", "Modality": "OP", **tags})
    header.save_as(path, implicit_vr=True, enforce_file_format=True)


def test_dicom_headers_join_the_sheet_and_frames_become_rows(tmp_path):
    create_empty_files(image_directory := tmp_path / "images", ["broken.dcm", "README"])
    write_dicom(
        image_directory / "a.dcm",
        ImageLaterality="R",
        NumberOfFrames=2,
        PatientBirthDate="19600302",
    )
    write_dicom(image_directory / "IM0001", Laterality="L", PatientAge="070Y")
    write_dicom(image_directory / "oct.dcm", ImageLaterality="R", NumberOfFrames=49, Modality="OPT")
    settings = "columns: {patient: ID, eye: Eye, visit: Date}\n" + GRADE_SETTINGS
    index = build_index(tmp_path, settings, [], "ID,Eye,Date,Grade\nP1,R,45352,1\nP1,L,45352,2")
    assert get_exclusions(index) == {
        "broken.dcm": "file without a row",
        "oct.dcm": "not a photograph",
    }
    included_rows = index.rows[index.rows["excluded"] == ""][["image", "age", "label.grade"]]
    assert included_rows.values.tolist() == [
        ["IM0001", 70, 2],
        ["a.dcm#1", 63, 1],
        ["a.dcm#2", 63, 1],
    ]
    for name, expected in (("a", [3, 3]), ("a.dcm#2", [None, 3])):
        index = build_index(
            tmp_path, "columns: {image: File}\n" + GRADE_SETTINGS, [], f"File,Grade\n{name},3"
        )
        assert [get_grades(index)[f"a.dcm#{frame}"] for frame in (1, 2)] == expected


def test_real_dicom_needs_no_sheet(real_data, tmp_path):
    shutil.copytree(real_data / "dicom", tmp_path / "images")
    rows = build_index(tmp_path).rows
    assert rows["patient_id"].tolist() == ["ANON-BR", "ANON-BR", "ANON-IR"]
    assert rows[["side", "visit", "sex", "camera"]].drop_duplicates().values.tolist() == [
        ["R", "2020-01-01", "F", "Heidelberg Engineering Spectralis"]
    ]


VOTE_SHEET = "File,A,B,C,Final\na,0,0,0,\nb,1,1,2,\nc,0,1,2,\nd,3,3,4,4\ne,U,U,1,\nf,2,,2,\n"


@pytest.mark.parametrize(
    ("label_setting", "expected"),
    [
        ("", [0, 1, None, 3, None, 2]),
        ("disagreement: drop", [0, None, None, None, None, 2]),
        ("column: Final", [0, 1, None, 4, None, 2]),
    ],
)
def test_label_is_the_graders_consensus(tmp_path, label_setting, expected):
    settings = "columns: {image: File}\n"
    settings += f"labels: {{grade: {{graders: [A, B, C], scale: icdr, {label_setting}}}}}"
    index = build_index(tmp_path, settings, [f"{name}.jpg" for name in "abcdef"], VOTE_SHEET)
    assert list(get_grades(index).values()) == expected
    assert get_exclusions(index)["c.jpg"] == "graders disagree"
    assert index.agreement["grade"].subject_count == 5
    assert index.agreement["grade"].percent_agreement == 20


def test_agreement_counts_each_exam_once(tmp_path):
    settings = "columns: {folder: F}\nlabels: {grade: {graders: [A, B], scale: icdr}}"
    files = ["x/1.jpg", "x/2.jpg", "x/3.jpg", "y/1.jpg"]
    agreement = build_index(tmp_path, settings, files, "F,A,B\nx,0,0\ny,1,2").agreement["grade"]
    assert (agreement.subject_count, agreement.percent_agreement) == (2, 50)


@pytest.mark.parametrize("grader_count", [2, 3, 6])
def test_kappa_matches_statsmodels(grader_count):
    rng = np.random.default_rng(grader_count)
    votes = (rng.integers(0, 5, (80, 1)) + (rng.random((80, grader_count)) < 0.2)) % 5
    assert compute_agreement(votes).kappa == pytest.approx(fleiss_kappa(aggregate_raters(votes)[0]))
    assert compute_agreement(votes * 0).kappa is None


def test_index_round_trips_through_its_schema_and_metadata(tmp_path):
    settings = "columns: {image: File}\nlabels: {grade: {graders: [A, B, C], scale: icdr}}"
    index = build_index(tmp_path, settings, ["a.jpg", "b.jpg", "z.jpg"], VOTE_SHEET)
    write_table(index.rows, tmp_path / "rows.parquet", INDEX_ROWS)
    assert list(read_table(tmp_path / "rows.parquet")) == list(index.rows)
    metadata = index.build_metadata()
    assert SheetMetadata.model_validate(metadata.to_json()) == metadata
    assert (metadata.has_patient_ids, metadata.warnings) == (False, [])
    assert metadata.sheet_sha256 == hash_file(tmp_path / "grades.csv")


def test_file_list_replaces_the_directory_listing(tmp_path):
    config = build_config(tmp_path, files=["a.jpg", "b.jpg"])
    assert index_cohort(config, files=["b.jpg"]).rows["image"].tolist() == ["b.jpg"]


@pytest.mark.parametrize("image_column", ["File", "Missing"])
def test_partial_index_reports_errors_beyond_missing_columns(tmp_path, image_column):
    settings = f"columns: {{image: {image_column}, eye: Eye, age: Absent}}\n{GRADE_SETTINGS}\n"
    settings += "exclude: {laser: {column: Laser, is: yes}}"
    config = build_config(tmp_path, settings, ["a.jpg"], "File,Eye,Grade\na,X,mld")
    problems = ProblemLog()
    assert build_partial_index(config, [], problems)["image"].tolist() == ["a.jpg"]
    eye_error, grade_error = problems.errors
    assert "'X' is not an eye" in eye_error
    assert "'mld' is none of" in grade_error
