"""One parse of the Snakefile: the validated config, the device, and a run's start and end.

This is the only module that reads Snakemake's `workflow` object or its state directory.
"""

import atexit
import fcntl
import logging
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from fundusflow.cohort.listing import get_file_stamp
from fundusflow.core.errors import DISK_FULL_MESSAGE, UserError, format_user_error
from fundusflow.core.files import check_disk_space, remove_abandoned_files
from fundusflow.core.records import JsonObject
from fundusflow.project.inputs import check_inputs
from fundusflow.project.loading import read_yaml, resolve_config
from fundusflow.runtime.launch import PROBLEM_SUFFIX, RUNNING_SUFFIX, USER_ERROR_STATUS
from fundusflow.runtime.machine import choose_device, record_device
from fundusflow.runtime.profiles import read_run_options
from fundusflow.runtime.resources import bind_resources
from fundusflow.runtime.targets import Targets
from fundusflow.runtime.wiring import CALL_DIRECTORY, RuleContext

STATE_DIRECTORY = Path(".snakemake")
# A cluster's job parses the Snakefile again, with neither the profile nor the same hardware.
DEVICE_VARIABLE = "FUNDUSFLOW_JOB_DEVICE"
CLUSTER_SHARD_THREADS, MAX_SHARD_THREADS, GPU_JOB_THREADS = 4, 8, 4
KILLED_JOB_MESSAGE = (
    "A job was killed, most often for lack of memory or at a cluster's time limit. Its log is {}. "
    "Run the same command again to resume."
)


class ResourceSettings(Protocol):
    """What a session reads of `snakemake.settings.types.ResourceSettings`."""

    cores: int | None


class Workflow(Protocol):
    """What a session reads of the Snakefile's `workflow` object."""

    configfiles: Sequence[str | Path]
    overwrite_configfiles: Sequence[str | Path]
    is_main_process: bool
    resource_settings: ResourceSettings


class Session:
    """The settings and the event handlers of the Snakemake process that parses the Snakefile."""

    def __init__(self, workflow: Workflow, raw_config: JsonObject) -> None:
        """Validate `raw_config`, or print its problems and exit without a traceback."""
        config_path = Path([*workflow.configfiles, *workflow.overwrite_configfiles][-1])
        try:
            read_yaml(config_path)  # Snakemake accepts a repeated key
            config = resolve_config(raw_config, config_path)
            if workflow.is_main_process:
                check_inputs(config, config_path)
        except UserError as error:
            print(f"fundusflow: {error}", file=sys.stderr)
            sys.exit(USER_ERROR_STATUS)

        is_cluster, gpu_partition = True, None
        if workflow.is_main_process:
            options = read_run_options(sys.argv[1:])
            is_cluster, gpu_partition = options.is_cluster, options.gpu_partition
            if is_cluster and config.device == "auto" and options.gpu_limit is None:
                message = "fundusflow: networks will run on CPUs. For GPUs, add --resources gpu=N."
                print(message, file=sys.stderr)
            device = choose_device(config, options.gpu_limit, is_cluster=is_cluster)
            os.environ[DEVICE_VARIABLE] = device
            _prepare_main_process()
        self.config = config.replace(device=os.environ[DEVICE_VARIABLE])
        self.targets = Targets(self.config)
        self.context = RuleContext(self.config)
        atexit.register(self.context.step_hashes.save_hashes)
        self.log_directory = config.cache / "logs"

        uses_gpu = self.config.device == "cuda"
        core_count = workflow.resource_settings.cores or MAX_SHARD_THREADS
        local_threads = max(1, min(MAX_SHARD_THREADS, core_count // config.shards))
        self.shard_threads = CLUSTER_SHARD_THREADS if is_cluster else local_threads
        self.network_threads = GPU_JOB_THREADS if uses_gpu else config.cpu_threads
        self.resources = bind_resources(self.config)
        self.network_resources: dict[str, object] = dict(self.resources)
        if uses_gpu:
            self.network_resources["gpu"] = 1
            self.network_resources |= {"slurm_partition": gpu_partition} if gpu_partition else {}
        self._initial_manifest_stamp = get_file_stamp(self.targets.manifest_file)

    def handle_start(self) -> None:
        """Delete what failed or killed jobs left behind, and store the plan's code hashes."""
        pop_job_problems(self.log_directory)
        remove_abandoned_files(self.config.output, self.config.cache)
        self.context.step_hashes.save_hashes()  # for a cluster's jobs

    def handle_success(self) -> None:
        """Record the device, if the run went as far as the manifest."""
        if get_file_stamp(self.targets.manifest_file) != self._initial_manifest_stamp:
            record_device(self.config)

    def handle_error(self) -> None:
        """Print the message of each job that failed with a user error or was killed."""
        for problem in pop_job_problems(self.log_directory):
            print(f"\nfundusflow: {problem}", file=sys.stderr)


def pop_job_problems(log_directory: Path) -> list[str]:
    """Return the distinct messages of failed and killed jobs, and delete their marker files."""
    problem_paths = sorted(log_directory.rglob(f"*{PROBLEM_SUFFIX}"))
    running_paths = sorted(log_directory.rglob(f"*{RUNNING_SUFFIX}"))
    # A message is empty if the disk was too full to write it.
    messages = [path.read_text("utf-8") or DISK_FULL_MESSAGE for path in problem_paths]
    messages += [KILLED_JOB_MESSAGE.format(path.with_suffix("")) for path in running_paths]
    for path in problem_paths + running_paths:
        path.unlink(missing_ok=True)
    return list(dict.fromkeys(messages))


def clear_stale_state(state_directory: Path) -> None:
    """Delete Snakemake's locks and our call files, unless another run is alive.

    Every run holds a shared kernel lock in `state_directory` until it exits or is killed, so the
    same command resumes after a kill, without `--unlock`.
    """
    with suppress(OSError):  # on a file system without locks, Snakemake's own behaviour holds
        state_directory.mkdir(exist_ok=True)
        descriptor = os.open(state_directory / "alive", os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for lock_path in state_directory.glob("locks/*"):
                lock_path.unlink()
            shutil.rmtree(state_directory / CALL_DIRECTORY.name, ignore_errors=True)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _prepare_main_process() -> None:
    clear_stale_state(STATE_DIRECTORY)
    atexit.register(_report_full_disk, STATE_DIRECTORY.absolute())
    logging.raiseExceptions = False  # or a full disk adds a traceback to each of Snakemake's lines
    # Offline, conda would pause between each of its many attempts.
    os.environ.setdefault("CONDA_REMOTE_BACKOFF_FACTOR", "0")
    threading.Thread(target=_cancel_timers_at_exit, daemon=True).start()


def _cancel_timers_at_exit() -> None:
    """Cancel pending timers when the main thread ends, since the interpreter waits for them.

    `atexit` handlers run only after that wait, which would last the timespan of LOCAL_JOB_RATE.
    """
    threading.main_thread().join()
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()


def _report_full_disk(directory: Path) -> None:
    """Name a full disk: if Snakemake cannot write its metadata, it exits and calls no handler."""
    try:
        check_disk_space(directory)
    except OSError as error:
        if message := format_user_error(error):
            print(f"\nfundusflow: {message}", file=sys.stderr)
