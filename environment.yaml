# The environment that runs Snakemake. Each rule has its own, in envs/.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - conda>=25
  - packaging<26
  - pip
  - pip:
      - snakemake[reports]>=9.27.2,<10
      - snakemake-executor-plugin-slurm>=2.8,<3
      - jsonschema
      - pydantic
      - python-calamine
      - pyyaml
      - rich
      - typer
