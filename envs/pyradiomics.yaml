# pyradiomics has wheels only for old Pythons and NumPy 1, so it lives apart.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.9
  - numpy<2
  - pip
  - pip:
      - numpy<2
      - pyradiomics==3.1.0
