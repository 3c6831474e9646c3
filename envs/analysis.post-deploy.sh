#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "3117103282 1536" ]; then
    pip_install \
        annotated-types==0.9.0 \
        charset-normalizer==3.5.3 \
        cloudpickle==3.1.3 \
        contourpy==1.4.0 \
        cycler==0.12.1 \
        fonttools==4.69.1 \
        jinja2==3.1.6 \
        joblib==1.6.0 \
        kiwisolver==1.5.1 \
        llvmlite==0.50.0 \
        lxml==6.2.1 \
        markupsafe==3.0.4 \
        matplotlib==3.11.2 \
        narwhals==2.31.0 \
        numba==0.68.1 \
        numpy==2.5.5 \
        opencv-python-headless==5.1.0.95 \
        packaging==26.4 \
        pandas==3.1.2 \
        pillow==13.1.0 \
        pyarrow==27.0.0 \
        pydantic-core==2.50.5 \
        pydantic==2.14.4 \
        pydicom==3.0.2 \
        pylibjpeg-libjpeg==2.4.0 \
        pylibjpeg-openjpeg==2.6.0 \
        pylibjpeg==2.1.0 \
        pyparsing==3.3.4 \
        pytesseract==0.3.13 \
        python-calamine==0.12.0 \
        python-dateutil==4.0.0 \
        python-docx==1.2.0 \
        scikit-learn==1.10.0 \
        scipy==1.18.1 \
        threadpoolctl==3.8.0 \
        typing-extensions==4.16.0 \
        typing-inspection==0.4.5 \
        tzdata==2026.6
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
