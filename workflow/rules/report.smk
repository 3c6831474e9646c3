# The report, the manifest, `snakemake figures` and `snakemake --report`.

from fundusflow.release.manifest import RENDER_STAGES
from fundusflow.runtime.captions import Captions

CAPTIONS = Captions()
# These are inputs of `all`. Snakemake's report prints the params of the job that flags a file, and
# the params of other jobs contain paths.
report_page = report(TARGETS.report_file, caption="workflow/report/report.rst", category="Report")
REPORT_FILES = [report_page]
for section in TARGETS.sections:
    for stage in sorted(RENDER_STAGES):
        flagged_directory = report(
            section[stage],
            patterns=[CAPTIONS.register_directory(stage, section[stage])],
            caption="workflow/report/caption.rst",
            category=section["title"].replace(":", ""),  # it becomes a link target
            subcategory=stage.capitalize(),
        )
        REPORT_FILES.append(flagged_directory)


report: "../report/workflow.rst"


rule figures:
    input:
        TARGETS.manifest_file,
    localrule: True


rule write_report:
    input:
        sections=[section[stage] for section in TARGETS.sections for stage in RENDER_STAGES],
        packages=TARGETS.package_files,
    output:
        report=TARGETS.report_file,
    log:
        f"{LOGS}/report.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.rendering:write_report",
            sections=TARGETS.sections,
            snakemake_version=SNAKEMAKE_VERSION,
        ),
    shell:
        RUN_STEP


for environment in TARGETS.environments:

    rule:
        name:
            f"list_packages_{environment.replace('-', '_')}"
        output:
            packages=f"{OUTPUT}/work/packages/{environment}.json",
            lock=f"{OUTPUT}/work/packages/{environment}.yaml",
        log:
            f"{LOGS}/packages/{environment}.log",
        localrule: True
        conda:
            get_environment_file(environment)
        resources:
            **RESOURCES,
        params:
            **bind_step("steps.packages:list_packages"),
        shell:
            RUN_STEP


rule write_manifest:
    input:
        results=[*TARGETS.deliverables, TARGETS.report_file],
        metadata=TARGETS.metadata_files,
        # A function, since Snakemake's report would print the path of a user's own weights.
        weights=lambda w: TARGETS.weights_files,
        features=TARGETS.feature_tables,
        feature_settings=TARGETS.feature_settings,
        packages=TARGETS.package_files,
        locks=[path.removesuffix(".json") + ".yaml" for path in TARGETS.package_files],
    output:
        manifest=TARGETS.manifest_file,
    log:
        f"{LOGS}/manifest.log",
    localrule: True
    conda:
        ANALYSIS_ENV
    resources:
        **RESOURCES,
    params:
        **bind_step(
            "steps.manifest:write_manifest",
            config=CONFIG.redact(),
            input_files=CONFIG.list_input_files(),
            sections=TARGETS.sections,
            commit=get_source_commit(),
            snakemake_version=SNAKEMAKE_VERSION,
        ),
    shell:
        RUN_STEP
