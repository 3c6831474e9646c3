"""A saved model's directory: its weights and its `model.json`."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from fundusflow.config.labels import Label
from fundusflow.config.training import BackboneConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import PACKAGE_DIRECTORY, read_json, write_json
from fundusflow.models.backbones import build_network
from fundusflow.models.metadata import (
    FloorGridBackbone,
    ModelKey,
    ModelMetadata,
    OodStatistics,
    find_saved_model,
    list_saved_models,
    read_model_metadata,
    write_model_metadata,
)
from fundusflow.models.store import get_weights_directory, load_model, save_model, save_weights
from fundusflow.runtime.bootstrap import get_tool_home

CONVNEXT = BackboneConfig(model="convnext_atto", size=64)
FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "release" / "format-1.tar.xz"


def save_random_model(directory, backbone=CONVNEXT, fold=0):
    network = build_network(backbone, 2)
    save_weights(network, directory / "weights")
    save_model(
        directory,
        directory / "weights",
        backbone,
        **vars(Label(classes=["a", "b"], codes=["0", "1"])),
        **ModelKey("net", "grade", "all", fold, 0)._asdict(),
        unit="image",
        ood_statistics=OodStatistics(mean=[0], std=[1], limit=1, colour=[True]),
        trained_with="2 images of 2 patients",
        synthetic=False,
    )
    return network


def fill_parameters(network):
    rng = np.random.default_rng(0)
    with torch.no_grad():
        for name, parameter in sorted(network.model.named_parameters()):
            if parameter.ndim > 1:
                values = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
                parameter.copy_(values * parameter[0].numel() ** -0.5)
            else:
                parameter.fill_(0 if name.endswith("bias") else 1)


def test_swin_saved_with_timm_1_0_keeps_its_window_sizes(tmp_path):
    timm_1_0_logits = [[0.79462957, -0.34552646]]  # computed with timm 1.0.27
    backbone = FloorGridBackbone(model="swin_tiny_patch4_window7_224", size=48, frozen_stages=0)
    pixels = np.random.default_rng(1).integers(0, 256, (1, 48, 48, 3), dtype=np.uint8)
    fill_parameters(network := build_network(backbone, 2))
    save_random_model(tmp_path, BackboneConfig(model=backbone.model, size=48))
    save_weights(network, tmp_path / "model.safetensors")
    metadata = read_model_metadata(tmp_path)
    write_model_metadata(metadata, tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):  # without the migration
        load_model(tmp_path)
    write_model_metadata(metadata.replace(saved_with={"timm": "1.0.27"}), tmp_path)
    logits = load_model(tmp_path)[0](torch.from_numpy(pixels)).detach()
    np.testing.assert_allclose(logits, timm_1_0_logits, atol=1e-4)


def test_loaded_model_reproduces_logits(stripe_dataset, tmp_path):
    pixels = torch.from_numpy(stripe_dataset[0][:8])
    expected = save_random_model(tmp_path)(pixels).detach()
    network, description = load_model(tmp_path)
    np.testing.assert_allclose(network(pixels).detach(), expected, atol=1e-4)
    assert description == read_json(tmp_path / "model.json")


def test_loading_does_not_need_timm_pretrained_config(tmp_path):
    # These weights expect another normalisation than their architecture's default one.
    backbone = BackboneConfig(model="tf_efficientnet_b0.ap_in1k", size=32, frozen_stages=0)
    save_random_model(tmp_path, backbone)
    withdrawn_backbone = backbone.replace(model="tf_efficientnet_b0.withdrawn")
    write_model_metadata(
        read_model_metadata(tmp_path).replace(backbone=withdrawn_backbone), tmp_path
    )
    network, description = load_model(tmp_path)
    white_image = torch.full((1, 32, 32, 3), 255, dtype=torch.uint8)
    np.testing.assert_allclose(network.frozen_layers(white_image), 1)
    assert description["pretrained_licence"] == "apache-2.0"


def test_weights_with_wrong_hash_are_rejected(tmp_path):
    save_random_model(tmp_path)
    save_weights(build_network(CONVNEXT, 2), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="another model's"):
        load_model(tmp_path)


def test_metadata_omits_pretrained_weights_path(tmp_path):
    save_random_model(tmp_path, CONVNEXT.replace(weights=Path("/hospital/weights.pth")))
    assert "hospital" not in (tmp_path / "model.json").read_text()
    assert read_model_metadata(tmp_path).pretrained_licence is None


def test_invalid_metadata_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="not a saved model"):
        read_model_metadata(tmp_path)
    write_json({"format_version": 2}, tmp_path / "model.json")
    with pytest.raises(UserError, match="newer fundusflow"):
        read_model_metadata(tmp_path)
    write_json({"format_version": 1}, tmp_path / "model.json")
    with pytest.raises(UserError, match="damaged: 'backbone'"):
        read_model_metadata(tmp_path)


def test_format_1_metadata_round_trips():
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        members = (member for member in archive if member.name.endswith("/model.json"))
        documents = [json.load(archive.extractfile(member)) for member in members]
    assert {document["unit"] for document in documents} == {"image", "exam"}
    assert [ModelMetadata.model_validate(document).to_json() for document in documents] == documents


def test_saved_models_are_listed_in_run_order_and_found_by_key(tmp_path):
    directories = [tmp_path / name for name in ("b/model1", "b/model2", "a/model1")]
    for fold, directory in enumerate(directories):
        save_random_model(directory, CONVNEXT.replace(model="test_convnext"), fold)
    run_directories = [tmp_path / "b", tmp_path / "a"]
    assert list(list_saved_models(run_directories)) == directories
    row = ModelKey("net", "grade", "all", 2, 0)._asdict()
    assert find_saved_model(run_directories, row) == directories[2]


@pytest.mark.parametrize(
    ("module", "library"), [("metadata", "numpy"), ("exams", "torch"), ("postprocessing", "torch")]
)
def test_module_does_not_import_library(module, library):
    program = f"import sys, fundusflow.models.{module}; assert {library!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE_DIRECTORY.parent)


@pytest.mark.parametrize("variable", ["FUNDUSFLOW_HOME", "XDG_CACHE_HOME", "HOME"])
def test_weights_directory_is_in_tool_home(tmp_path_factory, monkeypatch, variable):
    monkeypatch.delenv("FUNDUSFLOW_HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("home")))
    assert get_weights_directory().resolve() == get_tool_home().resolve() / "weights"
