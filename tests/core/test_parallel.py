import signal
import subprocess
import sys

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from fundusflow.core.parallel import map_blas_threads

PARENT_SCRIPT = """
import os, time
from fundusflow.core.parallel import set_parent_death_signal
if not os.fork():
    set_parent_death_signal()
    print(flush=True)
time.sleep(60)
"""


def get_blas_thread_counts(_=None):
    np.ones((2, 2)) @ np.ones(2)
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_limit_applies_to_workers_and_is_restored():
    with threadpool_limits(2):
        original_counts = get_blas_thread_counts()
        assert map_blas_threads(get_blas_thread_counts, range(4), 2) == [{1}] * 4
        assert get_blas_thread_counts() == original_counts


def test_child_process_exits_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=30)  # the pipe closes once both have exited
