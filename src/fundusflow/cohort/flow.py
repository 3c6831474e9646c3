"""Exclusion reasons, and the counts of the flow diagram, so that nothing is dropped silently."""

from collections.abc import Sequence

import pandas as pd

from fundusflow.core.tables import FLOW


def exclude_images(images: pd.DataFrame, mask: pd.Series, reason: str | pd.Series) -> pd.DataFrame:
    """Set `excluded` to `reason` in the rows of `mask` that have no reason yet."""
    is_newly_excluded = mask & (images["excluded"] == "")
    return images.assign(excluded=images["excluded"].mask(is_newly_excluded, reason))


def count_flow(
    images: pd.DataFrame, first_step: str | None = None, last_reasons: Sequence[str] = ()
) -> pd.DataFrame:
    """Return the FLOW table: one row per reason in `excluded`, with the counts that remain.

    With `first_step`, a row of that name has the totals. Reasons are sorted by frequency, except
    that `last_reasons` follow the others, in the given order.
    """
    steps = [(first_step, images, 0)] if first_step else []
    counts = images["excluded"][images["excluded"] != ""].value_counts().to_dict()
    ranks = {reason: rank for rank, reason in enumerate(last_reasons, 1)}
    for reason in sorted(counts, key=lambda name: (ranks.get(name, 0), -counts[name], name)):
        images = images[images["excluded"] != reason]
        steps.append((str(reason), images, counts[reason]))
    flow_rows = [
        (step, _count_ids(rows["patient"]), _count_ids(rows["eye"]), len(rows), removed_count)
        for step, rows, removed_count in steps
    ]
    return pd.DataFrame(flow_rows, columns=FLOW.names)


def _count_ids(ids: pd.Series) -> int:
    """Count the distinct non-empty IDs. A file that the sheet omits has no patient or eye."""
    return int(ids[ids != ""].nunique())


def has_patient_ids(images: pd.DataFrame) -> bool:
    """Return whether any image has a patient ID, without which patients cannot be counted."""
    return bool((images["patient_id"] != "").any())
