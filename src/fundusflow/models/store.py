"""Weights on disk: a saved model's `model.safetensors`, and the store of pretrained weights.

No saved model contains a pickle.
"""

import os
import shutil
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file, save_file

from fundusflow import __version__
from fundusflow.config.training import BackboneConfig
from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.core.files import hash_file, write_atomically
from fundusflow.core.records import JsonObject
from fundusflow.models.backbones import ImageNetwork, TrainableNetwork, build_network
from fundusflow.models.metadata import (
    MODEL_FORMAT_VERSION,
    WEIGHTS_FILE,
    ModelMetadata,
    Normalisation,
    read_model_metadata,
    write_model_metadata,
)


def save_weights(network: TrainableNetwork, path: Path) -> None:
    """Write the network's state to `path` atomically, in the safetensors format."""
    state = {name: value.cpu().contiguous() for name, value in network.model.state_dict().items()}
    with write_atomically(path) as temporary_path:
        save_file(state, temporary_path)


def save_model(
    directory: Path, weights_path: Path, backbone: BackboneConfig, **fields: object
) -> None:
    """Write a model's directory: a copy of `weights_path`, `model.json` and the model card.

    `fields` are those of ModelMetadata that follow neither from `backbone` nor from the libraries.
    """
    with torch.device("meta"):
        pretrained_config = build_network(backbone, 2).model.pretrained_cfg
    metadata = ModelMetadata.model_validate(
        {
            "format_version": MODEL_FORMAT_VERSION,
            "saved_with": {
                "fundusflow": __version__,
                "timm": timm.__version__,
                "torch": str(torch.__version__),
            },
            "backbone": backbone,
            "normalisation": Normalisation(
                mean=pretrained_config["mean"], std=pretrained_config["std"]
            ),
            "pretrained_licence": (
                pretrained_config.get("license") if backbone.requires_download else None
            ),
            **fields,
        }
    )
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(weights_path, directory / WEIGHTS_FILE)
    write_model_metadata(metadata, directory)


def load_model(folder: Path) -> tuple[ImageNetwork, JsonObject]:
    """Load a saved model that classifies single images, for use from Python.

    Parameters
    ----------
    folder
        The model's directory, such as `results/studies/NAME/models/final`.

    Returns
    -------
    network
        The network, on the CPU and in evaluation mode. It takes 8-bit (N, size, size, 3) pixels.
    description
        The content of `model.json`.
    """
    metadata = read_model_metadata(folder)
    return load_image_network(folder, metadata), metadata.to_json()


def load_image_network(directory: Path, metadata: ModelMetadata) -> ImageNetwork:
    """Rebuild the network of the saved model in `directory`, on the CPU."""
    backbone = remove_weights_tag(metadata.saved_backbone)
    network = build_network(backbone, len(metadata.classes), normalisation=metadata.normalisation)
    load_weights(network, directory, metadata)
    return network


def remove_weights_tag(backbone: BackboneConfig) -> BackboneConfig:
    """Return the bare architecture, since timm's record of the pretrained weights may change."""
    return backbone.replace(model=backbone.model.partition(".")[0])


def load_weights(network: TrainableNetwork, directory: Path, metadata: ModelMetadata) -> None:
    """Load the saved model's weights into `network`, after checking their hash."""
    path = directory / WEIGHTS_FILE
    if not path.is_file() or hash_file(path) != metadata.weights_sha256:
        raise UserError(
            f"{path} is missing, damaged or another model's. Copy the model's whole directory "
            "again."
        )
    network.model.load_state_dict(load_file(path))


def get_weights_directory() -> Path:
    """Return the store of pretrained weights that all of a user's projects share."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    tool_home = Path(os.environ.get("FUNDUSFLOW_HOME") or cache_home / "fundusflow")
    return tool_home.expanduser().absolute() / "weights"


def download_weights(model_name: str) -> Path:
    """Return the file of a timm model's pretrained weights, downloading it to the store once."""
    known_names = timm.list_pretrained()
    if model_name not in known_names:
        similar_names = [name for name in known_names if name.startswith(model_name[:6])]
        raise UserError(
            f"timm has no pretrained model '{model_name}'. "
            + format_suggestion(model_name, similar_names or known_names[:10])
        )
    pretrained_config = timm.get_pretrained_cfg(model_name)
    assert pretrained_config is not None
    repository, directory = str(pretrained_config.hf_hub_id), get_weights_directory()
    # The hub's client would contact the network even for a file that it has.
    cached_path = try_to_load_from_cache(repository, WEIGHTS_FILE, cache_dir=directory)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILE, cache_dir=directory))
    except Exception as error:  # the hub's client raises many unrelated types
        raise UserError(
            f"Could not download the weights of '{model_name}' ({type(error).__name__}). Run "
            "`fundusflow prepare` once while connected, or save model.safetensors from "
            f"huggingface.co/{repository} and name it in the backbone's `weights`."
        ) from error


def find_pretrained_weights(directory: Path, pretrained_path: Path | None) -> Path | None:
    """Return the backbone's weights for a saved model that holds only a head, or else None.

    The file is `pretrained_path` or the download, and must be the one that the head was trained on.
    """
    metadata = read_model_metadata(directory)
    if not metadata.pretrained_sha256:
        return None
    model_name = metadata.backbone.model
    try:
        path = pretrained_path or download_weights(model_name)
    except UserError:
        raise UserError(
            f"{directory} holds only a head, and the weights of '{model_name}' could not be "
            f"downloaded. {_format_weights_hint(model_name)}"
        ) from None
    if not path.is_file() or hash_file(path) != metadata.pretrained_sha256:
        raise UserError(
            f"{directory} holds only a head, which was trained on other weights than {path}. "
            + _format_weights_hint(model_name)
        )
    return path


def _format_weights_hint(model_name: str) -> str:
    return (
        "Pass --weights with the file that its study used (the backbone's `weights`, or else "
        f"fundusflow-cache/weights/{model_name}.safetensors), or use models/final, which is "
        "self-contained."
    )
