"""The commands that share results, on one finished project with planted identifiers."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from fundusflow.config.project import ProjectConfig
from fundusflow.config.schema import find_violations
from fundusflow.core.files import read_json
from fundusflow.imaging.retina import RetinaGeometry, load_square
from projects import CHECKOUT, list_planned_rules, run_fundusflow
from release.identifiers import (
    SURNAME,
    find_identifiers,
    iterate_decoded_contents,
    recognize_identifiers,
)
from release.sample_project import write_project

TABLE_RULES = {"render_cohort_tables", "render_tables"}
FIGURE_RULES = {"render_cohort_figures", "render_figures"}
REPORT_RULES = {"write_report", "write_manifest"}
# It runs in the browser, and returns its measurements as the page's title.
PROBE_SCRIPT = """<script>addEventListener("load", () => {
  const selectAll = selector => [...document.querySelectorAll(selector)];
  selectAll("details").forEach(element => element.open = true);
  document.title = JSON.stringify({
    imagesVisible: selectAll("img").map(image => image.naturalWidth > 0 && image.offsetHeight > 20),
    tableCount: selectAll("table").length,
    brokenLinks: selectAll("a")
      .filter(link => !document.getElementById(link.hash.slice(1))).map(link => link.href),
    requestCount: performance.getEntriesByType("resource").length
      + selectAll("[src]:not([src^='data:']), link:not([href^='data:'])").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
    software: document.getElementById("software").nextElementSibling.innerText,
  });
});</script>"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp(f"{SURNAME} project")
    write_project(directory)
    assert "unfinished" in run_fundusflow(directory, "release", "v1", expect_success=False)
    run_fundusflow(directory, "run")
    run_fundusflow(directory, "release", "v1")
    run_fundusflow(directory, "run", "--report", "snakemake.html")
    return directory


@pytest.fixture
def config_editor(project):
    """A function that replaces top-level keys of the config, for the duration of one test."""
    path = project / "config.yaml"
    original_text = path.read_text()
    yield lambda **changes: path.write_text(
        yaml.safe_dump(yaml.safe_load(original_text) | changes, sort_keys=False)
    )
    path.write_text(original_text)


def list_files(directory, pattern="*"):
    return sorted(path for path in directory.rglob(pattern) if path.is_file())


def list_release_names(project):
    return [path.name for path in (project / "releases").iterdir()]


def test_shared_files_contain_no_identifier(project):
    results, release = project / "results", project / "releases/v1"
    shared_paths = [project / "snakemake.html", results / "report.html", results / "manifest.json"]
    shared_paths += list_files(release) + list_files(results / "studies")
    assert list_files(release, "*.safetensors")
    assert list_files(release / "cohorts/clinic/features")
    assert {path: matches for path in shared_paths if (matches := find_identifiers(path))} == {}
    local_path_pattern = re.compile(re.escape(str(CHECKOUT)).encode() + rb"/|\.cache/fundusflow")
    assert [
        path
        for path in shared_paths
        if any(map(local_path_pattern.search, iterate_decoded_contents(path.read_bytes())))
    ] == []
    # As a positive control, the same search finds them in private files, compressed or not.
    for private_path in ("images.csv", "work/images.parquet", "features/texture.csv"):
        assert len(find_identifiers(results / "cohorts/clinic" / private_path)) >= 3


def test_shared_images_contain_no_burned_in_text(project):
    release, image_directory = project / "releases/v1", project / f"{SURNAME} exports"
    source_image = Image.open(list_files(image_directory, "*.png")[0])
    assert {"QUORN", "7741"} <= recognize_identifiers(source_image)
    patterns = ("examples/*.png", "figures/examples_*.png", "figures/masks.png", "layer_maps.png")
    image_paths = [path for pattern in patterns for path in list_files(release, pattern)]
    assert len(image_paths) > 10
    matches_by_path = {path: recognize_identifiers(Image.open(path)) for path in image_paths}
    assert {path: matches for path, matches in matches_by_path.items() if matches} == {}
    # The text is white, and nothing in these retinas is, so this detects what OCR would miss.
    arrays = [np.asarray(Image.open(path)) for path in list_files(release, "examples/*.png")]
    arrays += list(np.load(list_files(release / "studies/stage", "*.npz")[0])["pixels"])
    assert max(pixels[..., 2].max() for pixels in arrays if pixels.ndim == 3) < 170
    # The figures' own redaction removed it, since the models' input still has a line of text.
    row = pd.read_parquet(project / "results/cohorts/clinic/work/images.parquet").iloc[-1]
    model_input = load_square(image_directory / row.image, RetinaGeometry.from_json(row.field), 448)
    assert model_input[..., 2].max() > 220


def test_redraw_of_copied_release_is_byte_identical(project, tmp_path):
    release = shutil.copytree(project / "releases/v1", tmp_path / "copied release")
    assert "intact" in run_fundusflow(tmp_path, "verify", release)
    run_fundusflow(tmp_path, "figures", release, "--output", "redrawn")
    paths = [path for path in list_files(release) if path.parent.name in ("tables", "figures")]
    assert {".csv", ".tex", ".docx", ".pdf", ".png"} <= {path.suffix for path in paths}
    for path in (*paths, release / "report.html"):
        content = (tmp_path / "redrawn" / path.relative_to(release)).read_bytes()
        assert path.suffix == ".docx" or content == path.read_bytes(), path  # a ZIP has a timestamp


def test_release_locks_each_environment(project):
    directory = project / "releases/v1/environments"
    locks = {path.stem: yaml.safe_load(path.read_text()) for path in directory.glob("*.yaml")}
    packages = read_json(project / "results/manifest.json")["packages"]
    assert locks.keys() == packages.keys() - {"driver"}
    version = packages["r"]["r-glmnet"]
    assert any(str(line).startswith(f"r-glmnet={version}=") for line in locks["r"]["dependencies"])
    assert f"/r-glmnet-{version}-" in (directory / "locks/r.linux-64.pin.txt").read_text()
    driver_script = (directory / "locks/environment.post-deploy.sh").read_text()
    assert f"snakemake=={packages['driver']['snakemake']}" in driver_script


def test_release_config_satisfies_the_schema(project):
    settings = yaml.safe_load((project / "releases/v1/config.yaml").read_text())
    assert find_violations(ProjectConfig, settings) == []


def test_methods_describe_timing_features_and_splits(project):
    page = " ".join(html.unescape((project / "results/report.html").read_text()).split())
    assert "since injection, taken from the sheet for" in page
    assert "in 256 levels of BT.601 grey, without resampling" in page
    assert re.search(r"by a holdout of [23]\d% of the images", page)


def test_snakemake_report_has_each_figure_caption(project):
    page = (project / "snakemake.html").read_text()
    for index_path in list_files(project / "results", "figures/index.json"):
        for figure in read_json(index_path)["figures"]:
            file = f"{index_path.parent.parent.name}/figures/{figure['name']}.png"
            match = re.search(rf'{file}": {{.*?"caption": (".*?"), "mime', page)
            assert figure["title"] in " ".join(html.unescape(json.loads(match[1])).split())


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
@pytest.mark.slow
def test_report_renders_offline_in_chromium(project, tmp_path):
    results, page_path = project / "results", tmp_path / "report.html"  # alone in its directory
    page_path.write_text((results / "report.html").read_text() + PROBE_SCRIPT)
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=700,900", "--dump-dom"]
    process = subprocess.run(
        [*command, page_path.as_uri()], capture_output=True, text=True, timeout=300
    )
    measurements = json.loads(html.unescape(re.search("<title>(.*?)</title>", process.stdout)[1]))
    assert measurements["imagesVisible"] == [True] * len(list_files(results, "figures/*.png"))
    assert measurements["tableCount"] == len(list_files(results, "tables/*.csv"))
    assert (measurements["brokenLinks"], measurements["requestCount"]) == ([], 0)
    assert measurements["overflow"] <= 0
    packages = read_json(results / "manifest.json")["packages"]
    assert f"glmnet {packages['r']['r-glmnet']}" in measurements["software"]
    assert "PyTorch" in measurements["software"]
    assert "pyfeats" not in measurements["software"]


def test_style_change_reruns_only_rendering(project, config_editor):
    config_editor(style={"colours": ["#123456"], "formats": ["svg"]})
    assert list_planned_rules(project) == FIGURE_RULES | REPORT_RULES
    config_editor(style={"labels": {"No DR": "Healthy"}})
    assert list_planned_rules(project) == TABLE_RULES | FIGURE_RULES | REPORT_RULES
    assert "stale" in run_fundusflow(project, "release", "stale", expect_success=False)
    assert list_release_names(project) == ["v1"]


@pytest.mark.slow
def test_edited_table_blocks_release_until_figures_target_restores_it(project):
    table_path = project / "results/studies/texture/tables/sample.csv"
    original_text = table_path.read_text()
    table_path.write_text(original_text + "edited")
    run_fundusflow(project, "run", "--forcerun", "write_manifest")  # which must not adopt the edit
    assert "tables/sample.csv" in run_fundusflow(project, "release", "edited", expect_success=False)
    assert list_release_names(project) == ["v1"]
    output = run_fundusflow(project, "run", "figures")
    executed_rules = set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE))
    assert executed_rules == {*TABLE_RULES, *FIGURE_RULES, *REPORT_RULES, "figures"}
    assert table_path.read_text() == original_text


@pytest.mark.slow
def test_diff_lists_changed_setting_and_cells(project, config_editor):
    studies = yaml.safe_load((project / "config.yaml").read_text())["studies"]
    studies["texture"]["resamples"] = 250
    config_editor(studies=studies)
    run_fundusflow(project, "run")
    assert "never overwritten" in run_fundusflow(project, "release", "v1", expect_success=False)
    run_fundusflow(project, "release", "v2")
    output = run_fundusflow(project, "diff", "v1", "v2", "--all")
    assert "studies.texture.resamples: 200 → 250" in output
    assert "Unchanged: inputs, code, packages." in output
    assert "studies/stage" not in output
    old_limit, new_limit = (
        pd.read_csv(project / f"releases/{name}/studies/texture/tables/lasso.csv").set_index(
            ["measure", "analysis"]
        )["low"]["auc", "companion"]
        for name in ("v1", "v2")
    )
    expected_change = f"{old_limit:.6g} → {new_limit:.6g}  ({new_limit - old_limit:+.3g})"
    assert f"auc, companion: low  {expected_change}" in output
