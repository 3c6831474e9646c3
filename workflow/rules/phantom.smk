# A synthetic cohort, which then enters the workflow like any other.


rule make_phantom:
    output:
        images=directory(f"{COHORT}/phantom/images"),
        sheet=f"{COHORT}/phantom/sheet.csv",
        ground_truth=f"{COHORT}/phantom/truth.csv",
        lesion_masks=directory(f"{COHORT}/phantom/lesions"),
    log:
        f"{COHORT_LOGS}/make_phantom.log",
    conda:
        ANALYSIS_ENV
    threads: 4
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "synthetic.phantom:make_phantom",
            config=lambda w: get_cohort(w).phantom,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
