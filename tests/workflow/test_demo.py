"""The default run recovers what the phantom planted."""

import numpy as np
import pandas as pd
import pytest

from attention import map_all_test_images, measure_lesion_attention

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(demo_run):
    return demo_run / "results"


def test_timestamps_match_ground_truth(results):
    expected = pd.read_csv(results / "cohorts/phantom/phantom/truth.csv", index_col="File")[
        "seconds"
    ]
    actual = pd.read_csv(results / "cohorts/phantom/timestamps.csv", index_col="image")["seconds"]
    assert np.isclose(actual[expected.index], expected).mean() >= 0.995


def test_phase_boundaries_match_ground_truth(results):
    boundaries = pd.read_csv(results / "studies/phase/tables/phase_cuts.csv")
    # Each patient's boundaries are jittered with an SD of 4%.
    np.testing.assert_allclose(
        boundaries["seconds"], boundaries["cut"].map({1: 110, 2: 400}), rtol=0.08
    )


def test_every_model_exceeds_chance_accuracy(results):
    test_rows = pd.read_parquet(results / "studies/phase/predictions.parquet").query(
        "split == 'test'"
    )
    is_correct = np.stack(test_rows["logits"]).argmax(axis=1) == test_rows["truth"]
    assert (is_correct.groupby(test_rows["arm"]).mean() > 0.5).all()  # five balanced classes


def test_grad_cam_of_both_backbones_localises_lesions(results, tmp_path):
    directories = [
        map_all_test_images(results, arm, tmp_path) for arm in ("ConvNeXt-Atto", "Swin-T")
    ]
    lesion_ratios = measure_lesion_attention(results, directories)
    assert lesion_ratios["arm"].nunique() == 2
    assert (lesion_ratios["low"] > 1).all(), lesion_ratios
