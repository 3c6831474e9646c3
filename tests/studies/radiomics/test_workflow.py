"""The study on simulated photographs, through the command."""

import pandas as pd
import pytest
import yaml

from projects import list_planned_rules, run_fundusflow

pytestmark = pytest.mark.slow


def test_workflow_detects_simulated_stages_and_progression(tmp_path):
    study = {"kind": "radiomics", "cohort": "c", "label": "grade", "subgroups": ["Sex"]}
    study |= {"repeats": 2, "permutations": 99, "resamples": 200}
    cohort = {"phantom": {"modality": "colour", "patients": 50, "size": 256}}
    config = {"cohorts": {"c": cohort}, "studies": {"s": study}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    run_fundusflow(tmp_path, "run")
    study_directory = tmp_path / "results/studies/s"

    def read_csv(name):
        return pd.read_csv(study_directory / f"tables/{name}.csv")

    lasso_summary = read_csv("lasso").set_index(["measure", "analysis"])
    assert lasso_summary["low"]["auc", "companion"] > 0.5
    assert read_csv("multinomial")["p"][0] == 0.01
    assert read_csv("predicted_stage").set_index("measure")["low"]["expected"] > 0
    assert set(read_csv("subgroups")["group"]) == {"All", "F", "M"}
    figures = {"examples_stages", "examples_visits", "two_groups", "stages", "roc", "follow_up"}
    assert figures <= {path.stem for path in study_directory.glob("figures/*.pdf")}
    assert not any("SYN0" in path.read_text() for path in study_directory.rglob("*.csv"))

    study["resamples"] = 300
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    planned_rules = list_planned_rules(tmp_path)
    assert "analyse_study" in planned_rules
    assert not planned_rules & {"fit_lasso", "fit_multinomial", "extract_texture"}
