#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "747245775 3961" ]; then
    pip_install \
        annotated-doc==0.0.7 \
        argparse-dataclass==2.0.0 \
        attrs==26.2.0 \
        conda-inject==1.3.2 \
        configargparse==1.10.2 \
        connection-pool==0.0.3 \
        docutils==0.22.4 \
        dpath==2.2.0 \
        fastjsonschema==2.23.0 \
        gitdb==4.0.12 \
        gitpython==3.3.4 \
        greenlet==3.5.6 \
        humanfriendly==10.1 \
        immutables==0.21 \
        jsonschema-specifications==2025.9.1 \
        jsonschema==4.26.0 \
        jupyter-core==5.9.1 \
        markdown-it-py==4.4.0 \
        mdurl==0.1.2 \
        nbformat==5.11.1 \
        numpy==2.6.0 \
        pandas==3.1.2 \
        psutil==7.2.2 \
        pulp==3.3.2 \
        pygments==2.21.1 \
        python-calamine==0.12.0 \
        python-dateutil==4.0.0 \
        pyyaml==6.0.5 \
        referencing==0.37.0 \
        rich==15.0.0 \
        rpds-py==2026.12.2 \
        shellingham==1.5.4 \
        smart-open==7.7.1 \
        smmap==5.0.3 \
        snakemake-executor-plugin-slurm-jobstep==0.6.1 \
        snakemake-executor-plugin-slurm==2.8.0 \
        snakemake-interface-common==1.23.0 \
        snakemake-interface-executor-plugins==9.4.0 \
        snakemake-interface-logger-plugins==2.1.0 \
        snakemake-interface-report-plugins==1.3.0 \
        snakemake-interface-scheduler-plugins==2.0.2 \
        snakemake-interface-storage-plugins==4.4.1 \
        snakemake==9.27.2 \
        sqlalchemy==2.0.59 \
        sqlmodel==0.0.37 \
        tabulate==0.10.0 \
        tenacity==9.3.0 \
        throttler==1.2.3 \
        traitlets==5.16.1 \
        typer==0.37.1 \
        tzdata==2026.6 \
        wrapt==2.5.2 \
        yte==1.9.5
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
