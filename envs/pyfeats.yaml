# The pyfeats library, for matching published values. scripts/lock adds pyfeats itself.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - numpy<2.6 # as numba requires
      - mahotas
      - matplotlib
      - opencv-python-headless
      - pywavelets
      - scikit-image
      - scipy
