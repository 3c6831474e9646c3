"""The README's and the tutorial's commands, as written there, on a tiny synthetic cohort."""

import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest

from fundusflow.cli.init import init_project
from fundusflow.config.cohort import PhantomConfig
from fundusflow.runtime.engine import build_workflow_command
from fundusflow.synthetic.photographs import simulate_photographs
from projects import CHECKOUT

# What the reader does in an editor: put a block's settings into config.yaml.
MERGE_CONFIG_SCRIPT = """
import sys, yaml
def merge_settings(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merge_settings(old.get(key), value) for key, value in new.items()}
config = merge_settings(yaml.safe_load(open("config.yaml")), yaml.safe_load(sys.argv[1]))
with open("config.yaml", "w") as file:
    yaml.safe_dump(config, file, sort_keys=False)
"""


def read_code_blocks(page):
    """Return the language and text of each shell or YAML block of a Markdown page."""
    return re.findall(r"^```(sh|yaml)\n(.*?)^```", (CHECKOUT / page).read_text(), re.M | re.S)


def run_code_blocks(blocks, home):
    """Run the blocks in one shell, with `home` for `~` and for the directory that holds `/data`."""
    script = [
        re.sub(r" ~/| /(?=data/)", f" {shlex.quote(str(home))}/", text)
        if language == "sh"
        else shlex.join([sys.executable, "-c", MERGE_CONFIG_SCRIPT, text])
        for language, text in blocks
    ]
    command = ["bash", "-ec", "\n".join(script)]
    process = subprocess.run(
        command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert process.returncode == 0, process.stdout[-6000:]
    return process.stdout


@pytest.fixture
def home(tmp_path):
    data_directory = tmp_path / "data"
    config = PhantomConfig(follow_up=0, progression=0).replace(size=192)
    rows = [
        row
        for index in range(20)
        for row in simulate_photographs(
            index, config, 0, data_directory / "photographs", tmp_path / "lesions"
        )
    ]
    sheet = pd.DataFrame(rows)[["File", "Patient", "Eye", "Sex", "DR grade"]]
    sheet.to_excel(data_directory / "grades.xlsx", index=False)
    simulate_photographs(20, config, 0, data_directory / "new", tmp_path / "lesions")
    return tmp_path


def test_readme_demo_command_matches_tested_command(tmp_path):
    """The demo's tests call `init --example demo` and `run`."""
    lines = "".join(text for _, text in read_code_blocks("README.md")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    [(launcher, _, *options)] = [tokens for tokens in commands if tokens[1:2] == ["snakemake"]]
    assert launcher == "scripts/with-env"
    tested_command = build_workflow_command(tmp_path / "config.yaml")
    assert str(CHECKOUT / "Snakefile") in tested_command
    assert options == ["--cores", "all", "--use-conda"]
    assert set(options) <= set(tested_command)
    init_project(tmp_path, example="demo")
    assert (tmp_path / "config.yaml").read_text() == (CHECKOUT / "config.yaml").read_text()


@pytest.mark.slow
def test_readme_commands_run_on_user_data(home):
    [block] = [block for block in read_code_blocks("README.md") if "--images" in block[1]]
    assert "Usable: 20 patients, 40 eyes" in run_code_blocks([block], home)
    assert "Retina masks" in (home / "study/results/report.html").read_text()


@pytest.mark.slow
def test_tutorial_commands_produce_documented_files(home):
    output, study = run_code_blocks(read_code_blocks("docs/tutorial.md"), home), home / "study"
    documented_paths = re.findall(
        r"`((?:results|releases)/.*?)`", (CHECKOUT / "docs/tutorial.md").read_text()
    )
    assert documented_paths
    assert [path for path in documented_paths if not (study / path).exists()] == []
    assert len(re.findall(r"^(?:local)?rule train_network:", output, re.M)) == 1
    assert "No retinopathy" in (study / "releases/submission/report.html").read_text()
    assert list(study.glob("results/studies/stage/figures/*.tiff"))
    assert "intact" in output
    assert re.search(r"studies\.stage\.subgroups.*Sex", output)
    grades = pd.read_csv(study / "grades.csv")
    assert len(grades) == 2
    assert grades["predicted"].notna().all()
