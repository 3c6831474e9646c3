"""Three training loops side by side, on the phase paper's settings.

    scripts/with-env --dev python benchmarks/training.py [--device cuda] [--quick]

It needs neither Snakemake nor downloads: the images are synthetic JPEGs and the weights random.
Each loop runs in a process of its own with an empty compiler cache. A few epochs are timed, with
all set-up and compilation, and the rest of the paper's 100 are extrapolated from the later ones.
On a GPU our loop runs all 100, since it decides by their number whether to compile.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from fundusflow.config.labels import Label
from fundusflow.config.training import ArmConfig, BackboneConfig, TrainingConfig
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.models import training
from fundusflow.models.backbones import build_network
from fundusflow.models.devices import open_compute
from fundusflow.models.store import save_weights
from fundusflow.models.trainer import TrainingInputs, create_trainer

# Without stochastic depth the loops compute the same updates, so their losses can be compared.
BACKBONES = {
    "ConvNeXt-T": BackboneConfig(model="convnext_tiny", size=224, drop_path=0),
    "Swin-T": BackboneConfig(model="swin_tiny_patch4_window7_224", size=256, drop_path=0),
}
CONFIG = TrainingConfig(
    batch_size=32, learning_rate=1e-4, weight_decay=1e-5, schedule="constant", keep_epoch="last"
)
IMAGE_SIDE, CLASS_COUNT, PAPER_EPOCHS = 768, 5, 100
GRID_IMAGE_COUNT = 9_600_000  # 2 backbones × 4 tasks × 3 phases × 3 seeds
LOSS_TOLERANCE = 0.15


@dataclass(frozen=True)
class Workload:
    directory: Path
    image_count: int
    epochs: int
    backbone: BackboneConfig
    device: str

    @property
    def checkpoint_path(self) -> Path:
        """Random weights, which are the same for every loop."""
        return self.directory / f"{self.backbone.model}.safetensors"


def write_images(directory: Path, count: int) -> None:
    """Write noisy discs whose tint is their class, which even random frozen stages preserve."""
    rng = np.random.default_rng(0)
    tints = rng.uniform(0.3, 1, (CLASS_COUNT, 3))
    disc = cv2.circle(
        np.zeros((IMAGE_SIDE, IMAGE_SIDE)),
        (IMAGE_SIDE // 2, IMAGE_SIDE // 2),
        IMAGE_SIDE // 2,
        1,
        -1,
    )
    for index in range(count):
        texture = cv2.resize(rng.uniform(60, 220, (96, 96)), (IMAGE_SIDE, IMAGE_SIDE)) * disc
        tint = tints[index % CLASS_COUNT] + rng.normal(0, 0.08, 3)
        pixels = (texture[..., None] * tint).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / f"{index}.jpg"), pixels)


class ImageFileDataset(torch.utils.data.Dataset):
    def __init__(self, workload: Workload, mean: list[float], std: list[float]) -> None:
        self.workload = workload
        steps = [transforms.Resize(workload.backbone.size), transforms.ToTensor()]
        self.preprocess = transforms.Compose([*steps, transforms.Normalize(mean, std)])

    def __len__(self) -> int:
        return self.workload.image_count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.workload.directory / f"{index}.jpg").convert("RGB")
        return self.preprocess(image), index % CLASS_COUNT


def run_baseline_loop(workload: Workload, is_tuned: bool) -> tuple[list[float], list[float]]:
    """Train with plain PyTorch, and return each epoch's loss and end time.

    `is_tuned` adds mixed precision, channels-last, fused AdamW, compilation and loader workers.
    """
    is_cuda = workload.device == "cuda"
    torch.backends.cudnn.benchmark = is_tuned
    torch.manual_seed(0)
    network = build_network(workload.backbone, CLASS_COUNT, workload.checkpoint_path).train()
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model = network.model.to(workload.device, memory_format=memory_format)
    optimiser = torch.optim.AdamW(
        network.trainable_layers.parameters(),
        CONFIG.learning_rate,
        weight_decay=CONFIG.weight_decay,
        fused=is_tuned or None,
    )
    worker_count = len(os.sched_getaffinity(0)) - 1
    options = {"num_workers": worker_count, "persistent_workers": True, "pin_memory": is_cuda}
    options |= {"multiprocessing_context": "fork"}
    order: list[int] = []
    loader = torch.utils.data.DataLoader(
        ImageFileDataset(workload, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        CONFIG.batch_size,
        sampler=order,
        **(options if is_tuned and worker_count else {}),
    )
    forward = torch.compile(model) if is_tuned else model
    dtype = open_compute(workload.device, "mixed").dtype if is_tuned else torch.float32
    is_mixed = dtype != torch.float32
    scaler = torch.amp.GradScaler(workload.device, enabled=dtype == torch.float16)
    losses, end_times = [], []
    for epoch in range(workload.epochs):
        torch.manual_seed(epoch)  # the order of our own loop
        order[:] = torch.randperm(workload.image_count).tolist()
        loss_sum = torch.zeros((), device=workload.device)
        for pixels, labels in loader:
            pixels = pixels.to(workload.device, non_blocking=True, memory_format=memory_format)
            with torch.autocast(workload.device, dtype if is_mixed else None, is_mixed):
                loss = functional.cross_entropy(
                    forward(pixels), labels.to(workload.device, non_blocking=True)
                )
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            loss_sum += loss.detach() * len(labels)
        losses.append(loss_sum.item() / workload.image_count)
        end_times.append(time.perf_counter())
    return losses, end_times


def run_fundusflow_loop(workload: Workload, cache: Path) -> tuple[list[float], list[float]]:
    """Do all that a training job does, with its checkpoints and the saved weights."""
    corners = [(0, 0), (IMAGE_SIDE - 1, 0), (IMAGE_SIDE - 1, IMAGE_SIDE - 1), (0, IMAGE_SIDE - 1)]
    names = [f"{index}.jpg" for index in range(workload.image_count)]
    geometry = RetinaGeometry(IMAGE_SIDE, IMAGE_SIDE, corners, []).to_json()
    table = pd.DataFrame({"image": names, "image_id": names, "field": geometry, "excluded": ""})
    assignments = table.assign(split="train", truth=np.arange(workload.image_count) % CLASS_COUNT)
    config = CONFIG.replace(epochs=PAPER_EPOCHS if workload.device == "cuda" else workload.epochs)
    class_names = list(map(str, range(CLASS_COUNT)))
    inputs = TrainingInputs(
        arm=ArmConfig(backbone=workload.backbone, training=config),
        label=Label(classes=class_names, codes=class_names),
        seed=0,
        assignments=assignments,
        images=ImageSet(table, workload.directory, cache, len(os.sched_getaffinity(0))),
        checkpoint_path=workload.checkpoint_path,
        device=workload.device,
    )
    end_times, train_epoch = [], training._train_epoch

    def time_epoch(*arguments: object) -> float:
        loss = train_epoch(*arguments)
        end_times.append(time.perf_counter())
        return loss

    with mock.patch.object(training, "_train_epoch", time_epoch):
        history = create_trainer(inputs).train_model(assignments, "Benchmark").history
    return [record["train_loss"] for record in history], end_times


def measure_loop(loop: str, workload: Workload) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = temporary_directory
        torch.zeros(1, device=workload.device)
        start_time = time.perf_counter()
        losses, end_times = (
            run_fundusflow_loop(workload, Path(temporary_directory))
            if loop == "ours"
            else run_baseline_loop(workload, loop == "tuned")
        )
        elapsed_seconds = time.perf_counter() - start_time
    epoch_seconds = float(np.diff(end_times).min())
    return {
        "timed_s": elapsed_seconds,
        "images_per_s": workload.image_count / epoch_seconds,
        "100_epochs_s": elapsed_seconds + (PAPER_EPOCHS - len(end_times)) * epoch_seconds,
        "first_loss": losses[0],
        "last_loss": losses[workload.epochs - 1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--loops", nargs="+", default=["plain", "tuned", "ours"])
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--quick", action="store_true", help="small inputs, to try the script")
    options = parser.parse_args()
    # On a GPU, about the training set of one model in the paper's grid.
    image_count, epochs = (1344, 3) if options.device == "cuda" else (64, 3)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory), image_count)
        for name in options.backbones:
            backbone = BACKBONES[name].replace(size=64) if options.quick else BACKBONES[name]
            workload = Workload(Path(directory), image_count, epochs, backbone, options.device)
            torch.manual_seed(0)
            save_weights(build_network(backbone, 1000), workload.checkpoint_path)
            for loop in options.loops:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result = process.submit(measure_loop, loop, workload).result()
                rows.append({"backbone": name, "loop": loop, **result})
                print(rows[-1], flush=True)
    print_report(pd.DataFrame(rows), image_count)


def print_report(table: pd.DataFrame, image_count: int) -> None:
    fundusflow_rows = table[table["loop"] == "ours"].set_index("backbone")
    table["ours_is_faster_by"] = table["100_epochs_s"] / table["backbone"].map(
        fundusflow_rows["100_epochs_s"]
    )
    print(table.round(2).to_string(index=False))
    training_count = GRID_IMAGE_COUNT / (image_count * PAPER_EPOCHS)
    minutes = training_count * fundusflow_rows["100_epochs_s"].mean() / 60
    print(f"The paper's largest grid, extrapolated: {minutes:,.0f} minutes.")
    loss_ranges = table.groupby("backbone")["last_loss"].agg(np.ptp)
    if (loss_ranges > LOSS_TOLERANCE).any() or (
        table["last_loss"] > 0.8 * table["first_loss"]
    ).any():
        sys.exit("The loops' losses do not match.")
    print(f"All loops learned, and their last losses are within {loss_ranges.max():.3f}.")


if __name__ == "__main__":
    main()
