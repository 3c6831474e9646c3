import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import binomtest
from sklearn import metrics as sklearn_metrics

from fundusflow.core.tables import read_table, write_table
from fundusflow.stats.bootstrap import (
    compute_mean_replicates,
    sample_bootstrap_weights,
    summarise_proportions,
)
from fundusflow.stats.metrics import (
    SUBGROUP_METRICS,
    compute_average_precision_replicates,
    compute_class_replicates,
    compute_classification_metrics,
    compute_macro_replicates,
    compute_subgroup_metrics,
)


@pytest.fixture
def predictions():
    rng = np.random.default_rng(0)
    y_true = rng.integers(3, size=300)
    logits = (rng.normal(size=(300, 4)) + 1.5 * np.eye(4)[y_true]).round()  # with ties
    table = pd.DataFrame({"patient": rng.integers(60, size=300), "truth": y_true, "seed": 0})
    return table.assign(logits=list(logits + rng.normal(size=4)))


@pytest.mark.parametrize("replicate_index", [0, 1, 7])
def test_macro_replicates_match_scikit_learn(predictions, replicate_index):
    bootstrap_weights = sample_bootstrap_weights(predictions["patient"], 10, 0)
    row_weights = bootstrap_weights[replicate_index][predictions["patient"]].to_numpy()
    probabilities, y_true = softmax(np.stack(predictions["logits"]), axis=1), predictions["truth"]
    y_pred = probabilities.argmax(axis=1)
    macro_averages = sklearn_metrics.precision_recall_fscore_support(
        y_true, y_pred, labels=[0, 1, 2], average="macro", sample_weight=row_weights
    )
    aucs = [
        sklearn_metrics.roc_auc_score(y_true == i, probabilities[:, i], sample_weight=row_weights)
        for i in range(3)
    ]
    accuracy = sklearn_metrics.accuracy_score(y_true, y_pred, sample_weight=row_weights)
    class_replicates = compute_class_replicates(predictions, bootstrap_weights)
    actual = compute_macro_replicates(class_replicates)[replicate_index]
    np.testing.assert_allclose(actual[:4], [accuracy, *macro_averages[:3]])
    assert actual[4] == pytest.approx(np.mean(aucs), abs=1e-3)  # rounding breaks ties either way


def test_average_precision_replicates_match_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    y_true, logits = rng.integers(3, size=90), rng.integers(3, size=(90, 4)).astype(float)
    predictions = pd.DataFrame(
        {"patient": np.arange(90) // 2, "seed": 0, "truth": y_true, "logits": list(logits)}
    )
    bootstrap_weights = sample_bootstrap_weights(predictions["patient"], 5, 0)
    replicates = compute_average_precision_replicates(predictions, bootstrap_weights)
    scores = log_softmax(logits, axis=1)
    expected = [
        [
            sklearn_metrics.average_precision_score(
                y_true == i, scores[:, i], sample_weight=row_weights
            )
            for i in range(3)
        ]
        for row_weights in bootstrap_weights.loc[predictions["patient"]].to_numpy(float).T
    ]
    np.testing.assert_allclose(replicates[:, :3], expected)
    assert np.isnan(replicates[:, 3]).all()


@pytest.mark.parametrize("duplicate_seed", [0, 1])
def test_duplicate_images_and_seeds_do_not_narrow_intervals(predictions, duplicate_seed):
    duplicated_rows = pd.concat([predictions, predictions.assign(seed=duplicate_seed)])
    pd.testing.assert_frame_equal(
        compute_classification_metrics(duplicated_rows, 200, 0),
        compute_classification_metrics(predictions, 200, 0),
    )


def test_single_class_auc_is_nan_with_reason(predictions):
    table = compute_classification_metrics(predictions[predictions["truth"] == 1], 100, 0)
    auc = table.set_index("metric").loc["auc"]
    assert np.isnan(auc["estimate"])
    assert auc["reason"] == "only one class occurs"


def test_subgroup_metrics_use_only_test_rows_of_each_group(predictions, tmp_path):
    predictions = predictions.assign(
        unit_id=predictions.index, task="t", arm="a", trained_on="all", split="test"
    )
    predictions.loc[:49, "split"] = "validation"
    is_odd = predictions["patient"] % 2 == 1
    subgroups = predictions[["unit_id"]].assign(
        eye=predictions["patient"], column="Site", group=is_odd.astype(str)
    )
    path = tmp_path / "subgroups.parquet"
    write_table(compute_subgroup_metrics(predictions, subgroups, 100, 0), path, SUBGROUP_METRICS)
    table = read_table(path).query("metric == 'accuracy'").set_index("group")
    group_rows = predictions[is_odd & (predictions["split"] == "test")]
    is_correct = np.stack(group_rows["logits"]).argmax(axis=1) == group_rows["truth"]
    assert table.loc["True", ["units", "estimate"]].tolist() == [len(group_rows), is_correct.mean()]
    assert table.loc["All", "units"] == 250


@pytest.mark.parametrize("proportion", [0, 1])
def test_boundary_proportion_has_exact_binomial_limits(proportion):
    patient_ids = pd.Series(np.arange(26) // 2)
    bootstrap_weights = sample_bootstrap_weights(patient_ids, 200, 0)
    replicates = compute_mean_replicates(np.full(26, proportion), patient_ids, bootstrap_weights)
    summary = summarise_proportions(replicates[:, None], [13])
    expected = binomtest(13 * proportion, 13).proportion_ci()
    np.testing.assert_allclose([summary["low"][0], summary["high"][0]], expected)
