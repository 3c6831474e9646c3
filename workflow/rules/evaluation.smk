# External validation and subgroups, for any study. Saved models score the `test_cohort` in jobs of
# their own (`score_external`), so nothing can be refitted and adding the cohort retrains nothing.


rule select_external:
    input:
        training_images=bind_cohort_file("work/images.parquet"),
        training_metadata=bind_cohort_file("work/metadata.json"),
        images=bind_test_cohort_file("work/images.parquet"),
        metadata=bind_test_cohort_file("work/metadata.json"),
    output:
        units=f"{EXTERNAL}/units.parquet",
        flow=f"{EXTERNAL}/flow.parquet",
    log:
        f"{STUDY_LOGS}/external/select.log",
    priority: 10  # mismatched labels should stop the run before training starts
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.evaluation:select_external",
            labels=lambda w: get_study(w).labels,
            test_cohort=lambda w: get_study(w).get_test_cohort(),
            eligibility=lambda w: get_study(w).get_external_eligibility(
                get_test_cohort(w).date_order
            ),
        ),
    shell:
        RUN_STEP


rule analyse_external:
    input:
        predictions=f"{EXTERNAL}/predictions.parquet",
        flow=f"{EXTERNAL}/flow.parquet",
    output:
        data=directory(f"{STUDY}/external"),
    log:
        f"{STUDY_LOGS}/external/analyse.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.evaluation:analyse_external",
            resample_count=lambda w: get_study(w).resamples,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule assign_subgroups:
    input:
        images=bind_cohort_file("work/images.parquet"),
        units=f"{STUDY}/work/units.parquet",
    output:
        groups=f"{STUDY}/work/groups.parquet",
    log:
        f"{STUDY_LOGS}/groups.log",
    priority: 10  # a refused column should stop the run before training starts
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.evaluation:assign_subgroups", subgroups=lambda w: get_study(w).list_subgroups()
        ),
    shell:
        RUN_STEP


rule score_subgroups:
    input:
        predictions=f"{STUDY}/predictions.parquet",
        groups=f"{STUDY}/work/groups.parquet",
        assignments=f"{STUDY}/work/assignments.parquet",
    output:
        metrics=f"{STUDY}/subgroups.parquet",
    log:
        f"{STUDY_LOGS}/subgroups.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.evaluation:score_subgroups",
            resample_count=lambda w: get_study(w).resamples,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
