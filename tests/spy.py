"""Runs inside each job of a test's checkout, to record file operations and inject faults.

The `spy` directory is beside the project. A file there named `<step>.<action>` is a fault, and
holds the pattern of the operation that triggers it. The first job to trigger a fault deletes its
file. This also runs under Python 3.9.
"""

import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

PROJECT = os.getcwd()
SPY_DIRECTORY = Path(PROJECT).with_name("spy")
CALL = json.loads(Path(sys.argv[1]).read_bytes())
STEP = CALL["function"].partition(":")[2]
# One step trains the models of images and of exams, which tests tell apart.
if (CALL["settings"].get("arm") or {}).get("sequence"):
    STEP += "_on_exams"
FAULTS = {path: json.loads(path.read_text()) for path in SPY_DIRECTORY.glob(f"{STEP}.*")}


def kill_job():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_run():
    """Kill the whole run in the worst state: every output exists, and each file is truncated."""
    for output in map(Path, CALL["output"].values()):
        for file in filter(Path.is_file, [output, *output.rglob("*")]):
            os.truncate(file, file.stat().st_size // 2)
    os.killpg(0, signal.SIGKILL)


def fill_disk(free_block_count=0):
    disk = os.statvfs(PROJECT)
    filler_path = SPY_DIRECTORY.with_name(f"filler{os.getpid()}")
    with filler_path.open("wb") as file, suppress(OSError):  # another job may have filled it
        os.posix_fallocate(file.fileno(), 0, (disk.f_bavail - free_block_count) * disk.f_frsize)


def fill_disk_except_one_block():
    fill_disk(free_block_count=1)


def handle_audit_event(event, arguments):
    if event not in ("open", "os.mkdir", "os.rename", "os.remove"):
        return
    operation = f"{event} {arguments[1] if event == 'os.rename' else arguments[0]}"
    if TRACE_DESCRIPTOR is not None:
        os.write(TRACE_DESCRIPTOR, f"{STEP} {operation}\n".encode())
    for path, pattern in list(FAULTS.items()):
        if re.fullmatch(pattern, operation) and FAULTS.pop(path, None):
            with suppress(FileNotFoundError):  # another job of this step triggered it
                path.unlink()
                globals()[path.suffix[1:]]()


TRACE_PATH = SPY_DIRECTORY / "trace"
TRACE_DESCRIPTOR = os.open(TRACE_PATH, os.O_WRONLY | os.O_APPEND) if TRACE_PATH.exists() else None
sys.addaudithook(handle_audit_event)
