import shutil

import pytest

from fundusflow.core import code_hash
from fundusflow.core.code_hash import hash_computation, hash_step, list_libraries

MODULES = {
    "model": '''
import numpy as np
from fundusflow import constants
from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.helpers import Settings, scale as multiply

def fit(settings: Settings):
    """The docstring."""
    from fundusflow.lazy import OFFSET
    if settings.rate < 0:
        raise UserError(f"Negative rate. {format_suggestion(1, [])}")
    logger.info("Fitting")
    return np.sum(multiply(settings.rate)) + OFFSET + constants.BIAS  # a comment

def plot():
    return "unrelated"
''',
    "helpers": """
import scipy
FACTORS = {"rate": 2}
FACTORS["rate"] += 3

class Settings:
    rate: float = Field(description="The description.")
    def find_problems(self):
        yield "The problem."
    def get_decay(self):
        return 0.5

def scale(value):
    return FACTORS["rate"] * value

def interpolate():
    return scipy.interpolate
""",
    "constants": "BIAS = 7",
    "lazy": "OFFSET = 11",
    "core/errors": "class UserError(Exception): ...\ndef format_suggestion(a, b): return 'Hint'",
}
TARGET = "fundusflow.model:fit"


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "core").mkdir()
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)
    (tmp_path / "helpers.R").write_text("script")
    (tmp_path / "helpers.py~").write_text("backup")
    monkeypatch.setattr(code_hash, "PACKAGE_DIRECTORY", tmp_path)
    code_hash.clear_caches()
    yield tmp_path
    code_hash.clear_caches()


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "changes_step", "changes_computation"),
    [
        ("model.py", "np.sum", "np.mean", True, True),
        ("model.py", "import numpy", "import cupy", True, True),
        ("model.py", "< 0", "< 1", True, True),
        ("helpers.py", '"rate": 2', '"rate": 4', True, True),
        ("helpers.py", "+= 3", "+= 4", True, True),
        ("helpers.py", "return 0.5", "return 0.6", True, True),
        ("helpers.R", "script", "edited", True, True),
        ("constants.py", "7", "8", True, True),
        ("lazy.py", "11", "12", True, True),
        ("model.py", "Negative rate", "Reworded", True, False),
        ("model.py", "Fitting", "Reworded", True, False),
        ("helpers.py", "The problem", "Reworded", True, False),
        ("core/errors.py", "Hint", "Reworded", True, False),
        ("model.py", "The docstring", "Reworded", False, False),
        ("model.py", "a comment", "reworded", False, False),
        ("model.py", "unrelated", "edited", False, False),
        ("helpers.py", "The description", "Reworded", False, False),
        ("helpers.py", "scipy.interpolate", "scipy.linalg", False, False),
        ("helpers.py~", "backup", "edited", False, False),
    ],
)
def test_edit_changes_only_the_dependent_hashes(
    package, file_name, old_text, new_text, changes_step, changes_computation
):
    step_hash, computation_hash = hash_step(TARGET), hash_computation(TARGET)
    path = package / file_name
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))
    code_hash.clear_caches()
    assert (hash_step(TARGET) != step_hash) == changes_step
    assert (hash_computation(TARGET) != computation_hash) == changes_computation


def test_libraries_are_those_that_the_target_uses(package):
    assert list_libraries(TARGET) == {"numpy"}
    assert list_libraries("fundusflow.helpers") == {"scipy"}


def test_unknown_function_is_an_error(package):
    with pytest.raises(LookupError, match="does not define predict"):
        hash_step("fundusflow.model:predict")


@pytest.mark.parametrize(
    ("step", "pattern"),
    [
        ("steps.timing:read_timers", "timing/*.npz"),
        ("steps.rendering:write_report", "report/page.j2"),
        ("studies.acquisition_effect.mixed_models:fit_mixed_models", "stats/mixed*.R"),
        ("steps.feature_libraries:measure_regions", "radiomics/pyfeats_adapter.py"),
    ],
)
def test_step_hash_covers_companion_files_and_lazy_imports(tmp_path, monkeypatch, step, pattern):
    package_copy = shutil.copytree(code_hash.PACKAGE_DIRECTORY, tmp_path / "fundusflow")
    monkeypatch.setattr(code_hash, "PACKAGE_DIRECTORY", package_copy)
    code_hash.clear_caches()
    original_hash = hash_step(f"fundusflow.{step}")
    with next(package_copy.glob(pattern)).open("a") as file:
        file.write("\nprint(1)\n")
    code_hash.clear_caches()
    edited_hash = hash_step(f"fundusflow.{step}")
    code_hash.clear_caches()
    assert edited_hash != original_hash


def test_every_companion_file_is_named_after_a_module():
    for path in code_hash.PACKAGE_DIRECTORY.rglob("*"):
        if path.suffix in code_hash.COMPANION_SUFFIXES:
            assert path.with_name(f"{path.stem.partition('-')[0]}.py").exists()
