"""Networks that classify an exam from several of its frames.

The attribute names of the heads are the tensor names of saved models.
"""

import math
from typing import NamedTuple

import torch
from torch import nn

from fundusflow.config.training import HeadConfig, SequenceArchitecture
from fundusflow.models.backbones import ImageNetwork, TrainableNetwork

OCTAVE_COUNT = 6
TIME_SCALE_SECONDS = 3600  # the scale of the time features; it is not a limit
TIMES_ONLY_WIDTH = 32


class SequenceBatch(NamedTuple):
    """A batch of exams. `frames` holds no padding, so the backbone runs on real frames only."""

    frames: torch.Tensor
    frame_indices: torch.Tensor  # (exam_count, max_length): rows of `frames`, padded with -1
    seconds: torch.Tensor  # (exam_count, max_length)


class SequenceHead(nn.Module):
    """Standardises an exam's embeddings, pools them, and classifies with one linear layer."""

    centre: torch.Tensor
    scale: torch.Tensor
    components: torch.Tensor | None

    def __init__(
        self,
        architecture: SequenceArchitecture,
        feature_count: int,
        class_count: int,
        config: HeadConfig,
    ) -> None:
        super().__init__()
        self.feature_count = feature_count
        width = min(config.components, feature_count) if architecture.uses_pca else feature_count
        width = TIMES_ONLY_WIDTH if architecture.backbone == "none" else width
        components = torch.eye(feature_count, width) if architecture.uses_pca else None
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("components", components)
        self.clock = TimeEmbedding(width) if architecture.uses_times else None
        self.pool: nn.Module
        if architecture.pooling == "gru":
            self.pool, width = GruPooling(width, config), config.width
        elif architecture.pooling == "attention":
            self.pool = AttentionPooling(width, config)
        else:
            self.pool = MeanPooling()
        self.classify = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(width, class_count))

    def fit_standardisation(self, embeddings: torch.Tensor) -> None:
        """Fit the scaling, and any principal components, to the training frames' `embeddings`."""
        if not self.feature_count:
            return
        std, mean = torch.std_mean(embeddings.double(), dim=0, correction=0)
        # A feature that hardly varies must not be magnified.
        scale = std.clamp(min=0.1 * float(std.mean()) + 1e-8)
        self.centre.copy_(mean)
        self.scale.copy_(scale)
        if self.components is not None:
            z_scores = (embeddings - mean) / scale
            variances, axes = torch.linalg.eigh(z_scores.T @ z_scores / len(z_scores))
            top_slice = slice(-self.components.shape[1], None)
            mean_variance = variances[top_slice].mean().clamp(min=1e-8)
            self.components.copy_(axes[:, top_slice] / mean_variance.sqrt())

    def forward(
        self, embeddings: torch.Tensor, mask: torch.Tensor, seconds: torch.Tensor
    ) -> torch.Tensor:
        """Return (exam_count, class_count) logits from (exam_count, max_length, ...) inputs.

        `mask` marks the real frames, which precede the padding.
        """
        with torch.autocast(mask.device.type, enabled=False):
            inputs = (embeddings.float() - self.centre) / self.scale
            if self.components is not None:
                inputs = inputs @ self.components
            if self.clock is not None:
                inputs = inputs + self.clock(seconds) if self.feature_count else self.clock(seconds)
            logits: torch.Tensor = self.classify(self.pool(inputs, mask))
            return logits


class TimeEmbedding(nn.Module):
    """A linear map of log time and its sines and cosines, since the dye changes fastest early."""

    frequencies: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        frequencies = math.pi * 2.0 ** torch.arange(OCTAVE_COUNT)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.linear = nn.Linear(1 + 2 * OCTAVE_COUNT, width)

    def forward(self, seconds: torch.Tensor) -> torch.Tensor:
        log_time = seconds.log1p()[..., None] / math.log1p(TIME_SCALE_SECONDS)
        angles = log_time * self.frequencies
        features = torch.cat([4 * log_time - 2, angles.sin(), angles.cos()], -1)
        embeddings: torch.Tensor = self.linear(features)
        return embeddings


class MeanPooling(nn.Module):
    """The mean of the real frames."""

    def forward(self, inputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (inputs * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class AttentionPooling(nn.Module):
    """A weighted mean, with weights learned from each frame (Ilse et al., ICML 2018)."""

    def __init__(self, feature_count: int, config: HeadConfig) -> None:
        super().__init__()
        self.score = nn.Sequential(
            nn.Linear(feature_count, config.width), nn.Tanh(), nn.Linear(config.width, 1)
        )

    def forward(self, inputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.score(inputs)
        return (scores.masked_fill(~mask[..., None], -math.inf).softmax(1) * inputs).sum(1)


class GruPooling(nn.Module):
    """A GRU's state at the last real frame, which the padding after it cannot affect."""

    def __init__(self, feature_count: int, config: HeadConfig) -> None:
        super().__init__()
        input_sizes = [feature_count] + [config.width] * (config.layers - 1)
        # Separate layers, since cuDNN's own dropout keeps random state that no checkpoint holds.
        self.layers = nn.ModuleList(
            nn.GRU(input_size, config.width, batch_first=True) for input_size in input_sizes
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, inputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for layer_index, layer in enumerate(self.layers):
            inputs, _ = layer(self.dropout(inputs) if layer_index else inputs)
        is_last_frame = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return (inputs * is_last_frame[..., None]).sum(1)


class SequenceNetwork(TrainableNetwork):
    """A head on an `encoder`. Without one, the frames of its batches are already embeddings."""

    def __init__(self, head: SequenceHead, encoder: ImageNetwork | None = None) -> None:
        super().__init__()
        self.head = head
        self.model = nn.ModuleDict({"head": head})
        if encoder is not None:
            self.model["backbone"] = encoder.model
        encoder_layers = encoder.trainable_layers if encoder else nn.Identity()
        self.trainable_layers = _SequenceClassifier(encoder_layers, head)
        self.encoder = encoder  # last, so that `train` leaves its frozen stages in evaluation mode
        self.eval()


class _SequenceClassifier(nn.Module):
    def __init__(self, encoder_layers: nn.Module, head: SequenceHead) -> None:
        super().__init__()
        self.encoder_layers, self.head = encoder_layers, head

    def forward(self, batch: SequenceBatch) -> torch.Tensor:
        embeddings = self.encoder_layers(batch.frames)[batch.frame_indices]
        logits: torch.Tensor = self.head(embeddings, batch.frame_indices >= 0, batch.seconds)
        return logits
