"""Small cohorts for tests of the index. It decodes no image, so the files can be empty."""

import yaml

from fundusflow.cohort.index import index_cohort
from fundusflow.project.loading import resolve_config


def create_empty_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def build_config(root, settings="{}", files=(), sheet=None):
    """Create `files` in `root/images` and `sheet` as grades.csv, and load the YAML `settings`."""
    create_empty_files(root / "images", files)
    cohort = {"images": "images"} | yaml.safe_load(settings)
    if sheet is not None:
        (root / "grades.csv").write_bytes(sheet if isinstance(sheet, bytes) else sheet.encode())
        cohort["sheet"] = "grades.csv"
    return resolve_config({"cohorts": {"c": cohort}}, root / "config.yaml").cohorts["c"]


def build_index(root, settings="{}", files=(), sheet=None):
    """Index the cohort that `build_config` creates."""
    return index_cohort(build_config(root, settings, files, sheet))


def get_column(index, name):
    """Return the column `name` by image, with None for a missing number."""
    values = index.rows.set_index("image")[name].astype(object)
    return values.where(values.notna(), None).to_dict()


def get_exclusions(index):
    return {image: reason for image, reason in get_column(index, "excluded").items() if reason}
