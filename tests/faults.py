"""A small project with all four kinds of study, and runs of it with injected faults."""

import json
import subprocess
import zipfile
from pathlib import Path

from fundusflow.core.files import hash_file
from projects import assert_same_tables, copy_checkout, list_planned_rules

CONFIG = """
device: cpu
shards: 1
style: {dpi: 100}
cohorts:
  clinic:
    phantom: {patients: 20, frames: 4, size: 256}
    features:
      texture: {set: texture, diameter: 64}
      pyradiomics: {set: pyradiomics, diameter: 64}
studies:
  phase:
    kind: acquisition_effect
    cohort: clinic
    label: grade
    phases:
      scheme: calibrated
      backbone: &atto {model: convnext_atto.d2_in1k, size: 64}
      resamples: 100
    splits: &once {folds: 1, test: 0.4, validation: 0.2}
    backbones: {Atto: {model: convnext_atto.d2_in1k, size: 64, frozen_stages: 2}}
    training: {epochs: 2, seeds: 1, augment: false}
    saliency: {images: 10}
    resamples: 100
  texture:
    kind: radiomics
    cohort: clinic
    label: grade
    features: [texture]
    folds: 2
    inner_folds: 3
    repeats: 2
    permutations: 99
    resamples: 100
  time:
    kind: temporal
    cohort: clinic
    label: grade
    arms: [frame_frozen, gru_joint]
    phases: {scheme: [110, 400], calibrate: false}
    splits: *once
    backbone: *atto
    head: {width: 16}
    head_training: {epochs: 2}
    training: {epochs: 2, seeds: 1}
    resamples: 100
  stage:
    kind: staging
    cohort: clinic
    label: grade
    splits: *once
    refit: false
    backbones: {Atto: {model: convnext_atto.d2_in1k, size: 64, frozen_stages: 3}}
    training: {epochs: 2, augment: false, mirror_views: false}
    resamples: 100
"""
# A step of each stage, and a file operation in the middle of its work.
STAGE_TRIGGERS = {
    "make_phantom": r"os.rename .*SYN0002.*",
    "scan_images": r"os.rename .*",
    "audit_cohort": r"os.rename .*audit.csv",
    "read_timers": r"os.rename .*",
    "measure_regions": r"os.rename .*",
    "embed_units": r"os.rename .*",
    "describe_phases": r"os.rename .*",
    "train_network": r"os.rename .*/weights",
    "train_network_on_exams": r"os.rename .*/weights",
    "map_saliency": r"os.rename .*models.saliency.*",
    "fit_mixed_models": r"os.rename .*",
    "fit_lasso_shard": r"os.rename .*",
    "render_tables": r"open .*studies/time/.*\.docx",
    "render_figures": r"open results/studies/stage/.*\.png",
    "write_report": r"os.rename .*",
    "write_manifest": r"os.rename .*",
}
STEP_END_TRIGGER = r"os.remove .*\.running"


def copy_instrumented_checkout(directory):
    """Copy the checkout, and make its jobs run `spy.py` first. No step's code hash changes."""
    launcher_path = copy_checkout(directory) / "src/fundusflow/runtime/launch.py"
    spy_call = f"    __import__('runpy').run_path({str(Path(__file__).with_name('spy.py'))!r})\n"
    # The command imports the launcher too, so the call belongs under the main guard.
    main_guard = 'if __name__ == "__main__":\n'
    launcher_source = launcher_path.read_text()
    assert main_guard in launcher_source
    launcher_path.write_text(launcher_source.replace(main_guard, main_guard + spy_call))
    return directory


def create_project(parent):
    """Create the project of CONFIG and its `spy` directory in `parent`, and return the project."""
    (parent / "spy").mkdir()
    (parent / "project").mkdir()
    (parent / "project/config.yaml").write_text(CONFIG)
    return parent / "project"


def run_until_success(faults, project, checkout, *arguments):
    """Restart the run until it succeeds. Yield each process, with the faults that it triggered."""
    spy_directory = project.with_name("spy")
    for name, trigger in faults.items():
        (spy_directory / name).write_text(json.dumps(trigger))
    command = [checkout / "scripts/with-env", "fundusflow", "run", "--cores", "2", *arguments]
    pending_faults, exit_status = set(faults), 1
    while exit_status:
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.run(command, cwd=project, start_new_session=True, **options)
        exit_status = process.returncode
        triggered_faults = {name for name in pending_faults if not (spy_directory / name).exists()}
        assert triggered_faults or not exit_status, process.stdout[-6000:]
        pending_faults -= triggered_faults
        yield process, triggered_faults
    assert not pending_faults


def assert_recovered(project, reference_project, checkout):
    """Assert that `project` has the reference's files, all intact, and no pending job."""
    assert_same_tables(project / "results", reference_project / "results")
    actual, expected = (_hash_results(path / "results") for path in (project, reference_project))
    assert actual.keys() == expected.keys()
    assert [name for name in actual if actual[name] != expected[name]] == []
    assert not list(project.rglob(".partial.*"))
    assert list_planned_rules(project, checkout) == set()


def _hash_results(results):
    """Return each file's hash or, for a file that holds a timestamp, whether it is readable."""
    hashes = {}
    for path in filter(Path.is_file, results.rglob("*")):
        if path.suffix == ".docx":
            value = zipfile.is_zipfile(path)
        elif path.name == "manifest.json" or path.match(".*.json"):  # these hash the Word files
            value = bool(json.loads(path.read_bytes()))
        else:
            value = hash_file(path)
        hashes[path.relative_to(results)] = value
    return hashes
