# Checks. scripts/test installs these together with the driver, analysis, torch-cpu, r and pyfeats.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - pip
  - pip:
      - openpyxl
      - statsmodels
      - pytest
      - pytest-xdist
      - hypothesis
      - ruff
      - mypy
      - types-PyYAML
      - types-jsonschema
      - snakefmt
      - import-linter
      - py-spy
      - py-rattler>=0.30,<0.31
