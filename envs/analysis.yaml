# Sheets, images, timers, texture, tables and figures.
# The lock beside this file is what gets installed: after a change, run scripts/lock.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - tesseract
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
      - charset-normalizer
      - jinja2
      - matplotlib
      - numba
      - pytesseract
      - python-calamine
      - python-docx
      - scikit-learn
