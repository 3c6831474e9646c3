"""The device that a network runs on, its precision, and its memory."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import torch

from fundusflow.config.training import Precision
from fundusflow.core.errors import UserError
from fundusflow.core.parallel import retain_freed_memory

MAX_DATASET_FRACTION = 0.5  # of a GPU's free memory
MAX_ACTIVATION_FRACTION = 0.6  # of a GPU's total memory
MAX_CPU_ACTIVATION_BYTES = 4 * 2**30
# As worded by PyTorch's allocators, the CUDA driver, and cuBLAS or cuDNN.
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|allocate memory|ALLOC(ATION)?_FAILED")


@dataclass(frozen=True)
class DeviceContext:
    """A device, and the data type of its mixed-precision arithmetic."""

    device: torch.device
    dtype: torch.dtype
    thread_count: int = 0  # on a CPU it decides the order of sums, so cache keys include it

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a GPU."""
        return self.device.type == "cuda"

    def move_module[Module: torch.nn.Module](self, module: Module) -> Module:
        """Move `module` to the device in place, in channels-last layout, and return it."""
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return module

    def autocast(self) -> torch.autocast:
        """Return a context in which operations run in `dtype`."""
        is_mixed = self.dtype != torch.float32
        # A captured CUDA graph must not cache casts of weights that have since been updated.
        return torch.autocast(
            self.device.type, self.dtype if is_mixed else None, is_mixed, cache_enabled=False
        )

    def fits_on_gpu(self, byte_count: int) -> bool:
        """Return whether this is a GPU with the memory for a dataset of `byte_count` bytes."""
        return self.is_cuda and byte_count < MAX_DATASET_FRACTION * torch.cuda.mem_get_info()[0]

    def get_activation_budget(self) -> float:
        """Return the bytes that a training step may save for its backward pass."""
        if not self.is_cuda:
            return MAX_CPU_ACTIVATION_BYTES
        return MAX_ACTIVATION_FRACTION * torch.cuda.mem_get_info()[1]


def open_compute(device: str, precision: Precision = "full") -> DeviceContext:
    """Initialise `device`, which is "cpu" or "cuda", and return its context.

    `mixed` precision is bfloat16 where the hardware has it. Otherwise it is float16 on a GPU, and
    float32 on a CPU. Raises UserError if "cuda" is unusable: the CPU is never a fallback.
    """
    if device == "cpu":
        retain_freed_memory()
        is_mixed = precision == "mixed" and torch.cpu._is_avx512_bf16_supported()
        dtype = torch.bfloat16 if is_mixed else torch.float32
        return DeviceContext(torch.device("cpu"), dtype, torch.get_num_threads())
    if not torch.cuda.is_available():
        raise UserError(
            "`device` is cuda, but PyTorch finds no usable GPU. Check the driver with nvidia-smi, "
            "or set `device: cpu`."
        )
    try:
        torch.cuda.set_device(_lock_gpu())
        torch.ones((), device="cuda").item()  # a GPU that is too old or full fails only in use
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"PyTorch {torch.__version__} cannot use the GPU ({cause}). Check with nvidia-smi "
            "that it is free, choose another with CUDA_VISIBLE_DEVICES, or set `device: cpu`."
        ) from error
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # it would make float32 differ from a CPU's
    if precision != "mixed":
        return DeviceContext(torch.device("cuda"), torch.float32)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return DeviceContext(torch.device("cuda"), torch.bfloat16 if has_bfloat16 else torch.float16)


@contextmanager
def translate_memory_errors(title: str, batch_size: int) -> Iterator[None]:
    """Turn a failed allocation into a UserError that names the settings to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise UserError(
            f"{title}: out of memory. Lower `training.batch_size` (now {batch_size}) or the "
            "backbone's `size`."
        ) from None


@cache
def _get_lock_socket() -> socket.socket:
    """Return the socket that holds a GPU's lock until this process exits. It leaves no file."""
    return socket.socket(socket.AF_UNIX)


@cache
def _lock_gpu() -> int:
    """Lock a GPU that no other job has locked, and return its index, or else 0.

    Snakemake counts GPUs, but does not assign them.
    """
    for gpu_index in range(torch.cuda.device_count()):
        with suppress(OSError):
            uuid = torch.cuda.get_device_properties(gpu_index).uuid
            _get_lock_socket().bind(f"\0fundusflow-{uuid}")
            return gpu_index
    return 0
