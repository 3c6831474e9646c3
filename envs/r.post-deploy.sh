#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "3937379500 8129" ]; then
    pip_install \
        annotated-types==0.9.0 \
        cloudpickle==3.1.3 \
        joblib==1.6.0 \
        narwhals==2.31.0 \
        pandas==3.1.2 \
        pyarrow==27.0.0 \
        pydantic-core==2.50.5 \
        pydantic==2.14.4 \
        python-dateutil==4.0.0 \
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
