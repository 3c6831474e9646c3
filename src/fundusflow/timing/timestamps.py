"""The timestamps of a set of frames: their evidence joined with the user's times, and checked."""

from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.cohort.grouping import get_sheet_column
from fundusflow.config.cohort import DEFAULT_MAX_SECONDS, TimerBoxes, TimingConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_values
from fundusflow.core.tables import NUMBER, TEXT, TableSchema, select_included_images
from fundusflow.timing.frames import FRAME_EVIDENCE, read_frames, tabulate_evidence
from fundusflow.timing.resolve import WITHDRAWN, infer_series_name, resolve_times
from fundusflow.timing.sheets import parse_time_column, read_corrections

# Private. One row per frame, from `resolve_timestamps`. `seconds` is the resolved time.
RESOLVED_FRAMES = FRAME_EVIDENCE.extend(
    required={
        **dict.fromkeys(("exam", "source", "status", "excluded"), TEXT),
        **dict.fromkeys(
            ("ocr_seconds", "sheet_seconds", "corrected_seconds", "checked_seconds"), NUMBER
        ),
    },
    optional={"image_id": TEXT},
)
# Private. One row per frame of a directory. Models of single images need no times.
EXAM_TIMES = TableSchema(
    {"image": TEXT, "exam": TEXT}, optional={"seconds": NUMBER, "excluded": TEXT}
)
# The exclusion reasons of frames that would have no fluorescein timer to check.
NON_FLUORESCEIN_REASONS = ("unreadable", "not an angiogram", "indocyanine green only")


def resolve_timestamps(
    evidence: pd.DataFrame, config: TimingConfig, known_images: list[str] | None = None
) -> pd.DataFrame:
    """Return the RESOLVED_FRAMES table of `evidence`, applying the sheets that `config` names.

    `evidence` has the columns of FRAME_EVIDENCE and `exam`, and with `config.column` the cohort
    sheet's columns too. The corrections and the checked sample may name any of `known_images`,
    whether it is included or not.
    """
    images = evidence["image"]
    known_images = list(dict.fromkeys(known_images or images))
    sheet_seconds = pd.Series(np.nan, evidence.index)
    if config.column:
        cells = get_sheet_column(evidence, config.column)
        sheet_seconds = parse_time_column(cells, config.column, images)
    corrected_seconds, checked_seconds = (
        images.map(read_corrections(path, known_images))
        if path
        else pd.Series(np.nan, evidence.index)
        for path in (config.corrections, config.checked)
    )
    if config.checked and checked_seconds.isna().all():
        raise UserError(f"{config.checked} has no checked frame. Fill in its `true_time`.")
    frames = evidence.filter([*FRAME_EVIDENCE.names, "image_id", "exam"]).assign(
        sheet_seconds=sheet_seconds,
        corrected_seconds=corrected_seconds,
        checked_seconds=checked_seconds,
    )
    table = resolve_times(frames, config.longest)
    # A reading that the checked sample contradicts is corrected too.
    overrides = checked_seconds.where(~_match_readings(table["ocr_seconds"], checked_seconds))
    if overrides.isna().all():
        return table
    frames = frames.assign(corrected_seconds=corrected_seconds.fillna(overrides))
    return resolve_times(frames, config.longest)


def assign_exams(table: pd.DataFrame, *, has_sheet: bool, by_series: bool) -> pd.Series:
    """Return the exam of each row of a directory's index.

    If `has_sheet`, an exam is one patient, side and visit. Any other frame belongs to its
    file-name series if `by_series`, and is otherwise an exam of its own.
    """
    exams = table["image"].map(infer_series_name) if by_series else table["image"]
    if not has_sheet:
        return exams
    keys = table[["patient_id", "side", "visit"]].fillna("")
    # Without its side, an image could belong to the fellow eye.
    is_identified = (keys["patient_id"] != "") & (keys["side"] != "")
    return exams.mask(is_identified, keys.agg(" ".join, axis=1).str.strip())


def read_directory_timestamps(
    directory: Path,
    table: pd.DataFrame,
    config: TimingConfig,
    thread_count: int = 1,
    *,
    strict_boxes: bool = True,
) -> pd.DataFrame:
    """Read the included frames of `table`, and return their RESOLVED_FRAMES table.

    `table` is the index of `directory`, with an `exam` column. `strict_boxes` is as in
    `read_frames`. Nothing is cached.
    """
    frames = select_included_images(table)
    paths = [directory / image for image in frames["image"]]
    frame_evidence = read_frames(paths, config.box, thread_count, strict_boxes=strict_boxes)
    evidence = tabulate_evidence(frames["image"], frame_evidence)
    evidence = evidence.join(frames.drop(columns=FRAME_EVIDENCE.names, errors="ignore"))
    if evidence.empty:
        return evidence.reindex(columns=RESOLVED_FRAMES.names)
    return resolve_timestamps(evidence, config, table["image"].tolist())


def restore_excluded_rows(frames: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Return `image`, `seconds`, `source`, `status` and `excluded` for every row of `table`.

    `frames` is the RESOLVED_FRAMES table of its included rows. Any other row has no time, and its
    exclusion reason is also its status.
    """
    rows = frames.set_index("image").reindex(table["image"]).set_axis(table.index)
    is_included = table["excluded"] == ""
    return table[["image"]].assign(
        seconds=rows["seconds"].astype(float),
        source=rows["source"].astype(object).where(is_included, ""),
        status=rows["status"].astype(object).where(is_included, table["excluded"]),
        excluded=rows["excluded"].astype(object).where(is_included, table["excluded"]),
    )


def read_exam_times(
    directory: Path,
    table: pd.DataFrame,
    *,
    has_sheet: bool,
    timer_boxes: TimerBoxes | None = None,
    max_seconds: float = DEFAULT_MAX_SECONDS,
    column: str | None = None,
    thread_count: int = 1,
) -> pd.DataFrame:
    """Return `image`, `exam`, `seconds` and `excluded` for each row of the index of `directory`.

    `column` is the sheet's column of times. A row that is already excluded is not read, and keeps
    its reason. `timer_boxes` may come from another camera, so a box outside a frame is ignored.
    """
    table = table.assign(exam=assign_exams(table, has_sheet=has_sheet, by_series=True))
    config = TimingConfig(box=timer_boxes, column=column, longest=max_seconds)
    frames = read_directory_timestamps(directory, table, config, thread_count, strict_boxes=False)
    timestamps = restore_excluded_rows(frames, table)
    return table[["image", "exam"]].join(timestamps[["seconds", "excluded"]])


def sample_ocr_frames(frames: pd.DataFrame, sample_size: int, seed: int) -> pd.DataFrame:
    """Sample the frames that rely on OCR, whether or not it gave a time.

    Frames are ranked by a hash of their name, so the sample changes little as the cohort grows.
    """
    candidates = frames[frames["sheet_seconds"].isna() & frames["dicom_seconds"].isna()]
    candidates = candidates[~candidates["excluded"].isin(NON_FLUORESCEIN_REASONS)]
    sort_keys = candidates["image"].map(lambda image: hash_values(seed, image))
    return candidates.loc[sort_keys.sort_values().index[:sample_size]].sort_values("image")


def compute_ocr_accuracy(ocr_seconds: pd.Series, checked_seconds: pd.Series) -> pd.DataFrame:
    """Return the fraction of checked frames with each OCR outcome, and its 95% Wilson interval.

    The table is empty if no frame was checked.
    """
    from scipy.stats import binomtest  # slow to import, and only a review or a check needs it

    ocr_seconds, checked_seconds = ocr_seconds[checked_seconds.notna()], checked_seconds.dropna()
    is_correct = _match_readings(ocr_seconds, checked_seconds)
    outcome_masks = {
        "right": is_correct,
        "wrong but accepted": ~is_correct & ocr_seconds.notna(),
        "not read": ~is_correct & ocr_seconds.isna(),
    }
    rows = []
    for outcome, mask in outcome_masks.items() if len(checked_seconds) else ():
        test = binomtest(int(mask.sum()), len(checked_seconds))
        rows.append((outcome, test.k, test.n, test.statistic, *test.proportion_ci(method="wilson")))
    return pd.DataFrame(rows, columns=["outcome", "frames", "checked", "share", "low", "high"])


def _match_readings(ocr_seconds: pd.Series, checked_seconds: pd.Series) -> pd.Series:
    """Return whether each reading equals the checked time, to the precision that the user typed."""
    has_precision = [checked_seconds.round(decimals) == checked_seconds for decimals in (0, 1)]
    tolerance = np.select(has_precision, [0.999, 0.099], 0.005)
    is_close = (ocr_seconds - checked_seconds).abs() < tolerance
    return is_close | (ocr_seconds.isna() & (checked_seconds == WITHDRAWN))
