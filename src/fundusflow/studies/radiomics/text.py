"""A radiomics study's findings, warnings and methods. Findings follow the by-patient analyses."""

import pandas as pd

from fundusflow.config.studies.radiomics import RadiomicsConfig
from fundusflow.report.formatting import format_interval, format_number, format_p_value
from fundusflow.report.tables import ReportText
from fundusflow.studies.base import ResultTables, StudyInputs
from fundusflow.studies.radiomics.design import RadiomicsDesign

ALPHA = 0.05
ANALYSIS_TITLES = {
    "two_groups": "The comparison of two groups",
    "lasso": "The LASSO",
    "trends": "The analysis of linear trends",
    "follow_up": "The follow-up analysis",
}


def build_text(inputs: StudyInputs, config: RadiomicsConfig) -> ReportText:
    """Describe each analysis that ran, and give the reason for each that was skipped."""
    design, results = inputs.read_design(RadiomicsDesign), inputs.tables
    text = _describe_feature_tests(design, results, config)
    if "lasso_summary" in results:
        text += _describe_lasso(design, results, config)
    text += _describe_multinomial(results["multinomial"].iloc[0], config)
    if "follow_up" in results:
        text += _describe_follow_up(results)
    for analysis, reason in design.skip_reasons.items():
        sentences = text.findings if analysis == "follow_up" else text.warnings
        sentences.append(f"{ANALYSIS_TITLES[analysis]} is skipped, since {reason}.")
    return text + ReportText(warnings=design.warnings)


def count_significant(tests: pd.DataFrame, p_column: str = "p_bonferroni") -> int:
    """Count the rows of `tests` whose `p_column` is below ALPHA."""
    return int((tests[p_column] < ALPHA).sum())


def format_p_statement(p_value: float) -> str:
    """Format `p_value` as "p = 0.012" or "p < 0.001"."""
    text = format_p_value(p_value)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def format_lasso_estimate(lasso_summary: pd.DataFrame, measure: str) -> str:
    """Format the by-patient estimate of `measure` with its CI."""
    row = lasso_summary.set_index(["analysis", "measure"]).loc["companion", measure]
    return format_interval(row["estimate"], row["low"], row["high"], digits=2)


def _format_significant_count(tests: pd.DataFrame) -> str:
    published_count = count_significant(tests, "p_published_bonferroni")
    return f"{count_significant(tests)} of {len(tests)} features ({published_count} as published)"


def _describe_feature_tests(
    design: RadiomicsDesign, results: ResultTables, config: RadiomicsConfig
) -> ReportText:
    text, totals = ReportText(), results["sample"].iloc[-1]
    comparisons = {"two_groups": " and ".join(design.groups), "stages": "the stages"}
    for name, comparison in comparisons.items():
        if name in results:
            count = _format_significant_count(results[name])
            text.findings.append(
                f"After Bonferroni correction, {count} differ between {comparison}."
            )
    if "trends" in results:
        count = _format_significant_count(results["trends_by_feature"])
        sentence = f"{count} follow a linear trend over all stages"
        if "trends_without_pdr" in results:
            count = _format_significant_count(results["trends_without_pdr_by_feature"])
            sentence += f", and {count} without PDR"
        text.findings.append(f"{sentence}.")
    if untested_count := int((results["stages"]["reason"] != "").sum()):
        text.warnings.append(
            "Features that are constant, or missing for a whole stage, have NA tests "
            f"({untested_count})."
        )
    source = (
        f"from {totals['eyes']:,} eyes of {totals['patients']:,} patients, each eye at its "
        "first visit"
        if design.has_patient_ids
        else "without patient IDs, so each image counted as a patient"
    )
    text.methods.append(
        f"We analysed {len(design.families)} features of {totals['images']:,} images {source}. "
        "Features were compared by rank-sum and Kruskal–Wallis tests and, for ordered stages, "
        "regressed on the numeric stage, with Bonferroni correction. Since images of one patient "
        "are not independent, conclusions are based on score tests and percentile 95% confidence "
        f"intervals (CIs) from {config.resamples:,} patient-level bootstrap resamples."
    )
    return text


def _describe_lasso(
    design: RadiomicsDesign, results: ResultTables, config: RadiomicsConfig
) -> ReportText:
    summary, fits = results["lasso_summary"], results["lasso_fits"]
    auc, sensitivity, specificity = (
        format_lasso_estimate(summary, measure) for measure in ("auc", "sensitivity", "specificity")
    )
    is_above_chance = summary.set_index(["analysis", "measure"])["low"]["companion", "auc"] > 0.5
    verdict = "distinguishes" if is_above_chance else "is not shown to distinguish"
    finding = (
        f"The LASSO {verdict} {' from '.join(reversed(design.groups))}: AUC {auc}, sensitivity "
        f"{sensitivity} and specificity {specificity}."
    )
    problem_masks = {
        "selected no feature, and gave every image the same score": fits["features"] == 0,
        "chose the smallest λ; try a lower `lambda_min_ratio`": fits["smallest_lambda"],
        "were tuned on deviance: an inner fold's AUC needs 10 images": ~fits["tuned_on_auc"],
    }
    warnings = [
        f"Of {len(fits)} LASSO fits, {mask.sum()} {problem}."
        for problem, mask in problem_masks.items()
        if mask.any()
    ]
    method = (
        f"LASSO logistic regression (glmnet) was assessed by {config.repeats} repeats of nested "
        f"cross-validation, with {config.folds} outer and {config.inner_folds} inner folds that "
        "were stratified and split at the patient level. The penalty was the largest within one "
        "standard error of the best inner AUC, and Youden's threshold was chosen on the inner "
        "out-of-fold predictions. Each fold's training log-odds were subtracted before "
        "predictions were pooled."
    )
    return ReportText([finding], warnings, [method])


def _describe_multinomial(full_model: pd.Series, config: RadiomicsConfig) -> ReportText:
    verdict = "better than" if full_model["p"] < ALPHA else "not significantly better than"
    accuracy = format_interval(full_model["accuracy"], full_model["low"], full_model["high"], 2)
    finding = (
        f"All features together predict the stage {verdict} chance: accuracy {accuracy}, against "
        f"{format_number(full_model['shuffled'])} with shuffled labels "
        f"({format_p_statement(full_model['p'])}) and "
        f"{format_number(full_model['commonest_stage'])} for the majority-class baseline."
    )
    method = (
        "The stage was predicted by multinomial logistic regression on standardised features (L2 "
        f"penalty, C = 1) in {config.folds} patient-grouped folds, and compared with "
        f"{config.permutations:,} permutations of the labels between patients."
    )
    return ReportText([finding], methods=[method])


def _describe_follow_up(results: ResultTables) -> ReportText:
    tests = results["follow_up"]
    finding = (
        f"In {tests['eyes'].max()} followed eyes, {_format_significant_count(tests)} change "
        "between visits."
    )
    if "predicted_stage" in results:
        change = results["predicted_stage"].set_index("measure").loc["change"]
        estimate = format_interval(change["mean"], change["low"], change["high"], 2)
        finding += f" The predicted stage changes by {estimate}."
    method = (
        "Each followed eye's first and last visits were compared by signed-rank tests, after "
        "averaging the changes of a patient's eyes."
    )
    return ReportText([finding], methods=[method])
