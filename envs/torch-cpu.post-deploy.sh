#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "2729817064 2697" ]; then
    pip_install \
        annotated-types==0.9.0 \
        anyio==4.17.0 \
        click==8.5.1 \
        h11==0.16.0 \
        hf-xet==1.9.0 \
        httpcore2==2.19.0 \
        httpx2==2.19.0 \
        huggingface-hub==2.10.0 \
        idna==3.22 \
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
        python-dateutil==4.0.0 \
        pyyaml==6.0.5 \
        safetensors==0.8.0 \
        scipy==1.18.1 \
        timm==1.1.0 \
        tqdm==4.70.2 \
        truststore==0.10.5 \
        typing-inspection==0.4.5 \
        tzdata==2026.6
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
