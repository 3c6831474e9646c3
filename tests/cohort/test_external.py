"""A study's eligibility conditions in its test cohort."""

import pandas as pd
import pytest

from fundusflow.cohort.metadata import CohortMetadata, CohortSize
from fundusflow.config.labels import Label
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import write_record
from fundusflow.core.tables import read_table
from fundusflow.project.inputs import find_input_problems
from fundusflow.project.loading import resolve_config
from fundusflow.steps.evaluation import select_external

ADULT_CONDITION = {"adult": {"column": "Age", "at_least": 18}}
METADATA = CohortMetadata(
    labels={"grade": Label(classes=["No", "Yes"], codes=["0", "1"])},
    agreement={},
    warnings=[],
    has_patient_ids=True,
    sheet_sha256=None,
    file_count=4,
    images_hash="",
    size=CohortSize(),
)


def build_config(directory, **settings):
    cohorts = {}
    for name, header in {"clinic": "File,DR,Age,Laser", "other": "File,DR,Age,Site"}.items():
        (directory / f"{name}.csv").write_text(f"{header}\na,0,50,no\n")
        cohorts[name] = {"images": ".", "sheet": f"{name}.csv", "columns": {"image": "File"}}
        cohorts[name]["labels"] = {"grade": {"column": "DR", "scale": "icdr"}}
    study = {"kind": "staging", "cohort": "clinic", "label": "grade", "test_cohort": "other"}
    raw_config = {"cohorts": cohorts, "studies": {"s": study | settings}}
    return resolve_config(raw_config, directory / "config.yaml")


def run_selection(directory, **settings):
    """Return the selected image IDs, and the number of images that each reason removed."""
    images = pd.DataFrame({name: list("abcd") for name in ("image_id", "patient", "eye", "exam")})
    images = images.assign(
        side="R", excluded="", given_split="", orientation="", group=list("abcc")
    )
    images = images.assign(**{"label.grade": 0, "sheet.Age": ["12", "40", "17", "18"]})
    names = ("images", "training_images", "metadata", "units", "flow")
    paths = {name: directory / name for name in names}
    images.assign(**{"sheet.Site": "B"}).to_parquet(paths["images"])
    images[2:3].to_parquet(paths["training_images"])
    write_record(METADATA, paths["metadata"])
    input_paths = paths | {"training_metadata": paths["metadata"]}
    job = Job(input_paths, paths, directory, wildcards={"study": "s"})
    eligibility = build_config(directory, **settings).studies["s"].get_external_eligibility(None)
    select_external(job, labels=["grade"], test_cohort="other", eligibility=eligibility)
    removed_counts = read_table(paths["flow"]).set_index("step")["removed"][1:].to_dict()
    return list(read_table(paths["units"])["image_id"]), removed_counts


def test_exclusions_are_counted_and_ineligible_duplicate_excludes_its_patient(tmp_path):
    expected_counts = {"not adult": 2, "patient is in the training cohort": 1}
    assert run_selection(tmp_path, include=ADULT_CONDITION) == (["b"], expected_counts)


def test_value_missing_from_test_cohort_raises_unless_ignored(tmp_path):
    include = ADULT_CONDITION | {"home": {"column": "Site", "is": "A"}}
    with pytest.raises(UserError, match=r"(?s)include.home.*'other'.*test_cohort_ignores"):
        run_selection(tmp_path, include=include)
    assert run_selection(tmp_path, include=include, test_cohort_ignores=["home"])[0] == ["b"]


def test_column_missing_from_test_cohort_fails_input_check(tmp_path):
    settings = {"include": ADULT_CONDITION, "exclude": {"laser": {"column": "Laser", "is": "yes"}}}
    [problem] = find_input_problems(build_config(tmp_path, **settings))
    assert "exclude.laser" in problem
    assert "test_cohort_ignores" in problem
    config = build_config(tmp_path, **settings, test_cohort_ignores=["laser"])
    assert find_input_problems(config) == []
    with pytest.raises(UserError, match=r"no condition 'lazer'. Did you mean 'laser'"):
        build_config(tmp_path, **settings, test_cohort_ignores=["lazer"])
