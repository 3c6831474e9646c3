"""Each step's imports against its environment's lock. Other tests run with every library."""

import ast
import re
import sys
from collections import defaultdict
from functools import cache

import pytest
from packaging.utils import canonicalize_name

from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.code_hash import find_source_path, iterate_imports
from fundusflow.runtime.bootstrap import get_pin_file, get_post_deploy_script
from projects import CHECKOUT

ENVIRONMENTS = sorted({path.stem for path in CHECKOUT.glob("envs/*.yaml")} - {"dev"})
TORCH_ENVIRONMENTS, LIBRARY_ENVIRONMENTS = ["torch-cpu", "torch-cuda"], ["pyfeats", "pyradiomics"]
PACKAGES_BY_IMPORT = {
    "PIL": {"pillow"},
    "cv2": {"py-opencv", "opencv-python-headless"},
    "docx": {"python-docx"},
    "matplotlib": {"matplotlib-base", "matplotlib"},
    "radiomics": {"pyradiomics"},
    "ruamel": {"ruamel-yaml"},
    "skimage": {"scikit-image"},
    "sklearn": {"scikit-learn"},
    "torch": {"pytorch", "torch"},
    "yaml": {"pyyaml"},
}
# The environments that an expression in a rule or a command may evaluate to.
ENVIRONMENTS_BY_EXPRESSION = {
    "ANALYSIS_ENV": ["analysis"],
    "R_ENV": ["r"],
    "TORCH_ENV": TORCH_ENVIRONMENTS,
    "f'torch-{resolved_device}'": TORCH_ENVIRONMENTS,
    'get_environment_file("{library}")': LIBRARY_ENVIRONMENTS,
    "config.environment": LIBRARY_ENVIRONMENTS,
    "get_environment_file(environment)": ENVIRONMENTS,
} | {repr(name): [name] for name in ENVIRONMENTS}
# Each library's environment loads only its own adapter.
UNREACHED_MODULES = {
    "pyfeats": ["radiomics.pyradiomics_adapter"],
    "pyradiomics": ["radiomics.pyfeats_adapter"],
}
RULE_STEP_PATTERN = re.compile(r'conda:\s+(\S+).*?\*\*bind_step\(\s*"([\w.]+):', re.DOTALL)


@cache
def collect_step_modules():
    """Return the modules of the steps and hooks that run in each environment."""
    paths = [*CHECKOUT.glob("workflow/rules/*.smk"), *CHECKOUT.glob("src/**/rules.smk")]
    rules = "".join(path.read_text() for path in paths)
    steps = RULE_STEP_PATTERN.findall(rules)
    assert len(steps) == rules.count("**bind_step(")
    for module in re.findall(r'get_hook\("(\w+)"', rules):
        steps += [("ANALYSIS_ENV", f"studies.{kind}.{module}") for kind in STUDY_KINDS]
    for path in CHECKOUT.glob("src/fundusflow/cli/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "run_step":
                steps.append((ast.unparse(node.args[0]), node.args[1].value.partition(":")[0]))
    modules = defaultdict(set)
    for expression, module in steps:
        for environment in ENVIRONMENTS_BY_EXPRESSION[expression]:
            modules[environment].add(f"fundusflow.{module}")
    return modules


@cache
def list_imports(module):
    """Return the modules that `module` imports, also inside functions, where they fail late."""
    tree = ast.parse(find_source_path(module).read_bytes())
    return {name for node in ast.walk(tree) for _, (name, _) in iterate_imports(node)}


def collect_libraries(modules, skipped_modules):
    """Return each library that `modules` can reach, with a module that imports it."""
    importers, pending_modules = {}, list(modules)
    visited_modules = {f"fundusflow.{name}" for name in skipped_modules}
    while pending_modules:
        if (module := pending_modules.pop()) not in visited_modules:
            visited_modules.add(module)
            for name in list_imports(module):
                if find_source_path(name):
                    pending_modules.append(name)
                elif (library := name.partition(".")[0]) not in sys.stdlib_module_names:
                    importers[library] = module
    return importers


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_environment_contains_every_library_that_its_steps_import(environment):
    environment_file = CHECKOUT / "envs" / f"{environment}.yaml"
    names = re.findall(r"/([^/]+)-[^-/]+-[^-/]+#", get_pin_file(environment_file).read_text())
    names += re.findall(r"([\w-]+)==", get_post_deploy_script(environment_file).read_text())
    locked_packages = set(map(canonicalize_name, names))
    modules = collect_step_modules()[environment]
    importers = collect_libraries(modules, UNREACHED_MODULES.get(environment, []))
    assert "numpy" in importers
    if "sklearn" not in importers:  # `map_blas_threads` imports it, for scikit-learn's steps
        importers.pop("threadpoolctl", None)
    assert {
        library: module
        for library, module in importers.items()
        if not PACKAGES_BY_IMPORT.get(library, {canonicalize_name(library)}) & locked_packages
    } == {}
