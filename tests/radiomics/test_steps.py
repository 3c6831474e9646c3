"""The feature steps, for a cohort and for a bare directory."""

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest

from fundusflow.config.cohort import FeatureConfig
from fundusflow.core.files import read_json, write_json
from fundusflow.core.job import Job
from fundusflow.features import image_features
from fundusflow.imaging import scan
from fundusflow.imaging.decode import decode_image
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.radiomics import tables
from fundusflow.steps.feature_libraries import measure_regions
from fundusflow.steps.features import (
    export_regions,
    extract_texture,
    gather_features,
    write_directory_texture,
)

DEFAULT_CONFIG = FeatureConfig(set="texture")


def write_cohort(directory, images):
    rows = []
    for index, pixels in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), pixels)
        geometry = find_retina_geometry(decode_image(directory / f"{index}.png"))
        rows.append(
            {"image": f"{index}.png", "image_id": f"id{index}", "field": geometry.to_json()}
        )
    pd.DataFrame(rows).assign(excluded="").to_parquet(directory / "images.parquet")


def run_steps(directory, config=DEFAULT_CONFIG, shard_count=1, thread_count=1, cache_name="cache"):
    """Return the cohort's feature table, and the settings recorded beside it."""
    work_directory = directory / f"work{len(list(directory.iterdir()))}"
    inputs, cache_directory = {"images": directory / "images.parquet"}, directory / cache_name
    shard_paths = [work_directory / f"{shard}.json" for shard in range(shard_count)]
    settings = {"image_directory": directory, "shard_count": shard_count, "config": config}
    for shard, shard_path in enumerate(shard_paths):
        context = {
            "cache": cache_directory,
            "wildcards": {"shard": str(shard)},
            "threads": thread_count,
        }
        if config.set == "texture":
            extract_texture(Job(inputs, {"rows": shard_path}, **context), **settings)
        else:
            regions = {"regions": work_directory / f"regions{shard}"}
            export_regions(Job(inputs, regions, **context), **settings, library_hash="")
            job = Job(regions, {"rows": shard_path}, **context)
            measure_regions(job, library=config.set, scale=config.scale, parameters_path=None)
    outputs = {key: work_directory / key for key in ("table", "csv", "settings")}
    job = Job(inputs, outputs, cache_directory, {"rows": shard_paths}, {"name": "table"})
    gather_features(job, config=config)
    return pd.read_parquet(outputs["table"]).set_index("image_id"), read_json(outputs["settings"])


@pytest.mark.parametrize(("sizes", "diameter"), [((200, 204), None), ((220, 330, 440), 96)])
def test_cohort_is_resampled_only_if_sizes_differ(tmp_path, photograph_factory, sizes, diameter):
    write_cohort(tmp_path, map(photograph_factory, sizes))
    table, applied_settings = run_steps(tmp_path)
    assert applied_settings["diameter"] == (diameter or "native")
    expected = image_features(decode_image(tmp_path / "1.png"), diameter=diameter)
    assert table.loc["id1"].to_dict() == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("feature_set", ["texture", "pyfeats"])
def test_features_are_independent_of_threads_and_shards(tmp_path, photograph_factory, feature_set):
    write_cohort(tmp_path, (photograph_factory(size, size) for size in (150, 300, 160, 310, 170)))
    config = FeatureConfig(set=feature_set)
    serial_table, _ = run_steps(tmp_path, config)
    parallel_table, _ = run_steps(tmp_path, config, 7, thread_count=3, cache_name="other")
    assert serial_table.shape == (5, 52) and serial_table.notna().to_numpy().all()
    assert parallel_table.equals(serial_table)


@pytest.mark.parametrize("feature_set", ["texture", "pyfeats"])
def test_features_are_cached_by_settings(tmp_path, photograph_factory, feature_set):
    write_cohort(tmp_path, [photograph_factory(100)])
    config = FeatureConfig(set=feature_set)
    first_table, _ = run_steps(tmp_path, config)
    assert not run_steps(tmp_path, config.replace(scale=True))[0].equals(first_table)
    (tmp_path / "0.png").write_bytes(b"")
    assert run_steps(tmp_path, config, shard_count=2)[0].equals(first_table)


@pytest.mark.parametrize("region", ["retina", "whole"])
def test_directory_decodes_each_image_once_and_keeps_excluded_rows(
    tmp_path, photograph_factory, monkeypatch, caplog, region
):
    pixels = photograph_factory(120)
    cv2.imwrite(str(tmp_path / "photograph.png"), pixels)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.OphthalmicThicknessMapStorage, "OPM"
    dataset.set_pixel_data(np.ascontiguousarray(pixels[..., 0]), "MONOCHROME2", 8)
    dataset.save_as(tmp_path / "map.dcm", enforce_file_format=True)
    write_json(["map.dcm", "photograph.png"], tmp_path / "names.json")
    decoded_names = []

    def record_calls(decoder):
        return lambda path: decoded_names.append(path.name) or decoder(path)

    monkeypatch.setattr(scan, "decode_with_camera", record_calls(scan.decode_with_camera))
    monkeypatch.setattr(tables, "decode_image", record_calls(decode_image))
    job = Job({"names": tmp_path / "names.json"}, {"csv": tmp_path / "features.csv"}, tmp_path)
    config = FeatureConfig(set="texture", region=region, diameter="native")
    write_directory_texture(job, image_directory=tmp_path, config=config)
    table = pd.read_csv(tmp_path / "features.csv", index_col="image")
    assert table.notna().sum(axis=1).to_dict() == {"map.dcm": 0, "photograph.png": 52}
    assert "map.dcm has no features: It is not a photograph." in caplog.text
    assert decoded_names == ["photograph.png"]
