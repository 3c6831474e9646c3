"""Archive a release of the current format, which `release/test_formats.py` must always open.

    scripts/with-env --dev python tests/make_release_archive.py DIRECTORY

The project runs in DIRECTORY. Do this when the release or model format gets a new version, or a
study kind is added. To keep the archive small, it omits the files that a redraw only writes, its
photographs are downsampled, and each tensor of a model repeats its first few values.
"""

import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image
from safetensors.numpy import load_file, save_file

from fundusflow.core.files import hash_file, read_json, write_json
from fundusflow.release.manifest import FORMAT_VERSION
from fundusflow.release.store import CHECKSUMS_NAME
from projects import run_fundusflow
from release.identifiers import get_angiogram_directory
from release.sample_project import predict_archived_images, write_project

OMITTED_PATTERNS = (
    *("*.pdf", "*.docx", "*.tex", "report.html", "figures/*.png", "environments/*.yaml"),
    *("locks/*", "studies/*/tables/*.json", "studies/*/figures/*.csv"),
)
TENSOR_PERIOD = 31


def extend_config(project):
    """Add what the sample project lacks: visits, calibrated phases and a fine-tuned GRU."""
    config = yaml.safe_load((project / "config.yaml").read_text())
    studies = config["studies"]
    config["cohorts"]["returning"] = {
        "phantom": {"modality": "colour", "patients": 30, "size": 256}
    }
    studies["visits"] = {**studies["texture"], "cohort": "returning", "subgroups": []}
    studies["phase"] |= {"features": ["texture"]}
    studies["phase"]["phases"] |= {"scheme": "calibrated"}
    studies["tuned"] = studies["time"] | {"arms": ["gru_time"], "published": {}}
    (project / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def reduce_release_size(release):
    for path in release.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    for path in [path for pattern in OMITTED_PATTERNS for path in release.rglob(pattern)]:
        if path.name != "masks.png":  # a redraw copies it
            path.unlink()
    downsample_images(release)
    for weights_path in release.rglob("model.safetensors"):
        make_weights_periodic(weights_path)
    paths = sorted(path for path in release.rglob("*") if path.is_file())
    paths.remove(release / CHECKSUMS_NAME)
    checksum_lines = (f"{hash_file(path)}  {path.relative_to(release)}\n" for path in paths)
    (release / CHECKSUMS_NAME).write_text("".join(checksum_lines))


def downsample_images(release):
    for path in release.rglob("*.png"):
        Image.open(path).resize((16, 16)).save(path)
    for path in release.rglob("examples.npy"):
        np.save(path, np.load(path)[:, ::4, ::4])
    for path in release.rglob("filmstrips.parquet"):
        filmstrips = pd.read_parquet(path)
        truncated_pixels = [pixels[: 8 * 8 * 3] for pixels in filmstrips["pixels"]]
        filmstrips.assign(pixels=truncated_pixels).to_parquet(path)


def make_weights_periodic(weights_path):
    tensors = {
        name: np.resize(tensor.ravel()[:TENSOR_PERIOD], tensor.shape)
        for name, tensor in load_file(weights_path).items()
    }
    save_file(tensors, weights_path)
    metadata = read_json(weights_path.with_name("model.json"))
    metadata["familiar"]["limit"] = (
        1e9  # the activations are out of distribution with these weights
    )
    metadata["weights_sha256"] = hash_file(weights_path)
    write_json(metadata, weights_path.with_name("model.json"))


def write_test_images(project, archive_directory):
    """Write one exam for the models to grade, in greyscale and in colour."""
    source_directory = get_angiogram_directory(project)
    rows = pd.read_csv(source_directory.with_suffix(".csv"))[:3]
    names = [f"{index}.jpg" for index in rows.index]
    for subdirectory in ("grey", "colour"):
        (archive_directory / subdirectory).mkdir(parents=True)
    for source_name, name in zip(rows["File"], names, strict=True):
        frame = Image.open(source_directory / source_name).convert("L")
        frame.save(archive_directory / "grey" / name)
        channels = [Image.fromarray(np.asarray(frame) // divisor) for divisor in (1, 2, 4)]
        Image.merge("RGB", channels).save(archive_directory / "colour" / name)
    sheet = rows[["Eye", "seconds"]].assign(Patient="A", File=names)
    sheet.to_csv(archive_directory / "sheet.csv", index=False)


def strip_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(project):
    name, archive_directory = f"format-{FORMAT_VERSION}", project / "archive"
    if not (project / "config.yaml").exists():
        write_project(project)
        extend_config(project)
    run_fundusflow(project, "run")
    run_fundusflow(project, "release", name)
    release = shutil.move(project / "releases" / name, archive_directory / "releases" / name)
    reduce_release_size(release)
    write_test_images(project, archive_directory)
    for study, predictions in predict_archived_images(archive_directory, release).items():
        predictions.to_csv(archive_directory / f"{study}.csv", index=False)
    # Mode "x" refuses to replace an archive.
    with tarfile.open(Path(__file__).parent / "release" / f"{name}.tar.xz", "x:xz") as archive:
        archive.add(archive_directory, ".", filter=strip_owner)
    shutil.rmtree(archive_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
