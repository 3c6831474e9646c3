import pytest

from cohorts import build_index
from fundusflow.cohort.scales import (
    EMPTY,
    OFF_SCALE,
    UNGRADABLE,
    derive_label,
    encode_grades,
    list_class_names,
)
from fundusflow.config.labels import LabelConfig
from fundusflow.core.errors import UserError


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scale": "icdr"}, {"0": 0, "2.0": 2, "Grade 4": 4, "": EMPTY, "Ungradable": UNGRADABLE}),
        ({"scale": "icdr"}, {"1": 0, "5": 4}),
        ({"scale": "icdr", "starts_at": 1}, {"1": 0, "3": 2}),
        ({"scale": "icdr"}, {"no dr": 0, "MILD NPDR": 1, "2 - Moderate": 2, "重度": 3, "PDR": 4}),
        ({"scale": "icdr", "ungradable": [5]}, {"0": 0, "5": UNGRADABLE}),
        ({"scale": "icdr", "codes": [10, 20, 43, 53, 61]}, {"43": 2, "61": 4}),
        ({"scale": "chinese"}, {"0": OFF_SCALE, "1": 0, "6": 5, "Ⅳ期": 3, "Stage II": 1}),
        ({"scale": "davis"}, {"ndr": 0, "SDR": 1, "pre-proliferative": 2, "pdr": 3}),
        ({"scale": "prognosis"}, {"0": 0, "14": 14}),
        ({"scale": "hyperfluorescence"}, {"no": 0, "pooling,": 3, "leakage,staining": OFF_SCALE}),
        ({"scale": [False, True]}, {"N": 0, "yes": 1}),
        ({"scale": ["poor", "fair", "good"]}, {"Good": 2, "poor": 0}),
    ],
)
def test_cells_encode_to_their_class_index(settings, expected):
    assert encode_grades(expected, LabelConfig(**settings))[0] == expected


@pytest.mark.parametrize(
    ("scale", "cells"), [("icdr", "1234"), ("icdr", "05"), ("davis", "12"), ("chinese", "0125")]
)
def test_ambiguous_numbering_requires_starts_at(scale, cells):
    with pytest.raises(UserError, match="starts_at"):
        encode_grades(cells, LabelConfig(scale=scale))


@pytest.mark.parametrize(
    ("scale", "task", "expected"),
    [
        ("icdr", "npdr_vs_pdr", [None, 0, 0, 0, 1]),
        ("icdr", "any_dr", [0, 1, 1, 1, 1]),
        ("icdr", "referable_dr", [0, 0, 1, 1, 1]),
        ("chinese", "npdr_vs_pdr", [0, 0, 0, 1, 1, 1]),
        ("davis", "npdr_vs_pdr", [None, 0, 0, 1]),
    ],
)
def test_task_maps_each_class_of_the_scale(scale, task, expected):
    config = LabelConfig(source_label="grade", task=task)
    assert derive_label(config, LabelConfig(scale=scale))[0] == expected


def test_derived_labels_become_index_columns(tmp_path):
    settings = """
    columns: {image: File}
    labels:
      pdr: {from: grade, task: npdr_vs_pdr}
      late: {from: grade, groups: {early: [No DR, Mild NPDR], late: [PDR]}}
      grade: {column: Grade, scale: icdr, per_exam: false}
    """
    index = build_index(
        tmp_path, settings, ["a.jpg", "b.jpg", "c.jpg"], "File,Grade\na,0\nb,2\nc,4"
    )
    assert index.rows["label.pdr"].fillna(-1).tolist() == [-1, 0, 1]
    assert index.rows["label.late"].fillna(-1).tolist() == [0, -1, 1]
    assert (index.labels["grade"].scale, index.labels["pdr"].per_exam) == ("icdr", False)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("{column: G, scale: icrd}", "Did you mean 'icdr'"),
        ("{column: G}", "and a `scale`"),
        ("{column: G, scale: davis, codes: [a, b]}", "one entry for each"),
        ("{from: grad, task: any_dr}", "Did you mean 'grade'"),
        ("{from: grade}", "either `task` or `groups`"),
        ("{from: grade, groups: {a: [PDR], b: [PDR]}}", "in two groups"),
    ],
)
def test_invalid_label_is_rejected_when_the_config_loads(tmp_path, label, message):
    with pytest.raises(UserError, match=rf"cohorts\.c\.labels\.x: .*{message}"):
        build_index(tmp_path, f"labels: {{grade: {{column: G, scale: icdr}}, x: {label}}}")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scale": "davis"}, ["NDR", "SDR", "PPDR", "PDR"]),
        ({"scale": [False, True]}, ["No", "Yes"]),
        ({"task": "any_dr"}, ["No DR", "Any DR"]),
        ({"groups": {"early": ["SDR"], "late": ["PDR"]}}, ["early", "late"]),
        ({"scale": "icrd"}, []),
    ],
)
def test_class_names_follow_from_the_label_config(settings, expected):
    assert list_class_names(LabelConfig(**settings)) == expected
