"""The differences that `fundusflow diff` reports."""

from dataclasses import astuple

import pytest

from fundusflow.release.comparison import compare_manifests, compare_table
from fundusflow.release.manifest import CohortInputs, RunInputs
from release.manifests import build_manifest


@pytest.fixture
def csv_comparer(tmp_path):
    """A function of two CSV texts, whose lines are separated by spaces."""

    def compare_csv(old_text, new_text):
        for name, text in (("old", old_text), ("new", new_text)):
            (tmp_path / name).write_text(text.replace(" ", "\n"))
        difference = compare_table("t", tmp_path / "old", tmp_path / "new")
        return difference.notes, list(map(astuple, difference.cells))

    return compare_csv


def test_rows_are_matched_by_key_in_any_order(csv_comparer):
    old_text = "arm,fold,n,auc A,0,9,0.7 A,1,8,0.8 B,0,7,0.5"
    new_text = "arm,fold,n,auc C,0,6,0.1 A,1,4,0.81 A,0,9,0.7"
    assert csv_comparer(old_text, new_text) == (
        ["row removed: B, fold 0", "row added: C, fold 0"],
        [("A, fold 1", "n", "8", "4"), ("A, fold 1", "auc", "0.8", "0.81")],
    )


def test_counts_and_verdicts_are_not_key_columns(csv_comparer):
    header = "task,exams,auc,verdict,arm,adjusted"
    old_text = f"{header} t,80,0.7,same,A,True t,80,0.6,differs,A,False t,80,0.5,same,B,True"
    new_text = f"{header} t,90,0.5,same,B,True t,80,0.7,same,A,True t,80,0.6,same,A,False"
    assert csv_comparer(old_text, new_text) == (
        [],
        [
            ("A, adjusted False", "verdict", "differs", "same"),
            ("B, adjusted True", "exams", "80", "90"),
        ],
    )


def test_changed_text_ranks_first_and_rounding_is_ignored(csv_comparer):
    old_text = "arm,verdict,p,a,b,c,gone A,same,0.06,0.3,2,0,1 B,same,,0.1,2,0,1"
    new_text = "arm,verdict,p,a,b,c A,differs,0.04,0.30000000000000004,2.0,0.0 B,same,,0.1,2,0"
    assert csv_comparer(old_text, new_text) == (
        ["column removed: gone"],
        [("A", "verdict", "same", "differs"), ("A", "p", "0.06", "0.04")],
    )


def test_rows_without_keys_are_matched_by_position(csv_comparer):
    assert csv_comparer("x,y 0.5,1 0.7,2", "x,y 0.5,1 0.7,") == ([], [("row (2)", "y", "2", "")])


def test_manifest_comparison_lists_inputs_settings_code_and_packages():
    cohort = CohortInputs(file_count=10, images_hash="a", sheet_sha256="a", has_patient_ids=True)
    old_inputs = RunInputs(
        cohorts={"c": cohort},
        weights=[],
        files={"studies.s.splits.keep": "a"},
        diameters={"c/texture": "native"},
    )
    new_inputs = old_inputs.replace(
        cohorts={"c": cohort.replace(file_count=12, images_hash="b")},
        files={"studies.s.splits.keep": "b"},
        diameters={"c/texture": 320},
    )
    old_manifest = build_manifest(
        config={"seed": 0, "shards": 2},
        inputs=old_inputs,
        code={"a.py": "a", "b.py": "b"},
        packages={"r": {"r-base": "4.4"}},
    )
    new_manifest = build_manifest(
        config={"seed": 1, "shards": 2},
        inputs=new_inputs,
        code={"a.py": "a", "b.py": "c"},
        packages={"r": {"r-base": "4.5"}},
    )
    assert not any(compare_manifests(old_manifest, old_manifest).values())
    assert compare_manifests(old_manifest, new_manifest) == {
        "Inputs": [
            "cohort 'c': the images changed (10 → 12 files)",
            "the diameter of the features c/texture: native → 320",
            "the file in studies.s.splits.keep: changed",
        ],
        "Settings": ["seed: 0 → 1"],
        "Code": ["b.py: changed"],
        "Packages": ["r.r-base: 4.4 → 4.5"],
    }


def test_integral_floats_equal_and_print_as_integers():
    old_manifest = build_manifest(config={"margin": 5, "cuts": [110, 400]})
    new_manifest = build_manifest(config={"margin": 5.0, "cuts": [110.0, 400.5]})
    expected_lines = ["cuts: [110, 400] → [110, 400.5]"]
    assert compare_manifests(old_manifest, new_manifest)["Settings"] == expected_lines
