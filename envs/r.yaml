# Statistics in R, through rpy2.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - rpy2
  - libopenblas
  # glmmTMB must load the TMB that it was built with.
  - r-glmmtmb=1.1.14
  - r-tmb=1.9.19
  - r-emmeans
  - r-car
  - r-performance
  - r-glmnet
  - r-proc
  - pip
  - pip:
      - numpy<2.6 # as numba requires
      - pandas
      - pyarrow
      - pydantic
      - scipy
      - scikit-learn
