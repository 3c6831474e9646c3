#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "1509512902 1171" ]; then
    pip_install \
        docopt==0.6.2 \
        pykwalify==1.8.0 \
        pyradiomics==3.1.0 \
        python-dateutil==3.0.0 \
        pywavelets==1.6.0 \
        ruamel-yaml==0.19.1 \
        simpleitk==2.5.7 \
        six==1.17.0 \
        tzdata==2026.6
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
