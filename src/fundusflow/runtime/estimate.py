"""The approximate duration of jobs, from the size of their cohorts and networks."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fundusflow.cohort.metadata import CohortSize
from fundusflow.config.cohort import FeatureConfig
from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies.base import BaseStudyConfig, NetworkStudyConfig
from fundusflow.config.training import ArmConfig, BackboneConfig
from fundusflow.runtime.engine import WorkflowJob

STARTUP_SECONDS = 2  # for any job to import its libraries
REFERENCE_GFLOPS = 100  # one core's float32 matrix products, on the machine that was measured
TIMER_SECONDS_PER_IMAGE, DECODE_SECONDS_PER_MEGAPIXEL = 0.02, 0.01
FEATURE_SECONDS_PER_MEGAPIXEL = {"texture": 0.1, "pyradiomics": 2, "pyfeats": 14}
REFERENCE_INPUT_SIZE = 224
# Billions of multiply-adds in one forward pass at that size, by a substring of the model's name.
GMACS = {"atto": 0.55, "femto": 0.8, "pico": 1.4, "nano": 2.5, "tiny": 4.5, "vit_small": 5.5}
GMACS |= {"small": 8.7, "base": 15.4, "large": 34.4, "resnet18": 1.8, "googlenet": 1.5}
DEFAULT_GMACS = 4.5
FROZEN_FRACTIONS = (0, 1 / 6, 1 / 3, 5 / 6, 1)  # of the operations, by the number of frozen stages
MIRROR_VIEW_COUNT = 4
CPU_EFFICIENCY = 0.6  # a network's throughput relative to a plain matrix product
BFLOAT16_SPEEDUP = 2.5  # in training, on a CPU with these instructions
GPU_GFLOPS = 10_000  # assumed: a workstation's GPU


@dataclass(frozen=True)
class Machine:
    """The hardware that runs a job."""

    device: str
    core_count: int
    core_gflops: float
    has_bfloat16: bool = False


class RuleEstimate(NamedTuple):
    """The total duration of a rule's jobs."""

    rule: str
    job_count: int
    seconds: float


class _Workload(NamedTuple):
    """A job's forward passes through one network. A backward pass counts as two."""

    backbone: BackboneConfig
    training_passes: float = 0
    inference_passes: float = 0  # always in float32
    is_mixed_precision: bool = False


def estimate_rules(
    jobs: Sequence[WorkflowJob],
    config: ProjectConfig,
    cohort_sizes: Mapping[str, CohortSize],
    machine: Machine,
) -> list[RuleEstimate]:
    """Return the duration of each rule's `jobs`, in order of first appearance."""
    job_counts = Counter(job.rule for job in jobs)
    network_threads = max(1, job_counts["train_network"]) * config.cpu_threads
    network_machine = replace(machine, core_count=min(machine.core_count, network_threads))
    seconds: dict[str, float] = defaultdict(float)
    for job in jobs:
        size = cohort_sizes.get(get_sizing_cohort(job, config) or "", CohortSize())
        job_machine = machine if "shard" in job.wildcards else network_machine
        seconds[job.rule] += STARTUP_SECONDS + estimate_work(job, config, size, job_machine)
    return [RuleEstimate(rule, count, seconds[rule]) for rule, count in job_counts.items()]


def get_job_study(job: WorkflowJob, config: ProjectConfig) -> BaseStudyConfig | None:
    """Return the study in the job's `study` wildcard, if it has one."""
    return config.studies.get(job.wildcards.get("study", ""))


def get_sizing_cohort(job: WorkflowJob, config: ProjectConfig) -> str | None:
    """Return the name of the cohort whose size determines the job's work, if any does."""
    if (study := get_job_study(job, config)) is None:
        return job.wildcards.get("cohort")
    return study.get_test_cohort() if job.rule.endswith("_external") else study.cohort


def estimate_work(
    job: WorkflowJob, config: ProjectConfig, size: CohortSize, machine: Machine
) -> float:
    """Return a job's seconds on a shard or in a network. Any other job is brief, and gets 0."""
    study = get_job_study(job, config)
    if "shard" not in job.wildcards:
        workload = _get_workload(job, study, size) if study else None
        return _estimate_network(workload, machine) if workload else 0
    if study:
        cost = study.get_rule_costs().get(job.rule)
        image_seconds = cost.seconds_per_image if cost else 0
    else:
        tables = config.cohorts[job.wildcards["cohort"]].features
        features = tables.get(job.wildcards.get("name", ""))
        image_seconds = _estimate_image(job.rule, features, size.megapixels)
    relative_speed = machine.core_count * machine.core_gflops / REFERENCE_GFLOPS
    return size.images * image_seconds / config.shards / relative_speed


def get_gmacs(backbone: BackboneConfig) -> float:
    """Return the billions of multiply-adds in one forward pass at REFERENCE_INPUT_SIZE."""
    return next((gmacs for name, gmacs in GMACS.items() if name in backbone.model), DEFAULT_GMACS)


def format_duration(seconds: float) -> str:
    """Format `seconds` as a whole number of the largest suitable unit ("3 h")."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def _estimate_image(rule: str, features: FeatureConfig | None, megapixels: float) -> float:
    """Return the seconds that a cohort's sharded `rule` takes per image, on a reference core."""
    decode_seconds = DECODE_SECONDS_PER_MEGAPIXEL * megapixels
    if features is None or rule == "export_regions":
        return decode_seconds + TIMER_SECONDS_PER_IMAGE * (rule == "read_timers")
    if isinstance(features.diameter, int):
        megapixels = features.diameter**2 / 1e6
    return decode_seconds + FEATURE_SECONDS_PER_MEGAPIXEL[features.set] * megapixels


def _estimate_network(workload: _Workload, machine: Machine) -> float:
    training_passes, gflops = workload.training_passes, _get_gflops(workload.backbone)
    if machine.device == "cuda":
        return (training_passes + workload.inference_passes) * gflops / GPU_GFLOPS
    if machine.has_bfloat16 and workload.is_mixed_precision:
        training_passes /= BFLOAT16_SPEEDUP
    throughput = CPU_EFFICIENCY * machine.core_gflops * machine.core_count
    return (training_passes + workload.inference_passes) * gflops / throughput


def _get_workload(job: WorkflowJob, study: BaseStudyConfig, size: CohortSize) -> _Workload | None:
    """Return the network passes of `job`, or None if it makes too few to matter."""
    if job.rule == "embed_units" and (phases := study.get_phases()):
        return _Workload(phases.backbone, inference_passes=size.images)
    if not isinstance(study, NetworkStudyConfig):
        return None
    if job.rule == "embed_frames":
        backbone = next(arm.backbone for arm in study.get_arms().values() if arm.sequence)
        return _Workload(backbone, inference_passes=size.images)
    if job.rule == "train_network":
        arm = study.get_arms()[job.wildcards["arm"]]
        return _get_training_workload(study, arm, size) if arm.trains_backbone else None
    if job.rule == "score_external":
        arms = study.get_arms()
        run_count = sum(arms[run.arm].trains_backbone for run in study.list_training_runs(0))
        model_count = max(1, run_count * (study.get_holdout_count() or study.splits.folds))
        view_count = max(map(_count_views, arms.values()))
        backbone = max(study.list_backbones(), key=_get_gflops)
        return _Workload(backbone, inference_passes=size.images * model_count * view_count)
    return None


def _get_training_workload(
    study: NetworkStudyConfig, arm: ArmConfig, size: CohortSize
) -> _Workload:
    image_count = size.images
    if sequence := arm.sequence:
        frame_count = sequence.frames.count if sequence.architecture.is_sequence else 1
        image_count = min(image_count, frame_count * size.exams)
    test_fractions, validation_fraction = _list_test_fractions(study, size), study.splits.validation
    models_per_image = study.count_training_passes(test_fractions)
    frozen_fraction = FROZEN_FRACTIONS[arm.backbone.frozen_stages] if arm.backbone.pretrained else 0
    # Without augmentation, the frozen stages run once and their output is cached.
    epoch_passes = (3 - 2 * validation_fraction) * (1 - frozen_fraction)
    epoch_passes += frozen_fraction * arm.training.augment
    training_passes = frozen_fraction + models_per_image * arm.training.epochs * epoch_passes
    scoring_passes = sum(test_fractions) + models_per_image * validation_fraction
    return _Workload(
        arm.backbone,
        training_passes=image_count * training_passes,
        inference_passes=image_count * scoring_passes * _count_views(arm),
        is_mixed_precision=arm.training.precision == "mixed",
    )


def _list_test_fractions(study: NetworkStudyConfig, size: CohortSize) -> list[float]:
    """Return the held-out fraction of each fold or holdout."""
    splits = study.splits
    if holdout_count := study.get_holdout_count():
        return [splits.test] * holdout_count
    if size.given_test_fraction and splits.use_given:
        return [size.given_test_fraction]
    return [1 / splits.folds] * splits.folds if splits.folds > 1 else [splits.test]


def _count_views(arm: ArmConfig) -> int:
    return MIRROR_VIEW_COUNT if arm.training.mirror_views else 1


def _get_gflops(backbone: BackboneConfig) -> float:
    return 2 * get_gmacs(backbone) * (backbone.size / REFERENCE_INPUT_SIZE) ** 2
