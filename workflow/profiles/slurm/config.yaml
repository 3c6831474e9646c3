# A SLURM cluster with GPUs. docs/clusters.md shows how to add an account and partitions.
__use_yte__: true
__definitions__:
  - import os
  - has_accounting = os.system("sacct --starttime now >/dev/null 2>&1") == 0

use-conda: true
executor: slurm
jobs: 50
local-cores: 2
retries: 2
latency-wait: 60
resources:
  gpu: 8 # GPUs at once; 0 on a cluster without any
# Without an accounting database sacct knows no job, and Snakemake would wait for ever.
slurm-status-command: ?"sacct" if has_accounting else "squeue"
slurm-init-seconds-before-status-checks: 10
slurm-pass-command-as-script: true
