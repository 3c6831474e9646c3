# Snakemake finds this beside the Snakefile. `runtime/profiles.py` computes the values.
__use_yte__: true
__definitions__:
  - import importlib.util, sys
  - options = {}
  - |
    if importlib.util.find_spec("fundusflow"):
        from fundusflow.runtime.profiles import build_workflow_profile
        options = build_workflow_profile(sys.argv[1:])

rerun-incomplete: true # after a kill, the same command resumes
resources: ?options.get("resources")
max-jobs-per-timespan: ?options.get("max-jobs-per-timespan")
forcerun: ?options.get("forcerun")
