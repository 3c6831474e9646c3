# Each frame's time since injection.

from pathlib import Path

from fundusflow.config.cohort import TimingConfig
from fundusflow.project.inputs import TIMER_REVIEW_FILES


rule read_timers:
    input:
        images=f"{COHORT}/work/images.parquet",
    output:
        readings=f"{COHORT}/work/timers/{{shard}}.parquet",
    log:
        f"{COHORT_LOGS}/timers_{{shard}}.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.timing:read_timers",
            image_directory=get_image_directory,
            shard_count=len(SHARDS),
            timer_boxes=lambda w: get_cohort(w).timing.box,
        ),
    shell:
        RUN_STEP


rule gather_timestamps:
    input:
        images=f"{COHORT}/work/images.parquet",
        readings=[f"{COHORT}/work/timers/{shard}.parquet" for shard in SHARDS],
        corrections=lambda w: get_cohort(w).timing.corrections or [],
        checked=lambda w: get_cohort(w).timing.checked or [],
    output:
        evidence=f"{COHORT}/work/timer_evidence.parquet",
        table=f"{COHORT}/work/timestamps.parquet",
        csv=f"{COHORT}/timestamps.csv",
    log:
        f"{COHORT_LOGS}/timestamps.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        # Only the keys that decide the times, since a rerun invalidates every study that uses them.
        **bind_step(
            "steps.timing:gather_timestamps",
            config=lambda w: TimingConfig(
                corrections=get_cohort(w).timing.corrections,
                checked=get_cohort(w).timing.checked,
                column=get_cohort(w).timing.column,
                longest=get_cohort(w).timing.longest,
            ),
        ),
    shell:
        RUN_STEP


# The outputs are files, not their directory, so a rerun deletes no copy that the user saved there.
rule review_timers:
    input:
        evidence=f"{COHORT}/work/timer_evidence.parquet",
    output:
        **{Path(name).stem: f"{COHORT}/timers/{name}" for name in TIMER_REVIEW_FILES},
    log:
        f"{COHORT_LOGS}/timer_review.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.timing:review_timers",
            image_directory=get_image_directory,
            sample_size=lambda w: get_cohort(w).timing.sample,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
