"""The step launcher, and the state that killed or failed jobs leave."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from fundusflow.core.files import PACKAGE_DIRECTORY
from fundusflow.runtime.session import clear_stale_state, pop_job_problems

STEPS = """
from fundusflow.core.errors import UserError

def write_gradient(job):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.Conv2d(16, 16, 3)
    layer(torch.randn(16, 16, 40, 40)).square().sum().backward()
    job.output["result"].write_bytes(layer.weight.grad.numpy().tobytes())

def raise_user_error(job):
    with job.output["result"].open("a") as file:
        file.write("called ")
    raise UserError("The column is missing.")
"""
LOCK_HOLDER = """
import sys, pathlib
from fundusflow.runtime.session import clear_stale_state
clear_stale_state(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""
CPU_IDS = sorted(os.sched_getaffinity(0))


@pytest.fixture
def launch_step(tmp_path):
    """A function that launches one of STEPS in `tmp_path`, and returns its exit status."""
    package_directory = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "fundusflow")
    (package_directory / "sample_steps.py").write_text(STEPS)

    def run_launcher(name, fixed_threads=1, cpu_ids=CPU_IDS, attempt=1):
        call = {"function": f"fundusflow.sample_steps:{name}", "fixed_threads": fixed_threads}
        call |= {"settings": {}, "synthetic": True, "input": {}, "inputs": {}, "wildcards": {}}
        call |= {"cache": "cache", "output": {"result": "result"}}
        (tmp_path / "call.json").write_text(json.dumps(call))
        command = ["taskset", "--cpu-list", ",".join(map(str, cpu_ids)), sys.executable, "-I"]
        command += [package_directory / "runtime/launch.py", "call.json", str(len(cpu_ids))]
        return subprocess.run([*command, "log", str(attempt)], cwd=tmp_path).returncode

    return run_launcher


def test_fixed_threads_give_identical_gradient_on_any_core_count(launch_step, tmp_path):
    def compute_gradient(fixed_threads, cpu_ids):
        assert launch_step("write_gradient", fixed_threads, cpu_ids) == 0
        return (tmp_path / "result").read_bytes()

    single_core_gradient = compute_gradient(3, CPU_IDS[:1])
    assert single_core_gradient == compute_gradient(3, CPU_IDS)
    assert single_core_gradient != compute_gradient(None, CPU_IDS[:1])


def test_retry_after_user_error_exits_without_calling_step(launch_step, tmp_path):
    assert [launch_step("raise_user_error", attempt=attempt) for attempt in (1, 2)] == [2, 2]
    assert (tmp_path / "result").read_text().split() == ["called"]
    assert "The column is missing." in (tmp_path / "log").read_text()
    launch_step("raise_user_error", attempt=1)  # a new run, even one with --no-hooks
    assert (tmp_path / "result").read_text().split() == ["called"] * 2
    assert pop_job_problems(tmp_path) == ["The column is missing."]
    assert pop_job_problems(tmp_path) == []


def test_lock_is_cleared_only_after_its_process_exits(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER, tmp_path]
    state_paths = [tmp_path / "locks/0.output.lock", tmp_path / "fundusflow-calls/0.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for path in state_paths:
            path.parent.mkdir()
            path.touch()
        subprocess.run(command, input=b"", check=True, capture_output=True)
        assert all(path.exists() for path in state_paths)
        process.kill()
    clear_stale_state(tmp_path)
    assert not any(path.exists() for path in state_paths)
