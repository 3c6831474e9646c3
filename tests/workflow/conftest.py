import pytest

from faults import copy_instrumented_checkout, create_project
from projects import run_fundusflow


@pytest.fixture(scope="session")
def instrumented_checkout(tmp_path_factory):
    return copy_instrumented_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def reference_project(tmp_path_factory, instrumented_checkout):
    """The project of `faults.CONFIG`, after a run without faults. Tests only read it."""
    project = create_project(tmp_path_factory.mktemp("small"))
    run_fundusflow(project, "run", "--cores", "2", checkout=instrumented_checkout)
    return project
