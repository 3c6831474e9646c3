"""Resource requests against measured peaks, and the choice of device and limits."""

import pytest

from fundusflow.core.files import write_json
from fundusflow.project.loading import resolve_config
from fundusflow.runtime import machine
from fundusflow.runtime.machine import choose_device, get_machine_limits, record_device
from fundusflow.runtime.profiles import (
    RENDERING_RULES,
    build_overrides,
    build_workflow_profile,
    read_run_options,
    resolve_profile_names,
)
from fundusflow.runtime.resources import bind_resources


@pytest.fixture
def config(tmp_path):
    cohort = {"images": ".", "labels": {"g": {"column": "g", "scale": "icdr"}}}
    studies = {
        "s": {"kind": "staging", "cohort": "c", "label": "g", "test_cohort": "other"},
        "texture": {"kind": "radiomics", "cohort": "c", "label": "g"},
    }
    raw_config = {"cohorts": {"c": cohort, "other": cohort}, "studies": studies}
    return resolve_config(raw_config, tmp_path / "config.yaml")


@pytest.fixture
def request_limits(config, tmp_path):
    """A function that returns a job's MB and minutes, after an audit of `image_count` images."""

    def get_limits(rule, image_count, attempt=1, device="cpu", cohort="c"):
        size = {"images": image_count, "exams": image_count, "megapixels": 0.5}
        write_json({"size": size}, tmp_path / f"results/cohorts/{cohort}/work/metadata.json")
        wildcards = {"study": "s"} | ({"arm": "ConvNeXt-T"} if rule == "train_network" else {})
        resources = bind_resources(config.replace(device=device))
        return [resources[name](wildcards, rule, 2, attempt) for name in ("mem_mb", "runtime")]

    return get_limits


@pytest.fixture
def isolated_profiles(tmp_path, monkeypatch):
    """A machine with two GPUs, and no profile besides the bundled ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SNAKEMAKE_PROFILE", raising=False)
    monkeypatch.setattr(machine, "count_gpus", lambda: 2)


@pytest.mark.parametrize("rule", ["analyse_study", "train_network"])
def test_limits_grow_with_cohort_size_and_double_on_retry(request_limits, rule):
    small_limits, large_limits = request_limits(rule, 100), request_limits(rule, 33_559)
    assert large_limits[0] > small_limits[0] + 1000
    assert large_limits[1] > 2 * small_limits[1]
    assert request_limits(rule, 100, attempt=3) == [4 * limit for limit in small_limits]


def test_external_scoring_scales_with_test_cohort(request_limits):
    request_limits("score_external", 100)
    minutes = [request_limits("score_external", n, cohort="other")[1] for n in (100, 10_000)]
    assert minutes[1] > 10 * minutes[0]


def test_cpu_training_memory_covers_activations(request_limits):
    # ConvNeXt-T peaked at 2,492 MB on 16 images of 224 px, and at 796 MB on one.
    required_mb = 796 + (2492 - 796) * (384 / 224) ** 2
    assert required_mb < request_limits("train_network", 100)[0] < 3 * required_mb


def test_memory_covers_each_worker_process(config):
    # SLURM counted 1,173 MB for the demo's LASSO on four processes.
    assert bind_resources(config)["mem_mb"]({"study": "texture"}, "fit_lasso", 4, 1) > 1173


def test_runtime_is_capped_at_two_days(request_limits):
    assert request_limits("train_network", 33_559, attempt=3)[1] == 48 * 60
    assert 60 < request_limits("train_network", 33_559, device="cuda")[1] < 24 * 60


def test_pre_audit_rule_counts_files_and_ignores_stale_metadata(request_limits, config, tmp_path):
    request_limits("analyse_study", 1)
    for index in range(4000):
        (tmp_path / f"{index}.jpg").touch()
    minutes = bind_resources(config)["runtime"]({"cohort": "c", "shard": "0"}, "scan_images", 1, 1)
    assert minutes > 10 + 2000 * 0.12 / 60  # half of the files, at 12 megapixels


@pytest.mark.parametrize(
    ("setting", "gpu_limit", "is_cluster", "gpu_count", "expected"),
    [
        ("auto", 8, True, 0, "cuda"),
        ("auto", 0, True, 1, "cpu"),
        ("auto", None, True, 1, "cpu"),
        ("auto", 0, False, 1, "cpu"),
        ("auto", None, False, 1, "cuda"),
        ("auto", None, False, 0, "cpu"),
        ("cpu", 8, True, 1, "cpu"),
    ],
)
def test_device_precedence(
    config, monkeypatch, setting, gpu_limit, is_cluster, gpu_count, expected
):
    monkeypatch.setattr(machine, "count_gpus", lambda: gpu_count)
    device = choose_device(config.replace(device=setting), gpu_limit, is_cluster=is_cluster)
    assert device == expected


def test_login_node_keeps_device_of_last_finished_run(config, monkeypatch):
    monkeypatch.setattr(machine, "count_gpus", lambda: 0)
    record_device(config.replace(device="cuda"))
    assert choose_device(config) == "cuda"
    assert choose_device(config, gpu_limit=0) == "cpu"


def test_truncated_state_files_do_not_stop_planning(request_limits, config, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "count_gpus", lambda: 0)
    request_limits("analyse_study", 1)
    record_device(config.replace(device="cuda"))
    for name in ("work/device.txt", "cohorts/c/work/metadata.json"):
        state_path = tmp_path / "results" / name
        state_path.write_text(state_path.read_text()[:3])
    assert choose_device(config) == "cpu"
    assert bind_resources(config)["mem_mb"]({"study": "s"}, "analyse_study", 1, 1) > 0


@pytest.mark.parametrize(
    ("arguments", "is_cluster", "gpu_limit"),
    [
        ("--jobs 4", False, None),
        ("--executor slurm --jobs 4", True, None),
        ("--profile slurm", True, 8),
        ("--profile slurm --resources mem_mb=1", True, None),
        ("--profile=slurm -e local --res gpu=0", False, 0),
        ("-np --profile laptop", False, 0),
    ],
)
def test_command_line_overrides_profile(isolated_profiles, arguments, is_cluster, gpu_limit):
    options = read_run_options(resolve_profile_names(arguments.split()))
    assert (options.is_cluster, options.gpu_limit) == (is_cluster, gpu_limit)


def test_workflow_profile_caps_local_resources_only(isolated_profiles):
    def build_profile(*arguments):
        return build_workflow_profile(resolve_profile_names(arguments))

    memory_limit = f"mem_mb={get_machine_limits()['mem_mb']}"
    for arguments in ([], ["--profile", "workstation"]):
        assert set(build_profile(*arguments)["resources"]) == {memory_limit, "gpu=2"}
    assert build_profile("--profile", "slurm") == {}
    assert build_profile("--profile", "slurm", "figures") == {"forcerun": list(RENDERING_RULES)}


@pytest.mark.parametrize(
    ("arguments", "gpu_limit"),
    [
        ("--resources mem_mb=99999999", 2),
        ("--resources gpu=4", 2),
        ("--resources=gpu=1", 1),
        ("--res gpu=0", 0),
        ("--workflow-profile none", 2),
    ],
)
def test_command_keeps_machine_limits_that_an_option_replaces(
    isolated_profiles, arguments, gpu_limit
):
    option, *limits = build_overrides(arguments.split())
    assert option == "--resources"
    assert set(limits) == {f"mem_mb={get_machine_limits()['mem_mb']}", f"gpu={gpu_limit}"}
    assert build_overrides(["--executor", "slurm", *arguments.split()]) == []


def test_command_forces_rendering_beside_other_forced_rules(isolated_profiles):
    overrides = build_overrides(["figures", "-R", "write_report"])
    assert overrides == ["--forcerun", "write_report", *RENDERING_RULES]
    assert build_overrides(["-R", "write_report"]) == []
