"""The study's exams, the split of their patients, and the frames that each fold selects."""

from pathlib import Path

import pandas as pd

from fundusflow.cohort.flow import count_flow, exclude_images
from fundusflow.cohort.selection import (
    TIMED_EXAM_REQUIREMENT,
    apply_timestamps,
    build_units,
    check_images_remain,
    propagate_exam_grades,
    select_eligible_images,
)
from fundusflow.cohort.splits import SPLIT_ROLES, build_splits
from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.config.training import FrameSelectionConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings
from fundusflow.core.tables import read_table, select_included_images, write_csv
from fundusflow.models.exams import select_frames
from fundusflow.phases.windows import PhaseWindows, map_times_to_phases
from fundusflow.studies.base import (
    CohortData,
    StudyContext,
    StudyDesign,
    StudyInputs,
    StudyPlan,
    StudySample,
    build_assignments,
)

FRAME_COLUMNS = ["fold", "split", "patient", "image_id", "exam", "seconds", "phase"]


class TemporalDesign(StudyDesign):
    """What the analysis needs from the plan. Rendering does not read it."""

    phase_count: int


def select_sample(cohort: CohortData, config: TemporalConfig, context: StudyContext) -> StudySample:
    """Select the timed frames of the eligible exams, and split their patients."""
    images = propagate_exam_grades(cohort.images, config.labels)
    eligibility = config.get_eligibility(cohort.date_order)
    images = select_eligible_images(images, eligibility, config.labels)
    if "schedule" in cohort.user_files:
        images = apply_schedule(images, read_schedule(cohort.user_files["schedule"]))
    else:
        assert cohort.timestamps is not None
        images = apply_timestamps(images, cohort.timestamps)
    check_images_remain(images, f"Its cohort {TIMED_EXAM_REQUIREMENT}")
    units = build_units(images, config.labels, [])
    if units["exam"].is_unique:
        raise UserError(
            "each exam has only one frame. Name the cohort's `columns` for patient and eye, so "
            "that an angiogram's frames are grouped into one exam."
        )
    seconds_by_image_id = select_included_images(images).set_index("image_id")["seconds"]
    units["seconds"] = units["image_id"].map(seconds_by_image_id)
    strata = units[f"label.{config.labels[0]}"].fillna(-1)
    splits = build_splits(units, strata, config.splits, context.seed)
    return StudySample(units, splits, count_flow(images, "Usable images"))


def read_schedule(path: Path) -> pd.DataFrame:
    """Read the APTOS 2023 benchmark's `temporal_hyperftype.json`.

    Returns `given_split` and `seconds`, indexed by each frame's directory and file name.
    """
    try:
        rows = [
            (f"{exam['exam']}/{frame['file']}", split, frame["elapsed_seconds"])
            for split, exams in read_json(path).items()
            for exam in exams
            for frame in exam["frames"]
        ]
        schedule = pd.DataFrame(rows, columns=["image", "given_split", "seconds"])
        schedule = schedule.astype({"image": "str", "seconds": float})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"schedule: {path} lacks the structure of temporal_hyperftype.json, whose splits list "
            "exams with `exam` and `frames`, and frames with `file` and `elapsed_seconds` "
            f"({error!r})."
        ) from None
    schedule = schedule.set_index(_normalize_frame_paths(schedule.pop("image")))
    if unknown_splits := set(schedule["given_split"]) - set(SPLIT_ROLES):
        raise UserError(
            f"schedule: {path} has a split '{min(unknown_splits)}'. Use {', '.join(SPLIT_ROLES)}."
        )
    if schedule.index.has_duplicates:
        duplicate_frame = schedule.index[schedule.index.duplicated()][0]
        raise UserError(f"schedule: {path} lists {duplicate_frame} twice.")
    return schedule


def apply_schedule(images: pd.DataFrame, schedule: pd.DataFrame) -> pd.DataFrame:
    """Set `given_split` and `seconds` from `schedule`, and exclude the images that it omits."""
    matches = schedule.reindex(_normalize_frame_paths(images["image"])).set_axis(images.index)
    if matches["seconds"].isna().all():
        raise UserError(
            "schedule: it names none of the cohort's images. They must be in one directory per "
            "exam, as in 2_L/0.jpg."
        )
    images = images.assign(
        seconds=matches["seconds"], given_split=matches["given_split"].fillna("")
    )
    return exclude_images(images, ~(images["seconds"] >= 0), "no time in the schedule file")


def _normalize_frame_paths(paths: pd.Series) -> pd.Series:
    """Case-fold `paths` and keep their last two components. The others vary between downloads."""
    components = paths.str.replace("\\", "/").str.casefold().str.split("/")
    return components.str[-2:].str.join("/")


def plan_study(inputs: StudyInputs, config: TemporalConfig, context: StudyContext) -> StudyPlan:
    """Select each exam's frames in each fold, and assign them to each task's models."""
    units = inputs.tables["units"]
    phase_windows = read_record(PhaseWindows, inputs.get_path("windows"))
    frames = select_fold_frames(units, inputs.tables["splits"], phase_windows, config.frames)
    assignments = pd.concat([_assign_task(frames, task) for task in config.labels])
    is_selected = units["image_id"].isin(frames["image_id"])
    reasons = is_selected.map({True: "", False: "frame not chosen"})
    flow = pd.concat([inputs.tables["flow"], count_flow(units.assign(excluded=reasons))])
    design = TemporalDesign(phase_count=len(next(iter(phase_windows.windows.values()))))
    return StudyPlan(design, flow, assignments)


def select_fold_frames(
    units: pd.DataFrame,
    splits: pd.DataFrame,
    phase_windows: PhaseWindows,
    selection: FrameSelectionConfig,
) -> pd.DataFrame:
    """Return one row per fold and selected frame: its unit, with `fold`, `split` and `phase`."""
    fold_frames = []
    for fold in sorted(splits["fold"].unique()):
        windows = phase_windows.get_windows(int(fold))
        split_by_image_id = splits[splits["fold"] == fold].set_index("image_id")["split"]
        frames = units.assign(
            fold=fold,
            split=units["image_id"].map(split_by_image_id),
            phase=map_times_to_phases(units["seconds"].to_numpy(), windows),
        )
        fold_frames.append(select_frames(frames, selection, len(windows)))
    return pd.concat(fold_frames, ignore_index=True)


def _assign_task(frames: pd.DataFrame, task: str) -> pd.DataFrame:
    """Return one task's ASSIGNMENTS rows. Raises UserError unless each fold has a test exam."""
    assignments = build_assignments(frames, task)
    tested_folds = set(assignments["fold"][assignments["split"] == "test"])
    if untested_folds := set(frames["fold"]) - tested_folds:
        raise UserError(
            f"fold {min(untested_folds)} has no test exam with a grade for '{task}'. Use fewer "
            "`splits.folds`, or omit the label."
        )
    return assignments


@validate_settings
def list_frames(job: Job, *, selection: FrameSelectionConfig) -> None:
    """Write `frames.csv`, with one row per fold and selected frame."""
    frames = select_fold_frames(
        read_table(job.input["units"]),
        read_table(job.input["splits"]),
        read_record(PhaseWindows, job.input["windows"]),
        selection,
    )
    write_csv(frames[FRAME_COLUMNS], job.output["frames"], synthetic=job.synthetic)
