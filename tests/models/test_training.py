"""The training loop, and the cache key of its results."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fundusflow.config.training import BackboneConfig, TrainingConfig
from fundusflow.core import code_hash
from fundusflow.core.cache import Cache
from fundusflow.core.errors import UserError
from fundusflow.models import training
from fundusflow.models.backbones import build_network
from fundusflow.models.datasets import ImageSource, build_frozen_source
from fundusflow.models.devices import open_compute
from fundusflow.models.inference import predict_batches
from fundusflow.models.trainer import ExamTrainer, ImageTrainer
from fundusflow.models.training import Examples, fit_network

CONVNEXT = BackboneConfig(model="convnext_atto", size=64)
SWIN = BackboneConfig(model="swin_tiny_patch4_window7_224", size=64, frozen_stages=3)
RESNET = BackboneConfig(model="resnet18", size=64)
CONFIG = TrainingConfig(epochs=3, batch_size=16, learning_rate=3e-4)
TRAINING_INDICES, VALIDATION_INDICES = np.arange(40), np.arange(40, 60)


def train_network(
    dataset, device_context, directory, backbone=CONVNEXT, cache_features=True, **overrides
):
    """Return the trained network, its history and its validation logits."""
    pixels, labels = dataset
    torch.manual_seed(0)
    network = device_context.move_module(build_network(backbone, 2))
    if cache_features:
        source = build_frozen_source(network, pixels, device_context, 16, directory / "features")
    else:
        source = ImageSource(pixels, device_context)
    splits = [Examples(rows, labels[rows]) for rows in (TRAINING_INDICES, VALIDATION_INDICES)]
    config = CONFIG.replace(**overrides)
    history = fit_network(network, source, *splits, config, 0, directory / "checkpoint")
    return network, history, predict_batches(network, source, VALIDATION_INDICES, 16)


def crop_dataset(dataset):
    """Return 32-pixel images, whose last feature map is 1 × 1."""
    return dataset[0][:, :32, :32].copy(), dataset[1]


@pytest.mark.parametrize("augment", [False, True])
def test_training_converges_without_changing_frozen_stages(
    stripe_dataset, device_context, tmp_path, augment
):
    network, _, logits = train_network(
        stripe_dataset, device_context, tmp_path, RESNET, not augment, augment=augment, epochs=12
    )
    assert (logits.argmax(axis=1) == stripe_dataset[1][VALIDATION_INDICES]).all()
    torch.manual_seed(0)
    initial_state = build_network(RESNET, 2).frozen_layers.state_dict()
    final_state = network.cpu().frozen_layers.state_dict()
    torch.testing.assert_close(final_state, initial_state, check_stride=False)


def test_cached_features_train_same_network_as_pixels(stripe_dataset, tmp_path):
    cpu_context = open_compute("cpu")
    logits = train_network(stripe_dataset, cpu_context, tmp_path / "a")[2]
    expected = train_network(stripe_dataset, cpu_context, tmp_path / "b", cache_features=False)[2]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_resumed_run_matches_uninterrupted_run(stripe_dataset, tmp_path, monkeypatch):
    cpu_context, train_epoch, epochs = open_compute("cpu"), training._train_epoch, []

    def run_training(name):
        return train_network(stripe_dataset, cpu_context, tmp_path / name, SWIN, keep_epoch="last")

    def interrupt_third_epoch(*arguments):
        epochs.append(arguments[-1])
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    _, expected_history, expected_logits = run_training("uninterrupted")
    monkeypatch.setattr(training, "_train_epoch", interrupt_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        run_training("resumed")
    _, history, logits = run_training("resumed")
    assert epochs == [0, 1, 2, 2]
    assert history == expected_history
    np.testing.assert_array_equal(logits, expected_logits)


def test_predictions_use_weights_of_best_epoch(stripe_dataset, device_context, tmp_path):
    _, history, logits = train_network(
        stripe_dataset, device_context, tmp_path, learning_rate=0.03, schedule="constant"
    )
    [best_record] = [record for record in history if record["kept"]]
    labels = torch.tensor(stripe_dataset[1][VALIDATION_INDICES])
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), labels)
    accuracies = [record["validation_accuracy"] for record in history]
    assert best_record["validation_accuracy"] == max(accuracies)
    assert loss.item() == pytest.approx(best_record["validation_loss"])


def test_divergence_error_names_learning_rate(stripe_dataset, device_context, tmp_path):
    with pytest.raises(UserError, match="learning_rate"):
        train_network(stripe_dataset, device_context, tmp_path, learning_rate=1e30)


def test_divergence_in_last_step_is_detected(stripe_dataset, device_context, tmp_path):
    overrides = {"learning_rate": 1e30, "epochs": 1, "batch_size": 40}
    with pytest.raises(UserError, match="NaN in epoch 1"):
        train_network(stripe_dataset, device_context, tmp_path, **overrides)


def test_batch_norm_handles_last_batch_of_one(stripe_dataset, device_context, tmp_path):
    dataset = crop_dataset(stripe_dataset)
    _, _, logits = train_network(dataset, device_context, tmp_path, RESNET, batch_size=13, epochs=1)
    assert np.isfinite(logits).all()


def test_float16_sgd_recovers_from_overflow_in_first_step(
    stripe_dataset, device_context, tmp_path, monkeypatch
):
    scaler_type = torch.GradScaler

    def create_overflowing_scaler(device, **options):
        return scaler_type(device, 2.0**30, backoff_factor=2.0**-25, **options)

    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    monkeypatch.setattr(torch, "GradScaler", create_overflowing_scaler)
    float16_context = replace(device_context, dtype=torch.float16)
    dataset, backbone = crop_dataset(stripe_dataset), RESNET.replace(frozen_stages=4)
    _, history, _ = train_network(
        dataset, float16_context, tmp_path, backbone, optimiser="sgd", learning_rate=0.01
    )
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of the package's source, which code hashes read in place of the original."""
    ignored_files = shutil.ignore_patterns("__pycache__")
    directory = shutil.copytree(code_hash.PACKAGE_DIRECTORY, tmp_path / "src", ignore=ignored_files)
    monkeypatch.setattr(code_hash, "PACKAGE_DIRECTORY", directory)
    yield directory
    code_hash.clear_caches()


def list_invalidated_trainers(package_directory, file_name, old_text, new_text):
    """Edit a source file, and return the trainers whose cache directory changes."""

    def get_directories():
        code_hash.clear_caches()
        trainers = (ImageTrainer, ExamTrainer)
        return {trainer: Cache(package_directory, trainer).directory for trainer in trainers}

    path, previous_directories = package_directory / file_name, get_directories()
    source = path.read_text()
    assert old_text in source
    path.write_text(source.replace(old_text, new_text))
    directories = get_directories().items()
    return [trainer for trainer, path in directories if path != previous_directories[trainer]]


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        ("core/errors.py", "Did you mean", "Perhaps you meant"),
        ("models/training.py", "the loss became NaN", "the loss diverged"),
        ("models/training.py", "resuming after epoch", "continuing after epoch"),
        ("models/devices.py", "out of memory. Lower", "no memory left. Lower"),
        ("models/metadata.py", "It is not approved", "It has no approval"),
        ("models/postprocessing.py", "unlike the training images", "out of distribution"),
    ],
)
def test_message_edit_preserves_training_cache_key(package_copy, file_name, old_text, new_text):
    assert list_invalidated_trainers(package_copy, file_name, old_text, new_text) == []


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        ("models/training.py", "cdf_errors.square()", "cdf_errors.abs()"),
        ("models/postprocessing.py", "** -balance", "** balance"),
        ("models/datasets.py", "1 + 0.1 * zoom", "1 + 0.2 * zoom"),
        ("models/backbones.py", "MAX_CLASSIFIER_STD = 0.1", "MAX_CLASSIFIER_STD = 0.2"),
        ("models/acceleration.py", "MAX_FAST_FILTER_WIDTH = 3", "MAX_FAST_FILTER_WIDTH = 5"),
        ("imaging/retina.py", "def load_square(", "@staticmethod\ndef load_square("),
        ("imaging/decode.py", "def decode_image(", "@staticmethod\ndef decode_image("),
    ],
)
def test_computation_edit_changes_training_cache_key(package_copy, file_name, old_text, new_text):
    trainers = list_invalidated_trainers(package_copy, file_name, old_text, new_text)
    assert trainers == [ImageTrainer, ExamTrainer]


def test_sequence_head_edit_changes_exam_cache_key(package_copy):
    edit = "models/sequences.py", "OCTAVE_COUNT = 6", "OCTAVE_COUNT = 7"
    assert list_invalidated_trainers(package_copy, *edit) == [ExamTrainer]
