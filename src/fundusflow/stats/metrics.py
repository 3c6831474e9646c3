"""Classification metrics with patient-bootstrap CIs, overall and by subgroup.

`predictions` are rows of the PREDICTIONS table: `patient`, `seed`, `truth` and `logits`. The
predicted class is the argmax of the logits, unless there is a column `predicted`. A metric is
computed for each seed and then averaged, since seeds are repeats and not further patients.
"""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import log_softmax

from fundusflow.core.tables import ALL_LEVELS, INTEGER, NUMBER, TEXT, TableSchema
from fundusflow.stats.bootstrap import (
    MAX_BLOCK_ELEMENTS,
    compute_sum_replicates,
    divide_or_nan,
    sample_bootstrap_weights,
    split_replicate_blocks,
    summarise_replicates,
)

METRICS = ("accuracy", "precision", "recall", "f1", "auc")
OVERALL_GROUP = "All"
# One row per task, arm, subgroup and metric. `column` is empty for OVERALL_GROUP.
SUBGROUP_METRICS = TableSchema(
    {
        **dict.fromkeys(("task", "arm", "column", "group"), TEXT),
        **dict.fromkeys(("patients", "eyes", "units"), INTEGER),
        "metric": TEXT,
        **dict.fromkeys(("estimate", "low", "high"), NUMBER),
        "reason": TEXT,  # why the estimate or its CI is missing
    }
)


def compute_classification_metrics(
    predictions: pd.DataFrame, resample_count: int, seed: int
) -> pd.DataFrame:
    """Return `metric, estimate, low, high, reason` for each of METRICS, as proportions.

    All metrics but accuracy are macro averages.
    """
    bootstrap_weights = sample_bootstrap_weights(predictions["patient"], resample_count, seed)
    return build_metric_table(predictions, bootstrap_weights)


def build_metric_table(predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame) -> pd.DataFrame:
    """Return the table of METRICS for a subset of the patients in `bootstrap_weights`."""
    replicates = compute_macro_replicates(compute_class_replicates(predictions, bootstrap_weights))
    return summarise_metrics(replicates, predictions["patient"].nunique())


def summarise_metrics(replicates: np.ndarray, patient_count: int) -> pd.DataFrame:
    """Reduce (replicate_count, len(METRICS)) to the table `metric, estimate, low, high, reason`."""
    table = pd.DataFrame({"metric": METRICS, **summarise_replicates(replicates), "reason": ""})
    if patient_count < 2:
        table = table.assign(low=np.nan, high=np.nan, reason="one patient gives no interval")
    table.loc[table["estimate"].isna(), "reason"] = "only one class occurs"
    return table


def compute_subgroup_metrics(
    predictions: pd.DataFrame, subgroups: pd.DataFrame, resample_count: int, seed: int
) -> pd.DataFrame:
    """Return the SUBGROUP_METRICS of the test predictions, with OVERALL_GROUP first.

    `subgroups` has the columns `unit_id, eye, column, group`, in reporting order.
    """
    if subgroups.empty:
        return pd.DataFrame(columns=SUBGROUP_METRICS.names)
    test_predictions = predictions[predictions["split"] == "test"]
    overall_group = subgroups.drop_duplicates("unit_id").assign(column="", group=OVERALL_GROUP)
    memberships = pd.concat([overall_group, subgroups])[["unit_id", "eye", "column", "group"]]
    tables = []
    for (task, arm), arm_rows in test_predictions.groupby(["task", "arm"], sort=False):
        if (arm_rows["trained_on"] == ALL_LEVELS).any():
            arm_rows = arm_rows[arm_rows["trained_on"] == ALL_LEVELS]
        bootstrap_weights = sample_bootstrap_weights(arm_rows["patient"], resample_count, seed)
        member_rows = memberships.merge(arm_rows, on="unit_id")
        for (column, group), group_rows in member_rows.groupby(["column", "group"], sort=False):
            tables.append(
                build_metric_table(group_rows, bootstrap_weights).assign(
                    task=task,
                    arm=arm,
                    column=column,
                    group=group,
                    patients=group_rows["patient"].nunique(),
                    eyes=group_rows["eye"].nunique(),
                    units=group_rows["unit_id"].nunique(),
                )
            )
    return pd.concat(tables, ignore_index=True)[SUBGROUP_METRICS.names]


def get_predicted_classes(predictions: pd.DataFrame) -> np.ndarray:
    """Return the column `predicted` or, without it, the argmax of `logits`."""
    if "predicted" in predictions:
        return np.asarray(predictions["predicted"].to_numpy(int))
    return np.asarray(np.stack(predictions["logits"]).argmax(axis=1))


def compute_confusion_matrix(predictions: pd.DataFrame) -> np.ndarray:
    """Count predictions by true class (rows) and predicted class, averaged over seeds."""
    counts = np.zeros((len(predictions["logits"].iloc[0]),) * 2)
    np.add.at(counts, (predictions["truth"].to_numpy(int), get_predicted_classes(predictions)), 1)
    return counts / int(predictions["seed"].nunique())


def compute_class_replicates(
    predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame, auc_group_column: str = "seed"
) -> dict[str, np.ndarray]:
    """Return one-versus-rest metrics by name, each as (replicate_count, class_count).

    The names are `hits`, `support`, `precision`, `recall`, `specificity`, `f1` and `auc`. A rate
    is NaN where its class does not occur, and a class that occurs but is never predicted has a
    precision of 0. The AUC compares only rows with the same value in `auc_group_column`.
    """
    seed_replicates = [
        _compute_seed_replicates(seed_rows, bootstrap_weights, auc_group_column)
        for _, seed_rows in predictions.groupby("seed")
    ]
    return {
        name: np.mean([replicates[name] for replicates in seed_replicates], axis=0)
        for name in seed_replicates[0]
    }


def _compute_seed_replicates(
    predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame, auc_group_column: str
) -> dict[str, np.ndarray]:
    scores = log_softmax(np.stack(predictions["logits"]), axis=1)
    y_true, y_pred = predictions["truth"].to_numpy(int), get_predicted_classes(predictions)
    patient_index = bootstrap_weights.index.get_indexer(predictions["patient"])
    weight_matrix = bootstrap_weights.to_numpy()
    class_count = scores.shape[1]

    def sum_by_class(values: np.ndarray, class_index: np.ndarray) -> np.ndarray:
        patient_sums = csr_array(
            (values.astype(np.float32), (class_index, patient_index)),
            (class_count, len(weight_matrix)),
        )
        return np.asarray((patient_sums @ weight_matrix).T, float)

    ones = np.ones(len(predictions))
    true_positives, support = sum_by_class(y_true == y_pred, y_true), sum_by_class(ones, y_true)
    predicted_counts = sum_by_class(ones, y_pred)
    negative_counts = support.sum(axis=1, keepdims=True) - support
    nan_if_absent = np.where(support > 0, 0, np.nan)
    u_statistics, pair_counts = np.zeros((2, *support.shape))
    for group in predictions[auc_group_column].unique():
        in_group = (predictions[auc_group_column] == group).to_numpy()
        case_counts = sum_by_class(in_group, y_true)
        pair_counts += case_counts * (case_counts.sum(axis=1, keepdims=True) - case_counts)
        for class_index in range(class_count):
            u_statistics[:, class_index] += _compute_u_replicates(
                scores[in_group, class_index],
                y_true[in_group] == class_index,
                patient_index[in_group],
                weight_matrix,
            )
    return {
        "hits": true_positives,
        "support": support,
        "precision": true_positives / np.maximum(predicted_counts, 1) + nan_if_absent,
        "recall": divide_or_nan(true_positives, support),
        "specificity": 1 - divide_or_nan(predicted_counts - true_positives, negative_counts),
        "f1": divide_or_nan(2 * true_positives, support + predicted_counts) + nan_if_absent,
        "auc": divide_or_nan(u_statistics, pair_counts),
    }


def compute_macro_replicates(class_replicates: dict[str, np.ndarray]) -> np.ndarray:
    """Reduce the result of `compute_class_replicates` to (replicate_count, len(METRICS)).

    Precision, recall, F1 and AUC are means over the classes that occur.
    """
    accuracy = divide_or_nan(
        class_replicates["hits"].sum(axis=1), class_replicates["support"].sum(axis=1)
    )
    macro_averages = [average_classes(class_replicates[name]) for name in METRICS[1:]]
    return np.stack([accuracy, *macro_averages], axis=1)


def average_classes(replicates: np.ndarray) -> np.ndarray:
    """Average (replicate_count, class_count) over the classes that occur in the sample, row 0.

    A rare class that a resample lacks keeps the sample's value. Dropping it would change the set
    of averaged classes, and could put the estimate outside its own CI.
    """
    imputed_replicates = np.where(np.isnan(replicates), replicates[0], replicates)
    class_counts = np.isfinite(imputed_replicates).sum(axis=1)
    return divide_or_nan(np.nansum(imputed_replicates, axis=1), class_counts)


def compute_auc_replicates(
    scores: np.ndarray,
    is_positive: np.ndarray,
    patient_index: np.ndarray,
    weight_matrix: np.ndarray,
) -> np.ndarray:
    """Return the AUC under each column of `weight_matrix`, whose rows `patient_index` refers to.

    Higher scores always mean positive. Ties count as a half, and NaN scores are ignored.
    """
    has_score = ~np.isnan(scores)
    scores, is_positive = scores[has_score], is_positive[has_score]
    patient_index = patient_index[has_score]
    case_counts = compute_sum_replicates(is_positive, patient_index, weight_matrix)
    control_counts = compute_sum_replicates(~is_positive, patient_index, weight_matrix)
    u_statistics = _compute_u_replicates(scores, is_positive, patient_index, weight_matrix)
    return divide_or_nan(u_statistics, case_counts * control_counts)


def _compute_u_replicates(
    scores: np.ndarray,
    is_positive: np.ndarray,
    patient_index: np.ndarray,
    weight_matrix: np.ndarray,
) -> np.ndarray:
    """Return the Mann–Whitney U under each column: concordant pairs plus half of the ties."""
    if not is_positive.any() or not weight_matrix.shape[1]:
        return np.zeros(weight_matrix.shape[1])
    order = np.argsort(scores[~is_positive])
    negative_scores = scores[~is_positive][order]
    negative_patient_index = patient_index[~is_positive][order]
    tie_starts = np.searchsorted(negative_scores, scores[is_positive], "left")
    tie_ends = np.searchsorted(negative_scores, scores[is_positive], "right")
    u_statistics, block_size = [], max(1, MAX_BLOCK_ELEMENTS // len(scores))
    for start in range(0, weight_matrix.shape[1], block_size):
        block = weight_matrix[:, start : start + block_size]
        cumulative_weights = np.zeros((len(negative_scores) + 1, block.shape[1]), np.float32)
        np.cumsum(block[negative_patient_index], axis=0, out=cumulative_weights[1:])
        doubled_pair_counts = block[patient_index[is_positive]] * (
            cumulative_weights[tie_starts] + cumulative_weights[tie_ends]
        )
        u_statistics.append(doubled_pair_counts.sum(axis=0, dtype=float) / 2)
    return np.concatenate(u_statistics)


def find_youden_threshold(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold that maximises sensitivity + specificity; on ties, the lowest.

    It lies midway between two scores, and a score above it is classified as positive.
    """
    unique_scores, score_index = np.unique(scores, return_inverse=True)
    case_counts, control_counts = (
        np.bincount(score_index[mask], minlength=len(unique_scores))
        for mask in (is_positive, ~is_positive)
    )
    # Youden's J times both group sizes is an integer, so ties are exact.
    scaled_j = np.cumsum(control_counts * case_counts.sum() - case_counts * control_counts.sum())
    thresholds = np.r_[-np.inf, (unique_scores[:-1] + unique_scores[1:]) / 2]
    return float(thresholds[np.argmax(np.r_[0, scaled_j[:-1]])])


def compute_average_precision_replicates(
    predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame
) -> np.ndarray:
    """Return one-versus-rest average precision, as (replicate_count, class_count).

    It is the mean, over a class's cases, of the uninterpolated precision at each case's score.
    It is averaged over seeds, and NaN where the class does not occur.
    """
    seed_replicates = []
    for _, seed_rows in predictions.groupby("seed"):
        scores = log_softmax(np.stack(seed_rows["logits"]), axis=1)
        y_true = seed_rows["truth"].to_numpy()
        patient_index = bootstrap_weights.index.get_indexer(seed_rows["patient"])
        blocks = split_replicate_blocks(bootstrap_weights.to_numpy(), len(seed_rows))
        class_replicates = []
        for class_index, class_scores in enumerate(scores.T):
            block_replicates = [
                _compute_average_precision(
                    class_scores, y_true == class_index, patient_index, block
                )
                for block in blocks
            ]
            class_replicates.append(np.concatenate(block_replicates))
        seed_replicates.append(np.stack(class_replicates, axis=1))
    return np.asarray(np.mean(seed_replicates, axis=0))


def _compute_average_precision(
    scores: np.ndarray,
    is_positive: np.ndarray,
    patient_index: np.ndarray,
    weight_matrix: np.ndarray,
) -> np.ndarray:
    def count_at_or_above(mask: np.ndarray) -> np.ndarray:
        """Count the rows in `mask` whose score is at least each case's."""
        order = np.argsort(-scores[mask])
        last_tie_index = np.searchsorted(-scores[mask][order], -scores[is_positive], "right") - 1
        cumulative_weights = weight_matrix[patient_index[mask][order]].cumsum(axis=0)
        return np.asarray(cumulative_weights[last_tie_index], float)

    case_weights = weight_matrix[patient_index[is_positive]]
    predicted_counts = count_at_or_above(np.ones_like(is_positive))
    precision = count_at_or_above(is_positive) / np.maximum(predicted_counts, 1)
    return divide_or_nan((case_weights * precision).sum(axis=0), case_weights.sum(axis=0))
