"""Ten images are added to a cohort, and every job's file operations are traced."""

import re
import shutil
from collections import Counter, defaultdict

import pandas as pd
import pytest
import yaml

from faults import create_project
from fundusflow.config.cohort import PhantomConfig
from fundusflow.synthetic.angiograms import simulate_angiograms
from projects import run_fundusflow

pytestmark = pytest.mark.slow

PHANTOM_CONFIG = PhantomConfig(size=256, frames=5)
# These steps show example images, and search for burned-in text in any that is new to them.
MAX_EXAMPLE_COUNTS = {
    "select_mask_examples": 24,
    "map_saliency": 5 * 3,  # one image per grade and phase
    "map_layers": 5,  # one image per grade
    "select_examples": 5,
    "compute_filmstrips": 5 * 5,  # one exam per grade
}


@pytest.fixture(scope="module")
def incremental_run(tmp_path_factory, instrumented_checkout, reference_project):
    """The trace of the run after the addition, and the new images' names."""
    project = create_project(tmp_path_factory.mktemp("growth"))
    phantom_directory = reference_project / "results/cohorts/clinic/phantom"
    shutil.copytree(phantom_directory / "images", project / "frames")
    shutil.copy(phantom_directory / "sheet.csv", project)
    # The cache was filled with one shard, so here max_count images fall in a different shard.
    shutil.copytree(reference_project / "fundusflow-cache", project / "fundusflow-cache")
    config = yaml.safe_load((project / "config.yaml").read_text()) | {"shards": 2}
    cohort = config["cohorts"]["clinic"]
    del cohort["phantom"]
    cohort |= {"images": "frames", "sheet": "sheet.csv"}
    cohort["columns"] = {"image": "File", "patient": "Patient", "eye": "Eye"}
    cohort["labels"] = {"grade": {"column": "DR grade", "scale": "icdr"}}
    (project / "config.yaml").write_text(yaml.safe_dump(config))
    run_fundusflow(
        project, "run", "--cores", "2", "--until", "scan_images", checkout=instrumented_checkout
    )

    directories = project / "frames", project / "lesions"
    new_rows = pd.DataFrame(simulate_angiograms(99, PHANTOM_CONFIG, 0, *directories))
    assert len(new_rows) == 10
    sheet = pd.concat([new_rows, pd.read_csv(project / "sheet.csv")])  # every old row moves
    sheet.to_csv(project / "sheet.csv", index=False)
    trace_path = project.with_name("spy") / "trace"
    trace_path.touch()
    run_fundusflow(project, "run", "--cores", "2", checkout=instrumented_checkout)
    return trace_path.read_text(), set(new_rows["File"])


def test_only_new_images_are_opened(incremental_run):
    trace, new_images = incremental_run
    opened_images = defaultdict(set)
    for step, image in re.findall(r"^(\S+) open frames/(.*)$", trace, re.MULTILINE):
        opened_images[step].add(image)
    for step in ("scan_images", "read_timers", "extract_texture", "export_regions"):
        assert opened_images[step] == new_images, step
    assert (
        set().union(*(opened_images[step] for step in opened_images.keys() - MAX_EXAMPLE_COUNTS))
        == new_images
    )
    for step, max_count in MAX_EXAMPLE_COUNTS.items():
        assert len(opened_images[step] - new_images) <= max_count, step


def test_each_cache_gains_ten_entries(incremental_run):
    write_counts = Counter(
        re.findall(r"^(\S+) os.rename fundusflow-cache/([^/]+)/", incremental_run[0], re.M)
    )
    for step, cache_name in (
        ("scan_images", "imaging.scan.scan_image"),
        ("read_timers", "timing.frames.read_frames"),
        ("extract_texture", "radiomics.tables.measure_image_texture"),
        ("measure_regions", "radiomics.tables.export_image_region"),
    ):
        assert write_counts[step, cache_name] == 10, step
    assert (
        sum(
            count for (_, cache_name), count in write_counts.items() if "embed_images" in cache_name
        )
        == 10
    )
