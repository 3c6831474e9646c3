"""A minimal manifest, for tests that need no run."""

from fundusflow.release.manifest import Manifest, RunInputs


def build_manifest(**fields):
    defaults = {
        "fundusflow": "0.1.0",
        "commit": None,
        "synthetic_cohorts": [],
        "config": {},
        "inputs": RunInputs(cohorts={}, weights=[], files={}, diameters={}),
        "packages": {},
        "code": {},
        "sections": [],
        "render_records": [],
        "outputs": {},
    }
    return Manifest(**defaults | fields)
