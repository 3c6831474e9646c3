"""Fixtures that all tests share. fundusflow is imported only inside them."""

import os
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings

from projects import run_fundusflow

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets that FUNDUSFLOW_TEST_DATA names."""
    directory = os.environ.get("FUNDUSFLOW_TEST_DATA")
    if not directory:
        pytest.skip("FUNDUSFLOW_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    """Ten synthetic patients: their directory, and the ground truth with one row per frame."""
    from fundusflow.config.cohort import PhantomConfig
    from fundusflow.synthetic.angiograms import simulate_angiograms

    root = tmp_path_factory.mktemp("phantom")
    config = PhantomConfig(size=384, frames=4, cuts=[110, 400], late_contrast_loss=0.7)
    rows = [
        row
        for index in range(10)
        for row in simulate_angiograms(index, config, 0, root / "images", root / "lesions")
    ]
    return root, pd.DataFrame(rows)


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The project directory of one clean local run of the default config. Tests only read it.

    FUNDUSFLOW_TEST_DEMO may name a finished one, which saves minutes.
    """
    if existing_project := os.environ.get("FUNDUSFLOW_TEST_DEMO"):
        return Path(existing_project)
    project = tmp_path_factory.mktemp("demo")
    run_fundusflow(project, "init", ".", "--example", "demo")
    run_fundusflow(project, "run")
    return project
