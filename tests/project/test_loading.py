from pathlib import Path

import pytest

from fundusflow.core.errors import UserError
from fundusflow.project.inputs import check_inputs, find_input_problems
from fundusflow.project.loading import load_config, read_yaml, resolve_config
from projects import CHECKOUT

MINIMAL_SETTINGS = {
    "cohorts": {"c": {"images": "photographs", "layout": "deepdrid"}},
    "studies": {"s": {"kind": "acquisition_effect", "cohort": "c", "label": "grade"}},
}


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("examples/*.yaml")), ids=lambda p: p.stem)
def test_example_config_is_valid(path):
    assert load_config(path).cohorts


def test_paths_resolve_against_the_config_file_and_are_redacted():
    config = resolve_config(MINIMAL_SETTINGS, Path("/studies/2026/config.yaml"))
    assert config.cohorts["c"].images == Path("/studies/2026/photographs")
    assert config.output == Path("/studies/2026/results")
    assert "/studies" not in str(config.redact())


def test_cohort_settings_override_the_layout_key_by_key():
    cohort = {"images": ".", "layout": "deepdrid", "columns": {"patient": "MRN"}}
    columns = resolve_config({"cohorts": {"c": cohort}}, Path("config.yaml")).cohorts["c"].columns
    assert columns.get_assigned_roles() == {"image": "image_id", "patient": "MRN"}


def test_class_order_accepts_default_groups_and_rejects_unknown_names():
    def resolve_class_order(name):
        settings = MINIMAL_SETTINGS | {"style": {"class_order": [name, "No DR"]}}
        return resolve_config(settings, Path("config.yaml")).style.class_order

    assert resolve_class_order("NPDR") == ["NPDR", "No DR"]
    with pytest.raises(UserError, match=r"no label has a class 'Sever NPDR'\. Did you mean"):
        resolve_class_order("Sever NPDR")


def test_all_problems_are_reported_in_one_error():
    expected_message = r"(?s)2 problems.*seed must be a whole.*Did you mean 'cuda'"
    with pytest.raises(UserError, match=expected_message):
        resolve_config(MINIMAL_SETTINGS | {"seed": "one", "device": "cude"}, Path("config.yaml"))


def test_exponent_text_is_converted_only_where_a_number_is_expected(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "cohorts: {c: {images: 1e5, layout: deepdrid}}\n"
        "studies: {s: {kind: staging, cohort: c, label: grade, training: {learning_rate: 3e-4}}}"
    )
    config = load_config(tmp_path / "config.yaml")
    assert config.studies["s"].training.learning_rate == 0.0003
    assert config.cohorts["c"].images.name == "1e5"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"studies:\n  a: {}\n  a: {}\n", "'a' is set twice, on lines 2 and 3"),
        (b"cohorts:\n\tc: {}\n", "not valid YAML.*line 2"),
        (b"seed: 2024-02-30\n", "not valid YAML"),
        ("output: résultats".encode("cp1252"), "not in UTF-8"),
        ("seed: 1".encode("utf-16"), "not in UTF-8"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, content, message):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"config.yaml.*{message}"):
        load_config(tmp_path / "config.yaml")


def test_merged_key_can_be_overridden(tmp_path):
    (tmp_path / "config.yaml").write_text("a: &a {x: 1}\r\nb: {<<: *a, x: 2}\r\n", "utf-8-sig")
    assert read_yaml(tmp_path / "config.yaml") == {"a": {"x": 1}, "b": {"x": 2}}


@pytest.mark.parametrize(
    ("keep", "message"), [("results/studies/s/splits.csv", "may delete"), ("results", "no file")]
)
def test_splits_keep_must_be_a_file_outside_the_results(tmp_path, keep, message):
    (tmp_path / "results/studies/s").mkdir(parents=True)
    (tmp_path / "results/studies/s/splits.csv").touch()
    study = MINIMAL_SETTINGS["studies"]["s"] | {"splits": {"keep": keep}}
    settings = {"cohorts": {"c": {"phantom": {}}}, "studies": {"s": study}}
    [problem] = find_input_problems(resolve_config(settings, tmp_path / "config.yaml"))
    assert problem.startswith("studies.s.splits.keep: ") and message in problem


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("results", "sheet: this run would write over"),
        ("a.jpg/results", "output: .*not a writable directory"),
    ],
)
def test_output_must_be_writable_and_not_overwrite_the_sheet(tmp_path, output, message):
    sheet_path = tmp_path / "results/cohorts/c/images.csv"
    sheet_path.parent.mkdir(parents=True)
    sheet_path.write_text("File\na.jpg\n")
    (tmp_path / "a.jpg").touch()
    cohort = {"images": ".", "sheet": str(sheet_path), "columns": {"image": "File"}}
    config_path = tmp_path / "config.yaml"
    config = resolve_config({"output": output, "cohorts": {"c": cohort}}, config_path)
    with pytest.raises(UserError, match=message):
        check_inputs(config, config_path)
