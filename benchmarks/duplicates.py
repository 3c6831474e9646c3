"""Measure how well the audit distinguishes a copy of an image from another eye, on real images.

FUNDUSFLOW_TEST_DATA=... scripts/with-env --dev python benchmarks/duplicates.py [--quick]
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from fundusflow.cohort.duplicates import find_similar_pairs
from fundusflow.cohort.listing import list_images
from fundusflow.config.cohort import AuditConfig
from fundusflow.imaging.scan import decode_signature, scan_image

THRESHOLD = AuditConfig().similarity
COPY_SETTINGS = ((512, 75), (224, 60))  # the longer side, and the JPEG quality
COPY_COUNT = 40


def load_signature(path: Path) -> np.ndarray:
    return decode_signature(scan_image(path)["signature"])


def measure_error_rates(paths: list[Path], copy_path: Path) -> str:
    """Return a summary of the false matches among `paths`, and of the detected copies."""
    unique_paths = list({path.read_bytes(): path for path in paths}.values())
    signatures = np.array([load_signature(path) for path in unique_paths])
    # DeepDRiD's 7_l1 and 7_l2 are one eye.
    eyes = np.array([re.sub(r"(_[lr])\d\.\w+$", r"\1", str(path)) for path in unique_paths])
    correlations = np.corrcoef(signatures)[eyes[:, None] != eyes]
    summary = (
        f"{len(unique_paths)} files; of {len(correlations) // 2:,} pairs of different eyes, the "
        f"most similar has {correlations.max():.2f} and {(correlations >= THRESHOLD).sum() // 2} "
        f"reach {THRESHOLD}"
    )
    indices = np.random.default_rng(0).permutation(len(unique_paths))[:COPY_COUNT]
    for side, quality in COPY_SETTINGS:
        match_count = 0
        for index in indices:
            with Image.open(unique_paths[index]) as image:
                image.thumbnail((side, side))
                image.convert("RGB").save(copy_path, quality=quality)
            pair = np.array([signatures[index], load_signature(copy_path)])
            match_count += len(find_similar_pairs(pair, np.arange(2), THRESHOLD))
        summary += (
            f"; {match_count} of {len(indices)} copies at {side} px and quality {quality} detected"
        )
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="use 40 images of each set")
    max_files = COPY_COUNT if parser.parse_args().quick else None
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in ("idrid", "deepdrid", "angiograms"):
            directory = Path(os.environ["FUNDUSFLOW_TEST_DATA"], name)
            paths = [directory / file_name for file_name in list_images(directory)[:max_files]]
            print(f"{name}: {measure_error_rates(paths, Path(temporary_directory, 'copy.jpg'))}")


if __name__ == "__main__":
    main()
