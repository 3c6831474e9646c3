"""The 52 texture features on one core: fundusflow, a SciPy FFT baseline and pyfeats.

    FUNDUSFLOW_TEST_DATA=DIR scripts/with-env --dev python benchmarks/texture.py [--quick]

DIR holds `idrid/` and `deepdrid/`. Each implementation decodes the file and measures the whole
frame without resampling. Times are CPU seconds. pyfeats needs minutes for one photograph; `--quick`
gives it and SciPy a crop, so its ratios for photographs are only approximate.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from numba import njit
from texture_scipy import PYFEATS_DEVIATIONS, compute_reference_features
from threadpoolctl import threadpool_limits

from fundusflow.features import image_features
from fundusflow.imaging.decode import convert_to_grey, decode_image
from fundusflow.radiomics.arrays import FeatureValues
from fundusflow.radiomics.filters import GABOR_PAIRS, compute_filter_features
from fundusflow.radiomics.texture import compute_cooccurrence_features, count_levels


def time_call[Result](function: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    """Return the CPU seconds of a call, and its result."""
    start_time = time.process_time()
    result = function(*arguments)
    return time.process_time() - start_time, result


def load_grey(path: Path) -> np.ndarray:
    return convert_to_grey(decode_image(path))


def run_fundusflow(path: Path) -> FeatureValues:
    return image_features(decode_image(path), region="whole")


def run_scipy(path: Path) -> FeatureValues:
    return compute_reference_features(load_grey(path), dtype=np.float32)


def compare_implementations(
    title: str, paths: list[Path], scipy_image_count: int, pyfeats_image_count: int
) -> float:
    """Print the implementations' times and agreement, and return pyfeats' seconds per image."""
    # Imported late, since a child process starts with its parent's peak memory.
    from fundusflow.radiomics.pyfeats_adapter import compute_pyfeats_features

    def run_pyfeats(path: Path) -> FeatureValues:
        return compute_pyfeats_features(load_grey(path))

    run_fundusflow(paths[0])
    runs_by_name = {
        "fundusflow": [time_call(run_fundusflow, path) for path in paths],
        "SciPy FFT": [time_call(run_scipy, path) for path in paths[:scipy_image_count]],
        "pyfeats": [time_call(run_pyfeats, path) for path in paths[:pyfeats_image_count]],
    }
    median_seconds = {name: median(run[0] for run in runs) for name, runs in runs_by_name.items()}
    height, width = load_grey(paths[0]).shape
    print(f"\n{title}, {width} × {height}")
    for name, seconds in median_seconds.items():
        ratio, run_count = seconds / median_seconds["fundusflow"], len(runs_by_name[name])
        print(f"  {name:12}{seconds:10.4f} s {ratio:7.0f}×   median of {run_count}")
    actual, expected = runs_by_name["fundusflow"][0][1], runs_by_name["pyfeats"][0][1]
    max_error = max(
        abs(actual[name] / expected[name] - 1)
        for name in actual.keys() - PYFEATS_DEVIATIONS
        if expected[name]
    )
    print(f"  Largest relative difference from pyfeats, outside its deviations: {max_error:.1e}")
    return median_seconds["pyfeats"]


def time_command(paths: list[Path], region: str) -> tuple[float, float, float]:
    """Return the command's CPU seconds, wall seconds and its largest process's peak MB."""
    with tempfile.TemporaryDirectory() as image_directory:
        for index, path in enumerate(paths):
            shutil.copy(path, Path(image_directory, f"{index}{path.suffix}"))
        command = [sys.executable, "-m", "fundusflow", "features", image_directory, "--cores", "1"]
        command += ["--region", region, "--output", f"{image_directory}/features.csv"]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, exit_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
    if exit_status:
        sys.exit("fundusflow features failed.")
    rss_units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return usage.ru_utime + usage.ru_stime, wall_seconds, usage.ru_maxrss / rss_units_per_megabyte


def count_flops_per_pixel() -> int:
    """Count the operations of the separable filters and their sums, using the kernels' symmetry."""
    gabor_flops = sum(4 * (3 * pair.radius + 1) + 2 * pair.is_diagonal for pair in GABOR_PAIRS)
    laws_flops, summation_flops = 4 * 5, 17 * 3
    return gabor_flops + laws_flops + summation_flops


@njit(fastmath={"contract"})
def run_multiply_adds(values: np.ndarray, iteration_count: int) -> None:
    for _ in range(iteration_count):
        for index in range(len(values)):
            x = value = values[index]
            for _ in range(8):
                value = value * x + x
            values[index] = value


def measure_peak_flops() -> float:
    """Measure this core's rate of single-precision multiply-adds on data in its L1 cache."""
    values, iteration_count = np.zeros(4096, np.float32), 100_000
    seconds = min(time_call(run_multiply_adds, values, iteration_count)[0] for _ in range(4))
    return 2 * 8 * len(values) * iteration_count / seconds


def profile_stages(paths: list[Path]) -> None:
    """Print the median time of each stage, and compare filtering with its arithmetic bound."""
    runs = []
    for path in paths:
        decode_seconds, grey = time_call(load_grey, path)
        count_seconds, (_, pair_counts) = time_call(count_levels, grey, None)
        formula_seconds, _ = time_call(compute_cooccurrence_features, pair_counts)
        filter_seconds, _ = time_call(partial(compute_filter_features, scale=False), grey, None, 64)
        runs.append((decode_seconds, count_seconds, formula_seconds, filter_seconds))
    stage_seconds = np.median(runs, axis=0)
    print("\nTime per photograph, by stage")
    stage_names = ("decoding", "counting", "formulas", "filtering")
    for name, seconds in zip(stage_names, stage_seconds, strict=True):
        print(f"  {name:12}{seconds:10.4f} s")
    peak_flops, flops_per_pixel = measure_peak_flops(), count_flops_per_pixel()
    lower_bound = grey.size * flops_per_pixel / peak_flops
    total_ratio = stage_seconds.sum() / (lower_bound + stage_seconds[0])
    print(
        f"  The filters need {flops_per_pixel} flops per pixel. At this core's "
        f"{peak_flops / 1e9:.0f} GFLOPS, that is {lower_bound:.4f} s.\n"
        f"  Filtering takes {stage_seconds[3] / lower_bound:.1f}× that bound; all stages take "
        f"{total_ratio:.1f}× the bound plus decoding."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    if "FUNDUSFLOW_TEST_DATA" not in os.environ:
        parser.error("Set FUNDUSFLOW_TEST_DATA.")
    data_directory, image_count = Path(os.environ["FUNDUSFLOW_TEST_DATA"]), 4 if is_quick else 20
    large_paths, small_paths = (
        sorted((data_directory / name).rglob("*.jpg"))[:image_count]
        for name in ("idrid", "deepdrid")
    )
    threadpool_limits(1)
    cv2.setNumThreads(1)

    time_command(small_paths[:1], "whole")  # builds the environment and compiles, if necessary
    print("Through the command, start-up included")
    for title, paths, region in (
        ("1 small image", small_paths[:1], "whole"),
        ("1 photograph", large_paths[:1], "whole"),
        (f"{image_count} photographs", large_paths, "retina"),
        (f"{image_count} photographs", large_paths, "whole"),
    ):
        cpu_seconds, wall_seconds, megabytes = time_command(paths, region)
        print(
            f"  {title:16}{region:8}{cpu_seconds:6.2f} s CPU {wall_seconds:6.2f} s wall "
            f"{megabytes:5.0f} MB"
        )
    profile_stages(large_paths)
    compare_implementations("Small images", small_paths, image_count, 1 if is_quick else 3)
    if is_quick:
        with tempfile.TemporaryDirectory() as temporary_directory:
            crop_path = Path(temporary_directory, "crop.jpg")
            cv2.imwrite(str(crop_path), decode_image(large_paths[0])[1000:1700, 1500:2200, ::-1])
            compare_implementations("A crop of a photograph", [crop_path] * 3, 1, 1)
    else:
        pyfeats_seconds = compare_implementations("Photographs", large_paths, 2, 1)
        speedup = pyfeats_seconds * image_count / cpu_seconds
        print(f"  pyfeats against the command on {image_count} photographs: {speedup:.0f}×")


if __name__ == "__main__":
    main()
