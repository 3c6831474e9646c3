usage:
  mandatory-flags:
    desc: >-
      Run in a clone, and name your config with --configfile; without one, the demo runs.
      snakedeploy cannot deploy this workflow, whose steps are a Python package beside the rules.
    flags: --configfile config.yaml
  software-stack-deployment:
    conda: true
    apptainer: false
    apptainer+conda: false
  report: true
