# The rules that only an acquisition-effect study has.

from fundusflow.config.studies.acquisition_effect import EffectConfig


rule train_baseline:
    input:
        assignments=f"{STUDY}/work/assignments.parquet",
        design=f"{STUDY}/work/design.json",
        features=list_feature_files,
    output:
        predictions=f"{STUDY}/work/baseline.parquet",
    log:
        f"{STUDY_LOGS}/baseline.log",
    wildcard_constraints:
        study=match_studies(EffectConfig),
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.acquisition_effect.baseline:train_baseline",
            list_feature_files,
            cohort=lambda w: get_study(w).cohort,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule fit_mixed_models:
    input:
        predictions=f"{STUDY}/predictions.parquet",
        assignments=f"{STUDY}/work/assignments.parquet",
        units=f"{STUDY}/work/units.parquet",
        design=f"{STUDY}/work/design.json",
    output:
        data=directory(f"{STUDY}/work/mixed/{{task}}"),
    log:
        f"{STUDY_LOGS}/mixed/{{task}}.log",
    wildcard_constraints:
        study=match_studies(EffectConfig),
    conda:
        R_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("studies.acquisition_effect.mixed_models:fit_mixed_models"),
    shell:
        RUN_STEP


# Grad-CAM of an arm's first label and first seed.
rule map_saliency:
    input:
        images=bind_cohort_file("work/images.parquet"),
        assignments=f"{STUDY}/work/assignments.parquet",
        design=f"{STUDY}/work/design.json",
        models=lambda w: f"{STUDY}/models/{RUN}".format(
            **w, task=get_study(w).labels[0], seed=CONFIG.seed
        ),
        predictions=lambda w: f"{STUDY}/work/runs/{RUN}/predictions.parquet".format(
            **w, task=get_study(w).labels[0], seed=CONFIG.seed
        ),
    output:
        saliency=directory(f"{STUDY}/saliency/{{arm}}"),
    log:
        f"{STUDY_LOGS}/saliency/{{arm}}.log",
    wildcard_constraints:
        study=match_studies(EffectConfig),
    conda:
        TORCH_ENV
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "studies.acquisition_effect.saliency:map_saliency",
            image_directory=get_image_directory,
            saliency=lambda w: get_study(w).saliency,
            device=DEVICE,
            resample_count=lambda w: get_study(w).resamples,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
