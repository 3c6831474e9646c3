"""The networks that classify exams, and their batch sources."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from fundusflow.config.training import (
    SEQUENCE_ARCHITECTURES,
    BackboneConfig,
    HeadConfig,
    TrainingConfig,
)
from fundusflow.models.backbones import build_encoder
from fundusflow.models.datasets import (
    EmbeddingSource,
    ExamIndex,
    FrameSource,
    ImageSource,
    enable_gradient_checkpointing,
)
from fundusflow.models.devices import open_compute
from fundusflow.models.inference import embed_pixels, predict_batches, predict_exam_logits
from fundusflow.models.sequences import SequenceHead, SequenceNetwork
from fundusflow.models.training import Examples, fit_network

BACKBONE = BackboneConfig(model="test_vit", size=32, frozen_stages=0)
LENGTHS = [1, 12, 3, 7]
FRAMES = pd.DataFrame({"exam": np.repeat(range(4), LENGTHS), "seconds": np.arange(23.0) * 30})
PIXELS = np.random.default_rng(0).integers(256, size=(23, 32, 32, 3), dtype=np.uint8)
EXAM_INDEX = ExamIndex.from_frames(FRAMES, np.arange(23))


def build_head(arm, feature_count=8, class_count=3):
    config = HeadConfig(width=16, components=4)
    return SequenceHead(SEQUENCE_ARCHITECTURES[arm], feature_count, class_count, config)


def build_joint_network(device_context):
    torch.manual_seed(0)
    network = SequenceNetwork(build_head("gru_time", 64), build_encoder(BACKBONE))
    return device_context.move_module(network)


@pytest.mark.parametrize("arm", SEQUENCE_ARCHITECTURES)
def test_logits_are_independent_of_batch_and_padding(arm, device_context):
    feature_count, device = 0 if arm == "times_only" else 8, device_context.device.type
    embeddings = np.random.default_rng(0).normal(size=(23, feature_count))
    head = build_head(arm, feature_count)
    batch_logits = predict_exam_logits(head, FRAMES, embeddings, device)
    for exam, frames in FRAMES.groupby("exam"):
        [logits] = predict_exam_logits(head, frames, embeddings[frames.index], device)
        np.testing.assert_allclose(logits, batch_logits[exam], atol=1e-5)


def test_gru_matches_pytorch_two_layer_gru():
    head, embeddings = build_head("gru_frozen"), torch.randn(23, 8)
    reference_gru = torch.nn.GRU(8, 16, 2)
    reference_gru.load_state_dict(
        {
            name.replace("l0", f"l{index}"): value
            for index, layer in enumerate(head.pool.layers)
            for name, value in layer.state_dict().items()
        }
    )
    logits = predict_exam_logits(head, FRAMES, embeddings.numpy(), "cpu")
    expected = [
        head.classify(reference_gru(exam)[1][-1]).detach() for exam in embeddings.split(LENGTHS)
    ]
    np.testing.assert_allclose(logits, np.stack(expected), atol=1e-5)


def test_backbone_receives_no_padding_and_matches_inference(device_context):
    device, batch_sizes = device_context.device.type, []
    float32_context = open_compute(device)
    network = build_joint_network(float32_context)
    network.encoder.trainable_layers.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(*inputs))
    )
    source = FrameSource(ImageSource(PIXELS, float32_context), EXAM_INDEX)
    logits = predict_batches(network, source, np.array([3, 0, 1, 2]), 2)
    assert batch_sizes == [7 + 1, 12 + 3]
    embeddings = embed_pixels(network.encoder, PIXELS, device, np.arange(23))
    expected = predict_exam_logits(network.head, FRAMES, embeddings, device)[[3, 0, 1, 2]]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_frames_of_one_exam_share_an_augmentation(device_context):
    source = FrameSource(ImageSource(PIXELS[[0] * 23], device_context), EXAM_INDEX)
    batch = source.gather_batch(torch.tensor([2, 3]))
    inputs = source.prepare_batch(build_joint_network(device_context), batch, augment=True)
    first_exam, second_exam = inputs.frames.split([3, 7])
    assert (first_exam == first_exam[0]).all() and (second_exam == second_exam[0]).all()
    assert not torch.equal(first_exam[0], second_exam[0])


def test_principal_components_match_scikit_learn():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(200, 8)) @ rng.normal(size=(8, 8)) + 5
    head = build_head("gru_pca")
    head.fit_standardisation(torch.tensor(embeddings))
    actual = ((torch.tensor(embeddings).float() - head.centre) / head.scale) @ head.components
    expected = PCA(4).fit_transform(scale(embeddings))[:, ::-1]
    np.testing.assert_allclose(actual.abs(), abs(expected) / expected.std(), atol=1e-4)


def test_checkpointing_starts_over_budget_and_preserves_gradients(device_context):
    source, gradients = FrameSource(ImageSource(PIXELS, device_context), EXAM_INDEX), []
    for max_bytes, expected in ((1e9, False), (1e5, True)):
        network = build_joint_network(device_context)
        is_enabled = enable_gradient_checkpointing(network.encoder, source.images, 23, max_bytes)
        assert is_enabled == expected
        network.train()
        inputs = source.prepare_batch(network, source.gather_batch(torch.arange(4)), augment=False)
        network.trainable_layers(inputs).sum().backward()
        gradients.append(network.encoder.model.patch_embed.proj.weight.grad)
    assert gradients[0].abs().sum() > 0
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("arm", "uses_order"), [("gru_frozen", True), ("attention_frozen", False)])
def test_only_gru_learns_order_dependent_label(arm, uses_order, device_context, tmp_path):
    """Pairs of exams hold the same frames, ascending in one and descending in the other."""
    rng, float32_context = np.random.default_rng(0), open_compute(device_context.device.type)
    sorted_exams = [np.sort(rng.normal(size=(rng.integers(3, 7), 4)), axis=0) for _ in range(80)]
    exams = [exam[::step] for exam in sorted_exams for step in (1, -1)]
    frames = pd.DataFrame({"exam": np.repeat(range(160), list(map(len, exams))), "seconds": 0.0})
    exam_index = ExamIndex.from_frames(frames, np.arange(len(frames)))
    source = EmbeddingSource(np.concatenate(exams), exam_index, float32_context)
    torch.manual_seed(0)
    network = float32_context.move_module(SequenceNetwork(build_head(arm, 4, 2)))
    config = TrainingConfig(epochs=8, learning_rate=0.02, weight_decay=0, keep_epoch="last")
    splits = [Examples(indices, indices % 2) for indices in np.split(np.arange(160), [120])]
    history = fit_network(network, source, *splits, config, 0, tmp_path / "checkpoint")
    accuracy = history[-1]["validation_accuracy"]
    assert accuracy > 0.9 if uses_order else accuracy == 0.5
