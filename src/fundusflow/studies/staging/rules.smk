# The staging study's own rule.


rule map_layers:
    input:
        images=bind_cohort_file("work/images.parquet"),
        assignments=f"{STUDY}/work/assignments.parquet",
        models=lambda w: [
            f"{STUDY}/models/{run}"
            for run in get_study(w).list_training_runs(CONFIG.seed)
            if run.seed == CONFIG.seed
        ],
    output:
        maps=directory(f"{STUDY}/maps"),
    log:
        f"{STUDY_LOGS}/maps.log",
    conda:
        TORCH_ENV
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "studies.staging.layer_maps:map_layers",
            task=lambda w: get_study(w).labels[0],
            image_directory=get_image_directory,
            device=DEVICE,
        ),
    shell:
        RUN_STEP
