#!/usr/bin/env bash
# Written by scripts/lock.
set -e
cd "$CONDA_PREFIX/conda-meta"
pip_install() { "$CONDA_PREFIX/bin/python" -I -m pip install -qq --no-user --no-deps "$@"; }

# When a pin file fails, Snakemake solves the YAML instead, and would keep that as the locked one.
installed=$(printf '%s\n' *-*-*.json | LC_ALL=C sort | cksum)
if [ "$installed" = "973908505 18952" ]; then
    pip_install \
        annotated-types==0.9.0 \
        argparse-dataclass==2.0.0 \
        ast-serialize==0.13.1 \
        attrs==26.2.0 \
        black==26.12.0 \
        conda-inject==1.3.2 \
        configargparse==1.10.2 \
        connection-pool==0.0.3 \
        docutils==0.22.4 \
        dpath==2.2.0 \
        execnet==2.1.2 \
        fastjsonschema==2.22.3 \
        gitdb==4.0.12 \
        gitpython==3.2.1 \
        greenlet==3.5.6 \
        grimp==3.21 \
        humanfriendly==10.1 \
        hypothesis==6.179.0 \
        immutables==0.21 \
        import-linter==2.18 \
        iniconfig==2.3.1 \
        jsonschema-specifications==2025.9.1 \
        jsonschema==4.26.0 \
        jupyter-core==5.9.1 \
        librt==0.17.0 \
        mypy-extensions==1.2.0 \
        mypy==2.5.0 \
        nbformat==5.11.1 \
        pathspec==1.1.1 \
        psutil==7.2.2 \
        pulp==3.3.2 \
        py-rattler==0.30.2 \
        py-spy==0.4.4 \
        pydantic-core==2.50.5 \
        pydantic==2.14.4 \
        pytest-xdist==3.9.0 \
        pytest==9.2.0 \
        pytokens==0.4.1 \
        referencing==0.37.0 \
        rpds-py==2026.9.1 \
        ruff==0.17.8 \
        shfmt-py==4.2.0 \
        smart-open==7.7.1 \
        smmap==5.0.3 \
        snakefmt==2.1.0 \
        snakemake-executor-plugin-slurm-jobstep==0.6.1 \
        snakemake-executor-plugin-slurm==2.8.0 \
        snakemake-interface-common==1.23.0 \
        snakemake-interface-executor-plugins==9.4.0 \
        snakemake-interface-logger-plugins==2.1.0 \
        snakemake-interface-report-plugins==1.3.0 \
        snakemake-interface-scheduler-plugins==2.0.2 \
        snakemake-interface-storage-plugins==4.4.1 \
        snakemake==9.27.2 \
        sortedcontainers==2.4.0 \
        sqlalchemy==2.0.59 \
        sqlmodel==0.0.37 \
        tabulate==0.10.0 \
        tenacity==9.2.1 \
        throttler==1.2.3 \
        traitlets==5.16.1 \
        types-jsonschema==4.26.0.20261220 \
        types-pyyaml==6.0.12.20261230 \
        typing-inspection==0.4.5 \
        yte==1.9.4
elif [ "$(uname -sm)" = "Linux x86_64" ] && [ -z "${FUNDUSFLOW_UNLOCKED:-}" ]; then
    echo "fundusflow: the locked packages could not be installed. Try again, or accept other" \
        "versions by setting FUNDUSFLOW_UNLOCKED=1." >&2
    exit 1
fi
pip_install pyfeats==1.0.1
