"""One run whose disk fills before each kind of write, and that is restarted with free space."""

import subprocess

import pytest

from faults import STEP_END_TRIGGER, assert_recovered, create_project, run_until_success

pytestmark = pytest.mark.slow

# `write_atomically` creates the parent directory just before it writes.
FAULTS = {
    "make_phantom.fill_disk_except_one_block": r"os.mkdir .*images/SYN0002",  # Pillow
    "audit_cohort.fill_disk_except_one_block": r"os.mkdir .*",  # Parquet and CSV
    "read_timers.fill_disk": r"os.mkdir .*timing.frames.*",  # JSON
    "gather_features.fill_disk": STEP_END_TRIGGER,  # Snakemake cannot record the job
    "embed_units.fill_disk_except_one_block": r"os.mkdir (results|.*embed_images)/.*",  # NumPy
    "train_network.fill_disk": r"os.mkdir .*build_frozen_source.*",  # a memory-mapped file
    "train_network.fill_disk_except_one_block": r"os.mkdir .*models.trainer.*",  # PyTorch
    "train_network_on_exams.fill_disk_except_one_block": r"open .*model.safetensors",  # a copy
    "render_tables.fill_disk_except_one_block": r"open .*studies/time/.*\.docx",
    "render_figures.fill_disk_except_one_block": r"open results/studies/stage/.*\.png",
    "write_report.fill_disk_except_one_block": r"os.mkdir results",
}


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", tmp_path]).returncode:
        pytest.skip(
            "mounting is not allowed here; the tests of core/files.py limit file sizes instead"
        )
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_run_with_repeatedly_full_disk_matches_uninterrupted_run(
    small_disk, instrumented_checkout, reference_project
):
    project = create_project(small_disk)
    for process, triggered_faults in run_until_success(FAULTS, project, instrumented_checkout):
        for filler_path in small_disk.glob("filler*"):
            filler_path.unlink()
        if triggered_faults:
            assert "The disk is full" in process.stdout[-2000:], (
                triggered_faults,
                process.stdout[-6000:],
            )
    assert_recovered(project, reference_project, instrumented_checkout)
