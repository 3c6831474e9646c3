#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "3020370942 742" ]; then
    pip_install \
        annotated-types==0.9.0 \
        anyio==4.17.0 \
        click==8.5.1 \
        cuda-bindings==13.5.1 \
        cuda-pathfinder==1.10.2 \
        cuda-toolkit==13.2.2 \
        filelock==4.7.0 \
        fsspec==2027.1.0 \
        h11==0.16.0 \
        hf-xet==1.9.0 \
        httpcore2==2.19.0 \
        httpx2==2.19.0 \
        huggingface-hub==2.10.0 \
        idna==3.22 \
        jinja2==3.1.6 \
        markupsafe==3.0.4 \
        mpmath==1.3.0 \
        networkx==3.7 \
        numpy==2.5.5 \
        nvidia-cublas==13.4.3.11 \
        nvidia-cuda-cccl==13.3.5.0.6 \
        nvidia-cuda-cupti==13.2.86 \
        nvidia-cuda-nvrtc==13.2.86 \
        nvidia-cuda-runtime==13.2.86 \
        nvidia-cudnn-cu13==9.28.1.4 \
        nvidia-cufft==12.2.0.57 \
        nvidia-cufile==1.17.1.22 \
        nvidia-cusolver==12.2.0.11 \
        nvidia-cusparse==12.7.10.12 \
        nvidia-cusparselt-cu13==0.8.1.post1 \
        nvidia-nccl-cu13==2.32.3 \
        nvidia-nvjitlink==13.5.79 \
        nvidia-nvshmem-cu13==3.8.0 \
        nvidia-nvtx==13.2.86 \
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
        setuptools==84.2.1 \
        sympy==1.14.0 \
        timm==1.1.0 \
        torch==2.16.0 \
        torchvision==0.29.2 \
        tqdm==4.70.2 \
        triton==3.9.0 \
        truststore==0.10.5 \
        typing-extensions==4.16.0 \
        typing-inspection==0.4.5 \
        tzdata==2026.6
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
