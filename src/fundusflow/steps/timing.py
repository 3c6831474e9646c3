"""The steps that time angiogram frames, for a cohort and for `fundusflow timestamps`."""

import logging
from pathlib import Path

from fundusflow.cohort.ingest import index_directory
from fundusflow.config.cohort import TimerBoxes, TimingConfig
from fundusflow.core.cache import Cache
from fundusflow.core.files import read_json
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings, write_record
from fundusflow.core.tables import (
    TIMESTAMPS,
    read_table,
    read_tables,
    select_included_images,
    write_csv,
    write_table,
)
from fundusflow.timing.frames import (
    FRAME_EVIDENCE,
    MAX_BATCH_SIZE,
    FrameEvidence,
    read_frames,
    tabulate_evidence,
)
from fundusflow.timing.ocr import get_tesseract_version
from fundusflow.timing.timestamps import (
    RESOLVED_FRAMES,
    assign_exams,
    compute_ocr_accuracy,
    read_directory_timestamps,
    resolve_timestamps,
    restore_excluded_rows,
)

logger = logging.getLogger(__name__)


@validate_settings
def read_timers(
    job: Job, *, image_directory: Path, shard_count: int, timer_boxes: TimerBoxes | None = None
) -> None:
    """Collect the evidence of each frame in one shard of a cohort, reading only uncached frames."""
    images = select_included_images(read_table(job.input["images"]))
    images = images.loc[job.get_shard_mask(images["image_id"], shard_count)]
    cache = Cache(job.cache, read_frames, get_tesseract_version(), timer_boxes)
    cache_paths = [cache.get_path(image_id, ".json") for image_id in images["image_id"]]
    pending_items = [
        (cache_path, image_directory / image)
        for cache_path, image in zip(cache_paths, images["image"], strict=True)
        if not cache_path.exists()
    ]
    print(f"Reading {len(pending_items)} of {len(cache_paths)} frames.")
    chunk_size = MAX_BATCH_SIZE * job.threads  # a killed job loses at most one chunk
    for start in range(0, len(pending_items), chunk_size):
        chunk = dict(pending_items[start : start + chunk_size])
        chunk_evidence = read_frames(list(chunk.values()), timer_boxes, job.threads)
        for cache_path, frame_evidence in zip(chunk, chunk_evidence, strict=True):
            write_record(frame_evidence, cache_path)
    evidence = [read_record(FrameEvidence, cache_path) for cache_path in cache_paths]
    table = tabulate_evidence(images["image"], evidence)
    write_table(table, job.output["readings"], FRAME_EVIDENCE)


@validate_settings
def gather_timestamps(job: Job, *, config: TimingConfig) -> None:
    """Give each frame of a cohort its time, from the first source that has one."""
    all_images = read_table(job.input["images"])
    images = select_included_images(all_images).sort_values("image", ignore_index=True)
    evidence = images.merge(read_tables(job.inputs["readings"]), on="image")
    frames = resolve_timestamps(evidence, config, all_images["image"].tolist())
    timestamps = frames[TIMESTAMPS.names]
    write_table(timestamps, job.output["table"], TIMESTAMPS, synthetic=job.synthetic)
    write_csv(timestamps, job.output["csv"], synthetic=job.synthetic)
    write_table(frames, job.output["evidence"], RESOLVED_FRAMES)


@validate_settings
def review_timers(job: Job, *, image_directory: Path, sample_size: int, seed: int) -> None:
    """Write a cohort's review page, its sheets to fill in, and the accuracy of its check."""
    from fundusflow.timing.review import write_review  # Jinja is slow to import

    frames = read_table(job.input["evidence"])
    output_directory = job.output["review"].parent
    write_review(
        frames, image_directory, output_directory, sample_size, seed, job.synthetic, job.cache
    )


@validate_settings
def write_directory_timestamps(job: Job, *, image_directory: Path, config: TimingConfig) -> None:
    """Write the times of the files that the input `names` lists, and optionally their review."""
    table = index_directory(image_directory, read_json(job.input["names"]))
    table = table.assign(exam=assign_exams(table, has_sheet=False, by_series=True))
    frames = read_directory_timestamps(image_directory, table, config, job.threads)
    timestamps = restore_excluded_rows(frames, table)
    write_csv(timestamps, job.output["csv"])
    status_counts = timestamps["status"].value_counts().items()
    logger.info("Frames: %s.", ", ".join(f"{count:,} {status}" for status, count in status_counts))
    if "review" in job.output:
        from fundusflow.timing.review import write_review  # Jinja is slow to import

        write_review(frames, image_directory, job.output["review"], config.sample, seed=0)
    if config.checked:
        accuracy = compute_ocr_accuracy(frames["ocr_seconds"], frames["checked_seconds"])
        for row in accuracy.itertuples():
            logger.info(
                f"{row.outcome.capitalize()}: {row.frames} of {row.checked}, {row.share:.1%} "
                f"(95% Wilson CI {row.low:.1%} to {row.high:.1%})"
            )
