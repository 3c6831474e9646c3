"""The association of each feature with a group, a stage or the level of a factor.

`features` has one row per image and one column per feature, and may have missing values. In the
resulting tables, a `*_published` column treats images as independent, as the published analyses do.
Its counterpart without the suffix accounts for clustering by patient.
"""

import numpy as np
import pandas as pd
from scipy import stats

from fundusflow.stats.bootstrap import (
    bootstrap_mean,
    bootstrap_sums,
    compute_percentile_interval,
    sample_bootstrap_weights,
    split_replicate_blocks,
)
from fundusflow.stats.metrics import compute_auc_replicates


def has_variation(values: np.ndarray) -> np.ndarray:
    """Return whether each column of `values` holds at least two distinct non-NaN numbers."""
    maximum = np.fmax.reduce(values, axis=0, initial=-np.inf)
    return np.asarray(maximum > np.fmin.reduce(values, axis=0, initial=np.inf))


def add_bonferroni_columns(tests: pd.DataFrame) -> pd.DataFrame:
    """Adjust `p_published` and `p` for the row count of `tests`, including inestimable rows."""
    return tests.assign(
        p_published_bonferroni=(tests["p_published"] * len(tests)).clip(upper=1),
        p_bonferroni=(tests["p"] * len(tests)).clip(upper=1),
    )


def compute_clustered_p_values(
    values: np.ndarray,
    design_matrix: np.ndarray,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> np.ndarray:
    """Test each column of `values` for association with the columns of `design_matrix`.

    The score is U = Σ (x − x̄)(d − d̄). Its covariance V comes from resampling patients, and
    U′V⁻¹U is referred to Hotelling's T². Missing values are ignored; a constant column gives NaN.
    """
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    centred_values = np.where(is_observed, values - np.nansum(values, axis=0) / counts, 0)
    centred_design = design_matrix[:, None] - is_observed.T @ design_matrix / counts[:, None]
    scores = centred_values[:, :, None] * centred_design
    replicates = bootstrap_sums(scores, patient_ids, resample_count, seed)
    replicates -= replicates.mean(axis=0)
    covariance = np.einsum("rfi,rfj->fij", replicates, replicates) / (resample_count - 1)
    total_score = scores.sum(axis=0)
    statistic = np.einsum("fi,fij,fj->f", total_score, np.linalg.pinv(covariance), total_score)
    term_count, patient_count = design_matrix.shape[1], patient_ids.nunique()
    residual_df = patient_count - term_count
    f_statistic = statistic * residual_df / (term_count * patient_count)
    p_values = stats.f.sf(f_statistic, term_count, residual_df)
    return np.where(has_variation(values) & covariance.any(axis=(1, 2)), p_values, np.nan)


def compute_rank_sum_test(
    first_sample: np.ndarray, second_sample: np.ndarray
) -> tuple[float, float]:
    """Return the AUC of `second_sample` over `first_sample`, and the two-sided p-value.

    The p-value has R's continuity correction.
    """
    result = stats.mannwhitneyu(second_sample, first_sample, method="asymptotic")
    return result.statistic / (len(first_sample) * len(second_sample)), result.pvalue


def compare_groups(
    features: pd.DataFrame,
    groups: pd.Series,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return one rank test per feature. `groups` is categorical, and every category has images.

    `p_published` is the rank-sum test for two groups, and Kruskal–Wallis for more. `p` tests the
    same ranks at the patient level. Two groups also get an `auc` with its CI.
    """
    group_indicators = pd.get_dummies(groups).to_numpy()
    bootstrap_weights = sample_bootstrap_weights(patient_ids, resample_count, seed)
    patient_index = bootstrap_weights.index.get_indexer(patient_ids)
    resample_weights = bootstrap_weights.to_numpy()[:, 1:]
    rows = []
    for name, column in features.items():
        values = column.to_numpy()
        samples = [values[in_group & ~np.isnan(values)] for in_group in group_indicators.T]
        row: dict[str, object] = {"feature": name, "images": column.count(), "reason": ""}
        row["p_published"] = np.nan
        if not all(map(len, samples)):
            row["reason"] = "a group has no values"
        elif not has_variation(values):
            row["reason"] = "constant"
        elif len(samples) == 2:
            row["auc"], row["p_published"] = compute_rank_sum_test(*samples)
            replicates = compute_auc_replicates(
                values, group_indicators[:, 1], patient_index, resample_weights
            )
            row["low"], row["high"] = compute_percentile_interval(replicates)
        else:
            row["h"], row["p_published"] = stats.kruskal(*samples)
        rows.append(row)
    effect_columns = ["auc", "low", "high"] if group_indicators.shape[1] == 2 else ["h"]
    tests = pd.DataFrame(rows).reindex(
        columns=["feature", "images", *effect_columns, "p_published", "reason"]
    )
    p_values = compute_clustered_p_values(
        features.rank().to_numpy(), group_indicators[:, 1:] * 1.0, patient_ids, resample_count, seed
    )
    return add_bonferroni_columns(tests.assign(p=np.where(tests["reason"] == "", p_values, np.nan)))


def fit_linear_trends(
    features: pd.DataFrame,
    stages: pd.Series,
    patient_ids: pd.Series,
    feature_families: pd.Series,
    resample_count: int,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Regress each feature on numeric stage, and return the tables `features` and `families`.

    Slopes are in the feature's SDs per stage. A family's mean R² has one CI over its features, as
    published, and one over patients.
    """
    is_variable = has_variation(features.to_numpy())
    z_scores = ((features - features.mean()) / features.std().where(is_variable)).to_numpy()
    is_observed = ~np.isnan(z_scores)
    x, y = stages.to_numpy(float)[:, None], np.nan_to_num(z_scores)
    moments = np.stack([is_observed, is_observed * x, is_observed * x**2, y, y**2, x * y], axis=1)
    slopes, r2 = _solve_simple_regression(moments.sum(axis=0))
    moment_replicates = bootstrap_sums(moments, patient_ids, resample_count, seed)
    slope_replicates, r2_replicates = _solve_simple_regression(moment_replicates.swapaxes(0, 1))
    low, high = compute_percentile_interval(slope_replicates)
    residual_df = is_observed.sum(axis=0) - 2
    with np.errstate(divide="ignore", invalid="ignore"):
        published_p_values = stats.f.sf(residual_df * r2 / (1 - r2), 1, residual_df)
    p_values = compute_clustered_p_values(z_scores, x, patient_ids, resample_count, seed)
    tests = pd.DataFrame({"feature": features.columns, "slope": slopes, "low": low, "high": high})
    tests = tests.assign(r2=r2, p_published=published_p_values)
    tests["p"] = np.where(np.isnan(r2), np.nan, p_values)
    tests["reason"] = np.select(
        [~is_variable, np.isnan(r2)], ["constant", "only one stage has values"], ""
    )
    tests = add_bonferroni_columns(tests)
    rows = []
    for family, members in tests.groupby(tests["feature"].map(feature_families), sort=False):
        feature_replicates = bootstrap_mean(members["r2"].dropna(), resample_count, seed)
        patient_replicates = pd.DataFrame(r2_replicates[:, members.index]).mean(axis=1).to_numpy()
        row = {"family": family, "features": len(members), "mean_r2": members["r2"].mean()}
        row["low_published"], row["high_published"] = compute_percentile_interval(
            feature_replicates
        )
        row["significant_published"] = (members["p_published"] < 0.05).sum()
        row["low"], row["high"] = compute_percentile_interval(patient_replicates)
        rows.append(row | {"significant": (members["p_bonferroni"] < 0.05).sum()})
    return {"features": tests, "families": pd.DataFrame(rows)}


def _solve_simple_regression(moment_sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and R² from the sums of 1, x, x², y, y² and xy along the first axis."""
    count, sum_x, sum_xx, sum_y, sum_yy, sum_xy = moment_sums
    scatter_xx, scatter_yy = count * sum_xx - sum_x**2, count * sum_yy - sum_y**2
    scatter_xy = count * sum_xy - sum_x * sum_y
    scatter_xx = np.where((scatter_xx > 0) & (scatter_yy > 1e-12 * count**2), scatter_xx, np.nan)
    return scatter_xy / scatter_xx, np.minimum(scatter_xy**2 / (scatter_xx * scatter_yy), 1)


def summarise_features_by_level(
    features: pd.DataFrame,
    levels: pd.Series,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return each feature's mean at each level, and its shift from the first level's mean.

    The shift is in SDs of the first level, with a patient-bootstrap CI. It is NaN for a feature
    that is constant there.
    """
    tables = []
    for level_index, level in enumerate(levels.cat.remove_unused_categories().cat.categories):
        values = features[levels == level].reindex(features.index)
        sums = bootstrap_sums(
            np.stack([values.fillna(0), values.notna()], axis=1), patient_ids, resample_count, seed
        )
        replicates = sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], np.nan)
        mean, sd = values.mean().to_numpy(), values.std().to_numpy()
        if level_index == 0:
            reference_mean, reference_replicates = mean, replicates
            reference_sd = np.where(sd > 0, sd, np.nan)
        low, high = compute_percentile_interval((replicates - reference_replicates) / reference_sd)
        table = pd.DataFrame({"feature": features.columns, "level": level, "mean": mean, "sd": sd})
        shift = (mean - reference_mean) / reference_sd
        tables.append(table.assign(shift=shift, low=low, high=high))
    return pd.concat(tables, ignore_index=True)


def compute_box_statistics(
    features: pd.DataFrame,
    groups: pd.Series,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return the box plot of each z-scored feature in each group, with a CI of the median.

    Whiskers reach the furthest value within 1.5 interquartile ranges; `outliers` lie beyond.
    """
    z_scores = (features - features.mean()) / features.std()
    rows = []
    for group, group_scores in z_scores.groupby(groups, observed=True):
        bootstrap_weights = sample_bootstrap_weights(
            patient_ids[group_scores.index], resample_count, seed
        )
        resample_weights = bootstrap_weights.to_numpy()[:, 1:]
        for name, column in group_scores.items():
            column = column.dropna().sort_values()
            values = column.to_numpy()
            q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75])
            is_inlier = abs(values - (q1 + q3) / 2) <= 2 * (q3 - q1)
            low = high = np.nan
            if len(bootstrap_weights) > 1:
                patient_index = bootstrap_weights.index.get_indexer(patient_ids[column.index])
                replicates = _compute_median_replicates(values, patient_index, resample_weights)
                low, high = compute_percentile_interval(replicates)
            rows.append(
                {
                    "feature": name,
                    "group": group,
                    "count": len(values),
                    "median": median,
                    "low": low,
                    "high": high,
                    "q1": q1,
                    "q3": q3,
                    "whisker_low": values[is_inlier].min(initial=q1),
                    "whisker_high": values[is_inlier].max(initial=q3),
                    "outliers": values[~is_inlier].tolist(),
                }
            )
    return pd.DataFrame(rows)


def _compute_median_replicates(
    sorted_values: np.ndarray, patient_index: np.ndarray, weight_matrix: np.ndarray
) -> np.ndarray:
    """Return the weighted median of `sorted_values` under each column of `weight_matrix`."""
    medians = []
    for block in split_replicate_blocks(weight_matrix, len(patient_index)):
        cumulative_weights = block[patient_index].cumsum(axis=0)
        half_weight = cumulative_weights[-1] / 2
        lower_median = sorted_values[(cumulative_weights >= half_weight).argmax(axis=0)]
        upper_median = sorted_values[(cumulative_weights > half_weight).argmax(axis=0)]
        medians.append(np.where(half_weight > 0, (lower_median + upper_median) / 2, np.nan))
    return np.concatenate(medians)
