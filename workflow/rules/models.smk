# The networks of any study: pretrained weights, embeddings, training, and the saved models' use.


rule fetch_weights:
    output:
        weights=f"{CONFIG.cache}/weights/{{model}}.safetensors",
    log:
        f"{LOGS}/weights/{{model}}.log",
    priority: 1  # a missing file stops the run at its start
    localrule: True  # compute nodes often have no network
    conda:
        TORCH_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.training:fetch_weights"),
    shell:
        RUN_STEP


rule embed_units:
    input:
        images=bind_cohort_file("work/images.parquet"),
        units=f"{STUDY}/work/units.parquet",
        weights=lambda w: get_weights_file(get_study(w).get_phases().backbone),
    output:
        embeddings=f"{STUDY}/work/embeddings.npy",
    log:
        f"{STUDY_LOGS}/embed.log",
    conda:
        TORCH_ENV
    threads: NETWORK_THREADS
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "steps.training:embed_units",
            image_directory=get_image_directory,
            backbone=lambda w: get_study(w).get_phases().backbone,
            device=DEVICE,
            fixed_threads=NETWORK_THREADS,
        ),
    shell:
        RUN_STEP


# A study's models of exams share one backbone, which is the first that it lists.
rule embed_frames:
    input:
        images=bind_cohort_file("work/images.parquet"),
        assignments=f"{STUDY}/work/assignments.parquet",
        weights=lambda w: get_weights_file(get_study(w).list_backbones()[0]),
    output:
        embeddings=f"{STUDY}/work/frame_embeddings.npy",
    log:
        f"{STUDY_LOGS}/embed_frames.log",
    conda:
        TORCH_ENV
    threads: NETWORK_THREADS
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "steps.training:embed_frames",
            image_directory=get_image_directory,
            backbone=lambda w: get_study(w).list_backbones()[0],
            device=DEVICE,
            fixed_threads=NETWORK_THREADS,
        ),
    shell:
        RUN_STEP


rule train_network:
    input:
        images=bind_cohort_file("work/images.parquet"),
        metadata=bind_cohort_file("work/metadata.json"),
        assignments=f"{STUDY}/work/assignments.parquet",
        weights=lambda w: get_weights_file(get_arm(w).backbone),
        embeddings=lambda w: f"{STUDY}/work/frame_embeddings.npy" if get_arm(w).sequence else [],
        windows=lambda w: f"{STUDY}/work/phase_windows.json" if get_arm(w).sequence else [],
    output:
        predictions=f"{STUDY}/work/runs/{RUN}/predictions.parquet",
        history=f"{STUDY}/work/runs/{RUN}/history.parquet",
        models=directory(f"{STUDY}/models/{RUN}"),
    log:
        f"{STUDY_LOGS}/train/{RUN}.log",
    conda:
        TORCH_ENV
    # A head alone gains nothing from more threads.
    threads: lambda w: NETWORK_THREADS if get_arm(w).trains_backbone else 1
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "steps.training:train_network",
            cohort=lambda w: get_study(w).cohort,
            image_directory=get_image_directory,
            arm=get_arm,
            timer_boxes=lambda w: get_cohort(w).timing.box,
            max_seconds=lambda w: get_cohort(w).timing.longest,
            device=DEVICE,
            fixed_threads=lambda w: NETWORK_THREADS if get_arm(w).trains_backbone else 1,
        ),
    shell:
        RUN_STEP


rule score_external:
    input:
        images=bind_test_cohort_file("work/images.parquet"),
        units=f"{EXTERNAL}/units.parquet",
        flow=f"{EXTERNAL}/flow.parquet",
        models=bind_run_files(f"{STUDY}/models/{RUN}"),
        timestamps=lambda w: (
            bind_test_cohort_file("work/timestamps.parquet")(w)
            if get_study(w).classifies_exams()
            else []
        ),
        weights=lambda w: (
            get_weights_file(get_study(w).list_backbones()[0])
            if get_study(w).classifies_exams()
            else []
        ),
    output:
        predictions=f"{EXTERNAL}/predictions.parquet",
        flow=f"{EXTERNAL}/scored_flow.parquet",
    log:
        f"{STUDY_LOGS}/external/score.log",
    conda:
        TORCH_ENV
    threads: NETWORK_THREADS
    resources:
        **NETWORK_RESOURCES,
    params:
        **bind_step(
            "steps.prediction:score_external",
            labels=lambda w: get_study(w).labels,
            test_cohort=lambda w: get_study(w).get_test_cohort(),
            eligibility=lambda w: get_study(w).get_external_eligibility(
                get_test_cohort(w).date_order
            ),
            image_directory=lambda w: get_test_cohort(w).image_directory,
            device=DEVICE,
            fixed_threads=NETWORK_THREADS,
        ),
    shell:
        RUN_STEP


rule select_final_model:
    input:
        predictions=bind_run_files(f"{STUDY}/work/runs/{RUN}/predictions.parquet"),
        histories=bind_run_files(f"{STUDY}/work/runs/{RUN}/history.parquet"),
        models=bind_run_files(f"{STUDY}/models/{RUN}"),
        weights=lambda w: (
            get_weights_file(get_study(w).list_backbones()[0])
            if get_study(w).classifies_exams()
            else []
        ),
    output:
        history=f"{STUDY}/work/history.parquet",
        final=directory(f"{STUDY}/models/final"),
    log:
        f"{STUDY_LOGS}/final_model.log",
    conda:
        TORCH_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.training:select_final_model",
            list_prediction_files,
            selection=lambda w: get_study(w).get_model_selection(),
        ),
    shell:
        RUN_STEP
