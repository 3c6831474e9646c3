"""The verdicts on the two hypotheses, and the generated findings and methods."""

from typing import NamedTuple

import pandas as pd

from fundusflow.config.studies.temporal import FineTuningConfig, HeadTrainingConfig, TemporalConfig
from fundusflow.config.training import MIN_SEED_COUNT, SEQUENCE_ARCHITECTURES
from fundusflow.phases.tables import build_phase_text
from fundusflow.report.formatting import (
    describe_class_weights,
    format_count,
    format_interval,
    format_list,
)
from fundusflow.report.tables import ReportText
from fundusflow.stats.accuracy import MIN_PATIENTS_PER_LEVEL
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.temporal.arms import (
    ARM_TITLES,
    BASELINE_ARM,
    FROZEN_GAIN,
    INTERACTION,
    JOINT_GAIN,
    ORDER_EFFECT,
    SCOPE_COLUMNS,
    select_macro_auc,
    select_scope,
)

HYPOTHESES = (
    "The order of the frames carries information that the last frame lacks",
    "That information is reached only if the backbone adapts",
)
FRAME_SELECTION_DESCRIPTIONS = {
    "per_phase": "divided equally between the phases and spread evenly within each",
    "uniform": "spread evenly from its first frame to its last",
    "last": "its last",
}
CHANCE_AUC = 0.5


class Estimate(NamedTuple):
    """A macro AUC, or a difference in it, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return format_interval(*self, digits=3)


class HypothesisResult(NamedTuple):
    """The outcome of a hypothesis. Both fields are columns of `hypotheses.csv`."""

    verdict: str
    evidence: str


def build_text(inputs: StudyInputs, config: TemporalConfig) -> ReportText:
    """Return the study's findings, warnings and methods."""
    metrics, differences = inputs.tables["metrics"], inputs.tables["differences"]
    verdicts = evaluate_hypotheses(metrics, differences, config.margin)
    return (
        describe_findings(metrics, differences, verdicts)
        + build_phase_text(inputs.get_path("calibration"))
        + describe_methods(config)
    )


def format_scope(task: object, split: object, cohort: object) -> str:
    """Format the values of SCOPE_COLUMNS for a title or a sentence."""
    return f"{task}, external cohort {cohort}" if split == "external" else str(task)


def evaluate_hypotheses(
    metrics: pd.DataFrame, differences: pd.DataFrame, margin: float
) -> pd.DataFrame:
    """Return one row per task, cohort and hypothesis, with its verdict and evidence."""
    rows = []
    for scope, scores in metrics.groupby(SCOPE_COLUMNS, sort=False):
        contrasts = _get_estimates(differences, scope, "contrast")
        hypothesis_results = (
            evaluate_order_hypothesis(contrasts, margin),
            evaluate_adaptation_hypothesis(contrasts),
        )
        if (patient_count := scores["patients"].iloc[0]) < MIN_PATIENTS_PER_LEVEL:
            reason = (
                f"A verdict needs {MIN_PATIENTS_PER_LEVEL} test patients, and has {patient_count}."
            )
            hypothesis_results = (HypothesisResult("inconclusive", reason),) * 2
        for index, (hypothesis, hypothesis_result) in enumerate(
            zip(HYPOTHESES, hypothesis_results, strict=True)
        ):
            rows.append((*scope, index + 1, hypothesis, *hypothesis_result))
    return pd.DataFrame(
        rows, columns=[*SCOPE_COLUMNS, "hypothesis", "claim", *HypothesisResult._fields]
    )


def evaluate_order_hypothesis(contrasts: dict[str, Estimate], margin: float) -> HypothesisResult:
    """Judge the first hypothesis. A gain whose upper limit is below `margin` counts as none."""
    if JOINT_GAIN not in contrasts:
        return HypothesisResult("not tested", "It needs the arms gru_joint and frame_finetuned.")
    gain, order_effect = contrasts[JOINT_GAIN], contrasts.get(ORDER_EFFECT)
    evidence = f"The joint GRU's macro AUC differs from the fine-tuned last frame's by {gain}"
    if order_effect:
        evidence += f", and from its own with shuffled frames by {order_effect}"
    evidence += "."
    if not gain.low > 0:
        return HypothesisResult("not supported" if gain.high < margin else "inconclusive", evidence)
    if order_effect and order_effect.low > 0:
        return HypothesisResult("supported", evidence)
    caveat = (
        "order was not shown to matter"
        if order_effect
        else "only gru_shuffled can tell if order does"
    )
    return HypothesisResult("partly supported", f"{evidence} More frames help, but {caveat}.")


def evaluate_adaptation_hypothesis(contrasts: dict[str, Estimate]) -> HypothesisResult:
    """Judge the second hypothesis, by the difference between the fine-tuned and frozen gains.

    That one gain is significant and the other is not would not show that they differ.
    """
    if INTERACTION not in contrasts:
        required_arms = "gru_joint, frame_finetuned, gru_frozen and frame_frozen"
        return HypothesisResult("not tested", f"It needs the arms {required_arms}.")
    joint_gain, frozen_gain = contrasts[JOINT_GAIN], contrasts[FROZEN_GAIN]
    interaction = contrasts[INTERACTION]
    evidence = (
        f"Over the last frame, the GRU gains {frozen_gain} macro AUC on frozen embeddings and "
        f"{joint_gain} when fine-tuned; the difference is {interaction}."
    )
    has_fine_tuning_effect = joint_gain.low > 0 and interaction.low > 0
    if frozen_gain.low > 0:
        verdict = "partly supported" if has_fine_tuning_effect else "not supported"
        return HypothesisResult(
            verdict, f"{evidence} Frozen embeddings already gain from the sequence."
        )
    return HypothesisResult("supported" if has_fine_tuning_effect else "inconclusive", evidence)


def describe_findings(
    metrics: pd.DataFrame, differences: pd.DataFrame, verdicts: pd.DataFrame
) -> ReportText:
    """State each verdict, and compare the arms with the times-only baseline."""
    text = ReportText()
    for scope, rows in verdicts.groupby(SCOPE_COLUMNS, sort=False):
        scope_name = format_scope(*scope)
        for row in rows.itertuples():
            text.findings.append(f"{row.claim} ({scope_name}): {row.verdict}. {row.evidence}")
        scores = _get_estimates(metrics, scope, "arm")
        if BASELINE_ARM in scores:
            contrasts = _get_estimates(differences, scope, "contrast")
            text += _describe_baseline(scores, contrasts, scope_name)
    return text


def _describe_baseline(
    scores: dict[str, Estimate], contrasts: dict[str, Estimate], scope_name: str
) -> ReportText:
    baseline_score = scores[BASELINE_ARM]
    finding = f"The times-only baseline reaches a macro AUC of {baseline_score} ({scope_name})."
    warnings = []
    if baseline_score.low > CHANCE_AUC:
        warnings.append(
            f"{finding} The acquisition schedule partly predicts the label, and a model of several "
            "frames can use that shortcut."
        )
    # Pooling folds can push the baseline below chance, so an arm must also exceed chance.
    nonsignificant_arms = [
        arm
        for arm, score in scores.items()
        if arm != BASELINE_ARM
        and not (contrasts[f"{arm} - {BASELINE_ARM}"].low > 0 and score.low > CHANCE_AUC)
    ]
    if nonsignificant_arms:
        titles = format_list(f"“{ARM_TITLES[arm]}”" for arm in nonsignificant_arms)
        warnings.append(f"Not shown to exceed the times-only baseline ({scope_name}): {titles}.")
    return ReportText([finding], warnings)


def _get_estimates(
    scores: pd.DataFrame, scope: tuple[object, ...], key_column: str
) -> dict[str, Estimate]:
    """Return the macro AUC rows of `scores` within `scope`, by `key_column`."""
    rows = select_macro_auc(select_scope(scores, scope))
    return {
        row[key_column]: Estimate(row["estimate"], row["low"], row["high"])
        for _, row in rows.iterrows()
    }


def describe_methods(config: TemporalConfig) -> ReportText:
    """Describe the models and the statistics, and warn of too few training seeds."""
    warnings = []
    if config.training.seeds < MIN_SEED_COUNT:
        warnings.append(
            f"With {format_count(config.training.seeds, 'seed')}, a difference between arms may be "
            f"variance between training seeds. Use `training.seeds: {MIN_SEED_COUNT}` or "
            "more for a paper."
        )
    methods = [_describe_models(config), _describe_statistics(config)]
    return ReportText(warnings=warnings, methods=methods)


def _describe_models(config: TemporalConfig) -> str:
    frames, backbone, head, training = config.frames, config.backbone, config.head, config.training
    text = (
        f"Each exam contributed up to {frames.count} frames, "
        f"{FRAME_SELECTION_DESCRIPTIONS[frames.selection]}. Shorter exams were masked, with no "
        f"frame repeated. Frames were embedded by {backbone.model} at {backbone.size} px, with "
        f"burned-in text removed. The GRU had {format_count(head.layers, 'layer')} of width "
        f"{head.width}, and every arm ended in dropout of {head.dropout:g} and one linear layer. "
        "Heads on frozen embeddings were trained "
        f"{_describe_optimisation(config.head_training, 'cosine')}."
    )
    if any(SEQUENCE_ARCHITECTURES[arm].backbone == "tuned" for arm in config.arms):
        initial_head = "such a head" if training.warm_start else "a new head"
        text += (
            f" Fine-tuning began with {initial_head}, and ran "
            f"{_describe_optimisation(training, training.schedule)}, "
            f"{'with' if training.augment else 'without'} augmentation."
        )
    if training.balance:
        text += f" {describe_class_weights(training.balance)}"
    return text


def _describe_optimisation(training: HeadTrainingConfig | FineTuningConfig, schedule: str) -> str:
    return (
        f"for {format_count(training.epochs, 'epoch')} (AdamW, learning rate "
        f"{training.learning_rate:g}, {schedule} schedule, weight decay "
        f"{training.weight_decay:g}, batches of {format_count(training.batch_size, 'exam')})"
    )


def _describe_statistics(config: TemporalConfig) -> str:
    text = (
        "All arms shared their patient-level splits and "
        f"{format_count(config.training.seeds, 'seed')}. Scaling, principal components, the epoch "
        "and the best phase were chosen without test patients. Scores are one-versus-rest, over "
        "all folds' test exams, computed for each seed and averaged. The AUC compares exams only "
        "within a fold. 95% confidence intervals are percentile limits from "
        f"{config.resamples:,} bootstrap resamples of patients, the same for every arm, so that "
        "differences are paired. They are conditional on the fitted models, and not adjusted for "
        "multiple comparisons."
    )
    if config.test_cohort:
        text += (
            " Every model also scored the external cohort, with nothing refitted; an arm's scores "
            "there are the means over its models."
        )
    return text
