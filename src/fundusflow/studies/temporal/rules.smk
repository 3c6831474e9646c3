# The temporal study's own rules. The shared rules select, train, analyse and render.

from fundusflow.config.studies.temporal import TemporalConfig


rule list_frames:
    input:
        units=f"{STUDY}/work/units.parquet",
        splits=f"{STUDY}/work/splits.parquet",
        windows=f"{STUDY}/work/phase_windows.json",
    output:
        frames=f"{STUDY}/frames.csv",
    log:
        f"{STUDY_LOGS}/frames.log",
    wildcard_constraints:
        study=match_studies(TemporalConfig),
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("studies.temporal.sample:list_frames", selection=lambda w: get_study(w).frames),
    shell:
        RUN_STEP


rule compute_filmstrips:
    input:
        images=bind_cohort_file("work/images.parquet"),
        assignments=f"{STUDY}/work/assignments.parquet",
        predictions=f"{STUDY}/predictions.parquet",
        models=bind_run_files(f"{STUDY}/models/{RUN}"),
        weights=lambda w: get_weights_file(get_study(w).get_frame_backbone()),
    output:
        filmstrips=f"{STUDY}/filmstrips.parquet",
    log:
        f"{STUDY_LOGS}/filmstrips.log",
    wildcard_constraints:
        study=match_studies(TemporalConfig),
    conda:
        TORCH_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.temporal.filmstrips:compute_filmstrips",
            image_directory=get_image_directory,
        ),
    shell:
        RUN_STEP
