"""The verdicts of the two phantom examples, run through the command."""

import pandas as pd
import pytest

from projects import run_fundusflow

pytestmark = pytest.mark.slow


def run_example(example, directory):
    """Return the example's verdict, and its adjusted differences between phases."""
    run_fundusflow(directory, "init", ".", "--example", example)
    run_fundusflow(directory, "run")
    table_directory = directory / "results/studies/phase/tables"
    verdict = pd.read_csv(table_directory / "verdict.csv")["verdict"].item()
    differences = pd.read_csv(table_directory / "differences.csv")
    return verdict, differences.query("adjusted").set_index(["first", "second"])


def test_large_simulated_effect_gives_different_verdict(tmp_path):
    verdict, differences = run_example("phantom-effect", tmp_path)
    assert verdict == "different"
    assert differences["family_low"].iloc[1:].min() > 0  # each earlier phase against the late one


def test_null_phantom_gives_no_different_verdict(tmp_path):
    verdict, _ = run_example("phantom-null", tmp_path)
    assert verdict in ("equivalent", "inconclusive")
