"""Building networks, and loading their pretrained weights."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from fundusflow.config.training import BackboneConfig
from fundusflow.core.errors import UserError
from fundusflow.models.backbones import build_network

CONVNEXT = BackboneConfig(model="convnext_atto", size=64)
SWIN = BackboneConfig(model="swin_tiny_patch4_window7_224", size=64, frozen_stages=3)
RESNET = BackboneConfig(model="resnet18", size=64)
EFFICIENTNET = BackboneConfig(model="efficientnet_b0", size=64)
RETFOUND = BackboneConfig(model="retfound_green", size=392, frozen_stages=0)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture(scope="module")
def retfound_checkpoint(tmp_path_factory):
    """A random network of the released architecture, and its state saved as the release is."""
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=392, num_classes=0).eval()
    torch.nn.init.normal_(model.norm.weight)
    path = tmp_path_factory.mktemp("retfound") / "retfoundgreen_statedict.pth"
    torch.save(model.state_dict(), path)
    return model, path


@pytest.mark.parametrize(
    "backbone", [CONVNEXT, SWIN, RESNET, EFFICIENTNET], ids=lambda backbone: backbone.model
)
def test_split_network_matches_timm_output(stripe_dataset, backbone):
    network, pixels = build_network(backbone, 2), torch.from_numpy(stripe_dataset[0][:2])
    config = network.model.pretrained_cfg
    inputs = (pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    expected = network.model(inputs.permute(0, 3, 1, 2))
    torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=1e-4)


def test_unreadable_checkpoint_raises(checkpoint_path):
    checkpoint_path.write_text("not weights")
    with pytest.raises(UserError, match="Could not build"):
        build_network(CONVNEXT, 2, checkpoint_path)


@pytest.mark.parametrize("mismatch", ["prefixed names", "fewer layers"])
def test_checkpoint_with_missing_tensors_raises(checkpoint_path, mismatch):
    if mismatch == "prefixed names":
        state = torch.nn.ModuleDict({"encoder": timm.create_model("resnet18")}).state_dict()
    else:
        state = timm.create_model("resnet18", layers=(1, 1, 1, 1)).state_dict()
    save_file(state, checkpoint_path)
    with pytest.raises(UserError, match="does not hold the weights of 'resnet18'"):
        build_network(RESNET, 2, checkpoint_path)


@pytest.mark.parametrize("name", ["convnext_atto", "vit_tiny_patch16_224.augreg_in21k"])
def test_checkpoint_loads_under_new_classifier(checkpoint_path, name):
    expected_state = timm.create_model(name).state_dict()
    save_file(expected_state, checkpoint_path)
    backbone = BackboneConfig(model=name, frozen_stages=0, pooling="avg")
    state = build_network(backbone, 2, checkpoint_path).model.state_dict()
    backbone_keys = [key for key in expected_state if not key.startswith(("head", "norm"))]
    assert all(torch.equal(state[key], expected_state[key]) for key in backbone_keys)


def test_pretrained_efficientnet_starts_with_uniform_probabilities(stripe_dataset, checkpoint_path):
    save_file(timm.create_model("efficientnet_b0").state_dict(), checkpoint_path)
    network = build_network(EFFICIENTNET, 5, checkpoint_path).train()
    probabilities = network(torch.from_numpy(stripe_dataset[0][:8])).softmax(dim=1)
    torch.testing.assert_close(probabilities, torch.full((8, 5), 0.2), atol=0.05, rtol=0)


@torch.no_grad()
def test_retfound_embedding_is_mean_of_normalised_patch_tokens(retfound_checkpoint):
    model, path = retfound_checkpoint
    pixels = torch.randint(256, (1, 392, 392, 3), dtype=torch.uint8)
    tokens = model.forward_features((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5)
    expected = tokens[:, 5:].mean(dim=1)  # after the class token and four registers
    np.testing.assert_allclose(build_network(RETFOUND, 0, path)(pixels), expected, atol=1e-4)


def test_retfound_resamples_position_embeddings_to_input_size(retfound_checkpoint):
    model, path = retfound_checkpoint
    network = build_network(RETFOUND.replace(size=56), 0, path)
    expected = timm.layers.resample_abs_pos_embed(model.pos_embed, (4, 4), num_prefix_tokens=0)
    torch.testing.assert_close(network.model.pos_embed, expected)
    assert network(torch.zeros(1, 56, 56, 3)).shape == (1, 384)


def test_retfound_rejects_other_checkpoints(retfound_checkpoint, tmp_path):
    state, path = retfound_checkpoint[0].state_dict(), tmp_path / "other.pth"
    del state["norm.bias"]
    torch.save(state, path)
    with pytest.raises(UserError, match=r"not RETFound Green.*norm\.bias"):
        build_network(RETFOUND, 0, path)
    path.write_text("<html>Not found</html>")
    with pytest.raises(UserError, match="not a file of weights"):
        build_network(RETFOUND, 0, path)
