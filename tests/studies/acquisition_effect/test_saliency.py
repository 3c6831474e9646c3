"""The saliency sample, its examples, its finding, and the Python example in the docs."""

import re
import tarfile

import numpy as np
import pandas as pd
import pytest

from fundusflow.core.files import read_json
from fundusflow.core.records import write_record
from fundusflow.core.tables import write_result_tables
from fundusflow.stats.attention import compare_attention_spread
from fundusflow.studies.acquisition_effect.design import SaliencySummary
from fundusflow.studies.acquisition_effect.saliency import sample_test_images, select_examples
from fundusflow.studies.acquisition_effect.saliency_report import build_saliency_text
from projects import CHECKOUT

LEVELS = ["Venous", "Recirculation", "Late"]


def simulate_spreads(late_effect, patient_count):
    """Return spreads that are 5 points higher in the higher grade, which is commoner when late."""
    rng = np.random.default_rng(0)
    patient_ids = np.repeat(np.arange(patient_count), 6)
    grades, image_count = patient_ids % 2, len(patient_ids)
    is_late = rng.random(image_count) < 0.15 + 0.4 * grades
    levels = np.where(is_late, "Late", rng.choice(LEVELS[:2], image_count))
    patient_effects = rng.normal(0, 2, (patient_count, 2))[patient_ids, is_late.astype(int)]
    noise = rng.normal(0, 1, image_count)
    spreads = 20 + 5 * grades + late_effect * is_late + patient_effects + noise
    return pd.DataFrame(
        {"patient": patient_ids, "level": levels, "truth": grades, "spread": spreads}
    )


@pytest.mark.parametrize(
    ("late_effect", "patient_count", "expected_text"),
    [(4, 60, "supports"), (-4, 60, "contradicts"), (0, 60, "not confirm"), (4, 1, "too few")],
)
def test_finding_matches_simulated_effect(tmp_path, late_effect, patient_count, expected_text):
    spreads = compare_attention_spread(simulate_spreads(late_effect, patient_count), LEVELS, 500, 0)
    write_result_tables({"spread": spreads}, tmp_path, synthetic=True)
    summary = SaliencySummary(
        arm="A",
        task="grade",
        classes=["Mild", "Severe"],
        seed=0,
        factor="phase",
        levels=LEVELS,
        layer="auto",
        max_images_per_level=60,
        has_pooled_model=True,
        grid_size=14,
    )
    write_record(summary, tmp_path / "summary.json")
    assert expected_text in build_saliency_text([tmp_path]).findings[0]


def test_sample_has_test_images_balanced_by_grade_under_their_level_model():
    images = pd.DataFrame({"image_id": range(120), "patient": "p", "task": "grade", "fold": 0})
    images["level"] = np.repeat(["A", "B"], 60)
    images["truth"] = (images["image_id"] % 6 == 0).astype(int)
    images["split"] = np.where(images["image_id"] % 60 < 12, "train", "test")
    assignments = pd.concat([images.assign(trained_on=level) for level in "AB"])
    sample = sample_test_images(assignments, "grade", 10)
    assert (sample.groupby(["level", "truth"]).size() == 5).all()
    assert (sample["image_id"] % 60 >= 12).all()
    assert (sample["trained_on"] == sample["level"]).all()


def test_example_has_median_spread_of_correct_predictions():
    sample = pd.DataFrame({"level": "A", "truth": [0] * 5 + [1] * 3})
    sample["predicted"] = [0, 0, 0, 1, 1, 0, 0, 0]
    sample["spread"] = [30, 10, 20, 1, 2, 9, np.nan, 7]
    assert np.flatnonzero(select_examples(sample)).tolist() == [2, 7]


def test_documented_python_example_maps_saved_model(tmp_path):
    with tarfile.open(CHECKOUT / "tests/release/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model_directory = next(
        path.parent
        for path in sorted(tmp_path.rglob("model.json"))
        if read_json(path)["unit"] == "image"
    )
    size = read_json(model_directory / "model.json")["backbone"]["size"]
    pixels = np.zeros((2, size, size, 3), np.uint8)
    pixels[:, size // 4 :] = np.random.default_rng(0).integers(1, 256, (size, 3))
    page = (CHECKOUT / "docs/saliency.md").read_text()
    [example_code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    namespace = {"folder": model_directory, "pixels": pixels}
    exec(example_code, namespace)
    assert len(namespace["maps"]) == 2
    assert namespace["description"]["backbone"]["size"] == size
    np.testing.assert_array_equal(np.isfinite(namespace["attention"]), pixels[0].any(axis=2))
