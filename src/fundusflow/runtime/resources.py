"""The memory and time that a job requests. docs/clusters.md describes the measurements."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fundusflow.cohort.listing import list_images
from fundusflow.cohort.metadata import CohortSize
from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies.base import BaseStudyConfig, RuleCost
from fundusflow.config.training import ArmConfig, BackboneConfig
from fundusflow.core.files import read_json
from fundusflow.runtime.engine import WorkflowJob
from fundusflow.runtime.estimate import (
    DECODE_SECONDS_PER_MEGAPIXEL,
    REFERENCE_GFLOPS,
    REFERENCE_INPUT_SIZE,
    Machine,
    estimate_work,
    get_gmacs,
    get_job_study,
    get_sizing_cohort,
)
from fundusflow.runtime.wiring import Wildcards

DEFAULT_COST = RuleCost(700, 30)
# The shared rules. A study kind's own rules are in its config class's `get_rule_costs`.
RULE_COSTS = {
    "accept_cohort": RuleCost(134, 1),
    "analyse_study": RuleCost(212, 5),
    "assign_phases": RuleCost(140, 2),
    "assign_subgroups": RuleCost(134, 2),
    "audit_cohort": RuleCost(227, 2),
    "describe_phases": RuleCost(222, 21),
    "embed_frames": RuleCost(542, 9, runs_network=True),
    "embed_units": RuleCost(659, 12, runs_network=True),
    "export_regions": RuleCost(182, 3),
    "extract_texture": RuleCost(320, 18),
    "fetch_weights": RuleCost(336, 5),
    "gather_features": RuleCost(195, 2),
    "gather_predictions": RuleCost(134, 2),
    "gather_timestamps": RuleCost(134, 2),
    "index_cohort": RuleCost(134, 2),
    "make_phantom": RuleCost(243, 16),
    "measure_regions": RuleCost(157, 13, forks=True),
    "plan_study": RuleCost(134, 2),
    "read_timers": RuleCost(194, 7),
    "render_cohort_figures": RuleCost(303, 7),
    "render_cohort_tables": RuleCost(154, 2),
    "render_figures": RuleCost(399, 13),
    "render_tables": RuleCost(225, 3),
    "review_timers": RuleCost(235, 3),
    "scan_images": RuleCost(209, 6),
    "score_external": RuleCost(700, 30, runs_network=True),  # assumed: the demo has no test cohort
    "score_subgroups": RuleCost(136, 2),
    "select_final_model": RuleCost(517, 5),
    "select_mask_examples": RuleCost(272, 4),
    "select_sample": RuleCost(134, 2),
    "train_network": RuleCost(1299, 109, runs_network=True),
    "write_manifest": RuleCost(134, 2),
    "write_report": RuleCost(197, 2),
}
# These run before the audit, whose stored result may describe an earlier state of the cohort.
PRE_AUDIT_RULES = ("make_phantom", "index_cohort", "scan_images", "audit_cohort")
DEMO_IMAGE_COUNT = 200  # in one of its smaller cohorts
MB_PER_IMAGE = 0.03
MB_PER_MEGAPIXEL, LIBRARY_MB_PER_MEGAPIXEL = 25, 100  # per thread; the second in `measure_regions`
# In float32 at 224 px: weights with AdamW's state, and one training image's activations.
WEIGHTS_MB_PER_GMAC, ACTIVATIONS_MB_PER_SQRT_GMAC = 110, 65
INFERENCE_MEMORY_FRACTION, INFERENCE_BATCH_SIZE = 0.2, 32  # nothing is kept for a backward pass
MAX_PIXELS_MB, MAX_EXAM_ACTIVATIONS_MB = 1024, 4096  # the limits that models/ enforces
CUDA_HOST_MB = 6000  # assumed: the driver, its libraries and the compiler
ASSUMED_MEGAPIXELS = 12  # until the audit has measured the images

MEMORY_MARGIN, TIME_MARGIN = 1.5, 4
SNAKEMAKE_MB, STARTUP_MINUTES = 300, 10  # a cluster's job starts two Snakemake processes first
MAX_MINUTES = 48 * 60  # few partitions allow more, and a retry resumes from the cache


def bind_resources(config: ProjectConfig) -> dict[str, Callable[..., int]]:
    """Return the `resources` of any rule. Memory and time double with each retry."""

    def request_memory(wildcards: Wildcards, rulename: str, threads: int, attempt: int) -> int:
        job = WorkflowJob(rulename, dict(wildcards.items()))
        required_mb = SNAKEMAKE_MB + MEMORY_MARGIN * estimate_peak_mb(job, config, threads)
        return math.ceil(required_mb / 100) * 100 << (attempt - 1)

    def request_minutes(wildcards: Wildcards, rulename: str, threads: int, attempt: int) -> int:
        job = WorkflowJob(rulename, dict(wildcards.items()))
        required_minutes = TIME_MARGIN * estimate_seconds(job, config, threads) / 60
        return min(math.ceil(STARTUP_MINUTES + required_minutes) << (attempt - 1), MAX_MINUTES)

    # Only a resource function is told the attempt, which the launcher needs.
    def get_attempt(wildcards: Wildcards, attempt: int) -> int:
        return attempt

    return {"mem_mb": request_memory, "runtime": request_minutes, "attempt": get_attempt}


def estimate_peak_mb(job: WorkflowJob, config: ProjectConfig, thread_count: int) -> float:
    """Return the job's expected peak resident memory."""
    study = get_job_study(job, config)
    cost, size = _get_rule_cost(job, study), _read_cohort_size(job, config)
    process_count = thread_count + 1 if cost.forks and thread_count > 1 else 1
    megapixel_mb = LIBRARY_MB_PER_MEGAPIXEL if job.rule == "measure_regions" else MB_PER_MEGAPIXEL
    peak_mb = cost.peak_mb * process_count + MB_PER_IMAGE * size.images
    peak_mb += megapixel_mb * size.megapixels * thread_count
    if not (cost.runs_network and study):
        return peak_mb
    arm = study.get_arms().get(job.wildcards.get("arm", ""))
    if arm:
        backbones = [arm.backbone] if arm.trains_backbone else []
    elif job.rule == "embed_units" and (phases := study.get_phases()):
        backbones = [phases.backbone]
    else:
        backbones = study.list_backbones()
    trained_arm = arm if job.rule == "train_network" else None
    network_mb = (_estimate_network_mb(b, trained_arm, size, config.device) for b in backbones)
    return peak_mb + max(network_mb, default=0) + CUDA_HOST_MB * (config.device == "cuda")


def estimate_seconds(job: WorkflowJob, config: ProjectConfig, thread_count: int) -> float:
    """Return the estimate that `fundusflow check` prints, or else the demo's time, scaled."""
    cost, size = _get_rule_cost(job, get_job_study(job, config)), _read_cohort_size(job, config)
    machine = Machine(config.device, thread_count, REFERENCE_GFLOPS)
    if work_seconds := estimate_work(job, config, size, machine):
        decode_seconds = size.images * size.megapixels * DECODE_SECONDS_PER_MEGAPIXEL / thread_count
        return cost.cpu_seconds + work_seconds + decode_seconds * cost.runs_network
    return cost.cpu_seconds * max(1, size.images / DEMO_IMAGE_COUNT)


def _get_rule_cost(job: WorkflowJob, study: BaseStudyConfig | None) -> RuleCost:
    study_costs = study.get_rule_costs() if study else {}
    return study_costs.get(job.rule) or RULE_COSTS.get(job.rule, DEFAULT_COST)


def _estimate_network_mb(
    backbone: BackboneConfig, trained_arm: ArmConfig | None, size: CohortSize, device: str
) -> float:
    """Return the host memory for `backbone`: in training `trained_arm`, or else in inference."""
    gmacs, area_ratio = get_gmacs(backbone), (backbone.size / REFERENCE_INPUT_SIZE) ** 2
    pixels_mb = min(size.images * 3 * backbone.size**2 / 2**20, MAX_PIXELS_MB)
    image_mb = ACTIVATIONS_MB_PER_SQRT_GMAC * math.sqrt(gmacs) * area_ratio
    if trained_arm is None:
        activations_mb = INFERENCE_BATCH_SIZE * image_mb * INFERENCE_MEMORY_FRACTION
    elif trained_arm.sequence:
        frame_count = trained_arm.training.batch_size * trained_arm.sequence.frames.count
        activations_mb = min(frame_count * image_mb, MAX_EXAM_ACTIVATIONS_MB)
    else:
        frozen_fraction = backbone.frozen_stages / 4 if backbone.pretrained else 0
        stored_fraction = max(1 - frozen_fraction, INFERENCE_MEMORY_FRACTION)
        activations_mb = trained_arm.training.batch_size * image_mb * stored_fraction
    return pixels_mb + WEIGHTS_MB_PER_GMAC * gmacs + activations_mb * (device == "cpu")


def _read_cohort_size(job: WorkflowJob, config: ProjectConfig) -> CohortSize:
    """Return the audited size, or an estimate. Snakemake asks again once a job's inputs exist."""
    if (cohort_name := get_sizing_cohort(job, config)) is None:
        return CohortSize()
    if job.rule not in PRE_AUDIT_RULES:
        metadata_path = config.get_cohort_directory(cohort_name) / "work" / "metadata.json"
        # A crash can truncate the file, and planning must reach the job that rewrites it.
        with suppress(FileNotFoundError, KeyError, ValueError):
            return CohortSize.model_validate(read_json(metadata_path)["size"])
    cohort = config.cohorts[cohort_name]
    if phantom := cohort.phantom:
        eye_count = 2 * phantom.patients
        megapixels = phantom.size**2 / 1e6
        return CohortSize(images=eye_count * phantom.frames, exams=eye_count, megapixels=megapixels)
    image_count = _count_images(cohort.image_directory, config.output, config.cache)
    return CohortSize(images=image_count, exams=image_count, megapixels=ASSUMED_MEGAPIXELS)


@cache
def _count_images(image_directory: Path, *excluded_directories: Path) -> int:
    return len(list_images(image_directory, excluded_directories))
