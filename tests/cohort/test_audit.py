import shutil

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import set_pixel_data

from fundusflow.cohort.audit import audit_images
from fundusflow.cohort.duplicates import find_similar_pairs
from fundusflow.cohort.flow import count_flow
from fundusflow.cohort.splits import build_splits
from fundusflow.cohort.verdict import find_rejection_reason, list_cohort_warnings
from fundusflow.config.cohort import AuditConfig
from fundusflow.config.labels import Label
from fundusflow.config.studies.base import SplitsConfig
from fundusflow.core.job import Job
from fundusflow.core.tables import read_table, select_included_images
from fundusflow.imaging import scan
from fundusflow.steps.ingest import scan_images

LABELS = {"grade": Label(classes=list("ABCDE"), codes=list("01234"))}
DEFAULT_COLUMNS = dict.fromkeys(("visit", "camera", "given_split", "excluded"), "")


def make_fundus_image(seed, side=256):
    """Make a synthetic retina. Every seed has the same aperture, disc and vignetting."""
    y, x = np.indices((side, side)) / side - 0.5
    detail = cv2.resize(np.random.default_rng(seed).normal(0, 8, (40, 40)), (side, side))
    brightness = 150 - 250 * (x**2 + y**2) + 70 * (np.hypot(x - 0.25, y) < 0.07) + detail
    pixels = (brightness * (np.hypot(x, y) < 0.48))[..., None] * (1, 0.6, 0.3)
    return Image.fromarray(pixels.astype(np.uint8))


class CohortBuilder:
    def __init__(self, directory):
        self.directory, self.rows = directory, []

    def add_image(self, name, content, patient="", side="", grade=0, **columns):
        if isinstance(content, bytes):
            (self.directory / name).write_bytes(content)
        elif content is not None:
            image = make_fundus_image(content) if isinstance(content, int) else content
            image.save(self.directory / name)
        row = {"image": name, "patient_id": patient, "side": side, "label.grade": grade}
        self.rows.append(DEFAULT_COLUMNS | row | columns)

    def run_audit(self, labels=LABELS, **options):
        rows = pd.DataFrame(self.rows).astype({"label.grade": "Int64"})
        files = {name: self.directory / f"{name}.parquet" for name in ("rows", "scans")}
        rows.to_parquet(files["rows"])
        job = Job(files, files, self.directory / "cache", wildcards={"shard": "0"})
        scan_images(job, image_directory=self.directory, shard_count=1)
        scans, config = read_table(files["scans"]), AuditConfig(**options)
        self.images, findings = audit_images(rows, scans, labels, config)
        self.findings = findings
        self.included_names = set(select_included_images(self.images)["image"])
        self.images_by_name = self.images.set_index("image")
        return set(findings[["image", "problem", "other_image", "action"]].itertuples(index=False))


@pytest.fixture
def cohort(tmp_path):
    return CohortBuilder(tmp_path)


def test_distinct_eyes_yield_no_findings(cohort):
    for index in range(12):
        cohort.add_image(f"{index}.jpg", index, f"p{index}", "R")
    assert cohort.run_audit() == set()
    assert cohort.images["group"].nunique() == 12


@pytest.mark.parametrize(
    ("name", "transform", "problem"),
    [
        ("b.png", lambda image: image, "duplicate"),
        ("b.bmp", lambda image: image, "duplicate"),
        ("b.jpg", lambda image: image, "near-duplicate"),
        ("b.jpg", lambda image: image.resize((150, 150)), "near-duplicate"),
        ("b.jpg", lambda image: image.resize((256, 200)), "near-duplicate"),
        (
            "b.png",
            lambda image: image.convert("L").point(lambda level: 0.7 * level),
            "near-duplicate",
        ),
        ("b.png", lambda image: image.crop((-9, 5, 250, 251)), "near-duplicate"),
    ],
)
def test_duplicate_under_another_patient_is_excluded_and_links_groups(
    cohort, name, transform, problem
):
    cohort.add_image("a.png", 1, "ann", "R")
    cohort.add_image(name, transform(make_fundus_image(1)), "bob", "R")
    cohort.add_image("c.png", 2, "bob", "L")
    cohort.add_image("d.png", 3, "cat", "L")
    assert cohort.run_audit() == {(name, problem, "a.png", "excluded")}
    groups = cohort.images_by_name["group"]
    assert groups["a.png"] == groups["c.png"] != groups["d.png"]


@pytest.mark.parametrize("name", ["b.png", "b.jpg"])
def test_duplicates_with_conflicting_labels_are_excluded(cohort, name):
    cohort.add_image("a.png", 1, grade=3)
    cohort.add_image(name, 1, grade=0)
    problem = "duplicate with conflicting labels"
    expected = {("a.png", problem, name, "excluded"), (name, problem, "a.png", "excluded")}
    assert cohort.run_audit() == expected
    assert "is 3 here and 0 there" in cohort.findings["detail"][0]
    cohort.run_audit(conflicts="keep")
    assert cohort.included_names == {"a.png", "b.jpg"} & {"a.png", name}


def test_labelled_duplicate_is_retained(cohort):
    cohort.add_image("a.png", 1, grade=None)
    cohort.add_image("b.png", 1, grade=2)
    cohort.run_audit()
    assert cohort.included_names == {"b.png"}


def test_duplicate_of_ineligible_image_is_retained_and_reported(cohort):
    cohort.add_image("a.png", 1, "ann", excluded="laser")
    cohort.add_image("b.png", 1, "bob", grade=4)
    assert ("a.png", "duplicate", "b.png", "excluded") in cohort.run_audit()
    assert cohort.included_names == {"b.png"}


@pytest.mark.parametrize("patient", ["ann", ""])
def test_near_identical_frames_share_one_group(cohort, patient):
    cohort.add_image("a.png", 1, patient, "R")
    cohort.add_image("b.jpg", 1, patient, "R")
    assert [finding[3][:4] for finding in cohort.run_audit()] == ["kept"]
    assert len(cohort.included_names) == 2
    assert cohort.images["group"].nunique() == 1


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("name", ["copy.png", "copy.jpg"])
def test_duplicate_does_not_cross_given_split(cohort, has_ids, name):
    for index in range(8):
        role = "test" if index > 5 else "train"
        cohort.add_image(f"{index}.png", index, f"p{index}" * has_ids, "R", given_split=role)
    cohort.add_image(name, 7, "p0" * has_ids, "L", given_split="train")
    cohort.run_audit()
    assert cohort.included_names == {f"{index}.png" for index in range(8)}
    assert cohort.images_by_name["given_split"]["0.png"] == ("test" if has_ids else "train")
    units = select_included_images(cohort.images)
    splits = build_splits(units, units["label.grade"], SplitsConfig(folds=5, validation=0), 0)
    assert splits["split"].tolist() == units["given_split"].tolist()


def test_placeholder_image_links_no_patients(cohort):
    for index in range(7):
        cohort.add_image(f"none{index}.png", 99, f"p{index}", "L")
        cohort.add_image(f"black{index}.png", Image.new("L", (99, 99)), f"p{index}", "L")
        cohort.add_image(f"{index}.png", index, f"p{index}", "R")
    cohort.run_audit()
    assert len(cohort.included_names) == cohort.images["group"].nunique() == 7


def test_label_conflicts_are_limited_to_one_exam(cohort):
    exams = [("a", "R", "1", 1), ("a", "R", "1", 2), ("a", "L", "1", 0), ("a", "L", "2", 4)]
    exams += [("b", "", "1", 1), ("b", "", "1", 3), ("c", "R", "1", 1), ("c", "R", "1", None)]
    for index, (patient, side, visit, grade) in enumerate(exams):
        cohort.add_image(f"{index}.png", index, patient, side, grade, visit=visit)
    assert {finding[:2] for finding in cohort.run_audit()} == {
        (name, "exam with conflicting labels") for name in ("0.png", "1.png")
    }
    assert cohort.run_audit({"grade": LABELS["grade"].replace(per_exam=False)}) == set()


def test_invalid_files_are_excluded_with_reason(cohort):
    cohort.add_image("good.jpg", 1, "a")
    cohort.add_image("cut.jpg", (cohort.directory / "good.jpg").read_bytes()[:3000], "b")
    cohort.add_image("text.jpg", b"not an image", "c")
    cohort.add_image("empty.png", b"", "d")
    cohort.add_image("gone.png", None, "e")
    cohort.add_image("black.png", Image.new("RGB", (300, 200)), "f")
    cohort.add_image("stray.png", 2, excluded="file without a row")
    cohort.add_image("other.png", 4, "g")
    cohort.run_audit()
    assert cohort.images["excluded"].tolist() == [
        *("", "truncated", "unreadable", "unreadable", "unreadable", "blank"),
        *("file without a row", ""),
    ]
    flow = count_flow(cohort.images, "Files")
    assert flow[["patients", "images"]].iloc[[0, -1]].values.tolist() == [[7, 8], [2, 2]]


@pytest.mark.parametrize(
    ("valid_count", "invalid_count", "max_fraction", "is_rejected"),
    [
        (90, 10, 0.1, False),
        (89, 11, 0.1, True),
        (5, 3, 0.1, False),
        (99, 1, 0, True),
        (0, 1, 1, True),
    ],
)
def test_cohort_is_rejected_above_invalid_file_limit(
    valid_count, invalid_count, max_fraction, is_rejected
):
    images = pd.DataFrame(
        {"excluded": [""] * valid_count + ["truncated"] * invalid_count + ["laser"] * 500}
    )
    assert bool(find_rejection_reason(images, max_fraction)) == is_rejected


def test_dicom_frames_share_one_patient(cohort):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.Manufacturer = "Acme"
    set_pixel_data(dataset, np.stack([make_fundus_image(1), make_fundus_image(2)]), "RGB", 8)
    dataset.save_as(cohort.directory / "a.dcm", enforce_file_format=True)
    cohort.add_image("a.dcm#1", None)
    cohort.add_image("a.dcm#2", None)
    cohort.add_image("b.png", 2)
    assert cohort.run_audit() == {("b.png", "duplicate", "a.dcm#2", "excluded")}
    images = select_included_images(cohort.images)
    assert images[["image_id", "patient"]].nunique().tolist() == [2, 1]
    assert cohort.images["camera"].tolist() == ["Acme", "Acme", ""]


def test_patient_ids_and_masks_are_independent_of_format(tmp_path):
    tables = []
    for suffix in ("png", "tif"):
        (tmp_path / suffix).mkdir()
        cohort = CohortBuilder(tmp_path / suffix)
        for index in range(6):
            cohort.add_image(f"{index}.{suffix}", index, f"p{index}")
        cohort.run_audit()
        tables.append(cohort.images[["patient", "field"]])
    assert tables[0].equals(tables[1])


def test_scan_decodes_only_uncached_images(cohort, monkeypatch):
    for index in range(20):
        cohort.add_image(f"{index}.jpg", index)
    cohort.run_audit()
    decoded_names, original_decode = [], scan.decode_with_camera
    monkeypatch.setattr(
        scan,
        "decode_with_camera",
        lambda path: decoded_names.append(path.name) or original_decode(path),
    )
    for index in range(20, 30):
        cohort.add_image(f"{index}.jpg", index)
    shutil.move(cohort.directory / "0.jpg", cohort.directory / "renamed.jpg")
    cohort.rows[0]["image"] = "renamed.jpg"
    cohort.run_audit()
    assert decoded_names == [f"{index}.jpg" for index in range(20, 30)]


def test_similarity_search_matches_exhaustive_comparison():
    rng = np.random.default_rng(0)
    patterns = np.kron(rng.normal(0, 30, (600, 16, 16)), np.ones((4, 4))).reshape(600, -1)
    patterns[rng.permutation(300)[:40] + 300] = patterns[rng.permutation(300)[:40]]
    signatures = (patterns + rng.normal(0, 8, patterns.shape)).clip(-127, 127).astype(np.int8)
    expected = set(zip(*np.nonzero(np.triu(np.corrcoef(signatures), 1) >= 0.8), strict=True))
    assert len(expected) == 40
    assert {pair[:2] for pair in find_similar_pairs(signatures, np.arange(600), 0.8)} == expected


def list_warning_names(grades, widths, cameras="", frame_count=1):
    count = len(grades)
    images = pd.DataFrame({"label.grade": grades, "width": widths, "camera": cameras})
    images = images.assign(height=500, patient=range(count), group=range(count), side="R")
    images = pd.concat([images] * frame_count, ignore_index=True).assign(
        excluded="", patient_id="x"
    )
    return [
        problem for problem, _ in list_cohort_warnings(images.assign(image_id=images.index), LABELS)
    ]


def test_size_and_camera_shortcuts_raise_warnings():
    rng = np.random.default_rng(0)
    grades = rng.integers(0, 3, 200)
    is_first_camera = (grades == 0) ^ (rng.random(200) < 0.1)
    assert list_warning_names(grades, np.where(is_first_camera, 1050, 3216)) == [
        "label follows image size"
    ]
    assert list_warning_names(grades, 900 + 200 * is_first_camera + rng.integers(0, 99, 200))
    assert list_warning_names(grades, 500, np.where(is_first_camera, "A", "B")) == [
        "label follows camera"
    ]


def test_random_labels_with_repeated_frames_rarely_warn():
    rng = np.random.default_rng(0)
    trials = [
        list_warning_names(rng.integers(0, 3, 40), rng.choice([500, 600, 700], 40), frame_count=12)
        for _ in range(40)
    ]
    assert sum(map(bool, trials)) <= 2


@pytest.mark.slow
def test_idrid_has_four_duplicate_pairs(real_data, cohort):
    for path in sorted((real_data / "idrid").rglob("*.jpg")):
        name = ("test" if "Testing" in path.parent.name else "train") + path.name[-7:]
        (cohort.directory / name).symlink_to(path)
        cohort.add_image(name, None)
    assert {frozenset((finding[0][:-4], finding[2][:-4])) for finding in cohort.run_audit()} == {
        frozenset(pair.split())
        for pair in (
            "test064 train118",
            "train021 train391",
            "train028 train327",
            "train079 train279",
        )
    }
