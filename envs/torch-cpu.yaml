# Networks on the CPU. PyTorch comes from conda-forge, since PyPI's adds 4 GB of CUDA libraries.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pytorch-cpu
  - torchvision * cpu*
  - pip
  - pip:
      # The bound on Pillow replaces the copy from conda, so that every environment decodes images alike.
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
