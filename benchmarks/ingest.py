"""Measure the cost of ingest and audit relative to a full decode, and its growth with the cohort.

    scripts/with-env --dev python benchmarks/ingest.py [--quick]

Times are the CPU seconds of the steps that the rules call, on one thread, from an empty cache. Real
images are included when FUNDUSFLOW_TEST_DATA is set. The start-up of Snakemake and of each job, a
few seconds for any size of cohort, is not counted. Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")

import cv2
import numpy as np
from PIL import Image

from fundusflow.cohort.listing import list_images
from fundusflow.config.cohort import PhantomConfig
from fundusflow.core.job import Job
from fundusflow.core.records import JsonObject
from fundusflow.core.tables import read_table
from fundusflow.project.loading import resolve_config
from fundusflow.steps.ingest import accept_cohort, audit_cohort, index_cohort, scan_images
from fundusflow.synthetic.angiograms import simulate_angiograms

# Ingest may take this multiple of a full decode, plus these seconds per image.
MAX_DECODE_RATIO, MAX_OVERHEAD_SECONDS = 1.5, 0.005
MAX_PEAK_BYTES, MAX_GROWTH_RATIO = 2e9, 1.3
SMALL_IMAGE_SIDE, DUPLICATE_INTERVAL = 96, 100


def time_ingest(settings: JsonObject, work_directory: Path) -> dict[str, float]:
    """Run the ingest steps on the cohort with `settings`, and return each one's CPU seconds."""
    config = resolve_config({"cohorts": {"c": settings}}, work_directory / "config.yaml")
    cohort, step_seconds = config.cohorts["c"], {}
    scan_paths = [work_directory / f"scans{shard}" for shard in range(config.shards)]
    index_paths = {
        name: work_directory / f"sheet_{name}" for name in ("rows", "findings", "metadata")
    }
    names = ("images", "findings", "flow", "metadata", "verdict", "images_csv", "audit_csv")
    audit_paths = {name: work_directory / name for name in names}

    def time_step(step, input_paths, output_paths, shard=0, **step_settings):
        wildcards = {"cohort": "c", "shard": str(shard)}
        cache = work_directory / "cache"
        job = Job(input_paths, output_paths, cache, {"scans": scan_paths}, wildcards)
        start_time, name = time.process_time(), step.__name__
        step(job, **step_settings)
        step_seconds[name] = step_seconds.get(name, 0) + time.process_time() - start_time

    time_step(
        index_cohort,
        {},
        index_paths,
        source=cohort.get_source(),
        skipped_directories=[],
        inputs_hash="",
    )
    scan_settings = {"image_directory": cohort.image_directory, "shard_count": config.shards}
    for shard, path in enumerate(scan_paths):
        time_step(scan_images, index_paths, {"scans": path}, shard, **scan_settings)
    time_step(audit_cohort, index_paths, audit_paths, config=cohort.audit)
    time_step(accept_cohort, audit_paths, {"images": work_directory / "accepted"})
    return step_seconds


def time_full_decode(directory: Path) -> float:
    """Return the CPU seconds to fully decode every image, by the faster of Pillow and OpenCV."""
    paths, durations = [str(directory / name) for name in list_images(directory)], []
    for decoder in (lambda path: Image.open(path).load(), lambda path: cv2.imread(path, -1)):
        start_time = time.process_time()
        for path in paths:
            decoder(path)
        durations.append(time.process_time() - start_time)
    return min(durations)


def prepare_cohorts(root: Path, quick: bool) -> dict[str, JsonObject]:
    """Return the settings of a synthetic cohort, and of the real ones if they are available."""
    phantom = PhantomConfig(size=768, frames=8, late_contrast_loss=0)
    for patient_index in range(6 if quick else 25):
        simulate_angiograms(patient_index, phantom, 0, root / "fa", root / "lesions")
    cohorts = {"synthetic angiograms": {"images": str(root / "fa"), "pattern": "{patient}/{eye}_*"}}
    if data_root := os.environ.get("FUNDUSFLOW_TEST_DATA"):
        for name, quick_count in (("deepdrid", 200), ("idrid", 60), ("angiograms", 110)):
            directory = Path(data_root, name)
            cohorts[name] = {"images": str(root / name if quick else directory)}
            if quick:
                (root / name).mkdir()
                for index, file_name in enumerate(list_images(directory)[:quick_count]):
                    link_path = root / name / f"{index}{Path(file_name).suffix}"
                    link_path.symlink_to(directory / file_name)
            elif name != "angiograms":
                cohorts[name]["layout"] = name
    return cohorts


def measure_cost(root: Path, quick: bool) -> bool:
    """Print each cohort's time per image, and return whether all are within the limit."""
    print(f"{'ms per image':24}{'images':>7}{'decode':>9}{'limit':>9}{'ingest':>9}{'cached':>9}")
    meets_target, cohorts = True, prepare_cohorts(root, quick)
    # Libraries load on first use, and the scan tunes the allocator. Both timings get that benefit.
    time_ingest(next(iter(cohorts.values())), root / "warm_up")
    for name, settings in cohorts.items():
        directory = Path(settings["images"])
        image_count, decode_seconds = len(list_images(directory)), time_full_decode(directory)
        cold_seconds, cached_seconds = (
            sum(time_ingest(settings, root / f"{name}.work").values()) for _ in range(2)
        )
        max_seconds = MAX_DECODE_RATIO * decode_seconds + MAX_OVERHEAD_SECONDS * image_count
        durations = (decode_seconds, max_seconds, cold_seconds, cached_seconds)
        cells = "".join(f"{1000 * seconds / image_count:9.2f}" for seconds in durations)
        status = "met" if cold_seconds <= max_seconds else "MISSED"
        print(f"{name:24}{image_count:7}{cells}  {status}")
        meets_target &= cold_seconds <= max_seconds
    return meets_target


def write_small_cohort(directory: Path, image_count: int) -> JsonObject:
    """Write synthetic retinas, two per patient. Every hundredth re-encodes the previous one."""
    rng, rows = np.random.default_rng(image_count), ["file,patient,eye,grade"]
    shape = (SMALL_IMAGE_SIDE, SMALL_IMAGE_SIDE)
    radius = np.hypot(*(np.indices(shape, np.float32) / SMALL_IMAGE_SIDE - 0.5))
    directory.mkdir()
    for index in range(image_count):
        is_duplicate = index % DUPLICATE_INTERVAL == DUPLICATE_INTERVAL - 2
        if not is_duplicate:
            detail = cv2.resize(rng.normal(0, 9, (30, 30)), shape)
            pixels = ((150 - 250 * radius**2 + detail) * (radius < 0.48)).astype(np.uint8)
            grade = rng.integers(5)
        jpeg_options = (cv2.IMWRITE_JPEG_QUALITY, 75 if is_duplicate else 92)
        cv2.imwrite(str(directory / f"{index}.jpg"), pixels, jpeg_options)
        rows.append(f"{index}.jpg,p{index // 2},{'RL'[index % 2]},{grade}")
    (directory / "grades.csv").write_text("\n".join(rows))
    return {
        "images": str(directory),
        "sheet": str(directory / "grades.csv"),
        "columns": {"image": "file", "patient": "patient", "eye": "eye"},
        "labels": {"grade": {"column": "grade", "scale": "icdr"}},
    }


def profile_ingest(settings: JsonObject, work_directory: Path) -> tuple[dict[str, float], int]:
    """Return the result of `time_ingest`, and the process's peak memory in bytes."""
    step_seconds = time_ingest(settings, work_directory)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return step_seconds, bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_growth(root: Path, image_counts: tuple[int, int]) -> bool:
    """Print the time and memory at two cohort sizes, and return whether they meet the targets."""
    print(f"\nSynthetic, {SMALL_IMAGE_SIDE} px, each size in a new process")
    meets_target, seconds_per_image = True, []
    for image_count in image_counts:
        settings = write_small_cohort(root / str(image_count), image_count)
        work_directory = root / f"{image_count}.work"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            step_seconds, peak_bytes = pool.submit(
                profile_ingest, settings, work_directory
            ).result()
        findings = read_table(work_directory / "findings")
        detected_names = set(findings.query("other_image != ''")["image"])
        duplicate_indices = range(DUPLICATE_INTERVAL - 2, image_count, DUPLICATE_INTERVAL)
        expected_names = {f"{index}.jpg" for index in duplicate_indices}
        total_seconds = sum(step_seconds.values())
        seconds_per_image.append(total_seconds / image_count)
        breakdown = ", ".join(
            f"{step.split('_')[0]} {seconds:.1f}" for step, seconds in step_seconds.items()
        )
        print(
            f"{image_count:7,} images: {total_seconds:.1f} s ({breakdown}), "
            f"{peak_bytes / 1e9:.2f} GB; {len(expected_names & detected_names)} of "
            f"{len(expected_names)} duplicates detected, "
            f"{len(detected_names - expected_names)} false positives"
        )
        meets_target &= peak_bytes < MAX_PEAK_BYTES and detected_names == expected_names
    growth_ratio = seconds_per_image[1] / seconds_per_image[0]
    print(f"Time per image grows {growth_ratio:.2f}× (limit {MAX_GROWTH_RATIO}; linear is 1)")
    return meets_target and growth_ratio <= MAX_GROWTH_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="use a tenth of the images")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        meets_cost_target = measure_cost(root, quick)
        meets_growth_target = measure_growth(root, (350, 3_500) if quick else (3_500, 35_000))
    sys.exit(0 if meets_cost_target and meets_growth_target else 1)


if __name__ == "__main__":
    main()
