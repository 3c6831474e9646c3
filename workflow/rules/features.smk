# A cohort's feature tables.

from fundusflow.runtime.features import hash_feature_library, hash_region_export

FEATURE_WORK = f"{COHORT}/work/features/{{name}}"


rule extract_texture:
    input:
        images=f"{COHORT}/work/images.parquet",
    output:
        rows=f"{FEATURE_WORK}/texture_{{shard}}.json",
    log:
        f"{COHORT_LOGS}/features_{{name}}_{{shard}}.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.features:extract_texture",
            image_directory=get_image_directory,
            shard_count=len(SHARDS),
            config=get_feature_config,
        ),
    shell:
        RUN_STEP


rule export_regions:
    input:
        images=f"{COHORT}/work/images.parquet",
        parameters=lambda w: get_feature_config(w).parameters or [],
    output:
        regions=temp(directory(f"{FEATURE_WORK}/regions_{{shard}}")),
    log:
        f"{COHORT_LOGS}/regions_{{name}}_{{shard}}.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.features:export_regions",
            image_directory=get_image_directory,
            shard_count=len(SHARDS),
            config=get_feature_config,
            library_hash=lambda w: hash_feature_library(get_feature_config(w)),
        ),
    shell:
        RUN_STEP


rule measure_regions:
    input:
        regions=f"{FEATURE_WORK}/regions_{{shard}}",
        parameters=lambda w: get_feature_config(w).parameters or [],
    output:
        rows=f"{FEATURE_WORK}/{{library}}_{{shard}}.json",
    log:
        f"{COHORT_LOGS}/features_{{name}}_{{library}}_{{shard}}.log",
    wildcard_constraints:
        library="pyfeats|pyradiomics",
    conda:
        get_environment_file("{library}")
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.feature_libraries:measure_regions",
            library=lambda w: w.library,
            scale=lambda w: get_feature_config(w).scale,
            parameters_path=lambda w: get_feature_config(w).parameters,
        ),
        # Snakemake does not remake a deleted temporary input for changed code or settings.
        export_hash=lambda w: hash_region_export(get_feature_config(w)),
    shell:
        RUN_STEP


rule gather_features:
    input:
        images=f"{COHORT}/work/images.parquet",
        rows=lambda w: [
            f"{FEATURE_WORK}/{get_feature_config(w).set}_{shard}.json" for shard in SHARDS
        ],
    output:
        table=f"{FEATURE_WORK}.parquet",
        csv=f"{COHORT}/features/{{name}}.csv",
        settings=f"{COHORT}/features/{{name}}.json",
    log:
        f"{COHORT_LOGS}/features_{{name}}.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.features:gather_features", config=get_feature_config),
    shell:
        RUN_STEP
