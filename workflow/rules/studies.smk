# The stages of every study, whatever its kind. `studies/base.py` describes the kind's functions.


rule select_sample:
    input:
        images=bind_cohort_file("work/images.parquet"),
        metadata=bind_cohort_file("work/metadata.json"),
        timestamps=lambda w: (
            get_cohort_file(w, "work/timestamps.parquet")
            if get_study(w).requires_timestamps()
            else []
        ),
        features=list_sample_feature_files,
        user_files=lambda w: list(get_study(w).list_user_files().values()),
    output:
        units=f"{STUDY}/work/units.parquet",
        splits=f"{STUDY}/work/splits.parquet",
        splits_csv=f"{STUDY}/splits.csv",
        flow=f"{STUDY}/work/selection_flow.parquet",
        sample=directory(f"{STUDY}/work/sample"),
    log:
        f"{STUDY_LOGS}/select.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.studies:select_sample",
            list_sample_feature_files,
            hook=lambda w: get_study(w).get_hook("sample", "select_sample"),
            config=lambda w: get_study(w).get_stage_settings("sample"),
            date_order=lambda w: get_cohort(w).date_order,
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule plan_study:
    input:
        metadata=bind_cohort_file("work/metadata.json"),
        units=f"{STUDY}/work/units.parquet",
        splits=f"{STUDY}/work/splits.parquet",
        flow=f"{STUDY}/work/selection_flow.parquet",
        sample=f"{STUDY}/work/sample",
        phases=lambda w: f"{STUDY}/work/phases.parquet" if get_study(w).get_phases() else [],
        windows=lambda w: f"{STUDY}/work/phase_windows.json" if get_study(w).get_phases() else [],
    output:
        assignments=f"{STUDY}/work/assignments.parquet",
        design=f"{STUDY}/work/design.json",
        flow=f"{STUDY}/work/flow.parquet",
    log:
        f"{STUDY_LOGS}/plan.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.studies:plan_study",
            hook=lambda w: get_study(w).get_hook("sample", "plan_study"),
            config=lambda w: get_study(w).get_stage_settings("sample"),
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule gather_predictions:
    input:
        predictions=list_prediction_files,
    output:
        predictions=f"{STUDY}/predictions.parquet",
    log:
        f"{STUDY_LOGS}/predictions.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step("steps.studies:gather_predictions", list_prediction_files),
    shell:
        RUN_STEP


rule analyse_study:
    input:
        unpack(bind_stage_inputs("analysis")),
        metadata=bind_cohort_file("work/metadata.json"),
        features=list_feature_files,
        units=f"{STUDY}/work/units.parquet",
        sample=f"{STUDY}/work/sample",
        assignments=f"{STUDY}/work/assignments.parquet",
        design=f"{STUDY}/work/design.json",
        flow=f"{STUDY}/work/flow.parquet",
        predictions=f"{STUDY}/predictions.parquet",
        history=lambda w: f"{STUDY}/work/history.parquet" if get_study(w).get_arms() else [],
        external_units=lambda w: (
            f"{EXTERNAL}/units.parquet" if get_study(w).get_test_cohort() else []
        ),
    output:
        data=directory(f"{STUDY}/data"),
    log:
        f"{STUDY_LOGS}/analyse.log",
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.studies:analyse_study",
            list_feature_files,
            hook=lambda w: get_study(w).get_hook("analysis", "analyse_study"),
            config=lambda w: get_study(w).get_stage_settings("analysis"),
            seed=CONFIG.seed,
        ),
    shell:
        RUN_STEP


rule render_tables:
    input:
        unpack(bind_stage_inputs("tables")),
        data=f"{STUDY}/data",
        flow=f"{STUDY}/work/flow.parquet",
    output:
        tables=directory(f"{STUDY}/tables"),
    log:
        f"{STUDY_LOGS}/tables.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.rendering:render_tables",
            build_tables=lambda w: get_study(w).get_hook("tables", "build_tables"),
            build_text=lambda w: get_study(w).get_hook("text", "build_text"),
            config=lambda w: get_study(w).get_stage_settings("tables"),
            style=CONFIG.style.get_table_style(),
        ),
    shell:
        RUN_STEP


rule render_figures:
    input:
        unpack(bind_stage_inputs("figures")),
        data=f"{STUDY}/data",
        flow=f"{STUDY}/work/flow.parquet",
    output:
        figures=directory(f"{STUDY}/figures"),
    log:
        f"{STUDY_LOGS}/figures.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.rendering:render_figures",
            build_figures=lambda w: get_study(w).get_hook("figures", "build_figures"),
            config=lambda w: get_study(w).get_stage_settings("figures"),
            style=CONFIG.style.get_figure_style(),
        ),
    shell:
        RUN_STEP
