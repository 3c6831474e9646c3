"""The training loop, with its loss and its optimiser step."""

import logging
import math
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fundusflow.config.training import TrainingConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import write_atomically
from fundusflow.models.acceleration import use_fast_cpu_kernels
from fundusflow.models.backbones import TrainableNetwork
from fundusflow.models.datasets import BatchSource
from fundusflow.models.inference import predict_batches
from fundusflow.models.postprocessing import compute_class_weights

logger = logging.getLogger(__name__)

WARM_UP_FRACTION = 0.1
ORDINAL_LOSS_WEIGHT = 2.0
SGD_MOMENTUM = 0.9
STEPS_BEFORE_CAPTURE = 2
# On a GPU, saving the state can take longer than the epoch itself.
GPU_CHECKPOINT_INTERVAL_SECONDS = 60
LOG_INTERVAL_SECONDS = 5

# The steps before a capture have to run uncaptured.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class EpochRecord(TypedDict):
    """One row of a model's `history.csv`."""

    epoch: int
    train_loss: float
    validation_loss: NotRequired[float]
    validation_accuracy: NotRequired[float]
    kept: NotRequired[bool]  # whether the saved weights are this epoch's


@dataclass(frozen=True)
class Examples:
    """Indices into a batch source, with the class index of each."""

    indices: np.ndarray
    labels: np.ndarray


class ClassificationLoss:
    """Class-weighted cross-entropy; with `loss: ordinal`, plus the ranked probability score.

    That score is the squared distance between the predicted and the true cumulative distribution,
    so it grows with the distance from the true grade. Both terms are proper scoring rules.
    """

    def __init__(self, config: TrainingConfig, labels: np.ndarray, device: torch.device) -> None:
        self.is_ordinal = config.loss == "ordinal"
        class_weights = compute_class_weights(labels, config.balance)
        self.class_weights = torch.tensor(class_weights, dtype=torch.float32, device=device)

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        losses = functional.cross_entropy(logits, labels, reduction="none")
        if self.is_ordinal:
            true_cdf = torch.arange(logits.shape[1], device=logits.device) >= labels[:, None]
            cdf_errors = logits.softmax(dim=1).cumsum(dim=1) - true_cdf.float()
            losses = losses + ORDINAL_LOSS_WEIGHT * cdf_errors.square().sum(dim=1)
        return (losses * self.class_weights[labels]).mean()


class StepRunner:
    """Runs optimiser steps, and sums their loss without synchronising with the device.

    At a batch of 32, a GPU spends most of a step waiting for Python to launch its kernels. So on a
    GPU the step is captured as a CUDA graph, which launches them all at once.
    """

    def __init__(
        self,
        network: TrainableNetwork,
        source: BatchSource,
        loss_function: ClassificationLoss,
        config: TrainingConfig,
    ) -> None:
        self.network, self.source, self.loss_function = network, source, loss_function
        self.config, self.device_context = config, source.device_context
        device, is_float16 = self.device_context.device, self.device_context.dtype == torch.float16
        self.learning_rate = torch.zeros((), device=device)
        self.parameters = [
            tensor for tensor in network.trainable_layers.parameters() if tensor.requires_grad
        ]
        self.optimiser = self._create_optimiser()
        self.scaler = torch.GradScaler(device.type, enabled=is_float16)
        self.loss_sum = torch.zeros((), device=device)
        self._step_counts: Counter[int] = Counter()  # by batch size, as are the graphs
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor]] = {}
        can_capture = self.device_context.is_cuda and source.has_fixed_shapes
        self._stream = torch.cuda.Stream() if can_capture else None  # type: ignore[no-untyped-call]

    def run_step(self, indices: torch.Tensor, labels: torch.Tensor, learning_rate: float) -> None:
        """Update the network on the examples at `indices`."""
        batch, batch_size = self.source.gather_batch(indices), len(labels)
        self.learning_rate.fill_(learning_rate)
        self._step_counts[batch_size] += 1
        if self._stream is None:
            self._update_weights(batch, labels)
        elif self._step_counts[batch_size] <= STEPS_BEFORE_CAPTURE:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._update_weights(batch, labels)
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if batch_size not in self._graphs:
                self._capture_graph(batch.clone(), labels.clone())
            graph, graph_batch, graph_labels = self._graphs[batch_size]
            graph_batch.copy_(batch)
            graph_labels.copy_(labels)
            graph.replay()

    def get_state(self) -> dict[str, object]:
        """Return the state of the optimiser and the gradient scaler, for a checkpoint."""
        return {"optimiser": self.optimiser.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state(self, state: Any) -> None:
        """Restore the result of `get_state`, as `torch.load` returns it."""
        self.optimiser.load_state_dict(state["optimiser"])
        self.optimiser.param_groups[0]["lr"] = self.learning_rate  # loading made a copy
        self.scaler.load_state_dict(state["scaler"])

    def _create_optimiser(self) -> torch.optim.Optimizer:
        if self.config.optimiser == "adamw":
            return torch.optim.AdamW(
                self.parameters,
                self.learning_rate,
                weight_decay=self.config.weight_decay,
                capturable=self.device_context.is_cuda,
                fused=True,
            )
        optimiser = torch.optim.SGD(
            self.parameters,
            self.learning_rate,
            momentum=SGD_MOMENTUM,
            weight_decay=self.config.weight_decay,
            fused=True,
        )
        # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step.
        for parameter in self.parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser

    def _capture_graph(self, batch: torch.Tensor, labels: torch.Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            self._update_weights(batch, labels)
        self._graphs[len(labels)] = graph, batch, labels

    def _update_weights(self, batch: object, labels: torch.Tensor) -> None:
        inputs = self.source.prepare_batch(self.network, batch, self.config.augment)
        with self.device_context.autocast():
            logits = self.network.trainable_layers(inputs)
        loss = self.loss_function(logits, labels)
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        if self.config.clip_norm:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self.parameters, self.config.clip_norm)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.loss_sum += loss.detach() * len(labels)


def fit_network(
    network: TrainableNetwork,
    source: BatchSource,
    training_set: Examples,
    validation_set: Examples,
    config: TrainingConfig,
    seed: int,
    checkpoint_path: Path,
    title: str = "Training",
) -> list[EpochRecord]:
    """Train `network` in place, and return one record per epoch.

    Training resumes from `checkpoint_path` if it exists. `title` starts each message.
    """
    device_context, layers = source.device_context, network.trainable_layers
    loss_function = ClassificationLoss(config, training_set.labels, device_context.device)
    runner = StepRunner(network, source, loss_function, config)
    history: list[EpochRecord] = []
    best_weights: dict[str, torch.Tensor] = {}
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path, device_context.device, weights_only=True)
        layers.load_state_dict(state["weights"])
        runner.load_state(state)
        history, best_weights = state["history"], state["best_weights"]
        logger.info("%s: resuming after epoch %d", title, len(history))
    first_epoch, has_validation = len(history), len(validation_set.indices) > 0
    start_time = checkpoint_time = time.monotonic()
    log_time = -math.inf
    for epoch in range(first_epoch, config.epochs):
        # Seeding each epoch makes a resumed run identical to an uninterrupted one.
        torch.manual_seed(seed * 1_000_003 + epoch)
        with nullcontext() if device_context.is_cuda else use_fast_cpu_kernels(layers):
            train_loss = _train_epoch(runner, training_set, epoch)
        record = EpochRecord(epoch=epoch + 1, train_loss=train_loss)
        if has_validation:
            record["validation_loss"], record["validation_accuracy"] = _evaluate_network(
                network, source, validation_set, config.batch_size
            )
        if not (math.isfinite(train_loss) and math.isfinite(record.get("validation_loss", 0))):
            raise UserError(
                f"{title}: the loss became NaN in epoch {epoch + 1}. Lower "
                f"`training.learning_rate` (now {config.learning_rate:g})"
                + ", or set `training.precision: full`" * (device_context.dtype == torch.float16)
                + "."
            )
        history.append(record)
        selects_epoch = has_validation and config.keep_epoch == "best"
        if selects_epoch and record is max(history, key=_get_validation_score):
            best_weights = {name: tensor.clone() for name, tensor in layers.state_dict().items()}
        now, remaining_epochs = time.monotonic(), config.epochs - epoch - 1
        is_checkpoint_due = now - checkpoint_time > GPU_CHECKPOINT_INTERVAL_SECONDS
        if remaining_epochs and (is_checkpoint_due or not device_context.is_cuda):
            state = {"weights": layers.state_dict(), "best_weights": best_weights}
            with write_atomically(checkpoint_path) as temporary_path:
                torch.save(state | runner.get_state() | {"history": history}, temporary_path)
            checkpoint_time = time.monotonic()
        if now - log_time > LOG_INTERVAL_SECONDS or not remaining_epochs:
            epoch_seconds = (now - start_time) / (epoch + 1 - first_epoch)
            logger.info(
                "%s: epoch %d/%d, loss %.3f, %s left",
                title,
                epoch + 1,
                config.epochs,
                train_loss,
                timedelta(seconds=round(epoch_seconds * remaining_epochs)),
            )
            log_time = now
    if best_weights:
        layers.load_state_dict(best_weights)
    selected_record = max(history, key=_get_validation_score) if best_weights else history[-1]
    return [{**record, "kept": record is selected_record} for record in history]


def _train_epoch(runner: StepRunner, examples: Examples, epoch: int) -> float:
    """Run one epoch in a random order, and return its mean loss."""
    runner.network.train()
    source, config, batch_size = runner.source, runner.config, runner.config.batch_size
    order = torch.randperm(len(examples.indices)).numpy()
    if len(order) > 1 and len(order) % batch_size == 1 and _uses_batch_norm(runner.network):
        order = order[:-1]  # one example has no batch statistics; each epoch omits another
    indices = torch.as_tensor(examples.indices[order], device=source.index_device)
    labels = torch.as_tensor(examples.labels[order], device=source.device_context.device)
    batches = list(
        zip(torch.split(indices, batch_size), torch.split(labels, batch_size), strict=True)
    )
    runner.loss_sum.zero_()
    for step, (batch_indices, batch_labels) in enumerate(batches):
        progress = (epoch + (step + 0.5) / len(batches)) / config.epochs
        runner.run_step(batch_indices, batch_labels, _compute_learning_rate(config, progress))
    return runner.loss_sum.item() / len(order)


def _uses_batch_norm(network: TrainableNetwork) -> bool:
    layers = network.trainable_layers.modules()
    return any(isinstance(layer, _BatchNorm) and layer.training for layer in layers)


def _compute_learning_rate(config: TrainingConfig, progress: float) -> float:
    if config.schedule == "constant":
        return config.learning_rate
    warm_up_factor = min(1.0, progress / WARM_UP_FRACTION)
    return config.learning_rate * warm_up_factor * (1 + math.cos(math.pi * progress)) / 2


def _evaluate_network(
    network: TrainableNetwork, source: BatchSource, examples: Examples, batch_size: int
) -> tuple[float, float]:
    """Return the cross-entropy and the accuracy on `examples`."""
    logits = predict_batches(network, source, examples.indices, batch_size)
    loss = functional.cross_entropy(torch.tensor(logits), torch.tensor(examples.labels))
    return loss.item(), float(np.mean(logits.argmax(axis=1) == examples.labels))


def _get_validation_score(record: EpochRecord) -> tuple[float, float]:
    return record["validation_accuracy"], -record["validation_loss"]
