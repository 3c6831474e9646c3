"""A radiomics study's tables: its sample, its classifiers, and a paper's values beside them."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fundusflow.config.studies.radiomics import RadiomicsConfig
from fundusflow.report.formatting import (
    format_interval,
    format_intervals,
    format_number,
    format_p_value,
)
from fundusflow.report.shared_tables import (
    build_flow_table,
    build_subgroup_tables,
    format_published_note,
    join_published_values,
)
from fundusflow.report.tables import Table
from fundusflow.studies.base import ResultTables, StudyInputs
from fundusflow.studies.radiomics.design import RadiomicsDesign
from fundusflow.studies.radiomics.feature_tables import (
    PUBLISHED_LIMITS,
    build_follow_up_tables,
    build_rank_test_tables,
    build_trend_tables,
)
from fundusflow.studies.radiomics.text import ANALYSIS_TITLES, count_significant

PUBLISHED_HEADINGS = {
    "two_groups": "Features that differ between the two groups, after Bonferroni correction",
    "stages": "Features that differ between the stages, after Bonferroni correction",
    "follow_up": "Features that change between visits, after Bonferroni correction",
    "lasso": "LASSO",
    "trends_without_pdr": "Mean R² without PDR",
    "trends": "Mean R² over all stages",
    "multinomial": "Accuracy of the multinomial regression",
}
FEATURE_COUNT_TABLES = ("two_groups", "stages", "follow_up")
KEY_COLUMNS = ["table", "row"]
BY_PATIENT_COLUMNS = ["estimate", "low", "high"]
AS_PUBLISHED_COLUMNS = [f"{column}_published" for column in BY_PATIENT_COLUMNS]


def build_tables(inputs: StudyInputs, config: RadiomicsConfig) -> list[Table]:
    """Return the study's tables in reading order. A skipped analysis has a table of its reason."""
    design, results = inputs.read_design(RadiomicsDesign), inputs.tables
    tables = [
        build_flow_table(results["flow"], has_patient_ids=design.has_patient_ids),
        _build_sample_table(design, results["sample"]),
    ]
    if config.published:
        tables.append(_build_published_table(results, config))
    tables += build_rank_test_tables(design, results)
    if "lasso_summary" in results:
        tables += [
            _build_lasso_table(design, results["lasso_summary"], results["lasso_fits"]),
            _build_selection_table(results["lasso_selection"]),
            _build_repeat_table(results["lasso_repeats"]),
        ]
    tables += [*build_trend_tables(results), _build_multinomial_table(results["multinomial"])]
    if "follow_up" in results:
        flow_table = build_flow_table(results["follow_up_flow"])
        tables.append(replace(flow_table, name="follow_up_flow", title="Eyes followed"))
        tables += build_follow_up_tables(results)
    if "subgroups" in results:
        tables += build_subgroup_tables(results["subgroups"])
    for analysis, reason in design.skip_reasons.items():
        data = pd.DataFrame({"reason": [reason]})
        display = data.rename(columns={"reason": "Reason skipped"})
        tables.append(Table(analysis, ANALYSIS_TITLES[analysis], data, display, supplementary=True))
    return tables


def _build_sample_table(design: RadiomicsDesign, counts: pd.DataFrame) -> Table:
    headings = {"name": "Images of", "patients": "Patients", "eyes": "Eyes", "images": "Images"}
    if counts["followed"].any():
        headings["followed"] = "Eyes followed"
    note = "Each eye at its first visit. A patient whose eyes differ counts under both stages."
    if not design.has_patient_ids:
        del headings["patients"], headings["eyes"]
        note = "There are no patient IDs, so analyses by patient treat each image as a patient."
    blocks = counts["kind"].map({"stage": "Stages", "group": "Groups compared", "all": "Total"})
    display = counts[list(headings)].rename(columns=headings).assign(kind=blocks)
    return Table("sample", "Sample", counts, display, note, block_column="kind")


def _build_lasso_table(design: RadiomicsDesign, summary: pd.DataFrame, fits: pd.DataFrame) -> Table:
    analysis_labels = {
        "companion": "Threshold chosen inside the folds",
        "published": "As published",
        "averaged": "Mean prediction, conditional on the fits",
        "per_fold": "Mean within folds",
    }
    headings = {"auc": "AUC", "sensitivity": "Sensitivity", "specificity": "Specificity"}
    display = (
        summary.assign(cell=format_intervals(summary, "estimate", digits=3))
        .pivot(index="analysis", columns="measure", values="cell")
        .loc[list(analysis_labels)]
        .fillna("")
        .rename(index=analysis_labels, columns=headings)
        .rename_axis("Analysis")
        .reset_index()
    )
    note = (
        "Conclusions are based on the first row, with 95% CIs over patients and repeats. As "
        "published, Youden's threshold is chosen on the same predictions that it scores, and the "
        "interval is the spread of the repeats, which is not a confidence interval. Of "
        f"{len(fits)} fits, {(fits['features'] == 0).sum()} selected no feature and "
        f"{fits['smallest_lambda'].sum()} chose the smallest λ."
    )
    return Table("lasso", f"LASSO: {design.comparison_title}", summary, display, note)


def _build_selection_table(selection: pd.DataFrame) -> Table:
    rows = selection[selection["selected"] > 0]
    positive_percentages = 100 * rows["positive"] / rows["selected"]
    display = {
        "Feature": rows["feature"],
        "Selected, % of fits": (100 * rows["selected"]).map(format_number, digits=1),
        "Positive, % of those": positive_percentages.map(format_number, digits=1),
        "Median log-odds per SD": rows["coefficient"].map(format_number),
    }
    note = (
        "Features that are never selected are only in the CSV file. Highly correlated features "
        "substitute for each other."
    )
    title = "How often the LASSO selects each feature"
    return Table(
        "lasso_selection", title, selection, pd.DataFrame(display), note, supplementary=True
    )


def _build_repeat_table(repeats: pd.DataFrame) -> Table:
    display = repeats.set_index("repeat").map(format_number, digits=3).reset_index()
    display.columns = [
        column.replace("_", " ").capitalize().replace("Auc", "AUC") for column in display
    ]
    return Table("lasso_repeats", "Each repeat of the LASSO", repeats, display, supplementary=True)


def _build_multinomial_table(summary: pd.DataFrame) -> Table:
    display = pd.DataFrame(
        {
            "Features": summary["features"],
            "Accuracy, as published": format_intervals(
                summary, "accuracy_published", *PUBLISHED_LIMITS, digits=3
            ),
            "Accuracy, by patient": format_intervals(summary, "accuracy", digits=3),
            "Balanced accuracy": summary["balanced_accuracy"].map(format_number, digits=3),
            "Shuffled labels": format_intervals(
                summary, "shuffled", "shuffled_low", "shuffled_high", digits=3
            ),
            "p": summary["p"].map(format_p_value),
            "Bonferroni": summary["p_bonferroni"].map(format_p_value),
        }
    )
    display.iloc[summary["accuracy"].isna().to_numpy(), 2:] = ""
    note = (
        "As published, the 95% CI resamples the folds' scores, and the control is one shuffle. "
        "The other resamples patients, and p is from a permutation test of the labels between "
        "patients, whose null mean and central 95% are given. The majority-class baseline has an "
        f"accuracy of {format_number(summary['commonest_stage'][0], 3)}."
    )
    return Table("multinomial", "Multinomial regression of the stage", summary, display, note)


def _build_published_table(results: ResultTables, config: RadiomicsConfig) -> Table:
    """Return the values in `config.published` beside this run's, by both analyses."""
    estimates = pd.concat(_iterate_headline_estimates(results))
    estimates = estimates.reindex(
        columns=[*KEY_COLUMNS, *AS_PUBLISHED_COLUMNS, *BY_PATIENT_COLUMNS]
    )
    published_values = {str(name): values for name, values in config.published.items()}
    rows = join_published_values(published_values, estimates, KEY_COLUMNS)
    row_digits = [0 if table in FEATURE_COUNT_TABLES else 3 for table in rows["table"]]

    def format_estimates(columns: list[str]) -> list[str]:
        values = rows.reindex(columns=columns).to_numpy(float)
        return [
            format_interval(estimate, low, high, digits)
            for (estimate, low, high), digits in zip(values, row_digits, strict=True)
        ]

    display = {
        "block": rows["table"].map(PUBLISHED_HEADINGS),
        "Result": rows["row"],
        "Published": [
            f"{value:.{digits}f}"
            for value, digits in zip(rows["published"], row_digits, strict=True)
        ],
        "This run, as published": format_estimates(AS_PUBLISHED_COLUMNS),
        "This run, by patient": format_estimates(BY_PATIENT_COLUMNS),
    }
    note = f"Each analysis' own table explains its CIs. {format_published_note(rows)}"
    title = "The published values and this run's"
    return Table("published", title, rows, pd.DataFrame(display), note, block_column="block")


def _iterate_headline_estimates(results: ResultTables) -> Iterator[pd.DataFrame]:
    """Yield the estimates that `published` may name, keyed by KEY_COLUMNS."""
    for name in FEATURE_COUNT_TABLES:
        if name in results:
            yield pd.DataFrame(
                {
                    "table": name,
                    "row": family,
                    "estimate": count_significant(tests),
                    "estimate_published": count_significant(tests, "p_published_bonferroni"),
                }
                for family, tests in [("All", results[name]), *results[name].groupby("family")]
            )
    if "lasso_summary" in results:
        summary = results["lasso_summary"].set_index(["analysis", "measure"])
        rows = summary.loc["companion"].join(summary.loc["published"].add_suffix("_published"))
        yield rows.assign(table="lasso", row=rows.index)
    for name in ("trends_without_pdr", "trends"):
        if name in results:
            rows, mean_r2 = results[name], results[name]["mean_r2"]
            yield rows.assign(
                table=name, row=rows["family"], estimate=mean_r2, estimate_published=mean_r2
            )
    column_names = {
        "features": "row",
        "accuracy": "estimate",
        "accuracy_published": "estimate_published",
    }
    yield results["multinomial"].rename(columns=column_names).assign(table="multinomial")
