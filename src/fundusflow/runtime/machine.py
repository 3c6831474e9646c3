"""The cores, memory and GPUs of this machine, and the choice of a run's device.

The workflow profile imports this module before Snakemake starts, so it loads no config class.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fundusflow.core.files import write_atomically

if TYPE_CHECKING:
    from fundusflow.config.project import ProjectConfig
    from fundusflow.config.training import Device

USABLE_MEMORY_FRACTION = 0.9


def count_cpus() -> int:
    """Return the number of cores that this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def count_gpus() -> int:
    """Return the number of NVIDIA GPUs that jobs on this machine can use."""
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    gpu_count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpu_count
    return min(
        gpu_count, sum(name.strip() not in ("", "-1") for name in visible_devices.split(","))
    )


def has_bfloat16_instructions() -> bool:
    """Return whether the CPU multiplies bfloat16 matrices in hardware."""
    cpu_info_path = Path("/proc/cpuinfo")
    return cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()


def get_machine_limits() -> dict[str, int]:
    """Return the resources that local jobs share. A job that requests more runs alone."""
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = {"mem_mb": int(USABLE_MEMORY_FRACTION * memory_bytes / 1e6)}
    return limits | ({"gpu": count_gpus()} if count_gpus() else {})


def resolve_device(device: Literal["auto"] | Device) -> Device:
    """Return `device`, where `auto` is CUDA on a machine with a working NVIDIA driver."""
    if device != "auto":
        return device
    return "cuda" if count_gpus() else "cpu"


def choose_device(
    config: ProjectConfig, gpu_limit: int | None = None, *, is_cluster: bool = False
) -> Device:
    """Return the run's device, from the config, `gpu_limit`, the last run or else this machine."""
    if config.device != "auto":
        return config.device
    if gpu_limit is not None or is_cluster:
        return "cuda" if gpu_limit else "cpu"
    # Otherwise rendering a cluster's figures on its login node would retrain every network there.
    with suppress(OSError):
        if _get_device_file(config).read_bytes() == b"cuda":
            return "cuda"
    return resolve_device("auto")


def record_device(config: ProjectConfig) -> None:
    """Store the resolved `config.device` as that of the last finished run."""
    with write_atomically(_get_device_file(config)) as temporary_path:
        temporary_path.write_text(config.device)


def _get_device_file(config: ProjectConfig) -> Path:
    return config.output / "work" / "device.txt"
