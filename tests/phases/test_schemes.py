from pathlib import Path

import numpy as np
import pytest

from fundusflow.core.errors import UserError
from fundusflow.phases.windows import map_times_to_phases, resolve_windows
from fundusflow.project.loading import resolve_config


def resolve_study(**phase_settings):
    study = {"kind": "acquisition_effect", "cohort": "c", "label": "grade"}
    settings = {
        "cohorts": {"c": {"phantom": {}}},
        "studies": {"s": study | {"phases": phase_settings}},
    }
    return resolve_config(settings, Path("config.yaml")).studies["s"]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("clinical", {24.9: "", 25: "Venous", 120: "Venous", 121: "", 360: "Recirculation"}),
        ("clinical", {400: "", 420: "Late", 600: "Late", 601: "", np.nan: ""}),
        ("aptos2023", {0: "Venous", 103: "Recirculation", 518: "Late", 3000: "Late"}),
        ([300, 60.5], {60: "0–60.5 s", 60.5: "60.5–300 s", 300: "300 s on"}),
        ({"B": [60], "A": [20, 60]}, {19: "", 20: "A", 60: "B", 5000: "B"}),
    ],
)
def test_scheme_maps_times_to_phases(scheme, expected):
    windows = resolve_windows(resolve_study(scheme=scheme).phases.scheme)
    assert list(map_times_to_phases(np.array(list(expected)), windows)) == list(expected.values())


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("calibrate", "Did you mean 'calibrated'"),
        (["1m", 300], "must be a number"),
        ([0, 300], "seconds since injection"),
        ({"A": [20, 90], "B": [60, 200]}, "'A' and 'B' overlap"),
        ({"A": [20], "B": [60, 200]}, "'A' and 'B' overlap"),
        ({"A": [90, 20], "B": [100]}, "'A' must end after it starts"),
        ({"A": "20-90", "B": [100]}, "must be a list"),
        ({"all": [0, 20], "B": [100]}, "cannot be called 'all'"),
    ],
)
def test_invalid_scheme_raises_user_error(scheme, message):
    with pytest.raises(UserError, match=message):
        resolve_study(scheme=scheme)


def test_calibration_rejects_randomly_initialised_backbone():
    with pytest.raises(UserError, match="needs a pretrained network"):
        resolve_study(backbone={"model": "resnet18", "pretrained": False})


@pytest.mark.parametrize(
    ("scheme", "calibrate", "backbone_count"),
    [("clinical", False, 2), ("clinical", True, 3), ("calibrated", False, 3)],
)
def test_calibration_backbone_is_listed_only_if_used(scheme, calibrate, backbone_count):
    assert len(resolve_study(scheme=scheme, calibrate=calibrate).list_backbones()) == backbone_count
