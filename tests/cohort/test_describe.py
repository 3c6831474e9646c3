import numpy as np
import pandas as pd
import pytest

from fundusflow.cohort.contact_sheet import (
    BACKGROUND_COLOUR,
    TEXT_COLOUR,
    build_contact_sheet,
    select_example_images,
)
from fundusflow.cohort.describe import build_agreement_table, build_cohort_table
from fundusflow.cohort.grading import compute_agreement
from fundusflow.cohort.scales import EMPTY
from fundusflow.cohort.splits import partition_by_given_split, partition_by_study_split
from fundusflow.config.labels import Label
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.imaging.scan import scan_image

LABELS = {"grade": Label(classes=["Low", "High"], codes=["0", "1"])}
IMAGES = pd.DataFrame(
    [
        ("a", "P1", "P1R", "P1R-1", 50, "F", 0, "train"),
        ("b", "P1", "P1R", "P1R-1", 50, "F", 0, "train"),
        ("c", "P1", "P1R", "P1R-2", 53, "F", 1, "train"),
        ("d", "P1", "P1L", "P1L-2", 53, "F", None, "train"),
        ("e", "P2", "P2R", "P2R-1", 70, "M", 1, "test"),
        ("f", "P3", "P3R", "P3R-1", None, "", 1, "test"),
    ],
    columns=["image_id", "patient", "eye", "exam", "age", "sex", "label.grade", "given_split"],
).assign(patient_id="known")


def compute_statistics(images):
    table = build_cohort_table(images, LABELS, "cohort", "The cohort")
    return table.data.set_index(["block", "row", "column"]).sort_index()


def test_patients_are_counted_once_with_age_at_first_visit():
    statistics = compute_statistics(partition_by_given_split(IMAGES))
    counts = statistics["count"]
    assert [counts["", row, "All"] for row in ("Patients", "Eyes", "Exams", "Images")] == [
        3,
        4,
        5,
        6,
    ]
    age = statistics.loc["", "Age, years: mean (SD)", "All"]
    assert (age["mean"], age["sd"]) == pytest.approx((60, np.std([50, 70], ddof=1)))
    assert counts["", "Age not recorded, patients", "Test"] == 1
    assert counts["Sex, patients (%)", "Female", "All"] == 1
    assert counts["grade, exams (%)", "Low", "Train"] == 1
    assert counts["grade, images (%)", "Not graded", "Test"] == 0
    assert statistics["percent"]["grade, images (%)", "Low", "Train"] == 50


def test_image_phase_comes_from_its_test_fold():
    splits = pd.DataFrame({"image_id": list("abcdef") * 2, "fold": [0] * 6 + [1] * 6})
    splits["split"] = ["test"] * 4 + ["train"] * 6 + ["test"] * 2
    phases = splits.assign(seconds=[20, 300, 300, 300, 200, 999] * 2)
    phases["phase"] = ["venous", *["late"] * 5, "venous", "late", "late", "late", "venous", None]
    counts = compute_statistics(partition_by_study_split(IMAGES, splits, phases))["count"]
    assert counts["grade, images (%): venous", "High", "Fold 2"] == 1
    assert counts["grade, images (%): late", "High", "All"] == 1
    assert counts["grade, images (%): outside the phases", "High", "Fold 2"] == 1


def test_patient_row_is_omitted_without_ids():
    assert ("", "Patients", "All") not in compute_statistics(
        partition_by_given_split(IMAGES.assign(patient_id=""))
    ).index


def test_agreement_table_handles_undefined_kappa():
    votes = {"a": [[0, 0], [1, 1], [0, 1], [1, 0]], "b": [[0, 0]], "c": [[0, EMPTY]]}
    table = build_agreement_table(
        {label: compute_agreement(np.array(rows)) for label, rows in votes.items()}
    )
    assert table.display["Fleiss' κ"].tolist() == ["0.00", "NA", "NA"]
    assert table.display["All agree, %"].tolist() == ["50.0", "100.0", "NA"]


def test_shared_contact_sheet_omits_file_name_and_timer(phantom):
    root, ground_truth = phantom
    name = ground_truth["File"][0]
    examples = select_example_images(
        pd.DataFrame([scan_image(root / "images" / name) | {"image": name, "image_id": "x"}])
    ).assign(redaction_boxes="[]")
    shared_axis, private_axis = (
        build_contact_sheet(examples, private=is_private).figure.axes[0]
        for is_private in (False, True)
    )
    assert name in private_axis.get_title() and name not in shared_axis.get_title()
    left, top, right, bottom = (
        np.array(RetinaGeometry.from_json(examples["field"][0]).text_boxes[0]) * 256 // 384
    )
    timer_region = np.s_[top:bottom, left:right]
    assert {
        tuple(rgb) for rgb in shared_axis.images[0].get_array()[timer_region].reshape(-1, 3)
    } <= {
        BACKGROUND_COLOUR,
        TEXT_COLOUR,
    }
    assert len(np.unique(private_axis.images[0].get_array()[timer_region])) > 20
