# The radiomics study's classifiers and example images.


rule fit_lasso:
    input:
        units=f"{STUDY}/work/units.parquet",
        sample=f"{STUDY}/work/sample",
        design=f"{STUDY}/work/design.json",
    output:
        fits=f"{STUDY}/work/lasso/{{shard}}.parquet",
    log:
        f"{STUDY_LOGS}/lasso_{{shard}}.log",
    conda:
        R_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.radiomics.lasso:fit_lasso_shard",
            config=lambda w: {
                "fold_count": get_study(w).folds,
                "inner_fold_count": get_study(w).inner_folds,
                "lambda_min_ratio": get_study(w).lambda_min_ratio,
                "seed": CONFIG.seed,
            },
            repeat_count=lambda w: get_study(w).repeats,
            shard_count=len(SHARDS),
        ),
    shell:
        RUN_STEP


rule fit_multinomial:
    input:
        units=f"{STUDY}/work/units.parquet",
        sample=f"{STUDY}/work/sample",
        design=f"{STUDY}/work/design.json",
    output:
        multinomial_scores=f"{STUDY}/work/classifiers/multinomial_scores.parquet",
        null_accuracies=f"{STUDY}/work/classifiers/null_accuracies.parquet",
    log:
        f"{STUDY_LOGS}/multinomial.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.radiomics.steps:fit_multinomial",
            permutation_count=lambda w: get_study(w).permutations,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule gather_classifiers:
    input:
        units=f"{STUDY}/work/units.parquet",
        sample=f"{STUDY}/work/sample",
        design=f"{STUDY}/work/design.json",
        lasso_shards=[f"{STUDY}/work/lasso/{shard}.parquet" for shard in SHARDS],
        multinomial_scores=f"{STUDY}/work/classifiers/multinomial_scores.parquet",
    output:
        lasso_fits=f"{STUDY}/work/classifiers/lasso_fits.parquet",
        predictions=f"{STUDY}/work/classifiers/predictions.parquet",
    log:
        f"{STUDY_LOGS}/classifiers.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.radiomics.steps:gather_classifiers",
            cohort_name=lambda w: get_study(w).cohort,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule select_examples:
    input:
        units=f"{STUDY}/work/units.parquet",
        sample=f"{STUDY}/work/sample",
        design=f"{STUDY}/work/design.json",
        images=bind_cohort_file("work/images.parquet"),
    output:
        examples=directory(f"{STUDY}/examples"),
    log:
        f"{STUDY_LOGS}/examples.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "studies.radiomics.steps:select_examples",
            image_directory=get_image_directory,
            feature_config=lambda w: get_cohort(w).features[get_study(w).features[0]],
        ),
    shell:
        RUN_STEP
