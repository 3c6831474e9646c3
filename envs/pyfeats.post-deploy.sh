#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "3020370942 742" ]; then
    pip_install \
        contourpy==1.4.0 \
        cycler==0.12.1 \
        fonttools==4.69.1 \
        imageio==2.39.0 \
        kiwisolver==1.5.1 \
        lazy-loader==0.6 \
        mahotas==1.4.19 \
        matplotlib==3.11.2 \
        networkx==3.7 \
        numpy==2.5.5 \
        opencv-python-headless==5.1.0.95 \
        packaging==26.4 \
        pillow==13.1.0 \
        pyparsing==3.3.4 \
        python-dateutil==4.0.0 \
        pywavelets==1.10.0 \
        scikit-image==0.26.0 \
        scipy==1.18.1 \
        tifffile==2027.1.6 \
        tzdata==2026.6
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
pip_install pyfeats==1.0.1
