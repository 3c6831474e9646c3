"""The study's stages on a full grid of models, with simulated logits in place of networks."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from fundusflow.config.labels import Label
from fundusflow.core.files import read_json
from fundusflow.core.records import write_record
from fundusflow.core.tables import PREDICTIONS, read_table, write_result_tables, write_table
from fundusflow.models.postprocessing import build_prediction_rows
from fundusflow.steps.evaluation import score_subgroups
from fundusflow.studies.acquisition_effect.baseline import train_baseline
from fundusflow.studies.acquisition_effect.design import SaliencySummary, load_scores
from fundusflow.studies.acquisition_effect.mixed_models import fit_mixed_models
from fundusflow.studies.acquisition_effect.performance import fit_temperatures
from fundusflow.studies.base import load_study_inputs
from studies.stages import StudyRunner, build_study_config

CAMERAS = ["Canon", "Topcon", "Zeiss"]
CLASSES = {"grade": ["Mild", "Moderate", "Severe", "PDR"], "pdr": ["NPDR", "PDR"]}
ARMS = ["Sensitive", "Robust"]  # to the camera
TOPCON_LOGIT_SCALE = 3  # the overconfidence of every model
SCORE_INPUTS = ("predictions", "assignments", "units", "design")


def simulate_cohort(patient_count=150):
    row_indices = np.arange(6 * patient_count)
    patient_indices, eye_indices = row_indices // 6, row_indices // 3
    id_indices = {
        "image_id": row_indices,
        "patient": patient_indices,
        "eye": eye_indices,
        "exam": eye_indices,
    }
    images = pd.DataFrame(
        {column: [f"{column}{i}" for i in indices] for column, indices in id_indices.items()}
    )
    grades = patient_indices % 4
    return images.assign(
        group=images["patient"],
        patient_id="MRN" + images["patient"],
        side=np.where(eye_indices % 2, "L", "R"),
        **dict.fromkeys(("orientation", "visit", "excluded", "given_split"), ""),
        **{
            "label.grade": grades,
            "label.pdr": (grades == 3).astype(int),
            "sheet.Camera": np.array(CAMERAS)[row_indices % 3],
            "sheet.Laser": np.where(row_indices < 36, "Y", "N"),
            "sheet.Sex": np.where(row_indices // 24 % 2, "F", "M"),
        },
    )


def simulate_predictions(assignments):
    """Return true log odds, except for Topcon's. `Sensitive` has a weak signal on Zeiss images."""
    rng, predictions = np.random.default_rng(0), []
    models = assignments.groupby(["task", "trained_on", "fold"], sort=False)
    for arm, ((task, trained_on, _), rows), seed in product(ARMS, models, range(3)):
        scored_rows = rows[rows["split"] != "train"]
        levels = scored_rows["level"].to_numpy()
        one_hot = np.eye(len(CLASSES[task]))[scored_rows["truth"]]
        signal = np.where((arm == "Sensitive") & (levels == "Zeiss"), 0.8, 2.0)
        signal *= np.where((trained_on == "all") | (levels == trained_on), 1, 0.3)
        logits = signal[:, None] * (signal[:, None] * one_hot + rng.normal(size=one_hot.shape))
        logits[levels == "Topcon"] *= TOPCON_LOGIT_SCALE
        predictions.append(build_prediction_rows(rows, logits, "c", arm, seed))
    return pd.concat(predictions)


def run_study(directory, images, **settings):
    """Run every stage but the figures. Mixed models are slow, so only one arm and task get them."""
    config = build_study_config(
        "acquisition_effect",
        label=list(CLASSES),
        factor="Camera",
        exclude={"treated": {"column": "Laser", "is": True}},
        features=[],
        resamples=300,
        subgroups=["Sex"],
        backbones={arm: {"model": "resnet18"} for arm in ARMS},
        published={"pdr": {"Sensitive": {"zeiss": 0.9167}, "Other": {"Canon": 0.5}}},
        **settings,
    )
    study = StudyRunner(directory, config)
    study.write_metadata(
        {task: Label(classes=classes, codes=classes) for task, classes in CLASSES.items()}
    )
    images.to_parquet(study.get_path("images"))
    study.select_sample()
    study.plan_study()
    predictions = simulate_predictions(read_table(study.get_path("assignments")))
    write_table(predictions.query("arm == 'Sensitive'"), study.get_path("predictions"), PREDICTIONS)
    outputs = {"data": directory / "work/mixed/pdr"}
    fit_mixed_models(study.build_job(study.get_paths(*SCORE_INPUTS), outputs, task="pdr"))
    (directory / "work/mixed/grade").mkdir()
    write_table(predictions, study.get_path("predictions"), PREDICTIONS)
    study.analyse_study()
    study.score_subgroups()
    for arm in ARMS:
        summary = SaliencySummary(
            arm=arm,
            task="grade",
            classes=CLASSES["grade"],
            seed=0,
            factor="Camera",
            levels=CAMERAS,
            layer="auto",
            max_images_per_level=60,
            has_pooled_model=True,
            failure_reason="it is simulated",
        )
        write_record(summary, directory / "saliency" / arm / "summary.json")
    study.render_tables()
    return study


def render_figures(study):
    """Render the figures with a simulated training history, and return their names."""
    network_keys = ["task", "arm", "trained_on", "fold", "seed"]
    networks = read_table(study.get_path("predictions"), network_keys).drop_duplicates()
    history = networks.merge(pd.DataFrame({"epoch": [1, 2, 3]}), how="cross")
    history = history.assign(train_loss=1 / history["epoch"], kept=history["epoch"] == 3)
    history.to_parquet(study.get_path("history"))
    study.render_figures()
    figure_index = read_json(study.get_path("figures") / "index.json")
    return [figure["name"] for figure in figure_index["figures"]]


def read_csv_table(study, name):
    return pd.read_csv(study.get_path("tables") / f"{name}.csv")


def read_table_index(study):
    return read_json(study.get_path("tables") / "index.json")


def read_scores(study, **path_overrides):
    return load_scores(load_study_inputs(study.get_paths(*SCORE_INPUTS) | path_overrides, {}))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return run_study(
        tmp_path_factory.mktemp("study"),
        simulate_cohort(),
        splits={"folds": 2, "validation": 0.3},
        balance=["pdr"],
        train_on="both",
    )


def test_flow_counts_ineligible_images(study):
    flow_row = read_csv_table(study, "flow").set_index("step").loc["treated"]
    assert flow_row[["removed", "patients"]].tolist() == [36, 144]


def test_level_model_trains_on_its_level_and_tests_on_all(study):
    rows = read_table(study.get_path("assignments")).query("trained_on == 'Zeiss'")
    assert set(rows.query("split != 'test'")["level"]) == {"Zeiss"}
    assert set(rows.query("split == 'test'")["level"]) == set(CAMERAS)
    assert rows.groupby(["fold", "patient"])["split"].nunique().max() == 1


def test_scores_ignore_test_cohort_rows(study, tmp_path):
    predictions = read_table(study.get_path("predictions"))
    # Patients' serial numbers start again in each cohort.
    external_predictions = predictions.assign(
        cohort="other", split="external", unit_id="other " + predictions["unit_id"]
    )
    path = tmp_path / "predictions.parquet"
    write_table(pd.concat([predictions, external_predictions]), path, PREDICTIONS)
    pd.testing.assert_frame_equal(read_scores(study, predictions=path), read_scores(study))


def test_verdict_detects_only_simulated_effect(study):
    verdicts = read_csv_table(study, "verdict").query("task == 'grade'")
    verdicts = verdicts.set_index(["arm", "trained_on"])["verdict"]
    assert set(verdicts["Sensitive"]) == {"different"}
    assert set(verdicts["Robust"]) <= {"equivalent", "inconclusive"}
    findings = read_table_index(study)["findings"]
    assert findings[1].startswith("Sensitive (grade): accuracy differs by Camera")
    assert "over Zeiss" in findings[1]


def test_published_table_joins_pooled_model_accuracy(study):
    accuracy = read_csv_table(study, "accuracy")
    accuracy = accuracy.query("task == 'pdr' and model == 'Sensitive' and not adjusted")
    comparison = read_csv_table(study, "published")
    expected = [accuracy.set_index("level")["accuracy"]["Zeiss"] / 100, np.nan]
    np.testing.assert_allclose(comparison["estimate"], expected)
    latex = (study.get_path("tables") / "published.tex").read_text()
    assert "Sensitive & zeiss & 91.67 & " in latex
    assert comparison["reason"][1] == "not in this run"


def test_balanced_task_accuracy_equals_macro_recall(study):
    metrics = read_csv_table(study, "metrics").query("task == 'pdr'")
    estimates = metrics.set_index("metric")["estimate"]
    np.testing.assert_allclose(estimates["accuracy"], estimates["recall"])
    rows = read_table(study.get_path("assignments")).query("task == 'pdr'")
    assert set(rows["image_id"]) == set(rows.query("split == 'test'")["image_id"])


def test_transfer_matrix_has_lower_accuracy_off_diagonal(study):
    cells = read_csv_table(study, "transfer").query("task == 'grade' and arm == 'Robust'")
    matrix = cells.pivot(index="train_level", columns="test_level", values="estimate").loc[CAMERAS]
    assert np.diag(matrix).min() > matrix.to_numpy()[~np.eye(3, dtype=bool)].max() + 20
    accuracy = read_csv_table(study, "accuracy").query("task == 'grade' and arm == 'Robust'")
    accuracy = accuracy.query("trained_on == 'each' and not adjusted")
    np.testing.assert_allclose(accuracy["accuracy"], np.diag(matrix))


def test_arms_differ_only_at_simulated_level(study):
    differences = read_csv_table(study, "model_comparison").query("task == 'grade'")
    differences = differences.query("trained_on == 'all' and metric == 'accuracy'")
    differences = differences.set_index("level")
    assert differences["high"]["Zeiss"] < 0 < differences["low"]["Canon − Zeiss"]
    assert differences["low"]["Canon"] < 0 < differences["high"]["Canon"]


def test_temperatures_recover_simulated_logit_scale(study):
    rows = read_csv_table(study, "temperature_scaling").query("model == 'Robust'")
    rows = rows.query("task == 'grade' and scaling == 'by_level'").set_index("level")
    np.testing.assert_allclose(rows["temperature"][CAMERAS], [1, TOPCON_LOGIT_SCALE, 1], rtol=0.25)
    assert rows["from_single_high"]["all"] < 0


def test_temperatures_do_not_depend_on_test_labels(study):
    scores = read_scores(study).query("task == 'grade' and arm == 'Robust' and trained_on == 'all'")
    relabelled_scores = scores.assign(truth=scores["truth"].mask(scores["split"] == "test", 0))
    pd.testing.assert_frame_equal(
        fit_temperatures(relabelled_scores, has_level_models=False),
        fit_temperatures(scores, has_level_models=False),
    )


def test_subgroups_score_each_level_model_on_its_level(study, tmp_path):
    inputs = study.get_paths("groups", "assignments")
    inputs["predictions"] = tmp_path / "predictions.parquet"
    predictions = read_table(study.get_path("predictions")).query("trained_on != 'all'")
    write_table(predictions, inputs["predictions"], PREDICTIONS)
    metric_path = tmp_path / "subgroups.parquet"
    score_subgroups(study.build_job(inputs, {"metrics": metric_path}), resample_count=100, seed=0)
    metrics = read_table(metric_path).query("group == 'All' and metric == 'accuracy'")
    query = "trained_on == 'each' and level == 'all' and metric == 'accuracy'"
    expected = read_csv_table(study, "metrics").query(query)
    np.testing.assert_allclose(sorted(metrics["estimate"]), sorted(expected["estimate"]))


def test_baseline_predicts_every_held_out_assignment(study, tmp_path):
    units = read_table(study.get_path("units"))
    noise = np.random.default_rng(0).normal(0, 0.05, len(units))
    features = units[["image_id"]].assign(signal=units["label.grade"] + noise, overflow=1.0)
    features.loc[0, "overflow"] = np.inf
    write_result_tables({"texture": features}, tmp_path, synthetic=True)
    inputs = study.get_paths("assignments", "design") | {"features": [tmp_path / "texture.parquet"]}
    output_path = tmp_path / "baseline.parquet"
    train_baseline(study.build_job(inputs, {"predictions": output_path}), cohort="c", seed=0)
    predictions = read_table(output_path)
    assert len(predictions) == (read_table(study.get_path("assignments"))["split"] != "train").sum()
    assert (predictions["predicted"] == predictions["truth"]).mean() > 0.9


def test_report_lists_omissions_and_contains_no_patient_id(study):
    warnings = read_table_index(study)["warnings"]
    assert "The mixed models omit orientation, since the sheet does not give it." in warnings
    assert "Robust has no attention maps: it is simulated." in warnings
    assert len(read_csv_table(study, "glmm_odds_ratios").query("selected")) == 2 * 2 * 3
    assert not any(b"MRN" in path.read_bytes() for path in study.get_path("tables").iterdir())


@pytest.mark.slow
def test_every_figure_has_pdf_png_and_csv(study):
    names = render_figures(study)
    assert {"flow", "transfer", "reliability_pdr", "subgroups_grade", "loss_curves"} <= set(names)
    for name, suffix in product(names, ("pdf", "png", "csv")):
        assert (study.get_path("figures") / f"{name}.{suffix}").stat().st_size


@pytest.mark.slow
def test_small_holdout_without_validation_is_inconclusive(tmp_path):
    images = simulate_cohort(16)
    images["label.pdr"] = images["label.pdr"].mask(images["sheet.Camera"] == "Canon")
    study = run_study(tmp_path, images, splits={"folds": 1, "test": 0.1, "validation": 0})
    assert set(read_csv_table(study, "verdict")["verdict"]) == {"inconclusive"}
    assert set(read_csv_table(study, "temperature_scaling")["scaling"]) == {"none"}
    assert read_csv_table(study, "model_comparison")["low"].isna().all()  # one patient gives no CI
    assert "accuracy" in render_figures(study)


@pytest.mark.slow
def test_between_patient_factor_with_six_levels_is_rendered(tmp_path):
    images = simulate_cohort(120)
    images["label.pdr"] = images["label.grade"] // 2  # each level must train on both classes
    levels = [*(f"$Site {index}$ of the network" for index in range(5)), "all"]
    images["sheet.Camera"] = np.array(levels)[images.index // 24 % 6]
    study = run_study(tmp_path, images, splits={"folds": 2, "validation": 0.2}, train_on="each")
    assert len(read_csv_table(study, "differences").query("adjusted")) == 2 * 2 * 15
    assert "transfer" in render_figures(study)
