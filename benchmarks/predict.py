"""`fundusflow predict` on 1 and 1,000 images, beside a plain script with the same network.

    FUNDUSFLOW_TEST_DATA=DATA scripts/with-env --dev python benchmarks/predict.py MODEL [--whole]

DATA/deepdrid supplies the photographs. Both are timed from the start of their process. The plain
script resizes whole frames: it finds no retina, removes no text and checks nothing. It is timed
on 1 and 192 images, and extrapolated to 1,000 unless `--whole` is given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASELINE_SCRIPT = """
import json, sys, timm, torch
from pathlib import Path
from PIL import Image
from torchvision import transforms
model, image_directory = map(Path, sys.argv[1:])
metadata = json.loads((model / "model.json").read_text())
backbone = metadata["backbone"]
network = timm.create_model(
    backbone["model"], num_classes=len(metadata["classes"]),
    checkpoint_path=model / "model.safetensors", global_pool=backbone.get("pooling"),
).eval()
preprocess = transforms.Compose([
    transforms.Resize((backbone["size"],) * 2), transforms.ToTensor(),
    transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
])
paths = sorted(image_directory.iterdir())
flip_axes = [[], [2], [3], [2, 3]] if metadata["mirror_views"] else [[]]
with torch.no_grad():
    for start in range(0, len(paths), 32):
        images = [Image.open(path).convert("RGB") for path in paths[start:start + 32]]
        batch = torch.stack([preprocess(image) for image in images])
        sum(network(batch.flip(axes)) for axes in flip_axes).softmax(dim=1)
"""


def time_command(*command: object) -> float:
    """Run `command`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start_time


def link_images(photographs: list[Path], directory: Path) -> Path:
    directory.mkdir()
    for path in photographs:
        (directory / path.name).symlink_to(path.resolve())
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    photographs = sorted(Path(os.environ["FUNDUSFLOW_TEST_DATA"], "deepdrid").rglob("*.jpg"))
    print(json.loads((options.model / "model.json").read_text())["backbone"])
    sample_size = 1000 if options.whole else 192
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {
            count: link_images(photographs[:count], Path(temporary_directory, str(count)))
            for count in {1, sample_size, 1000}
        }
        output_path = Path(temporary_directory, "grades.csv")
        command = ["fundusflow", "predict", options.model, "--output", output_path]
        time_command(*command, directories[1])  # the first call may build the environments
        durations = {count: time_command(*command, directories[count]) for count in (1, 1000)}
        single_seconds, sample_seconds = (
            time_command(sys.executable, "-c", BASELINE_SCRIPT, options.model, directories[count])
            for count in (1, sample_size)
        )
    seconds_per_image = (sample_seconds - single_seconds) / (sample_size - 1)
    for count, duration in durations.items():
        baseline = single_seconds + seconds_per_image * (count - 1)
        speedup = baseline / duration
        print(f"{count:,} images: {duration:.1f} s; plain, {baseline:.1f} s ({speedup:.2f}×)")


if __name__ == "__main__":
    main()
