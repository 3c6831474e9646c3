"""The study kinds. To add one, add its config class to `StudyConfig`."""

from typing import Annotated, get_args

from pydantic import Field

from fundusflow.config.studies.acquisition_effect import EffectConfig
from fundusflow.config.studies.base import BaseStudyConfig, Stage
from fundusflow.config.studies.radiomics import RadiomicsConfig
from fundusflow.config.studies.staging import StagingConfig
from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.core.records import JsonObject

StudyConfig = Annotated[
    RadiomicsConfig | StagingConfig | EffectConfig | TemporalConfig, Field(discriminator="kind")
]

STUDY_KINDS: dict[str, type[BaseStudyConfig]] = {
    get_args(config_type.model_fields["kind"].annotation)[0]: config_type
    for config_type in get_args(get_args(StudyConfig)[0])
}


def parse_stage_config(settings: JsonObject, stage: Stage) -> BaseStudyConfig:
    """Validate the keys of `stage` in a study's `settings`, and ignore all others."""
    config_type = STUDY_KINDS[str(settings["kind"])]
    keys = config_type.list_stage_keys(stage)
    stage_settings = {key: value for key, value in settings.items() if key in keys}
    return config_type.model_validate(stage_settings).restrict_to(stage)
