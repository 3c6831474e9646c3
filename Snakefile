import sys
from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")
ROOT = Path(str(workflow.current_basedir))
sys.path.insert(0, str(ROOT / "src"))

# Snakemake merges config files, which would add the demo's studies to the user's.
if not workflow.overwrite_configfiles:

    configfile: ROOT / "config.yaml"


include: "workflow/rules/common.smk"
include: "workflow/rules/resources.smk"
include: "workflow/rules/phantom.smk"
include: "workflow/rules/cohort.smk"
include: "workflow/rules/timing.smk"
include: "workflow/rules/features.smk"
include: "workflow/rules/studies.smk"
include: "workflow/rules/phases.smk"
include: "workflow/rules/models.smk"
include: "workflow/rules/evaluation.smk"
include: "workflow/rules/report.smk"


for rule_file in STUDY_RULE_FILES:

    include: rule_file


rule all:
    default_target: True
    input:
        list_final_outputs(),
    params:
        captions=CAPTIONS,
