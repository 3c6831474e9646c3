import numpy as np
import pytest

from fundusflow.cohort.ingest import ingest_directory
from fundusflow.imaging import image_set
from fundusflow.imaging.retina import load_square


@pytest.fixture
def images(phantom, tmp_path):
    root, ground_truth = phantom
    names = ground_truth["File"][:6].tolist()
    return ingest_directory(root / "images", names, cache=tmp_path / "cache")


def test_chunks_and_memory_map_equal_the_in_memory_array(images, monkeypatch):
    expected = images.load_squares(32)
    monkeypatch.setattr(image_set, "MAX_BYTES_IN_MEMORY", expected[:4].nbytes)
    chunks, mapped_squares = list(images.iterate_squares(32)), images.load_squares(32)
    assert [len(chunk) for chunk in chunks] == [4, 2]
    assert isinstance(mapped_squares, np.memmap)
    np.testing.assert_array_equal(np.concatenate(chunks), expected)
    np.testing.assert_array_equal(mapped_squares, expected)


def test_squares_are_equal_with_and_without_cache(images):
    uncached_images = image_set.ImageSet(images.table, images.directory)
    expected = load_square(images.list_paths()[2], images.list_geometries()[2], 32, 0.1)
    for variant in (images, images, uncached_images):  # a miss, a hit, and no cache
        np.testing.assert_array_equal(variant.load_squares(32, 0.1)[2], expected)


def test_selection_drops_excluded_rows_and_follows_id_order(images):
    image_ids = images.table["image_id"].tolist()
    images = images.with_table(images.table.assign(excluded=["blank", *[""] * 5]))
    assert len(images.select_included()) == 5
    selection = images.select_by_id([image_ids[3], image_ids[1]])
    assert [key[0] for key in selection.list_content_keys()] == [image_ids[3], image_ids[1]]


def test_empty_set_yields_one_empty_chunk(images):
    chunks = images.with_table(images.table[:0]).iterate_squares(32)
    assert [chunk.shape for chunk in chunks] == [(0, 32, 32, 3)]
