"""Every command and stage, on the demo and on ten times its patients, and a large dry run.

    scripts/with-env --dev python benchmarks/scale.py DIRECTORY [demo] [10x] [frames] [--quick]

Each scenario works in a new subdirectory of DIRECTORY, and adds each measurement to
DIRECTORY/measurements.json. The tables hold all that is there, so scenarios can be run separately,
or none. Any multiple of the demo is a scenario, such as `3x`. `--quick` trains for one epoch and
lists a tenth of the frames.

CPU time includes every child process, and memory is the peak of the largest one. Environments and
weights should be there already. Exits with 1 if a target is missed.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

from fundusflow.core.files import read_json, write_json

CHECKOUT = Path(__file__).resolve().parents[1]
FRAME_COUNT, FRAMES_PER_EXAM = 33_559, 18
MAX_DRY_RUN_SECONDS, MAX_MEGABYTES = 10, 4000
TRAINING, OVERHEAD = "Training", "Snakemake and conda"
# A step belongs to the first stage whose pattern occurs in its function's name.
STAGE_PATTERNS = {
    "Tables": "tables",
    "Figures": "figures|select_examples",
    "Phantom": "phantom",
    "Ingest and audit": "cohort|scan|mask",
    "Timers": "timers|timestamps",
    "Features": "texture|regions|features",
    "Embeddings": "embed",
    "Phases": "phases",
    "Splits": "select_sample|plan_study|select_external|list_frames|assign_subgroups",
    TRAINING: "train|gather_predictions|final_model|weights",
    "Saliency": "map_|filmstrips",
    "Statistics in R": "mixed|lasso",
    "Other statistics": "analyse|multinomial|classifiers|score|external",
    "Report and manifest": "",
}
STAGE_ORDER = [*list(STAGE_PATTERNS)[2:-1], "Tables", "Figures", "Report and manifest", OVERHEAD]
USAGE_PATTERN = re.compile(r"fundusflow\S+:(\w+): used ([\d.]+) CPU seconds and (\d+) MB")
LARGE_CONFIG = """
cohorts:
  clinic:
    images: frames
    sheet: sheet.csv
    columns: {image: File, patient: Patient, eye: Eye}
    labels: {grade: {column: DR grade, scale: icdr}}
    exclude: {filler: {column: Filler, is: 1}}
    features: {texture: {set: texture, diameter: 64}}
studies:
  phase:
    kind: acquisition_effect
    cohort: clinic
    label: grade
    features: [texture]
    phases: {backbone: &small {model: convnext_atto.d2_in1k, size: 64}, resamples: 100}
    splits: {folds: 2}
    backbones: {Atto: *small}
    training: {epochs: 1, seeds: 1}
"""


class Scenario:
    """A project directory, and its measurements."""

    def __init__(self, root: Path, name: str) -> None:
        self.name, self.directory, self.results_path = name, root / name, root / "measurements.json"
        self.directory.mkdir(parents=True)

    def record_measurement(
        self, row: str, wall_seconds: float | None, cpu_seconds: float, megabytes: int | None
    ) -> None:
        measurements = read_json(self.results_path) if self.results_path.exists() else {}
        measurements.setdefault(self.name, {})[row] = [wall_seconds, cpu_seconds, megabytes]
        write_json(measurements, self.results_path)
        print(
            f"{self.name}: {row}: {format_cells([wall_seconds, cpu_seconds, megabytes])}",
            file=sys.stderr,
        )

    def time_command(self, row: str, *arguments: object) -> float:
        """Time `fundusflow` with these arguments, and return its CPU seconds."""
        command = [CHECKOUT / "scripts/with-env", "fundusflow", *map(str, arguments)]
        log, start = self.directory / f"{re.sub(r'[^a-z]+', '_', row).strip('_')}.log", time.time()
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=self.directory, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{row} failed: see {log}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        self.record_measurement(row, time.time() - start, cpu_seconds, usage.ru_maxrss >> 10)
        return cpu_seconds


def measure_stages(project: Path) -> dict[str, list[float]]:
    """Return each stage's wall and CPU seconds, summed over its jobs, and its peak memory."""
    wall_seconds_by_log: dict[str, float] = {}
    for file in filter(Path.is_file, (project / ".snakemake/metadata").rglob("*")):
        output = read_json(file)
        for log in output["log"]:
            wall_seconds_by_log[log] = max(
                wall_seconds_by_log.get(log, 0), output["endtime"] - output["starttime"]
            )
    stages: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for log, wall_seconds in wall_seconds_by_log.items():
        [(function, cpu_seconds, megabytes)] = USAGE_PATTERN.findall((project / log).read_text())
        totals = stages[
            next(name for name, pattern in STAGE_PATTERNS.items() if re.search(pattern, function))
        ]
        totals[:] = (
            totals[0] + wall_seconds,
            totals[1] + float(cpu_seconds),
            max(totals[2], int(megabytes)),
        )
    return dict(stages)


def time_demo(scenario: Scenario, scale_factor: int, core_count: int, quick: bool) -> None:
    scenario.time_command("`init`", "init", ".", "--example", "demo")
    config = yaml.safe_load((scenario.directory / "config.yaml").read_text())
    for cohort in config["cohorts"].values():
        cohort["phantom"]["patients"] *= scale_factor
    for study in config["studies"].values() if quick else ():
        study.get("training", {})["epochs"] = 1
    (scenario.directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    scenario.time_command("`run --dry-run`, before a run", "run", "--dry-run")
    cpu_seconds = scenario.time_command("`check`, which ingests", "check", "--cores", core_count)
    cpu_seconds += scenario.time_command("`run`, after `check`", "run", "--cores", core_count)
    stages = measure_stages(scenario.directory)
    for name, measurements in stages.items():
        scenario.record_measurement(name, *measurements)
    scenario.record_measurement(
        OVERHEAD, None, cpu_seconds - sum(measurements[1] for measurements in stages.values()), None
    )
    scenario.time_command("`run`, with nothing to do", "run", "--cores", core_count)
    scenario.time_command("`run --dry-run`, after a run", "run", "--dry-run")

    scenario.time_command("`release`", "release", "first")
    scenario.time_command("`verify`", "verify", "first")
    scenario.time_command("`diff`", "diff", "first", "first")
    scenario.time_command("`figures`", "figures", "first")
    format_image_directory = "results/cohorts/{}/phantom/images".format
    scenario.time_command(
        "`timestamps`", "timestamps", format_image_directory("phantom"), "--output", "times.csv"
    )
    scenario.time_command(
        "`features`", "features", format_image_directory("photographs"), "--output", "features.csv"
    )
    model = "results/studies/stage/models/final"
    scenario.time_command(
        "`predict`", "predict", model, format_image_directory("fields"), "--output", "grades.csv"
    )


def write_large_cohort(directory: Path, frame_count: int) -> None:
    """Write twelve synthetic patients and copies of one tiny image, which the config excludes.

    A dry run sees only names, sizes and times, so the copies cost it as much as real frames.
    """
    import pandas as pd
    from PIL import Image

    from fundusflow.config.cohort import PhantomConfig
    from fundusflow.synthetic.angiograms import simulate_angiograms

    config = PhantomConfig(size=256, frames=4, late_contrast_loss=0)
    frame_directory, jpeg_buffer = directory / "frames", io.BytesIO()
    rows = [
        row
        for n in range(12)
        for row in simulate_angiograms(n, config, 0, frame_directory, directory / "masks")
    ]
    with Image.open(frame_directory / rows[0]["File"]) as image:
        image.resize((96, 96)).save(jpeg_buffer, "JPEG")
    for index in range(frame_count - len(rows)):
        exam, frame = divmod(index, FRAMES_PER_EXAM)
        row = {"Patient": f"F{exam // 2}", "Eye": "RL"[exam % 2], "DR grade": 0, "Filler": 1}
        rows.append(row | {"File": f"{row['Patient']}_{row['Eye']}/{frame}.jpg"})
        (frame_directory / rows[-1]["File"]).parent.mkdir(exist_ok=True)
        (frame_directory / rows[-1]["File"]).write_bytes(jpeg_buffer.getvalue())
    pd.DataFrame(rows).to_csv(directory / "sheet.csv", index=False)
    (directory / "config.yaml").write_text(LARGE_CONFIG)


def time_frames(scenario: Scenario, core_count: int, quick: bool) -> None:
    frame_count = FRAME_COUNT // 10 if quick else FRAME_COUNT
    # A child's peak of memory starts at its parent's size, so this process stays small.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_large_cohort, scenario.directory, frame_count).result()
    scenario.time_command(f"Dry run on {frame_count:,} frames, before a run", "run", "--dry-run")
    command = [CHECKOUT / "scripts/with-env", "fundusflow", "run", "--cores", str(core_count)]
    with (scenario.directory / "run.log").open("w") as log:
        subprocess.run(command, cwd=scenario.directory, stdout=log, stderr=log, check=True)
    scenario.time_command(f"Dry run on {frame_count:,} frames, after a run", "run", "--dry-run")


def format_cells(measurements: list[float | None]) -> str:
    def format_value(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}" if value < 10 else f"{value:,.0f}"

    return " | ".join(map(format_value, measurements))


def print_table(heading: str, rows: list[str], scenarios: dict[str, dict]) -> None:
    scenarios = {
        name: measurements for name, measurements in scenarios.items() if measurements.keys() & rows
    }
    if not scenarios:
        return
    print(f"\n| {heading} |", *(f"{name}: wall s | CPU s | MB |" for name in scenarios))
    print("|---" * (1 + 3 * len(scenarios)) + "|")
    for row in rows:
        if any(row in measurements for measurements in scenarios.values()):
            print(
                f"| {row} |",
                *(f"{format_cells(f.get(row, [None] * 3))} |" for f in scenarios.values()),
            )


def list_missed_targets(scenarios: dict[str, dict]) -> list[str]:
    messages = []
    for name, measurements in scenarios.items():
        for row, (wall_seconds, _, megabytes) in measurements.items():
            if row.startswith("Dry run") and wall_seconds >= MAX_DRY_RUN_SECONDS:
                messages.append(f"{name}: {row}: not under {MAX_DRY_RUN_SECONDS} s")
            if row not in (TRAINING, "`run`, after `check`") and (megabytes or 0) > MAX_MEGABYTES:
                messages.append(f"{name}: {row}: over {MAX_MEGABYTES} MB")
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("scenarios", nargs="*")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    if unknown_names := [
        name for name in options.scenarios if not re.fullmatch(r"demo|frames|\d+x", name)
    ]:
        parser.error(f"no such scenario: {unknown_names[0]}")
    for name in options.scenarios:
        scenario = Scenario(options.directory.absolute(), name + " quick" * options.quick)
        if name == "frames":
            time_frames(scenario, options.cores, options.quick)
        else:
            time_demo(
                scenario, 1 if name == "demo" else int(name[:-1]), options.cores, options.quick
            )
    scenarios = read_json(options.directory / "measurements.json")
    rows = list(dict.fromkeys(row for measurements in scenarios.values() for row in measurements))
    print_table("Command", [row for row in rows if row.startswith("`")], scenarios)
    print_table("Stage, summed over its jobs", STAGE_ORDER, scenarios)
    print_table("Large cohort", [row for row in rows if row.startswith("Dry run")], scenarios)
    sys.exit("\n".join(list_missed_targets(scenarios)) or None)


if __name__ == "__main__":
    main()
