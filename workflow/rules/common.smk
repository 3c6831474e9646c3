# The validated config, and the names that the rule files share.

from importlib.metadata import version

from fundusflow.core.files import PACKAGE_DIRECTORY
from fundusflow.runtime.environments import get_environment_file
from fundusflow.runtime.session import DEVICE_VARIABLE, Session
from fundusflow.runtime.wiring import RUN_PATTERN as RUN
from fundusflow.runtime.wiring import RUN_STEP, get_source_commit, match_any

SESSION = Session(workflow, config)
CONFIG = SESSION.config
TARGETS = SESSION.targets
SNAKEMAKE_VERSION = version("snakemake")
STUDY_RULE_FILES = sorted(map(str, PACKAGE_DIRECTORY.glob("studies/*/rules.smk")))

OUTPUT = str(CONFIG.output)
LOGS = str(SESSION.log_directory)
COHORT = f"{OUTPUT}/cohorts/{{cohort}}"
STUDY = f"{OUTPUT}/studies/{{study}}"
EXTERNAL = f"{STUDY}/work/external"
COHORT_LOGS = f"{LOGS}/cohorts/{{cohort}}"
STUDY_LOGS = f"{LOGS}/studies/{{study}}"
SHARDS = range(CONFIG.shards)

CONTEXT = SESSION.context
bind_cohort_file = CONTEXT.bind_cohort_file
bind_run_files = CONTEXT.bind_run_files
bind_stage_inputs = CONTEXT.bind_stage_inputs
bind_step = CONTEXT.bind_step
bind_test_cohort_file = CONTEXT.bind_test_cohort_file
get_arm = CONTEXT.get_arm
get_cohort = CONTEXT.get_cohort
get_cohort_file = CONTEXT.get_cohort_file
get_cohort_name = CONTEXT.get_cohort_name
get_cohort_studies = CONTEXT.get_cohort_studies
get_feature_config = CONTEXT.get_feature_config
get_image_directory = CONTEXT.get_image_directory
get_study = CONTEXT.get_study
get_test_cohort = CONTEXT.get_test_cohort
get_weights_file = TARGETS.get_weights_file
list_feature_files = CONTEXT.list_feature_files
list_prediction_files = CONTEXT.list_prediction_files
match_studies = CONTEXT.match_studies


wildcard_constraints:
    cohort=r"[\w-]+",
    study=r"[\w-]+",
    name=r"[\w-]+",
    arm=r"[\w-]+",
    task=r"[\w-]+",
    seed=r"\d+",
    shard=r"\d+",


onstart:
    SESSION.handle_start()


onsuccess:
    SESSION.handle_success()


onerror:
    SESSION.handle_error()


def list_feature_settings(wildcards):
    """Return the settings files of the feature tables that the cohort's studies read."""
    return TARGETS.list_feature_settings(wildcards.cohort)


def list_sample_feature_files(wildcards):
    """Return the feature tables from which the study selects its sample."""
    return list_feature_files(wildcards) if get_study(wildcards).requires_features() else []


def list_final_outputs():
    """Return the manifest, and the files that report.smk flags for `snakemake --report`."""
    return [TARGETS.manifest_file, *REPORT_FILES]
