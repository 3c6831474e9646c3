"""Install the product with pip, away from the checkout, and run it there."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from fundusflow.runtime.bootstrap import get_tool_home
from projects import CHECKOUT

# A network namespace of its own, in which not even the loopback device is up.
OFFLINE_PREFIX = ["unshare", "--net", *(["--map-current-user"] if os.geteuid() else [])]
EXCLUDED_VARIABLE_PREFIXES = (
    "PYTHONPATH",
    "SNAKEMAKE_",
    "CONDA_",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "FUNDUSFLOW_HOME",
)


@dataclass
class Installation:
    """A virtual environment and a home in `directory`, and no conda on the PATH."""

    directory: Path
    tool_home: Path | None = field(default_factory=get_tool_home)

    @property
    def bin_directory(self):
        return self.directory / "my venv 仮想" / "bin"

    @property
    def home(self):
        return self.directory / "Zoë Дом"

    def run_command(self, *command, cwd=None, offline=False, expect_success=True):
        variables = {
            name: v
            for name, v in os.environ.items()
            if not name.startswith(EXCLUDED_VARIABLE_PREFIXES)
        }
        variables |= {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        variables |= {"FUNDUSFLOW_HOME": str(self.tool_home)} if self.tool_home else {}
        assert not shutil.which("conda", path=variables["PATH"])
        self.home.mkdir(parents=True, exist_ok=True)
        process = subprocess.run(
            [*(OFFLINE_PREFIX if offline else []), *map(str, command)], cwd=cwd or self.directory,
            env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip
        assert (process.returncode == 0) == expect_success, process.stdout[-6000:]
        return process.stdout

    def install_package(self, requirement, interpreter=sys.executable):
        self.run_command(interpreter, "-m", "venv", self.bin_directory.parent)
        self.run_command(self.bin_directory / "python", "-m", "pip", "install", requirement)
        return self

    def run_fundusflow(self, *arguments, **options):
        return self.run_command(self.bin_directory / "fundusflow", *arguments, **options)


def create_git_snapshot(directory):
    """Commit the checkout's current files, including uncommitted ones, to a new repository."""
    list_command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(list_command, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, directory / name)
    git_options = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*git_options, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    return directory


def build_wheel(repository, directory):
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-qq",
        "--no-deps",
        "-w",
        directory,
        repository,
    ]
    subprocess.run(command, check=True)
    (wheel,) = directory.glob("*.whl")
    return wheel
