# Ingest: from a directory of images and a sheet to the `images` table, its audit and its report.

from fundusflow.project.inputs import hash_cohort_inputs


rule index_cohort:
    input:
        phantom=lambda w: (
            [get_image_directory(w), get_cohort(w).sheet] if get_cohort(w).phantom else []
        ),
    output:
        rows=f"{COHORT}/work/rows.parquet",
        findings=f"{COHORT}/work/sheet_findings.parquet",
        metadata=f"{COHORT}/work/sheet_metadata.json",
    log:
        f"{COHORT_LOGS}/index.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.ingest:index_cohort",
            source=lambda w: get_cohort(w).get_source(),
            skipped_directories=[OUTPUT, str(CONFIG.cache)],
            inputs_hash=lambda w: hash_cohort_inputs(get_cohort(w), [CONFIG.output, CONFIG.cache]),
        ),
    shell:
        RUN_STEP


rule scan_images:
    input:
        rows=f"{COHORT}/work/rows.parquet",
    output:
        scans=f"{COHORT}/work/scans/{{shard}}.parquet",
    log:
        f"{COHORT_LOGS}/scan_{{shard}}.log",
    conda:
        ANALYSIS_ENV
    threads: SHARD_THREADS
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.ingest:scan_images",
            image_directory=get_image_directory,
            shard_count=len(SHARDS),
            timer_boxes=lambda w: get_cohort(w).timing.box,
        ),
    shell:
        RUN_STEP


rule audit_cohort:
    input:
        rows=f"{COHORT}/work/rows.parquet",
        findings=f"{COHORT}/work/sheet_findings.parquet",
        metadata=f"{COHORT}/work/sheet_metadata.json",
        scans=[f"{COHORT}/work/scans/{shard}.parquet" for shard in SHARDS],
    output:
        images=f"{COHORT}/work/audited.parquet",
        findings=f"{COHORT}/work/findings.parquet",
        flow=f"{COHORT}/work/flow.parquet",
        metadata=f"{COHORT}/work/metadata.json",
        verdict=f"{COHORT}/work/verdict.json",
        images_csv=f"{COHORT}/images.csv",
        audit_csv=f"{COHORT}/audit.csv",
    log:
        f"{COHORT_LOGS}/audit.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.ingest:audit_cohort", config=lambda w: get_cohort(w).audit),
    shell:
        RUN_STEP


rule accept_cohort:
    input:
        images=f"{COHORT}/work/audited.parquet",
        verdict=f"{COHORT}/work/verdict.json",
        audit_csv=f"{COHORT}/audit.csv",
    output:
        images=f"{COHORT}/work/images.parquet",
    log:
        f"{COHORT_LOGS}/accept.log",
    retries: 0
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.ingest:accept_cohort"),
    shell:
        RUN_STEP


rule render_cohort_tables:
    input:
        images=f"{COHORT}/work/images.parquet",
        findings=f"{COHORT}/work/findings.parquet",
        flow=f"{COHORT}/work/flow.parquet",
        metadata=f"{COHORT}/work/metadata.json",
        timers=lambda w: (
            f"{COHORT}/work/timer_evidence.parquet" if CONFIG.requires_timestamps(w.cohort) else []
        ),
        features=list_feature_settings,
        splits=lambda w: [
            f"{STUDY}/work/splits.parquet".format(study=name) for name in get_cohort_studies(w)
        ],
        phases=lambda w: [
            f"{STUDY}/work/phases.parquet".format(study=name)
            for name, study in get_cohort_studies(w).items()
            if study.get_phases()
        ],
    output:
        tables=directory(f"{COHORT}/tables"),
    log:
        f"{COHORT_LOGS}/tables.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.cohort_report:render_cohort_tables",
            audit=lambda w: get_cohort(w).audit,
            study_labels=lambda w: {
                name: study.labels for name, study in get_cohort_studies(w).items()
            },
            style=CONFIG.style.get_table_style(),
        ),
    shell:
        RUN_STEP


rule select_mask_examples:
    input:
        images=f"{COHORT}/work/images.parquet",
        scans=[f"{COHORT}/work/scans/{shard}.parquet" for shard in SHARDS],
    output:
        examples=f"{COHORT}/work/masks.parquet",
    log:
        f"{COHORT_LOGS}/select_masks.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.cohort_report:select_mask_examples", image_directory=get_image_directory),
    shell:
        RUN_STEP


rule render_cohort_figures:
    input:
        images=f"{COHORT}/work/images.parquet",
        flow=f"{COHORT}/work/flow.parquet",
        examples=f"{COHORT}/work/masks.parquet",
    output:
        figures=directory(f"{COHORT}/figures"),
        masks=f"{COHORT}/masks.png",
    log:
        f"{COHORT_LOGS}/figures.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.cohort_report:render_cohort_figures",
            style=CONFIG.style.get_figure_style(),
        ),
    shell:
        RUN_STEP


# Only `fundusflow check` requests this output.
rule preview_cohort:
    input:
        images=f"{COHORT}/work/audited.parquet",
        findings=f"{COHORT}/work/findings.parquet",
        metadata=f"{COHORT}/work/metadata.json",
        verdict=f"{COHORT}/work/verdict.json",
    output:
        preview=f"{COHORT}/work/preview.json",
    log:
        f"{COHORT_LOGS}/preview.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.preview:preview_cohort",
            studies=get_cohort_studies,
            date_order=lambda w: get_cohort(w).date_order,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP
