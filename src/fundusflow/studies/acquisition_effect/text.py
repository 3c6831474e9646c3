"""The study's findings, warnings and methods, built from its recorded results."""

from collections.abc import Iterator

import pandas as pd

from fundusflow.config.studies.acquisition_effect import EffectConfig
from fundusflow.core.tables import ALL_LEVELS
from fundusflow.phases.tables import build_phase_text
from fundusflow.report.formatting import (
    describe_training,
    format_list,
    format_number,
    format_p_value,
)
from fundusflow.report.tables import ReportText
from fundusflow.stats.accuracy import ALPHA, MIN_PATIENTS_PER_GRADE, MIN_PATIENTS_PER_LEVEL
from fundusflow.studies.acquisition_effect.design import EACH_LEVEL, AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import format_confidence_level, load_results
from fundusflow.studies.acquisition_effect.saliency_report import build_saliency_text
from fundusflow.studies.base import ResultTables, StudyInputs

MODEL_KEYS = ["task", "model"]
COVARIATE_LABELS = {"side": "eye side", "orientation": "orientation"}
MIN_BETA_PRECISION = 2
SIGNIFICANT_VERDICTS = ["different", "both"]
OVERALL_ACCURACY_QUERY = f"level == '{ALL_LEVELS}' and metric == 'accuracy'"
MIXED_MODEL_METHODS = (
    "The top probability and the probability of the true class, averaged over seeds and squeezed "
    "into (0, 1), were modelled by beta regression in glmmTMB. The factor was a fixed effect, as "
    "were eye side and orientation where they could be estimated. Nested random intercepts were "
    "compared by AIC. Tests are type II Wald tests (car), and marginal means were compared with "
    "Bonferroni's correction (emmeans)."
)


def build_text(inputs: StudyInputs, config: EffectConfig) -> ReportText:
    """Build the study's text: accuracy first, then saliency and phases."""
    results, design = load_results(inputs)
    verdicts = results["verdict"]
    text = ReportText(
        findings=[
            *([_summarise_verdicts(verdicts, design)] if len(verdicts) > 1 else []),
            *(_describe_verdict(row, results, design) for _, row in verdicts.iterrows()),
            *_describe_arm_differences(results, design),
            *_describe_mixed_models(results, design),
            *_describe_temperature_scaling(results, design),
        ],
        warnings=[
            *_list_design_warnings(results, design),
            *_list_mixed_model_warnings(results, design),
        ],
        methods=[
            _describe_training_methods(results, design, config),
            _describe_verdict_methods(design),
            MIXED_MODEL_METHODS,
        ],
    )
    text += build_saliency_text(inputs.paths["saliency"])
    if calibration_directory := inputs.find_path("calibration"):
        text += build_phase_text(calibration_directory)
    return text


def _select_model_rows(table: pd.DataFrame, task: str, model: str) -> pd.DataFrame:
    return table[(table["task"] == task) & (table["model"] == model)]


def _format_model(task: str, model: str, design: AnalysisDesign) -> str:
    return f"{model} ({task})" if len(design.tasks) > 1 else model


def _format_models(table: pd.DataFrame, design: AnalysisDesign) -> str:
    model_keys = table[MODEL_KEYS].drop_duplicates().to_numpy()
    return format_list(_format_model(task, model, design) for task, model in model_keys)


def _summarise_verdicts(verdicts: pd.DataFrame, design: AnalysisDesign) -> str:
    labels = {
        "different": "different",
        "both": f"different by less than {design.margin:g} points",
        "equivalent": "equivalent",
        "inconclusive": "inconclusive",
    }
    counts = verdicts["verdict"].value_counts()
    clauses = [
        f"{counts[verdict]} {label}" for verdict, label in labels.items() if verdict in counts
    ]
    return (
        f"Does accuracy differ by {design.factor}? Of {len(verdicts)} models: "
        f"{format_list(clauses)}."
    )


def _describe_verdict(row: pd.Series, results: ResultTables, design: AnalysisDesign) -> str:
    task, model = row["task"], row["model"]
    factor, margin = design.factor, f"±{design.margin:g} points"
    conclusion = {
        "different": f"accuracy differs by {factor}",
        "equivalent": f"accuracy is equivalent across {factor}, within {margin}",
        "both": f"accuracy differs by {factor}, but stays within {margin}",
        "inconclusive": f"inconclusive; neither a difference nor equivalence within {margin} "
        "is shown",
    }[row["verdict"]]
    crude_rows = _select_model_rows(results["accuracy"], task, model).query("not adjusted")
    accuracies = ", ".join(
        f"{level} {accuracy:.1f}%"
        for level, accuracy in zip(crude_rows["level"], crude_rows["accuracy"], strict=True)
    )
    text = f"{_format_model(task, model, design)}: {conclusion} ({accuracies})."
    text += _describe_largest_difference(
        _select_model_rows(results["differences"], task, model).query("adjusted")
    )
    if row["verdict"] == "inconclusive" and row["reason"]:
        text += f" The required sample size cannot be estimated: {row['reason']}."
    elif row["verdict"] == "inconclusive":
        text += (
            f" The required sample size is about {row['eyes_needed']:,.0f} eyes; "
            f"{row['eyes']:,} were scored."
        )
    return text


def _describe_largest_difference(pairs: pd.DataFrame) -> str:
    """Describe the largest significant difference between two levels, or else the largest."""
    significant_pairs = pairs[pairs["verdict"].isin(SIGNIFICANT_VERDICTS)]
    candidates = significant_pairs if len(significant_pairs) else pairs
    candidates = candidates.dropna(subset="difference")
    if candidates.empty:
        return ""
    pair = candidates.iloc[candidates["difference"].abs().argmax()]
    higher_level, lower_level = pair["first"], pair["second"]
    limits = pair[["family_low", "family_high"]]
    if pair["difference"] < 0:
        higher_level, lower_level, limits = lower_level, higher_level, -limits[::-1]
    low, high = (format_number(limit, 1) for limit in limits)
    if len(pairs) == 1:
        subject = "difference"
    elif pair["verdict"] in SIGNIFICANT_VERDICTS:
        subject = "largest significant difference"
    else:
        subject = "largest difference"
    return (
        f" Adjusted for grade, the {subject} is {abs(pair['difference']):.1f} points, "
        f"{higher_level} over {lower_level} "
        f"({format_confidence_level(pair['family_level'])} CI {low} to {high})."
    )


def _describe_arm_differences(results: ResultTables, design: AnalysisDesign) -> Iterator[str]:
    if "arms" not in results:
        return
    differences = results["arms"].query(OVERALL_ACCURACY_QUERY)
    differences = differences[differences["trained_on"] == differences["trained_on"].iloc[0]]
    for task, pairs in differences.groupby("task", sort=False):
        significant_pairs = pairs[(pairs["family_low"] > 0) | (pairs["family_high"] < 0)]
        confidence_level, clauses = format_confidence_level(1 - ALPHA / len(pairs)), []
        for pair in significant_pairs.itertuples():
            sign = 1 if pair.estimate > 0 else -1
            higher_arm, lower_arm = (pair.first, pair.second)[::sign]
            low, high = sorted(100 * sign * limit for limit in (pair.family_low, pair.family_high))
            clauses.append(
                f"{higher_arm} is {100 * abs(pair.estimate):.1f} points more accurate than "
                f"{lower_arm} ({confidence_level} CI {low:.1f} to {high:.1f})"
            )
        scope = f"On {task}" if len(design.tasks) > 1 else "Over all images"
        if pairs["patients"].iloc[0] < MIN_PATIENTS_PER_LEVEL:
            yield f"{scope}, too few patients were scored to compare the models."
        elif not clauses:
            yield f"{scope}, no model is shown to be more accurate than another."
        elif len(significant_pairs) < len(pairs):
            yield f"{scope}, {format_list(clauses)}. No other pair is shown to differ."
        else:
            yield f"{scope}, {format_list(clauses)}."


def _describe_mixed_models(results: ResultTables, design: AnalysisDesign) -> Iterator[str]:
    if "glmm_wald" not in results:
        return
    tests = results["glmm_wald"].query("term == 'level' and response == 'p_max' and selected")
    if tests.empty:
        return
    significant_count = (tests["p"] < ALPHA).sum()
    if len(tests) == 1:
        outcome = f"{'an' if significant_count else 'no'} effect of {design.factor}"
        outcome += f" (p {format_p_value(tests['p'].iloc[0])})"
    else:
        outcome = f"an effect of {design.factor} in {significant_count} of {len(tests)} models"
    yield (
        f"The published analysis, a beta mixed model of the top probability, finds {outcome}. "
        "It measures confidence, which can change while accuracy does not, and the reverse."
    )


def _describe_temperature_scaling(results: ResultTables, design: AnalysisDesign) -> Iterator[str]:
    eligible_models = results["verdict"].query(f"patients >= {MIN_PATIENTS_PER_LEVEL}")[MODEL_KEYS]
    pooled_rows = results["confidence"].query(f"level == '{ALL_LEVELS}'").merge(eligible_models)
    scaled_rows = pooled_rows[pooled_rows["scaling"] == "by_level"]
    if scaled_rows.empty:
        return
    unscaled_rows = pooled_rows[pooled_rows["scaling"] == "none"].merge(scaled_rows[MODEL_KEYS])
    text = (
        f"With one temperature per level of {design.factor}, the expected calibration error goes "
        f"from {_format_ece_range(unscaled_rows)}% to {_format_ece_range(scaled_rows)}%."
    )
    if "from_single_high" in scaled_rows:
        improved_rows = scaled_rows[scaled_rows["from_single_high"] < 0]
        if len(improved_rows):
            model_names = _format_models(improved_rows, design)
            text += f" Its log loss is lower than a single temperature's for {model_names}."
        else:
            text += " Its log loss is not shown to be lower than a single temperature's."
    if len(degraded_rows := scaled_rows[scaled_rows["from_none_low"] > 0]):
        text += (
            f" It makes log loss worse than no scaling for {_format_models(degraded_rows, design)}"
            ", as can happen with few validation patients."
        )
    yield text


def _format_ece_range(rows: pd.DataFrame) -> str:
    limits = (f"{100 * limit:.1f}" for limit in rows["ece"].agg(["min", "max"]))
    return "–".join(dict.fromkeys(limits))


def _list_design_warnings(results: ResultTables, design: AnalysisDesign) -> Iterator[str]:
    verdicts = results["verdict"]
    accuracies = results["metrics"].query(OVERALL_ACCURACY_QUERY)
    accuracies = accuracies.merge(verdicts[[*MODEL_KEYS, "commonest_class"]], on=MODEL_KEYS)
    if len(chance_models := accuracies[~(accuracies["low"] > accuracies["commonest_class"])]):
        yield (
            "Not significantly more accurate than always predicting the majority grade: "
            f"{_format_models(chance_models, design)}. Such a model's verdict says little about "
            f"{design.factor}."
        )
    for task, rows in results["accuracy"].query("adjusted").groupby("task", sort=False):
        level_rows = rows.drop_duplicates("level")
        if excluded_count := (level_rows["images"] - level_rows["images_used"]).sum():
            yield (
                f"In {task}, some grades have under {MIN_PATIENTS_PER_GRADE} patients at a level. "
                f"The adjusted accuracy and the verdict exclude their {excluded_count:,.0f} of "
                f"{level_rows['images'].sum():,} test images."
            )
    if design.fold_count == 1 and (verdicts["verdict"] == "inconclusive").any():
        yield "Only a holdout was scored. Cross-validation (`splits.folds`) would score every eye."
    if (verdicts["trained_on"] == EACH_LEVEL).any():
        yield (
            "Models of single levels are trained on different numbers of images, so a difference "
            f"between them may reflect that as well as {design.factor}."
        )
    is_fitted = results["temperatures"]["fitted"]
    if is_fitted.mean() < 0.5:
        yield (
            f"Only {is_fitted.sum()} of {len(is_fitted)} temperatures could be fitted to a level. "
            "That requires 10 validation images with an error among them (`splits.validation`)."
        )


def _list_mixed_model_warnings(results: ResultTables, design: AnalysisDesign) -> Iterator[str]:
    fits = results["glmm_structures"]
    if "glmm_omitted" in results:
        omitted_terms = results["glmm_omitted"][["term", "reason"]].drop_duplicates()
        for term, reason in omitted_terms.to_numpy():
            yield f"The mixed models omit {COVARIATE_LABELS[term]}, since {reason}."
    has_failed = fits["problem"] != ""
    problem_counts = {
        "failed or did not converge": has_failed.sum(),
        "had a singular fit": (fits["singular"] & ~has_failed).sum(),
    }
    if clauses := [f"{count} {problem}" for problem, count in problem_counts.items() if count]:
        yield (
            f"Of {len(fits)} mixed models, {format_list(clauses)}. The table glmm_structures names "
            "them."
        )
    saturated_fits = [fits[fits["saturated"] > 0.5]]
    if "glmm_variance" in results:
        query = f"selected and precision < {MIN_BETA_PRECISION}"
        saturated_fits.append(results["glmm_variance"].query(query))
    if len(saturated_models := pd.concat(saturated_fits)):
        yield (
            f"The probabilities of {_format_models(saturated_models, design)} saturate near 0 or 1 "
            f"(most above 0.99, or φ below {MIN_BETA_PRECISION}). A beta model can then miss a "
            "real effect."
        )


def _describe_training_methods(
    results: ResultTables, design: AnalysisDesign, config: EffectConfig
) -> str:
    pooled_clause = "One model was trained on all levels"
    level_clause = "A separate model was trained on each level"
    scope = {
        ALL_LEVELS: pooled_clause,
        EACH_LEVEL: level_clause,
        "both": f"{pooled_clause}, and {level_clause.lower()}",
    }[design.train_on]
    split = f"{design.fold_count}-fold cross-validation" if design.fold_count > 1 else "a holdout"
    has_validation_set = (results["splits"]["split"] == "validation").any()
    keeps_best_epoch = config.training.keep_epoch == "best" and has_validation_set
    text = (
        f"{describe_training(config.backbones, config.training)} {scope} of {design.factor}. "
        f"Data were split at the patient level, by {split}. "
        f"The {'best epoch on validation patients' if keeps_best_epoch else 'last epoch'} was kept."
    )
    if balanced_tasks := [name for name, task in design.tasks.items() if task.is_balanced]:
        text += (
            f" In {format_list(balanced_tasks)}, larger classes were undersampled to the size of "
            "the smallest, within each level and split."
        )
    if set(results["verdict"]["arm"]) - set(config.backbones):
        text += " The baseline is a logistic regression on radiomic features, on the same splits."
    return text


def _describe_verdict_methods(design: AnalysisDesign) -> str:
    text = (
        "Each test image's correctness was averaged over seeds. Accuracy at each level was "
        "standardised to the pooled distribution of grades, and patients were resampled "
        f"{design.resample_count:,} times. Confidence intervals (CIs) of differences are "
        "percentile intervals, expanded for the number of patients. Two levels were called "
        "different if the Bonferroni CI excluded zero, and equivalent if the 90% CI lay within "
        f"±{design.margin:g} points. No correction was made across models or tasks."
    )
    if design.train_on != ALL_LEVELS:
        text += (
            " Where each level had its own model, the variance between training seeds was added to "
            "the bootstrap's, and CIs used Student's t with Satterthwaite's degrees of freedom."
        )
    return text
