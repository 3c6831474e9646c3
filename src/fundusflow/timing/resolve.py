"""Resolve each frame's evidence into its time, its status and any reason to exclude it."""

import math
import re

import numpy as np
import pandas as pd

from fundusflow.timing.parse import INDOCYANINE, NO_DYE

WITHDRAWN = -np.inf  # the value of a correction that says the frame has no valid time
# The statuses of a frame whose timer a person could probably read.
REVIEWABLE_STATUSES = (
    "unclear timer",
    "several timers",
    "unfamiliar print",
    "may be a clock",
    "out of range",
    "out of order",
)
MIN_CONFIRMED_FRACTION, PRIOR_FRAME_COUNT = 2 / 3, 10
MAX_DYE_ARRIVAL_SECONDS = 60  # even with a slow circulation
MIN_WASHOUT_SECONDS = 300  # after this, vessels can be darker than the stained choroid
# Thresholds on `FrameContent.vessel_polarity`.
MIN_FILLED_POLARITY, MIN_ANGIOGRAM_POLARITY = 0.25, 0.05

ORDER_TOLERANCE_SECONDS = 1.0  # the frames of a burst may be numbered in any order
ORDER_SIGNIFICANCE_LEVEL = 0.01
# A cohort's file names are chronological if this fraction of at least this many intervals ascend.
MIN_ASCENDING_FRACTION, MIN_INTERVAL_COUNT = 0.9, 40


def resolve_times(frames: pd.DataFrame, max_seconds: float) -> pd.DataFrame:
    """Return `frames` with `seconds`, `source`, `status`, `excluded` and accepted `ocr_seconds`.

    `frames` has the columns of FRAME_EVIDENCE, `exam`, and the user's `corrected_seconds` and
    `sheet_seconds`, which are NaN where the user gave none.
    """
    ocr_seconds = frames["seconds"].astype(float)
    problem = frames["problem"].mask(_detect_clocks(frames), "may be a clock")
    problem = problem.mask(_detect_out_of_distribution_fonts(frames), "unfamiliar print")
    problem = problem.mask((problem == "") & (ocr_seconds > max_seconds), "out of range")
    valid_seconds = ocr_seconds.where((problem == "") & (ocr_seconds > 0))
    is_out_of_order = detect_order_violations(frames["image"], frames["exam"], valid_seconds)
    problem = problem.mask(is_out_of_order, "out of order")

    dicom_seconds = frames["dicom_seconds"].astype(float)
    seconds_by_source = {  # in order of precedence
        "corrections": frames["corrected_seconds"],
        "sheet": frames["sheet_seconds"],
        # A larger value comes from a camera clock that was set wrongly.
        "dicom": dicom_seconds.where(dicom_seconds.abs() <= max_seconds),
        "ocr": ocr_seconds,
    }
    has_value = [values.notna() for values in seconds_by_source.values()]
    source = np.select(has_value, list(seconds_by_source), "")
    seconds = pd.Series(
        np.select(has_value, list(seconds_by_source.values()), np.nan), frames.index
    )
    status = _select_first_match(
        (np.isin(source, ("", "ocr")) & (problem != ""), problem),
        (seconds == WITHDRAWN, "withdrawn"),
        (seconds < 0, "before injection"),
        (seconds == 0, "timer not started"),
        (seconds > max_seconds, "out of range"),
        default="ok",
    )
    table = frames.assign(seconds=seconds.where(status == "ok"), source=source, status=status)
    return table.assign(
        excluded=_find_exclusion_reasons(table), ocr_seconds=ocr_seconds.where(problem == "")
    )


def _detect_out_of_distribution_fonts(frames: pd.DataFrame) -> pd.Series:
    """Flag the unconfirmed readings in text of a height at which the two readers often differ.

    The network can misread a typeface with high confidence, which no single frame reveals.
    """
    timers = frames[frames["text"] != ""]
    is_confirmed = timers["is_confirmed"].astype(float)
    confirmations_by_height = is_confirmed.groupby(timers["box"].map(lambda box: box[3] - box[1]))
    # The fraction for a height with few frames shrinks towards that of the whole cohort.
    confirmed_fraction = (
        confirmations_by_height.transform("sum") + PRIOR_FRAME_COUNT * is_confirmed.mean()
    ) / (confirmations_by_height.transform("size") + PRIOR_FRAME_COUNT)
    is_unconfirmed = (is_confirmed == 0) & timers["seconds"].notna()
    is_out_of_distribution = is_unconfirmed & (confirmed_fraction < MIN_CONFIRMED_FRACTION)
    return is_out_of_distribution.reindex(frames.index, fill_value=False)


def _detect_clocks(frames: pd.DataFrame) -> pd.Series:
    """Flag the readings such as 14:32 that the other frames suggest are a time of day."""
    seconds, exams = frames["seconds"].astype(float), frames["exam"]
    is_ambiguous = frames["could_be_clock"] & seconds.notna()
    is_short_timer = seconds.notna() & ~is_ambiguous & (frames["text"].str.len() <= 5)
    seconds_by_exam = seconds.where(is_ambiguous).groupby(exams)
    # A clock shows the same minute on several frames, and spans less than an hour in an exam.
    is_static = (
        seconds_by_exam.transform("count") > 1.5 * seconds_by_exam.transform("nunique")
    ) & (seconds_by_exam.transform("max") - seconds_by_exam.transform("min") < 60)
    has_clock_evidence = frames["has_date"] | is_static | (not is_short_timer.any())
    return is_ambiguous & ~is_short_timer.groupby(exams).transform("any") & has_clock_evidence


def _find_exclusion_reasons(frames: pd.DataFrame) -> np.ndarray:
    seconds, status = frames["seconds"], frames["status"]
    exposure, polarity = frames["exposure"], frames["vessel_polarity"]
    is_early = (seconds <= MAX_DYE_ARRIVAL_SECONDS) | (status == "timer not started")
    is_unfilled = is_early & (polarity < MIN_FILLED_POLARITY)
    lacks_dye = (polarity < MIN_ANGIOGRAM_POLARITY) & ~(seconds > MIN_WASHOUT_SECONDS)
    return _select_first_match(
        (exposure == "unreadable", "unreadable"),
        (frames["dye"] == INDOCYANINE, "indocyanine green only"),
        (frames["is_colour"] | (frames["dye"] == NO_DYE), "not an angiogram"),
        (exposure.isin(("blank", "saturated")), "blank or badly exposed"),
        ((status == "before injection") | is_unfilled, "before dye arrives"),
        (exposure == "dark", "blank or badly exposed"),
        (lacks_dye, "not an angiogram"),
        (status != "ok", "no valid time"),
        default="",
    )


def _select_first_match(*cases: tuple[pd.Series, pd.Series | str], default: str) -> np.ndarray:
    """Return, for each row, the value of the first (condition, value) case that holds."""
    conditions, values = zip(*cases, strict=True)
    return np.select(conditions, [np.asarray(value, object) for value in values], default)


def detect_order_violations(images: pd.Series, exams: pd.Series, seconds: pd.Series) -> pd.Series:
    """Flag the times that contradict neighbours which agree with each other.

    Frames are ordered by file name, and an exam is checked only if the times prove those names to
    be chronological. A run that restarts is no misreading: cameras export one series after another.
    """
    frames = pd.DataFrame(
        {"sort_key": images.map(_get_natural_sort_key), "exam": exams, "seconds": seconds}
    )
    frames = frames.dropna().sort_values("sort_key")
    intervals = frames.groupby("exam")["seconds"].diff().dropna()
    is_cohort_chronological = (
        len(intervals) >= MIN_INTERVAL_COUNT
        and (intervals > -ORDER_TOLERANCE_SECONDS).mean() >= MIN_ASCENDING_FRACTION
    )
    is_violation = pd.Series(False, index=images.index)
    unsorted_exams = exams[intervals.index[intervals < 0]]
    for _, exam_frames in frames[frames["exam"].isin(unsorted_exams)].groupby("exam"):
        times = exam_frames["seconds"].to_numpy()
        is_outlier = _detect_outliers(times)
        outlier_count = int(is_outlier.sum())
        run_count = 1 + int((np.diff(times[~is_outlier]) < -ORDER_TOLERANCE_SECONDS).sum())
        is_chronological = is_cohort_chronological or (
            _compute_log_p_bound(len(times), outlier_count, run_count)
            < math.log(ORDER_SIGNIFICANCE_LEVEL)
        )
        if is_chronological and run_count <= 2 and outlier_count <= len(times) / 3:
            is_violation[exam_frames.index[is_outlier]] = True
    return is_violation


def infer_series_name(image: str) -> str:
    """Remove the last number from a file's name, which approximates its exam without a sheet."""
    directory, _, file_name = image.rpartition("/")
    return f"{directory}/" + re.sub(r"\d+(?=\D*$)", "", file_name)


def _get_natural_sort_key(image: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), image.casefold())


def _detect_outliers(times: np.ndarray) -> np.ndarray:
    """Flag each time that is out of order with two neighbours that are in order."""
    if len(times) < 3:
        return np.zeros(len(times), bool)
    tolerance = ORDER_TOLERANCE_SECONDS
    previous_times, inner_times, next_times = times[:-2], times[1:-1], times[2:]
    is_inner_outlier = (previous_times <= next_times + tolerance) & (
        (inner_times < previous_times - tolerance) | (inner_times > next_times + tolerance)
    )
    is_first_outlier = times[0] - tolerance > times[2] >= times[1] - tolerance
    is_last_outlier = times[-1] + tolerance < times[-3] <= times[-2] + tolerance
    return np.array([is_first_outlier, *is_inner_outlier, is_last_outlier], bool)


def _compute_log_p_bound(frame_count: int, outlier_count: int, run_count: int) -> float:
    """Bound the log-probability that shuffled times have so few ascending runs and outliers."""
    inlier_count = frame_count - outlier_count
    return (
        math.log(math.comb(frame_count, outlier_count))
        + inlier_count * math.log(run_count)
        - math.lgamma(inlier_count + 1)
    )
