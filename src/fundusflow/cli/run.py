"""`fundusflow run`, and `fundusflow prepare`, which installs all that a run needs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fundusflow.cli.arguments import DEFAULT_CONFIG_PATH
from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.config.studies.base import BaseStudyConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import BUNDLE_DIRECTORY
from fundusflow.project.loading import load_config, read_yaml
from fundusflow.runtime.bootstrap import get_tool_home
from fundusflow.runtime.engine import build_workflow_command, builds_environments, ensure_conda
from fundusflow.runtime.environments import get_environment_prefix, run_step
from fundusflow.runtime.machine import choose_device, count_gpus
from fundusflow.runtime.profiles import RunOptions, read_run_options, resolve_profile_names
from fundusflow.runtime.targets import Targets

CPU_ENVIRONMENTS = ("analysis", "r", "torch-cpu", "pyfeats", "pyradiomics")


def run_workflow(context: typer.Context) -> None:
    """Run the workflow on ./config.yaml. Further arguments go to Snakemake.

    --profile takes laptop, workstation, slurm or a profile of your own.
    """
    options = read_run_options(resolve_profile_names(context.args))
    config = _load_run_config(options)
    if config and builds_environments(context.args):
        # Snakemake would build them without a lock, which projects that share them need.
        device = choose_device(config, options.gpu_limit, is_cluster=options.is_cluster)
        for name in Targets(config.replace(device=device)).environments:
            get_environment_prefix(name)
    command = build_workflow_command(DEFAULT_CONFIG_PATH, *context.args)
    os.execv(command[0], command)


def prepare_offline(
    configfiles: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Configs whose weights to fetch.", show_default=f"./{DEFAULT_CONFIG_PATH}"
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="A further timm model to fetch. It may be repeated.")
    ] = None,
    cuda: Annotated[
        bool, typer.Option("--cuda", help="Prepare for a GPU, though this machine has none.")
    ] = False,
) -> None:
    """Build every environment and fetch the weights, so that later commands need no network.

    It reads no images. Without a study, it fetches the demo's weights and every default network's.
    """
    configs = list(map(load_config, configfiles or filter(Path.exists, [DEFAULT_CONFIG_PATH])))
    model_names = sorted({*list_required_models(configs), *(model or [])})
    devices = {config.device for config in configs} or {"auto"}
    uses_cuda = cuda or "cuda" in devices or ("auto" in devices and count_gpus() > 0)
    ensure_conda()  # the conda that is on the PATH now may be missing later
    for name in (*CPU_ENVIRONMENTS, *(["torch-cuda"] if uses_cuda else [])):
        get_environment_prefix(name)
        typer.echo(f"Environment: {name}")
    run_step("torch-cpu", "steps.training:store_weights", output={}, models=model_names)
    hardware = "a CPU or a GPU" if uses_cuda else "a CPU (for a GPU, add --cuda)"
    typer.echo(f"Ready to run offline on {hardware}. It is all in {get_tool_home().resolve()}.")


def list_required_models(configs: Sequence[ProjectConfig]) -> set[str]:
    """Return the models that `configs` download, or without a study the demo's and the defaults."""
    studies: list[BaseStudyConfig] = [s for config in configs for s in config.studies.values()]
    if not studies:
        studies += load_config(BUNDLE_DIRECTORY / "config.yaml").studies.values()
        studies += [
            config_type(kind=kind, cohort="cohort", label="label")
            for kind, config_type in STUDY_KINDS.items()
        ]
    backbones = [backbone for study in studies for backbone in study.list_backbones()]
    return {backbone.model for backbone in backbones if backbone.requires_download}


def _load_run_config(options: RunOptions) -> ProjectConfig | None:
    """Return the run's config, or None if only Snakemake's merged config may be valid."""
    for path in options.config_paths:  # Snakemake would not locate a YAML syntax error
        read_yaml(path)
    config = None if options.config_paths else load_config(DEFAULT_CONFIG_PATH)
    if len(options.config_paths) == 1:
        with suppress(UserError):  # `--config` may complete it
            config = load_config(options.config_paths[0])
    if config and (device := options.config_overrides.get("device")):
        return config.replace(device=device) if device in ("auto", "cpu", "cuda") else None
    return config
