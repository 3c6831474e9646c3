"""What packing frames and storing embeddings save, and the memory that a batch of exams takes.

    scripts/with-env --dev python benchmarks/temporal.py [--quick] [--device cuda] [--schedule FILE]

The network is DINOv2 ViT-S's architecture. Weights and pixels are random, which costs the same.
The schedule is a copy of temporal_hyperftype.json; without one, exams have its mix of lengths.
A GPU is timed by the clock, on all training exams. A CPU is timed in CPU seconds, on a sample.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fundusflow.config.training import (
    SEQUENCE_ARCHITECTURES,
    BackboneConfig,
    FrameSelectionConfig,
    HeadConfig,
    TrainingConfig,
)
from fundusflow.core.files import read_json
from fundusflow.models.backbones import build_encoder
from fundusflow.models.datasets import (
    BatchSource,
    EmbeddingSource,
    ExamIndex,
    FrameSource,
    ImageSource,
    enable_gradient_checkpointing,
)
from fundusflow.models.devices import MAX_ACTIVATION_FRACTION, DeviceContext, open_compute
from fundusflow.models.exams import select_frames, select_model_frames
from fundusflow.models.inference import embed_pixels, predict_exam_logits
from fundusflow.models.sequences import SequenceHead, SequenceNetwork
from fundusflow.models.training import Examples, fit_network
from fundusflow.phases.windows import map_times_to_phases, resolve_windows
from fundusflow.stats.metrics import compute_classification_metrics
from fundusflow.studies.temporal.sample import read_schedule

MAX_FRAMES, FEATURE_COUNT, CLASS_COUNT, TRAINING_EXAM_COUNT, GPU_BYTES = 12, 384, 5, 1311, 24e9
# How many of the APTOS 2023 benchmark's exams give 1, 2, … 12 frames at four per phase.
EXAM_COUNTS_BY_LENGTH = (10, 118, 192, 157, 133, 96, 75, 205, 86, 144, 159, 500)
WINDOWS = resolve_windows("aptos2023")
BACKBONE = BackboneConfig(model="vit_small_patch14_reg4_dinov2", frozen_stages=0, drop_path=0.1)
HEAD_CONFIG = HeadConfig(width=256, layers=2, dropout=0.2, components=64)
BASE_CONFIG = TrainingConfig(weight_decay=5e-3, keep_epoch="last")
JOINT_CONFIG = BASE_CONFIG.replace(epochs=1, batch_size=16, learning_rate=1e-5, clip_norm=1)
FROZEN_CONFIG = BASE_CONFIG.replace(epochs=40, batch_size=32, learning_rate=1e-3)


def read_scheduled_frames(schedule_path: Path) -> pd.DataFrame:
    frames = read_schedule(schedule_path)
    frames = frames.assign(exam=frames.index.str.split("/").str[0], image_id=frames.index)
    frames["phase"] = map_times_to_phases(frames["seconds"].to_numpy(), WINDOWS)
    return select_frames(frames, FrameSelectionConfig(count=MAX_FRAMES), len(WINDOWS))


def sample_exams(schedule_path: Path | None, exam_count: int) -> pd.DataFrame:
    """Return the frames of `exam_count` exams, spaced evenly over the range of lengths."""
    if schedule_path:
        frames = read_scheduled_frames(schedule_path).query("given_split == 'train'")
    else:
        lengths = np.repeat(np.arange(1, MAX_FRAMES + 1), EXAM_COUNTS_BY_LENGTH)
        rows = [
            (exam, seconds)
            for exam, length in enumerate(lengths)
            for seconds in np.geomspace(30, 900, length)
        ]
        frames = pd.DataFrame(rows, columns=["exam", "seconds"])
    exam_ids = frames.groupby("exam").size().sort_values(kind="stable").index
    sample = exam_ids[((np.arange(exam_count) + 0.5) * len(exam_ids) / exam_count).astype(int)]
    return frames[frames["exam"].isin(sample)].reset_index(drop=True)


def pad_exams(frames: pd.DataFrame) -> pd.DataFrame:
    """Repeat each exam's last frame, up to MAX_FRAMES."""
    exams = frames.groupby("exam")["exam"]
    is_last = exams.cumcount(ascending=False) == 0
    return frames.loc[frames.index.repeat(1 + is_last * (MAX_FRAMES - exams.transform("size")))]


def index_exams(frames: pd.DataFrame) -> ExamIndex:
    return ExamIndex.from_frames(frames, frames.index.to_numpy())


def generate_pixels(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def build_network(arm: str, size: int | None, context: DeviceContext) -> SequenceNetwork:
    """Build the network of `arm`, with an encoder if `size` is set."""
    encoder = build_encoder(BACKBONE.replace(size=size)) if size else None
    head = SequenceHead(SEQUENCE_ARCHITECTURES[arm], FEATURE_COUNT, CLASS_COUNT, HEAD_CONFIG)
    return context.move_module(SequenceNetwork(head, encoder))


def time_call(function: Callable[[], object], context: DeviceContext) -> float:
    """Return the wall seconds of `function` on a GPU, or its CPU seconds."""

    def read_clock() -> float:
        if not context.is_cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    start_time = read_clock()
    function()
    return read_clock() - start_time


def time_training(
    network: SequenceNetwork, source: BatchSource, exam_count: int, config: TrainingConfig
) -> float:
    indices = np.arange(exam_count)
    splits = Examples(indices, indices % CLASS_COUNT), Examples(indices[:0], indices[:0])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "checkpoint")
        return time_call(
            lambda: fit_network(network, source, *splits, config, 0, path), source.device_context
        )


def measure_joint_epoch(
    frames: pd.DataFrame, size: int, context: DeviceContext, repeat_count: int
) -> None:
    images = ImageSource(generate_pixels(len(frames), size), context)
    network, exam_count = build_network("gru_joint", size, context), frames["exam"].nunique()
    sources = [FrameSource(images, index_exams(table)) for table in (frames, pad_exams(frames))]
    time_training(network, sources[0], 2, JOINT_CONFIG)  # warm up
    durations = [
        [time_training(network, source, exam_count, JOINT_CONFIG) for source in sources]
        for _ in range(repeat_count)
    ]
    packed_seconds, padded_seconds = np.min(durations, axis=0)
    speedup = padded_seconds / packed_seconds
    print(f"A joint epoch: {exam_count} exams, {len(frames)} frames at {size} px, {context.dtype}")
    print(f"  real frames only  {packed_seconds:8.2f} s")
    print(f"  padded to {MAX_FRAMES}      {padded_seconds:8.2f} s   {speedup:.2f}× (target 1.3×)")


def measure_frozen_arms(frames: pd.DataFrame, size: int, context: DeviceContext) -> None:
    pixels, exam_count = generate_pixels(len(frames), size), frames["exam"].nunique()
    device, epoch_count = context.device.type, FROZEN_CONFIG.epochs
    float32_context = open_compute(device)
    encoder = build_network("gru_frozen", size, context).encoder.requires_grad_(False)
    fits = [
        (arm, index_exams(select_model_frames(frames, architecture, 0, window)))
        for arm, architecture in SEQUENCE_ARCHITECTURES.items()
        if architecture.backbone == "frozen"
        for window in (WINDOWS.values() if architecture.frames == "phase" else [None])
    ]
    results = []

    def embed_frames(count: int) -> None:
        results.append(embed_pixels(encoder, pixels, device, np.arange(count)))

    embed_frames(2)  # warm up
    embedding_seconds = time_call(lambda: embed_frames(len(pixels)), float32_context)
    embeddings, total_seconds = results[-1], embedding_seconds
    for arm, exam_index in fits:
        network = build_network(arm, None, float32_context)
        fit_scaling = partial(network.head.fit_standardisation, torch.from_numpy(embeddings))
        total_seconds += time_call(fit_scaling, float32_context)
        source = EmbeddingSource(embeddings, exam_index, float32_context)
        total_seconds += time_training(network, source, exam_count, FROZEN_CONFIG)
    print(
        f"The frozen arms: {len(fits)} fits of {epoch_count} epochs, {exam_count} exams, {size} px"
    )
    print(
        f"  embeddings computed once  {total_seconds:8.1f} s   "
        f"({embedding_seconds:.1f} s of it the backbone)"
    )
    # The baseline may use 16 bits, though its embeddings would then be less exact than ours.
    images, epoch_config = ImageSource(pixels, context), FROZEN_CONFIG.replace(epochs=1)
    epoch_seconds = 0.0
    for fit_index, (arm, exam_index) in enumerate(fits):
        network = SequenceNetwork(build_network(arm, None, context).head, encoder)
        source = FrameSource(images, exam_index)
        if not fit_index:
            time_training(network, source, 2, epoch_config)  # warm up
        epoch_seconds += time_training(network, source, exam_count, epoch_config)
    baseline_seconds = epoch_seconds * epoch_count
    print(
        f"  backbone each epoch       {baseline_seconds:8.1f} s   "
        f"{baseline_seconds / total_seconds:.1f}× (target 20×); "
        f"one epoch timed in {context.dtype} and multiplied"
    )


def measure_batch_memory(size: int, context: DeviceContext) -> None:
    exam_count = JOINT_CONFIG.batch_size
    frames = pd.DataFrame({"exam": np.repeat(np.arange(exam_count), MAX_FRAMES), "seconds": 60.0})
    images = ImageSource(generate_pixels(len(frames), size), context)
    network, max_bytes = (
        build_network("gru_joint", size, context),
        MAX_ACTIVATION_FRACTION * GPU_BYTES,
    )
    is_checkpointed = enable_gradient_checkpointing(network.encoder, images, len(frames), max_bytes)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    source = FrameSource(images, index_exams(frames))
    time_training(network, source, exam_count, JOINT_CONFIG.replace(epochs=3))
    print(
        f"  {size} px: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB allocated, "
        f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB reserved, "
        f"{'with' if is_checkpointed else 'without'} checkpointing"
    )


def score_times_only_baseline(schedule_path: Path, context: DeviceContext) -> None:
    """Predict the real labels from the real frame times, on the benchmark's own split."""
    frames, device = read_scheduled_frames(schedule_path), context.device.type
    entries = [entry for split in read_json(schedule_path).values() for entry in split]
    labels_by_exam = {Path(entry["exam"]).name.casefold(): entry["label"] for entry in entries}
    exams, empty_embeddings = frames.drop_duplicates("exam"), np.zeros((len(frames), 0))
    labels, splits = exams["exam"].map(labels_by_exam).to_numpy(), exams["given_split"].to_numpy()
    examples = [
        Examples(np.flatnonzero(splits == name), labels[splits == name])
        for name in ("train", "validation")
    ]
    torch.manual_seed(0)
    head = SequenceHead(SEQUENCE_ARCHITECTURES["times_only"], 0, CLASS_COUNT, HEAD_CONFIG)
    network, config = (
        context.move_module(SequenceNetwork(head)),
        FROZEN_CONFIG.replace(keep_epoch="best"),
    )
    source = EmbeddingSource(empty_embeddings, index_exams(frames), open_compute(device))
    with tempfile.TemporaryDirectory() as directory:
        fit_network(network, source, *examples, config, 0, Path(directory, "checkpoint"))
    logits = list(predict_exam_logits(head, frames, empty_embeddings, device))
    rows = exams.assign(patient=exams["exam"].str.split("_").str[0], truth=labels, logits=logits)
    metrics = compute_classification_metrics(rows[splits == "test"].assign(seed=0), 2000, 0)
    auc = metrics.set_index("metric").loc["auc"]
    print(f"Frame times only: macro AUC {auc.estimate:.3f} ({auc.low:.3f} to {auc.high:.3f})")


def main() -> None:
    data_directory = os.environ.get("FUNDUSFLOW_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--floor", action="store_true", help="score the arm `times_only` instead")
    default_path = data_directory and Path(data_directory, "aptos2023", "temporal_hyperftype.json")
    parser.add_argument("--schedule", type=Path, default=default_path)
    options = parser.parse_args()
    context, schedule_path = open_compute(options.device, "mixed"), options.schedule
    device_name = torch.cuda.get_device_name() if context.is_cuda else "CPU"
    print(f"{device_name}, {'the real schedule' if schedule_path else 'its mix of lengths'}")
    if options.floor:
        score_times_only_baseline(
            schedule_path or parser.error("--floor needs --schedule"), context
        )
    elif context.is_cuda:
        frames = sample_exams(schedule_path, 160 if options.quick else TRAINING_EXAM_COUNT)
        measure_joint_epoch(frames, 224, context, repeat_count=3)
        measure_frozen_arms(frames, 224, context)
        print(f"Peak GPU memory for 16 exams of {MAX_FRAMES} frames, as set for a 24 GB GPU")
        for size in (224, 392):
            measure_batch_memory(size, context)
    else:
        exam_count, size, repeat_count = (16, 56, 1) if options.quick else (48, 98, 2)
        measure_joint_epoch(sample_exams(schedule_path, exam_count), size, context, repeat_count)
        measure_frozen_arms(sample_exams(schedule_path, 8 if options.quick else 32), 224, context)
        print("Peak GPU memory: not measured, since this is no GPU")


if __name__ == "__main__":
    main()
