import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fundusflow.cohort.index import index_cohort
from fundusflow.cohort.layouts import get_phantom_defaults
from fundusflow.config.cohort import PhantomConfig
from fundusflow.core.job import Job
from fundusflow.synthetic import angiograms
from fundusflow.synthetic.angiograms import simulate_angiograms, simulate_hyperfluorescence
from fundusflow.synthetic.camera import Canvas
from fundusflow.synthetic.fluorescein import (
    HYPERFLUORESCENCE_TYPES,
    Circulation,
    generate_hyperfluorescent_lesions,
    render_fluorescence,
)
from fundusflow.synthetic.phantom import SIMULATORS, make_phantom
from fundusflow.synthetic.photographs import simulate_photographs
from fundusflow.synthetic.retina import generate_anatomy, generate_lesions

SEVERE_PATIENT_INDEX = 3  # the index determines the patient's grade


def measure_lesion_contrast(seconds, contrast_loss):
    """Return the Weber contrast of the microaneurysms against the same eye without them."""
    canvas, rng = Canvas(256), np.random.default_rng(0)
    anatomy = generate_anatomy(canvas, 1, rng)
    dye = Circulation(10, (110, 400), True, contrast_loss).compute_state(seconds)
    lesions, no_lesions = generate_lesions(canvas, 1, 1, rng), generate_lesions(canvas, 0, 1, rng)
    mask = lesions.compute_mask() & (anatomy.arteries + anatomy.veins + anatomy.disc_rim < 0.01)
    foreground = render_fluorescence(anatomy, lesions, dye)[mask]
    background = render_fluorescence(anatomy, no_lesions, dye)[mask]
    return np.median(foreground / background - 1)


@pytest.mark.parametrize("contrast_loss", [0, 0.7])
def test_contrast_loss_affects_only_the_late_phase(contrast_loss):
    venous_contrast, recirculation_contrast, late_contrast = (
        measure_lesion_contrast(seconds, contrast_loss) for seconds in (60, 250, 500)
    )
    assert recirculation_contrast == pytest.approx(venous_contrast, rel=0.03)
    assert late_contrast == pytest.approx(venous_contrast * (1 - contrast_loss), rel=0.03)


def test_seed_determines_the_image_bytes(tmp_path):
    config = PhantomConfig(size=256, frames=1, transition="smooth", late_contrast_loss=0)
    contents = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        directory = tmp_path / name
        row, _ = simulate_angiograms(0, config, seed, directory, directory)
        contents.append((directory / row["File"]).read_bytes())
    assert contents[0] == contents[1] != contents[2]


def measure_time_course(lesion_type):
    """Return a lesion's area, peak and edge gradient at 30, 400 and 600 s, relative to 600 s."""
    rng = np.random.default_rng(0)
    lesion = generate_hyperfluorescent_lesions(Canvas(384), lesion_type, rng)[0]
    layers = [lesion.render_layer(seconds) for seconds in (30, 400, 600)]
    areas = [(layer > layer.max() / 2).sum() for layer in layers]
    peaks = [layer.max() for layer in layers]
    gradients = [np.hypot(*np.gradient(layer)).max() / layer.max() for layer in layers]
    return (np.array(values) / values[-1] for values in (areas, peaks, gradients))


def test_leakage_spreads_and_blurs():
    areas, _, gradients = measure_time_course("leakage")
    assert areas[0] < 0.3 and areas[1] < 0.8
    assert gradients[0] > gradients[1] > 1


def test_pooling_grows_to_a_fixed_sharp_border():
    areas, _, gradients = measure_time_course("pooling")
    assert areas[0] < 0.5
    assert [areas[1], gradients[1]] == pytest.approx([1, 1], abs=0.07)


def test_staining_brightens_with_constant_area():
    areas, peaks, _ = measure_time_course("staining")
    assert areas == pytest.approx(1, abs=0.01)
    assert peaks[0] < 0.4 < peaks[1] < 0.9


def test_window_defect_fades_with_constant_area():
    areas, peaks, _ = measure_time_course("window defect")
    assert areas == pytest.approx(1, abs=0.01)
    assert peaks[0] > peaks[1] > 1


def test_types_other_than_leakage_have_the_same_last_frame():
    layers = []
    for lesion_type in ("staining", "pooling", "window defect"):
        rng = np.random.default_rng(3)
        lesion = generate_hyperfluorescent_lesions(Canvas(128), lesion_type, rng)[0]
        layers.append(lesion.render_layer(620))
    np.testing.assert_allclose(layers[1:], [layers[0]] * 2, atol=0.02)


def simulate_right_eye_areas(directory, evolving=True):
    """Return the rows of a hyperfluorescence patient, and the right eye's lesion area by frame."""
    config = PhantomConfig(size=256, frames=5, evolving=evolving)
    rows = simulate_hyperfluorescence(1, config, 0, directory, directory)
    paths = [(directory / row["File"]).with_suffix(".png") for row in rows if row["Eye"] == "OD"]
    return rows, [np.count_nonzero(Image.open(path)) for path in paths]


def test_lesion_area_changes_only_if_evolving(tmp_path):
    rows, evolving_areas = simulate_right_eye_areas(tmp_path / "a")
    _, static_areas = simulate_right_eye_areas(tmp_path / "b", evolving=False)
    assert rows[0]["Hyperfluorescence"] == "leakage"
    assert evolving_areas[-1] > 2 * evolving_areas[0]
    assert static_areas == pytest.approx([static_areas[-1]] * len(static_areas), rel=0.02)


def test_frame_times_are_independent_of_the_lesion_type(tmp_path, monkeypatch):
    leakage_rows, _ = simulate_right_eye_areas(tmp_path / "a")
    monkeypatch.setattr(angiograms, "HYPERFLUORESCENCE_TYPES", HYPERFLUORESCENCE_TYPES[::-1])
    pooling_rows, _ = simulate_right_eye_areas(tmp_path / "b")
    assert pooling_rows[0]["Hyperfluorescence"] == "pooling"
    assert [row["seconds"] for row in pooling_rows] == [row["seconds"] for row in leakage_rows]


def simulate_severe_patient(directory, follow_up=1, progression=0.5):
    config = PhantomConfig(size=256, follow_up=follow_up, progression=progression)
    rows = simulate_photographs(SEVERE_PATIENT_INDEX, config, 0, directory, directory / "lesions")
    return pd.DataFrame(rows)


def test_second_visit_adds_lesions_and_keeps_the_grade(tmp_path):
    rows = simulate_severe_patient(tmp_path, progression=2)
    mask_paths = [tmp_path / "lesions" / name.replace(".jpg", ".png") for name in rows["File"]]
    rows["area"] = [np.count_nonzero(Image.open(path)) for path in mask_paths]
    first_visit, second_visit = (visit.set_index("Eye") for _, visit in rows.groupby("Visit"))
    assert (second_visit["area"] > 1.2 * first_visit["area"]).all()
    assert second_visit["DR grade"].equals(first_visit["DR grade"])
    red, green, blue = np.asarray(Image.open(tmp_path / rows["File"][0])).mean(axis=(0, 1))
    assert red > green > blue


def test_second_visit_does_not_change_the_first(tmp_path):
    baseline_rows = simulate_severe_patient(tmp_path / "a", follow_up=0)
    follow_up_rows = simulate_severe_patient(tmp_path / "b", progression=0)
    assert (len(baseline_rows), len(follow_up_rows)) == (2, 4)
    assert follow_up_rows["new_lesions"].sum() == 0
    for name in baseline_rows["File"]:
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize("modality", SIMULATORS)
def test_default_settings_index_the_phantom_sheet(tmp_path, modality):
    config = PhantomConfig(modality=modality, patients=1, frames=2, size=256)
    output = {name: tmp_path / name for name in ("images", "sheet", "ground_truth", "lesion_masks")}
    make_phantom(Job({}, output, tmp_path), config=config.to_json(), seed=0)
    defaults = get_phantom_defaults(config)
    index = index_cohort(defaults.replace(images=output["images"], sheet=output["sheet"]))
    assert sorted(pd.read_csv(output["ground_truth"])["File"]) == index.rows["image"].tolist()
    assert (index.rows["excluded"] == "").all()
    assert index.rows[[f"label.{name}" for name in defaults.labels]].notna().all(axis=None)
