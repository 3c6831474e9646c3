import pytest

from cohorts import build_index, get_exclusions
from fundusflow.cohort.flow import count_flow
from fundusflow.core.errors import UserError

SHEET = """File;ID;Eye;Date;Visit;Laser;Quality;HbA1c;Note
a;1;R;20.01.2024;Baseline;No;Good;6,5;
b;1;L;20.01.2024;Baseline;Y;poor;7;dense Cataract
c;1;R;03.02.2025;Month 12;n;FAIR;;
d;2;R;05.06.2024;Month 3;1;;10,2;
e;2;R;05.07.2024;Month 12;;Good;n/a;
"""


def index_with_conditions(root, conditions, visit_column="Date"):
    columns = f"columns: {{image: File, patient: ID, eye: Eye, visit: {visit_column}}}\n"
    return build_index(root, columns + conditions, [f"{name}.jpg" for name in "abcde"], SHEET)


@pytest.mark.parametrize(
    ("condition", "matching_images"),
    [
        ("{column: laser, is: yes}", "bd"),
        ("{column: Laser, is: no}", "ac"),
        ("{column: Quality, is: [good, fair]}", "ace"),
        ("{column: Quality, is_not: Poor}", "ace"),
        ("{column: Note, contains: cataract}", "b"),
        ("{column: HbA1c, at_least: 6.5, below: 10}", "ab"),
        ("{column: HbA1c, empty: true}", "ce"),
        ('{column: Date, above: "2024-06-05"}', "ce"),
        ("{column: Date, above: 5 June 2024}", "ce"),
        ('{column: HbA1c, above: "6,9"}', "bd"),
        ("{visit: first}", "abd"),
        ("{visit: last}", "ce"),
    ],
)
def test_include_is_the_complement_of_exclude(tmp_path, condition, matching_images):
    exclusions = get_exclusions(index_with_conditions(tmp_path, f"exclude: {{x: {condition}}}"))
    assert exclusions == {f"{name}.jpg": "x" for name in matching_images}
    exclusions = get_exclusions(index_with_conditions(tmp_path, f"include: {{x: {condition}}}"))
    assert exclusions == {f"{name}.jpg": "not x" for name in "abcde" if name not in matching_images}


def test_named_visits_are_ordered_by_their_number(tmp_path):
    exclusions = get_exclusions(
        index_with_conditions(tmp_path, "include: {first: {visit: first}}", visit_column="Visit")
    )
    assert list(exclusions) == ["c.jpg", "e.jpg"]


def test_flow_counts_patients_eyes_and_images_per_condition(tmp_path):
    conditions = "include: {first: {visit: first}}\nexclude: {laser: {column: Laser, is: yes}}"
    rows = index_with_conditions(tmp_path, conditions).rows
    rows = rows.assign(patient=rows["patient_id"], eye=rows["patient_id"] + rows["side"])
    assert count_flow(rows, "all", last_reasons=["not first", "laser"]).values.tolist() == [
        ["all", 2, 3, 5, 0],
        ["not first", 2, 3, 3, 2],
        ["laser", 1, 1, 1, 2],
    ]


def test_all_invalid_conditions_are_reported(tmp_path):
    conditions = """exclude:
      typo: {column: Quality, is: Pour}
      text: {column: Quality, above: 3}
      bare: {column: Quality}
    """
    with pytest.raises(UserError, match=r"(?s)3 problems.*typo.*pour.*text.*number.*bare.*a test"):
        index_with_conditions(tmp_path, conditions)


@pytest.mark.parametrize("operator", ["is", "is_not", "contains"])
def test_each_value_in_a_list_must_match_a_cell(tmp_path, operator):
    # These four bytes of GBK are valid UTF-8 too, so the encoding cannot be detected.
    sheet = "File,Quality\na,poor\nb,缺失\nc,good\n".encode("gbk").decode()
    settings = (
        f"columns: {{image: File}}\nexclude: {{x: {{column: Quality, {operator}: [poor, 缺失]}}}}"
    )
    with pytest.raises(UserError, match=r"has 缺失\. .*`encoding`"):
        build_index(tmp_path, settings, ["a.jpg", "b.jpg", "c.jpg"], sheet)
