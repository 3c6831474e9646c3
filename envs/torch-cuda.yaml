# Networks on an NVIDIA GPU. PyPI's build is the same on every host, whereas conda would
# pick a CPU build on a cluster's login node and reuse it on the GPU nodes.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - numpy<2.6 # as numba requires
      - pandas
      - pyarrow
      - pydantic
      - scipy
      - opencv-python-headless
      - pillow>=13.1
      - pydicom
      - pylibjpeg
      - pylibjpeg-libjpeg<2.5 # later wheels need a newer glibc than RHEL 8 has
      - pylibjpeg-openjpeg
      - safetensors
      - timm
      - torch
      - torchvision
