"""The tables of the beta mixed models, which are the published analysis."""

import pandas as pd

from fundusflow.report.formatting import format_intervals, format_number, format_p_value
from fundusflow.report.shared_tables import format_reasons_note
from fundusflow.report.tables import Table
from fundusflow.studies.acquisition_effect.design import AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import (
    RESPONSE_LABELS,
    build_model_table,
    format_factor_heading,
)
from fundusflow.studies.base import ResultTables

FIT_KEYS = ["task", "model", "response", "structure"]
CONFIDENCE_NOTE = "These models describe confidence, not accuracy, and do not decide the verdict."
SELECTION_NOTE = "* The structure with the lowest AIC; the patient-only one is always shown."
VARIANCE_HEADINGS = {"icc": "ICC", "r2_conditional": "Cond. R²", "r2_marginal": "Marg. R²"}


def build_mixed_model_tables(results: ResultTables, design: AnalysisDesign) -> list[Table]:
    """Build the table of random structures and, if any fit converged, those of its estimates."""
    tables = [_build_structure_table(results["glmm_structures"])]
    if "glmm_wald" in results:
        tables += [
            _build_wald_table(results["glmm_wald"], results["glmm_variance"], design),
            _build_odds_ratio_table(results["glmm_odds"]),
            _build_marginal_mean_table(results["glmm_means"], design),
            _build_sensitivity_table(results, design),
        ]
    return tables


def _format_column(values: pd.Series, digits: int) -> pd.Series:
    return values.map(lambda value: format_number(value, digits))


def _format_structures(rows: pd.DataFrame) -> pd.Series:
    """Name the random structure in each fit's first row, with an asterisk if it was selected."""
    names = rows["structure"] + rows["selected"].map({True: "*", False: ""})
    return names.mask(rows.duplicated(FIT_KEYS), "")


def _build_structure_table(fits: pd.DataFrame) -> Table:
    columns = {"Random intercepts": fits["structure"]}
    columns |= {name.upper(): _format_column(fits[name], 1) for name in ("aic", "bic")}
    columns |= {name.title(): fits[name] for name in ("converged", "singular", "selected")}
    if (fits["problem"] != "").any():
        columns["Problem"] = fits["problem"]
    note = (
        "Maximum likelihood. The converged fit with the lowest AIC is selected. In a singular fit, "
        "a random intercept has no variance."
    )
    title = "Random structures of the beta mixed models, as published"
    return build_model_table("glmm_structures", title, fits, columns, note, supplementary=True)


def _build_wald_table(
    wald_tests: pd.DataFrame, variances: pd.DataFrame, design: AnalysisDesign
) -> Table:
    term_tests = wald_tests.pivot(index=FIT_KEYS, columns="term", values=["chi2", "df", "p"])
    term_tests.columns = [f"{term}_{statistic}" for statistic, term in term_tests.columns]
    fits = variances.join(term_tests, on=FIT_KEYS).reset_index(drop=True)
    columns = {
        "Response": fits["response"].map({"p_max": "Top", "p_true": "True class"}),
        "Random intercepts": _format_structures(fits),
    }
    term_headings = {
        "level": format_factor_heading(design),
        "side": "Eye side",
        "orientation": "Orientation",
    }
    df_clauses = []
    for term, heading in term_headings.items():
        if f"{term}_chi2" in fits:
            columns[f"{heading} χ² (p)"] = [
                f"{format_number(statistic, 3)} ({format_p_value(p_value)})"
                for statistic, p_value in fits[[f"{term}_chi2", f"{term}_p"]].to_numpy(float)
            ]
            df_values = "/".join(f"{df:.0f}" for df in fits[f"{term}_df"].dropna().unique())
            df_clauses.append(f"{heading.lower()} {df_values}")
    for column, heading in VARIANCE_HEADINGS.items():
        columns[heading] = _format_column(fits[column], 3)
    note = (
        f"Type II Wald tests (df: {', '.join(df_clauses)}) of the {RESPONSE_LABELS['p_max']}, as "
        f"published, and of the {RESPONSE_LABELS['p_true']}. {SELECTION_NOTE} {CONFIDENCE_NOTE} A "
        f"beta model's ICC is inflated: see the sensitivity table.{format_reasons_note(fits)}"
    )
    title = "Beta mixed models, as published"
    return build_model_table("glmm_wald", title, fits[["task", "model"]], columns, note, data=fits)


def _build_odds_ratio_table(odds_ratios: pd.DataFrame) -> Table:
    columns = {
        "Random intercepts": _format_structures(odds_ratios),
        "Contrast": odds_ratios["first"] + " / " + odds_ratios["second"],
        "Odds ratio (Bonferroni CI)": format_intervals(odds_ratios, "odds_ratio", digits=3),
        "Z": _format_column(odds_ratios["z"], 3),
        "Adjusted p": odds_ratios["p_adjusted"].map(format_p_value),
        "SMD (as published)": _format_column(odds_ratios["smd_paper"], 3),
    }
    note = (
        f"{SELECTION_NOTE} {CONFIDENCE_NOTE} The SMD divides the log odds ratio by the beta "
        "precision φ, which is not a standard deviation: a small SMD is no evidence of a small "
        "effect."
    )
    title = "Pairwise odds ratios, as published"
    return build_model_table(
        "glmm_odds_ratios", title, odds_ratios, columns, note, supplementary=True
    )


def _build_marginal_mean_table(means: pd.DataFrame, design: AnalysisDesign) -> Table:
    columns = {
        "Random intercepts": _format_structures(means),
        format_factor_heading(design): means["level"],
        "Probability (95% CI)": format_intervals(means, "mean", digits=3),
    }
    title, note = "Estimated marginal means, as published", f"{SELECTION_NOTE} {CONFIDENCE_NOTE}"
    return build_model_table("glmm_means", title, means, columns, note, supplementary=True)


def _build_sensitivity_table(results: ResultTables, design: AnalysisDesign) -> Table:
    wald_tests, fits = results["glmm_wald"], results["glmm_sensitivity"]
    for table, value_columns in (
        (wald_tests[wald_tests["term"] == "level"], ["p"]),
        (results["glmm_variance"], ["icc", "precision"]),
        (results["glmm_structures"], ["saturated"]),
    ):
        fits = fits.merge(table[[*FIT_KEYS, *value_columns]], "left", FIT_KEYS)
    columns = {
        "Response": fits["response"].map(RESPONSE_LABELS).str.capitalize(),
        "Above 0.99, %": _format_column(100 * fits["saturated"], 1),
        "φ": fits["precision"].map(format_number),
        "p, squeezed": fits["p"].map(format_p_value),
        "p, clamped": fits["clamped_p"].map(format_p_value),
        "ICC, beta": _format_column(fits["icc"], 3),
        "ICC, logit": _format_column(fits["icc_logit"], 3),
    }
    note = (
        f"The selected structure. p tests {design.factor} with responses squeezed into (0, 1), "
        "as elsewhere, or clamped at 0.000001. The logit ICC is from a Gaussian mixed model of the "
        "response's logit. NA: that fit failed, or was singular."
    )
    title, block_keys = "Sensitivity of the beta mixed models", fits[["task", "model"]]
    return build_model_table(
        "glmm_sensitivity", title, block_keys, columns, note, supplementary=True, data=fits
    )
