"""Run the product as a user does."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd

CHECKOUT = Path(__file__).parents[1]


def run_fundusflow(directory, *arguments, checkout=CHECKOUT, expect_success=True):
    """Run the command in `directory`, and return its standard output and error."""
    command = [checkout / "scripts" / "with-env", "fundusflow", *map(str, arguments)]
    process = subprocess.run(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (process.returncode == 0) == expect_success, process.stdout[-6000:]
    return process.stdout


def copy_checkout(directory):
    """Copy the files that a run needs to `directory`, for a test to edit."""
    for name in ("src", "workflow", "envs", "profiles", "scripts"):
        shutil.copytree(CHECKOUT / name, directory / name)
    for file in (CHECKOUT / "Snakefile", *CHECKOUT.glob("environment.*")):
        shutil.copy(file, directory)
    return directory


def list_planned_rules(directory, checkout=CHECKOUT):
    """Return the rules that a dry run in `directory` prints, without `all`."""
    output = run_fundusflow(directory, "run", "--dry-run", checkout=checkout)
    return set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE)) - {"all"}


def assert_same_tables(results, expected_results):
    """Assert that two results directories hold byte-identical CSV files and equal predictions."""
    tables = _list_tables(results)
    assert any(path.match("studies/*/tables/*.csv") for path in tables), f"no tables in {results}"
    unmatched_tables = tables ^ _list_tables(expected_results)
    assert not unmatched_tables, f"in one only: {sorted(unmatched_tables)}"
    changed_tables = [
        str(path)
        for path in sorted(tables)
        if not _is_same_table(results / path, expected_results / path)
    ]
    assert not changed_tables, f"{len(changed_tables)} of {len(tables)} differ: {changed_tables}"


def _list_tables(results):
    patterns = ("studies/**/*.csv", "cohorts/**/*.csv", "studies/*/predictions.parquet")
    return {path.relative_to(results) for pattern in patterns for path in results.glob(pattern)}


def _is_same_table(path, expected_path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).equals(pd.read_parquet(expected_path))
    return path.read_bytes() == expected_path.read_bytes()
