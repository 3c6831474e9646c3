"""Configure feature sets, and run those that have their own environment, from the driver."""

from pathlib import Path

from fundusflow.config.base import collect_problems
from fundusflow.config.cohort import FeatureConfig
from fundusflow.config.schema import find_violations
from fundusflow.core.code_hash import hash_computation, hash_step
from fundusflow.core.errors import UserError
from fundusflow.core.files import BUNDLE_DIRECTORY, hash_file, hash_values, read_json
from fundusflow.runtime.environments import run_step

LIBRARY_STEP = "steps.feature_libraries:measure_regions"


def build_feature_config(
    *, diameter: int | str | None = None, parameters: str | Path | None = None, **options: object
) -> FeatureConfig:
    """Validate the options of the command or of `image_features` as a config's would be.

    Nothing is resampled unless `diameter` is given.
    """
    if diameter == "auto":
        raise UserError("diameter: `auto` needs a cohort to compare. Give a number of pixels.")
    options["diameter"] = "native" if diameter is None else diameter
    if parameters is not None:
        options["parameters"] = str(parameters)
        if not Path(parameters).is_file():
            raise UserError(f"There is no parameter file {parameters}.")
    if violations := find_violations(FeatureConfig, options):
        raise UserError(" ".join(violations))
    config = FeatureConfig.model_validate(options)
    if problems := list(collect_problems(config)):
        raise UserError(" ".join(problems))
    return config


def run_feature_library(
    export_directory: Path, config: FeatureConfig, process_count: int | None
) -> dict[str, dict[str, float]]:
    """Run pyfeats or pyradiomics on the exported regions, and return each key's features."""
    rows_path = export_directory / "rows.json"
    run_step(
        config.environment,
        LIBRARY_STEP,
        input={"regions": export_directory},
        output={"rows": rows_path},
        thread_count=process_count,
        library=config.set,
        scale=config.scale,
        parameters_path=config.parameters,
    )
    rows: dict[str, dict[str, float]] = read_json(rows_path)
    return rows


def hash_feature_library(config: FeatureConfig) -> str:
    """Hash the code and the environment files that compute the features of `config`.

    The export looks up cached results, but cannot ask another environment for its versions.
    """
    environment_files = sorted((BUNDLE_DIRECTORY / "envs").glob(f"{config.environment}.*"))
    code_hash = hash_computation(f"fundusflow.{LIBRARY_STEP}")
    return hash_values(code_hash, *map(hash_file, environment_files))


def hash_region_export(config: FeatureConfig) -> str:
    """Hash the code and the settings that export a cohort's regions."""
    return hash_values(hash_step("fundusflow.steps.features:export_regions"), config.to_json())
