"""Choosing a GPU, and the errors of a device."""

import os
import re
import uuid
from types import SimpleNamespace

import pytest
import torch

from fundusflow.core.errors import UserError
from fundusflow.models import devices
from fundusflow.models.devices import open_compute, translate_memory_errors
from projects import run_fundusflow

CONFIG = """
cohorts: {phantom: {phantom: {patients: 1, frames: 1}}}
studies: {s: {kind: staging, cohort: phantom, label: grade}}
"""


def test_concurrent_jobs_lock_different_gpus(monkeypatch):
    gpus = [SimpleNamespace(uuid=uuid.uuid4()) for _ in range(2)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)

    def start_job():
        devices._get_lock_socket.cache_clear()
        return devices._lock_gpu.__wrapped__(), devices._get_lock_socket()

    (first_index, first_lock), (second_index, second_lock) = start_job(), start_job()
    assert (first_index, second_index) == (0, 1)
    second_lock.close()
    third_index, third_lock = start_job()
    assert third_index == 1
    for lock in (first_lock, third_lock):
        lock.close()
    devices._get_lock_socket.cache_clear()


def test_gpu_count_limits_concurrent_jobs(tmp_path, monkeypatch):
    executable = tmp_path / "nvidia-smi"
    executable.write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'\n")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "config.yaml").write_text(CONFIG)
    plan = run_fundusflow(tmp_path, "run", "--dry-run")
    assert re.search(r"rule train_network:.*?resources: [^\n]*gpu=1", plan, re.DOTALL)
    output = run_fundusflow(tmp_path, "run", "results/cohorts/phantom/phantom/sheet.csv")
    assert re.search(r"Provided resources: .*gpu=\D*2\b", output)


def test_unavailable_gpu_raises_instead_of_falling_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no usable GPU"):
        open_compute("cuda")


def test_gpu_failure_in_use_raises_user_error(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    with pytest.raises(UserError, match=r"cannot use the GPU \(CUDA error: no kernel image"):
        open_compute("cuda")


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_cuda_memory_error_names_batch_size(message):
    with pytest.raises(UserError, match="batch_size"), translate_memory_errors("", 16):
        raise RuntimeError(message)


def test_failed_allocation_names_batch_size(device_context):
    with pytest.raises(UserError, match="batch_size"), translate_memory_errors("", 16):
        torch.empty(2**58, dtype=torch.uint8, device=device_context.device)
