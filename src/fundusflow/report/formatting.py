"""Numbers, lists and training settings, formatted as a paper prints them."""

from collections.abc import Iterable, Mapping

import pandas as pd

from fundusflow.config.training import BackboneConfig, TrainingConfig

OPTIMISER_NAMES = {"adamw": "AdamW", "sgd": "SGD"}


def format_number(value: float, digits: int = 2) -> str:
    """Format `value` with `digits` decimals and a typographic minus sign, or as "NA"."""
    return "NA" if pd.isna(value) else f"{value:z,.{digits}f}".replace("-", "−")


def format_p_value(value: float) -> str:
    """Format a p-value with three decimals, or as "<0.001"."""
    return "<0.001" if pd.notna(value) and value < 0.001 else format_number(value, 3)


def format_interval(value: float, low: float, high: float, digits: int = 1) -> str:
    """Format an estimate with its limits, as "86.7 (82.1 to 90.4)", or alone if it has none."""
    if pd.isna(value) or pd.isna(low):
        return format_number(value, digits)
    limits = f"{format_number(low, digits)} to {format_number(high, digits)}"
    return f"{format_number(value, digits)} ({limits})"


def format_intervals(
    frame: pd.DataFrame, value: str, low: str = "low", high: str = "high", digits: int = 1
) -> list[str]:
    """Format each row of `frame` as an interval. `value`, `low` and `high` name its columns."""
    return [
        format_interval(estimate, lower_limit, upper_limit, digits)
        for estimate, lower_limit, upper_limit in frame[[value, low, high]].to_numpy(float)
    ]


def format_list(items: Iterable[object]) -> str:
    """Join `items` as "a, b and c"."""
    *leading_items, last_item = map(str, items)
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`, as "1,200 images"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def blank_repeated_cells(display: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Blank each cell of the nested `columns`, except where it or an earlier column changes."""
    cells = display[columns].astype("str")
    is_changed = (cells != cells.shift()).cummax(axis=1)
    return display.assign(**{name: cells[name].where(is_changed[name], "") for name in columns})


def describe_training(backbones: Mapping[str, BackboneConfig], training: TrainingConfig) -> str:
    """Return the methods sentences on `backbones`, keyed by name, and on their `training`."""
    networks = format_list(_describe_backbone(name, config) for name, config in backbones.items())
    loss = "cross-entropy"
    if training.loss == "ordinal":
        loss += " (plus the ranked probability score, for ordered grades)"
    seeds = f"{training.seeds} seeds" if training.seeds > 1 else "one seed"
    epochs_text = f"{training.epochs} epochs" if training.epochs > 1 else "one epoch"
    text = (
        f"{networks} {'were' if len(backbones) > 1 else 'was'} trained for {epochs_text} "
        f"with {loss} and {OPTIMISER_NAMES[training.optimiser]} "
        f"(learning rate {training.learning_rate:g}, "
        f"{training.schedule} schedule, weight decay {training.weight_decay:g}, batches of "
        f"{training.batch_size}), {'with' if training.augment else 'without'} augmentation "
        f"and with {seeds}."
    )
    if training.balance:
        text += f" {describe_class_weights(training.balance)}"
    if training.mirror_views:
        text += " Test-time augmentation averaged the logits of each image and its three flips."
    return text


def describe_class_weights(balance: float) -> str:
    """Return the methods sentence on the setting `training.balance`."""
    return f"Classes were weighted by their counts to the power of −{balance:g}."


def _describe_backbone(name: str, backbone: BackboneConfig) -> str:
    initialisation = (
        f"pretrained, {backbone.frozen_stages} of 4 stages frozen"
        if backbone.pretrained
        else "from random weights"
    )
    return f"{name} ({backbone.model}, {backbone.size} px, {initialisation})"
