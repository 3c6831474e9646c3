"""The study's findings, warnings and methods, as sentences."""

from collections.abc import Iterator

import pandas as pd

from fundusflow.config.studies.staging import StagingConfig
from fundusflow.report.formatting import describe_training, format_interval, format_list
from fundusflow.report.tables import ReportText
from fundusflow.studies.base import ResultTables, StudyInputs
from fundusflow.studies.staging.sample import StagingDesign

MIN_PATIENTS_PER_CLASS = 10
ALPHA = 0.05


def build_text(inputs: StudyInputs, config: StagingConfig) -> ReportText:
    """Describe the results of each label, their limits and the methods."""
    results, design = inputs.tables, inputs.read_design(StagingDesign)
    findings = [
        sentence
        for label_name in results["metrics"]["label"].unique()
        for sentence in _describe_label(results, design, label_name, config.published)
    ]
    if "external_metrics" in results:
        agreement = _describe_agreement(results["external_metrics"])
        findings.append(f"On the external cohort, the final model reached {agreement}.")
    methods = [
        f"{describe_training(config.backbones, config.training)} {_describe_design(design)}",
        _describe_analysis(has_external_cohort=inputs.find_path("external") is not None),
    ]
    return ReportText(findings, list(_list_warnings(results, design)), methods)


def _describe_label(
    results: ResultTables, design: StagingDesign, label_name: str, published: dict[str, float]
) -> Iterator[str]:
    def select_rows(table_name: str) -> pd.DataFrame:
        return results[table_name][results[table_name]["label"] == label_name]

    metrics = select_rows("metrics")
    model = metrics["model"].iloc[0]
    agreement = _describe_agreement(metrics[metrics["model"] == model])
    sentence = f"On '{label_name}', {model} reached {agreement}."
    if label_name in published:
        sentence += f" The published accuracy is {published[label_name]:.0%}."
    yield sentence
    yield _describe_comparisons(select_rows("comparisons"))
    if "operating_points" in results and len(operating_points := select_rows("operating_points")):
        yield _describe_referral(operating_points, design, label_name)


def _format_estimate(row: pd.Series, digits: int, *, is_percentage: bool = False) -> str:
    scale = 100 if is_percentage else 1
    text = format_interval(scale * row["estimate"], scale * row["low"], scale * row["high"], digits)
    return text.replace(" (", "% (") if is_percentage else text


def _describe_agreement(metrics: pd.DataFrame) -> str:
    def get_row(level: str, metric: str) -> pd.Series:
        return metrics[(metrics["level"] == level) & (metrics["metric"] == metric)].iloc[0]

    kappa_metric = "quadratic_kappa" if "quadratic_kappa" in set(metrics["metric"]) else "kappa"
    kappas = [
        f"{_format_estimate(get_row(level, kappa_metric), 2)} by {level}"
        for level in metrics["level"].unique()
    ]
    accuracy = _format_estimate(get_row("image", "accuracy"), 1, is_percentage=True)
    kappa_name = kappa_metric.replace("_", " ")
    return f"an accuracy of {accuracy} and a {kappa_name} of {format_list(kappas)}"


def _describe_comparisons(comparisons: pd.DataFrame) -> str:
    is_significant, is_higher = comparisons["p_holm"] < ALPHA, comparisons["estimate"] > 0
    verdict_masks = {
        "more accurate than": is_significant & is_higher,
        "less accurate than": is_significant & ~is_higher,
        "not shown to differ in accuracy from": ~is_significant,
    }
    clauses = [
        f"{verdict} {format_list(f'“{name}”' for name in comparisons['against'][mask])}"
        for verdict, mask in verdict_masks.items()
        if mask.any()
    ]
    return f"It was {'; '.join(clauses)} (patient-level tests with Holm's correction)."


def _describe_referral(
    operating_points: pd.DataFrame, design: StagingDesign, label_name: str
) -> str:
    rates = operating_points.drop_duplicates("metric").set_index("metric")
    sensitivity, specificity = (
        _format_estimate(rates.loc[metric], 0, is_percentage=True)
        for metric in ("sensitivity", "specificity")
    )
    class_name = design.known_labels[label_name].classes[rates["lowest_positive"].iloc[0]]
    return (
        "With thresholds set on validation patients for a sensitivity of "
        f"{design.grading.sensitivity:.0%} to “{class_name}” or worse, test images gave a "
        f"sensitivity of {sensitivity} and a specificity of {specificity}."
    )


def _list_warnings(results: ResultTables, design: StagingDesign) -> Iterator[str]:
    for label_name, counts in results["distribution"].groupby("label", sort=False):
        is_rare = counts["patients"].between(1, MIN_PATIENTS_PER_CLASS - 1)
        if rare_classes := list(counts["grade"][is_rare]):
            yield (
                f"Fewer than {MIN_PATIENTS_PER_CLASS} patients have {format_list(rare_classes)} in "
                f"'{label_name}', so balanced accuracy and AUC, which weight classes equally, are "
                "imprecise."
            )
    if "operating_points" not in results:
        yield (
            "There is no operating point: it needs ordered classes, and validation patients with "
            "the disease."
        )
    if not design.has_patient_ids:
        yield "Without patient IDs, fellow eyes may cross a split, which inflates the metrics."


def _describe_design(design: StagingDesign) -> str:
    grading, fold_count = design.grading, design.fold_count
    holdout_size = f"of {design.test_fraction:.0%} of the images"
    if design.holdouts > 1:
        split_method = f"{fold_count} independent holdouts {holdout_size}"
    elif fold_count > 1:
        split_method = f"{fold_count}-fold cross-validation"
    else:
        split_method = f"a holdout {holdout_size}"
    text = f"Data were split at the patient level, by {split_method}."
    if grading.calibrate and design.has_validation:
        text += " Probabilities were calibrated by a temperature fitted on validation patients."
    if grading.decision != "likeliest":
        text += " For ordered grades, the predicted one was that nearest the expected grade."
    if grading.decision == "stretched" and design.has_validation:
        text += (
            " Expected grades were first stretched about the mean, to the spread of the true "
            "grades of validation patients."
        )
    return text


def _describe_analysis(*, has_external_cohort: bool) -> str:
    text = (
        "Photographic fields that share a grade were pooled by the mean of their logits, and "
        "otherwise by the worst grade. The 95% confidence intervals come from a patient-level "
        "bootstrap. Models were compared on the same images by a sign-flip test of each patient's "
        "difference in correct answers, with Holm's correction. Baselines were estimated from each "
        "fold's training patients."
    )
    if has_external_cohort:
        text += " The models also graded the external cohort, with nothing refitted."
    return text
