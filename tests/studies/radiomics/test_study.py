"""The study's steps in sequence, on simulated feature tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fundusflow.cohort.scales import SCALES
from fundusflow.config.labels import Label
from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json
from fundusflow.core.tables import FEATURES, IMAGES, read_table, read_tables, write_table
from fundusflow.radiomics.texture import compute_texture_features
from fundusflow.studies.base import load_study_inputs
from fundusflow.studies.radiomics.analysis import analyse_follow_up, pair_eye_features
from fundusflow.studies.radiomics.design import FeatureSample
from fundusflow.studies.radiomics.feature_figures import format_feature_name
from fundusflow.studies.radiomics.lasso import NestedLassoConfig, fit_lasso_shard
from fundusflow.studies.radiomics.steps import fit_multinomial, gather_classifiers
from studies.stages import StudyRunner, build_study_config

FEATURE_NAMES = ["FOS_Mean", "FOS_Mode", "GLCM_ASM_Mean", "GLCM_Contrast_Mean"]
CLASSIFIER_TABLES = ("multinomial_scores", "null_accuracies", "lasso_fits", "predictions")


def make_images(patient_count=40, visits=("",), follow_up_count=0):
    """Simulate two eyes per patient, of whom the first `follow_up_count` have all `visits`.

    FOS_Mean increases with the stage, and GLCM_ASM_Mean with each visit.
    """
    rng, rows = np.random.default_rng(0), []
    for patient_index in range(patient_count):
        patient, stage = f"P{patient_index:03d}", patient_index % 5
        patient_visits = visits if patient_index < follow_up_count else visits[:1]
        for side in "LR":
            eye, eye_effects = patient + side, rng.normal(size=4)
            for visit_index, visit in enumerate(patient_visits):
                values = eye_effects + rng.normal([2 * stage, 0, visit_index, 0], 0.1)
                rows.append(
                    {"image_id": f"{eye}{visit_index}", "patient": patient, "group": patient}
                    | {"eye": eye, "exam": f"{eye}-{visit_index}", "side": side}
                    | {"patient_id": f"MRN{patient_index}", "visit": visit, "label.grade": stage}
                    | {"sheet.Age": str(30 + patient_index)}
                    | dict(zip(FEATURE_NAMES, values, strict=True))
                )
    images = pd.DataFrame(rows).astype({"label.grade": "Int64"})
    empty_columns = dict.fromkeys(("excluded", "given_split", "orientation", "camera", "field"), "")
    return images.assign(image=images["image_id"], width=1, height=1, **empty_columns)


class RadiomicsRunner(StudyRunner):
    """A radiomics study of `images`, whose sample is selected on construction."""

    def __init__(self, root, images, scale="icdr", **settings):
        defaults = {"label": "grade", "repeats": 2, "permutations": 99, "resamples": 200}
        config = build_study_config("radiomics", examples=False, **defaults | settings)
        super().__init__(root, config)
        classes = list(SCALES[scale].classes)
        label = Label(classes=classes, codes=classes, scale=scale, ordinal=SCALES[scale].is_ordinal)
        self.write_metadata({"grade": label})
        write_table(images.drop(columns=FEATURE_NAMES), self.get_path("images"), IMAGES)
        for name in config.features:
            write_table(images[["image_id", *FEATURE_NAMES]], self.get_feature_path(name), FEATURES)
        self.select_sample()
        self.plan_study()
        self.sample_paths = self.get_paths("units", "sample", "design")
        self.sample = FeatureSample.from_inputs(load_study_inputs(self.sample_paths, {}))

    def fit_lasso_shards(self, shard_count=1, thread_count=1):
        lasso_config = NestedLassoConfig(
            fold_count=self.config.folds,
            inner_fold_count=self.config.inner_folds,
            lambda_min_ratio=self.config.lambda_min_ratio,
            seed=self.seed,
        )
        paths = [self.root / f"work/lasso/{shard}.parquet" for shard in range(shard_count)]
        for path in paths:
            job = self.build_job(self.sample_paths, {"fits": path}, shard=path.stem)
            fit_lasso_shard(
                replace(job, threads=thread_count),
                config=lasso_config,
                repeat_count=self.config.repeats,
                shard_count=shard_count,
            )
        return paths

    def compute_lasso_fits(self, **options):
        fits = read_tables(self.fit_lasso_shards(**options))
        return fits.sort_values(["repeat", "fold"], ignore_index=True)

    def run_to_tables(self):
        """Run the classifiers, the analysis and the tables, and return the tables' index."""
        paths = {name: self.root / f"work/classifiers/{name}.parquet" for name in CLASSIFIER_TABLES}
        job = self.build_job(self.sample_paths, paths)
        fit_multinomial(job, permutation_count=self.config.permutations, seed=self.seed)
        inputs = self.sample_paths | {"multinomial_scores": paths["multinomial_scores"]}
        job = self.build_job(inputs | {"lasso_shards": self.fit_lasso_shards()}, paths)
        gather_classifiers(job, cohort_name=self.config.cohort, seed=self.seed)
        self.gather_predictions(self.root / name for name in self.config.list_prediction_files())
        self.analyse_study()
        self.render_tables()
        return read_json(self.root / "tables/index.json")

    def read_csv(self, name):
        return pd.read_csv(self.root / f"tables/{name}.csv")

    def read_exclusion_counts(self, flow_path="work/flow.parquet"):
        return read_table(self.root / flow_path).set_index("step")["removed"][1:].to_dict()


def find_significant_features(tests):
    return set(tests["feature"][tests["p_bonferroni"] < 0.01])


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    published = {"stages": {"FOS": 14, "Laws": 1}, "lasso": {"Sensitivity": 0.692}}
    published |= {"trends": {"GLCM": 0.026}, "multinomial": {"All features": 0.366}}
    images = make_images(50, ["2020-03-01", "2021-04-02"], follow_up_count=15).assign(FOS_Mode=7.0)
    study = RadiomicsRunner(tmp_path_factory.mktemp("study"), images, published=published)
    study.run_to_tables()
    return study


def test_analyses_detect_simulated_effects(completed_study):
    study = completed_study
    findings = read_json(study.root / "tables/index.json")["findings"]
    assert "The LASSO distinguishes NPDR from No DR" in " ".join(findings)
    for name in ("two_groups", "stages", "trends_by_feature", "trends_without_pdr_by_feature"):
        tests = study.read_csv(name)
        assert find_significant_features(tests) == {"FOS_Mean"}
        assert tests["reason"][tests["p"].isna()].tolist() == ["constant"]
    assert study.read_csv("two_groups")["images"][0] == 80
    assert find_significant_features(study.read_csv("follow_up")) == {"GLCM_ASM_Mean"}
    top_row = study.read_csv("lasso_selection").iloc[0]
    assert top_row[["feature", "selected"]].tolist() == ["FOS_Mean", 1]
    p_values = study.read_csv("multinomial").set_index("features")["p"]
    assert p_values["FOS"] == 0.01 < p_values["GLCM"]


def test_published_table_joins_config_values_to_estimates(completed_study):
    read_csv = completed_study.read_csv
    table = read_csv("published")
    assert table["published"].tolist() == [14, 1, 0.692, 0.026, 0.366]
    assert table["reason"].dropna().to_dict() == {1: "not in this run"}
    sensitivities = read_csv("lasso").query("measure == 'sensitivity'").set_index("analysis")
    mean_r2 = read_csv("trends").set_index("family")["mean_r2"]["GLCM"]
    full_model = read_csv("multinomial").iloc[0]
    for suffix, analysis in (("", "companion"), ("_published", "published")):
        sensitivity = sensitivities["estimate"][analysis]
        expected = [1, np.nan, sensitivity, mean_r2, full_model[f"accuracy{suffix}"]]
        np.testing.assert_allclose(table[f"estimate{suffix}"], expected)


def test_predictions_keep_each_patient_in_one_fold_per_repeat(completed_study):
    predictions = read_table(completed_study.get_path("predictions"))
    assert (predictions.groupby(["arm", "seed", "patient"])["fold"].nunique() == 1).all()
    lasso_predictions = predictions[predictions["arm"] == "LASSO"]
    folds_by_repeat = lasso_predictions.pivot(index="unit_id", columns="seed", values="fold")
    assert folds_by_repeat.shape == (80, 2)
    assert (folds_by_repeat[1] != folds_by_repeat[2]).any()


def test_tables_contain_no_identifier_date_or_path(completed_study):
    root = completed_study.root
    for path in [*root.glob("tables/*.csv"), root / "tables/index.json"]:
        assert not any(text in path.read_text() for text in ("MRN", "2020-03", str(root)))


def test_stored_design_keeps_format_1_keys(completed_study):
    assert set(read_json(completed_study.root / "data/design.json")) == {
        *("label", "classes", "ordinal", "pdr", "groups"),
        *("families", "skipped", "warnings", "has_patient_ids"),
    }


def test_published_counts_stay_integers():
    config = build_study_config("radiomics", label="grade", published={"stages": {"All": 14}})
    assert repr(config.get_stage_settings("tables")["published"]) == "{'stages': {'All': 14}}"


def test_lasso_repeats_are_cached_and_independent_of_shards(tmp_path):
    expected = RadiomicsRunner(tmp_path / "a", make_images()).compute_lasso_fits()
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a/cache/**/*.json")}
    sharded_study = RadiomicsRunner(tmp_path / "b", make_images())
    assert sharded_study.compute_lasso_fits(shard_count=3, thread_count=2).equals(expected)
    extended_study = RadiomicsRunner(tmp_path / "a", make_images(), repeats=3)
    assert extended_study.compute_lasso_fits()[:10].equals(expected)
    assert len(mtimes) == 2
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())
    modified_images = make_images().assign(FOS_Mean=lambda images: images["FOS_Mean"] ** 2)
    modified_study = RadiomicsRunner(tmp_path / "a", modified_images)
    assert not modified_study.compute_lasso_fits().equals(expected)


def test_report_explains_small_class_empty_mask_and_missing_visits(tmp_path):
    images = make_images(20)
    images.loc[2, FEATURE_NAMES] = np.nan
    study = RadiomicsRunner(tmp_path, images)
    report = study.run_to_tables()
    assert study.read_exclusion_counts() == {"no features (an empty retina mask)": 1}
    assert "No DR has too few patients (4) for 5 × 5 folds" in study.read_csv("lasso")["reason"][0]
    expected_finding = "The follow-up analysis is skipped, since the cohort has no visits."
    assert expected_finding in report["findings"]
    assert any("PDR has fewer patients (4)" in warning for warning in report["warnings"])


def test_lasso_runs_at_minimum_patient_count(tmp_path):
    images = make_images()
    images["label.grade"] = images["label.grade"].clip(lower=1)
    images.loc[[0, 1, 10, 11, 20, 31, 40, 51, 60], "label.grade"] = 0  # most in one eye only
    assert len(RadiomicsRunner(tmp_path, images).compute_lasso_fits()) == 10
    assert "(6)" in RadiomicsRunner(tmp_path, images.drop(60)).sample.design.skip_reasons["lasso"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "scale", "skipped_analyses"),
    [
        (lambda images: images.assign(**dict.fromkeys(FEATURE_NAMES, 1.0)), "icdr", set()),
        (lambda images: images[images["label.grade"] > 0], "icdr", {"two_groups", "lasso"}),
        (lambda images: images, "hyperfluorescence", {"trends"}),
        (lambda images: images[:20], "icdr", {"lasso"}),
    ],
)
def test_degenerate_samples_render_tables_and_figures(tmp_path, transform, scale, skipped_analyses):
    images = transform(make_images(40, ["1", "2"], follow_up_count=5))
    study = RadiomicsRunner(tmp_path, images, scale, repeats=1)
    study.run_to_tables()
    study.render_figures()
    assert set(study.sample.design.skip_reasons) == skipped_analyses
    assert all(study.read_csv(name)["reason"][0] for name in skipped_analyses)
    assert (tmp_path / "figures/multinomial.pdf").exists()


def test_first_visit_condition_does_not_fall_back_to_second_visit(tmp_path):
    images = make_images(visits=["1", "2"], follow_up_count=3)
    images.loc[(images["patient"] == "P000") & (images["visit"] == "1"), "excluded"] = "unreadable"
    study = RadiomicsRunner(tmp_path, images, include={"baseline": {"visit": "first"}})
    assert set(study.sample.units["patient"]) == set(images["patient"]) - {"P000"}
    assert study.read_exclusion_counts() == {"not baseline": 6}


def test_flow_counts_each_eligibility_condition_by_name(tmp_path):
    include = {"under 60": {"column": "Age", "below": 60}}
    exclude = {"31": {"column": "age", "is": 31}}
    study = RadiomicsRunner(tmp_path, make_images(), include=include, exclude=exclude)
    assert study.read_exclusion_counts() == {"not under 60": 20, "31": 2}
    assert len(study.sample.units) == 58


def test_multiple_feature_tables_are_prefixed_with_table_name(tmp_path):
    sample = RadiomicsRunner(tmp_path, make_images(), features=["red", "green"]).sample
    assert list(sample.features) == list(sample.design.families)
    expected = ["All features", "red: FOS", "red: GLCM", "green: FOS", "green: GLCM"]
    assert list(sample.design.get_feature_sets()) == expected


@pytest.mark.parametrize(
    ("scale", "settings", "expected"),
    [
        ("icdr", {}, {"No DR": [0], "NPDR": [1, 2, 3]}),
        ("chinese", {}, {"Stage I": [0], "Stage II and Stage III": [1, 2]}),
        ("icdr", {"compare": {"Z": ["pdr"], "A": ["No DR", "Mild NPDR"]}}, {"Z": [4], "A": [0, 1]}),
    ],
)
def test_groups_resolve_to_class_indices(tmp_path, scale, settings, expected):
    design = RadiomicsRunner(tmp_path, make_images(), scale, **settings).sample.design
    assert list(design.groups.items()) == list(expected.items())


@pytest.mark.parametrize(
    ("visits", "settings", "message"),
    [
        (["1"], {"compare": {"a": ["No DR"], "b": ["Mild"]}}, "compare: .*no class 'Mild'"),
        (["1"], {"include": {"young": {"column": "Age", "below": 31}}}, "only No DR is left"),
        (["1"], {"folds": 41}, "40 patients cannot fill 41 folds"),
        (["pre", "post"], {}, "order of the visits post, pre is unknown"),
        (["pre", "post"], {"follow_up": {"visits": ["pre", "past"]}}, "no visit 'past'"),
    ],
)
def test_invalid_settings_raise_user_error(tmp_path, visits, settings, message):
    with pytest.raises(UserError, match=message):
        RadiomicsRunner(tmp_path, make_images(40, visits, follow_up_count=10), **settings)


@pytest.mark.parametrize(
    ("visits", "visit_order", "expected_change"),
    [
        (["Baseline", "Month 6", "Month 12"], [], 2),
        (["2", "9", "10"], [], 2),
        (["pre", "post", "late"], ["Pre", "Post"], 1),
    ],
)
def test_first_visit_is_paired_with_last(tmp_path, visits, visit_order, expected_change):
    images = make_images(40, visits, follow_up_count=10).sample(frac=1, random_state=0)
    sample = RadiomicsRunner(tmp_path, images, follow_up={"visits": visit_order}).sample
    first_visit, second_visit, _ = pair_eye_features(sample)
    changes = (second_visit - first_visit)["GLCM_ASM_Mean"]
    assert changes.tolist() == pytest.approx([expected_change] * 20, abs=0.5)
    assert sample.select_first_visits().units["image_id"].str[-1].tolist() == ["0"] * 80


def test_follow_up_flow_counts_each_exclusion_reason(tmp_path):
    images = make_images(40, ["1", "2"], follow_up_count=10).set_index("image_id", drop=False)
    images.loc["P001L1", "label.grade"], images.loc["P002L1", "orientation"] = 3, "disc"
    images.loc["P003L1", "visit"] = ""
    follow_up = {"stages": ["Mild NPDR", "Moderate NPDR", "Severe NPDR"], "same_stage": True}
    study = RadiomicsRunner(tmp_path, images, follow_up=follow_up)
    assert study.read_exclusion_counts() == {"no visit": 1, "a later visit": 19}
    assert study.read_exclusion_counts("work/sample/follow_up_flow.parquet") == {
        "one visit": 61,
        "a stage not in `follow_up.stages`": 16,
        "a changed or unknown stage": 2,
        "a field missing at the other visit": 2,
    }


@pytest.mark.parametrize(
    ("follow_up_count", "training_source"),
    [(10, "patients without follow-up"), (40, "other folds")],
)
def test_stage_model_is_not_trained_on_predicted_eyes(tmp_path, follow_up_count, training_source):
    sample = RadiomicsRunner(tmp_path, make_images(40, ["1", "2"], follow_up_count)).sample
    stage_change = analyse_follow_up(sample, 200, 0)["predicted_stage"]
    assert stage_change["model"][0] == training_source
    assert stage_change["mean"][0] == pytest.approx(3, abs=0.3)
    if follow_up_count == 10:
        sample.units.loc[sample.units["followed"], "stage"] = 4
        assert analyse_follow_up(sample, 200, 0)["predicted_stage"].equals(stage_change)


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        ("GT_th_3.0_freq_0.1_std", "Gabor 135°, 0.1/px, SD"),
        ("green: GT_th_0.0_freq_0.4_mean", "green: Gabor 0°, 0.4/px, mean"),
        ("GLCM_SumAverage_Mean", "GLCM Sum Average"),
        ("FOS_Mean", "FOS Mean"),
        ("LTE_LE_3", "Laws LE"),
        ("original_firstorder_10Percentile", "original firstorder 10th Percentile"),
    ],
)
def test_format_feature_name_gives_display_label(feature, expected):
    assert format_feature_name(feature) == expected


def test_formatted_feature_names_are_unique():
    features = compute_texture_features(np.ones((3, 3), np.uint8))
    assert len(set(map(format_feature_name, features))) == 52
