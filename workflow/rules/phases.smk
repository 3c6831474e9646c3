# Phases, for any study whose config has `get_phases` and whose units have `seconds`.


rule assign_phases:
    input:
        units=f"{STUDY}/work/units.parquet",
        splits=f"{STUDY}/work/splits.parquet",
        embeddings=lambda w: (
            f"{STUDY}/work/embeddings.npy"
            if get_study(w).get_phases().scheme == "calibrated"
            else []
        ),
    output:
        table=f"{STUDY}/work/phases.parquet",
        csv=f"{STUDY}/phases.csv",
        windows=f"{STUDY}/work/phase_windows.json",
    log:
        f"{STUDY_LOGS}/phases.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.phases:assign_phases", scheme=lambda w: get_study(w).get_phases().scheme),
    shell:
        RUN_STEP


rule describe_phases:
    input:
        units=f"{STUDY}/work/units.parquet",
        splits=f"{STUDY}/work/splits.parquet",
        phases=f"{STUDY}/work/phases.parquet",
        windows=f"{STUDY}/work/phase_windows.json",
        embeddings=lambda w: (
            f"{STUDY}/work/embeddings.npy" if get_study(w).get_phases().requires_embeddings else []
        ),
    output:
        calibration=directory(f"{STUDY}/calibration"),
    log:
        f"{STUDY_LOGS}/calibration.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.phases:describe_phases",
            phases=lambda w: get_study(w).get_phases(),
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
