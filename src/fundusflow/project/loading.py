"""Load a config file: parse it, apply each cohort's layout, and check what needs no other file."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from fundusflow.cohort import scales
from fundusflow.cohort.layouts import LAYOUTS, get_phantom_defaults
from fundusflow.cohort.sources import compile_pattern
from fundusflow.config.base import collect_problems
from fundusflow.config.cohort import CohortConfig, SourceConfig
from fundusflow.config.labels import ColumnsConfig
from fundusflow.config.project import ProjectConfig, StyleConfig
from fundusflow.config.schema import parse_section
from fundusflow.config.studies import STUDY_KINDS
from fundusflow.core.errors import UserError, format_suggestion, raise_problems


class _UniqueKeyLoader(yaml.SafeLoader):
    """A loader that refuses a repeated key. PyYAML would keep the last, and so drop a study."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        line_numbers: dict[str, int] = {}
        for key_node, _ in node.value:
            key, line_number = str(key_node.value), key_node.start_mark.line + 1
            if key in line_numbers:
                raise UserError(
                    f"{self.name}: '{key}' is set twice, on lines {line_numbers[key]} and "
                    f"{line_number}. Remove one, or merge their contents under one."
                )
            line_numbers[key] = line_number
        return node


def read_yaml(path: Path) -> Any:
    """Parse the YAML file at `path`. Raises UserError if it is unreadable or repeats a key."""
    try:
        with path.open(encoding="utf-8") as file:  # as Snakemake will read it
            return yaml.load(file, _UniqueKeyLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not in UTF-8. Save it again in that encoding.") from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError is for a date such as 2024-02-30
        raise UserError(
            f"{path} is not valid YAML: {' '.join(str(error).split())}. Indent with spaces, and "
            "put a date, or text with a colon or a backslash, in single quotes."
        ) from None


def load_config(path: Path) -> ProjectConfig:
    """Read, validate and complete the config file at `path`."""
    if not path.is_file():
        raise UserError(f"There is no {path}. Create one with `fundusflow init`.")
    return resolve_config(read_yaml(path), path)


def resolve_config(settings: object, path: Path) -> ProjectConfig:
    """Validate and complete `settings`, which were parsed from the file `path`."""
    if isinstance(settings, dict) and settings.get("studies", {}) is None:  # all commented out
        settings = settings | {"studies": {}}
    config = parse_section(ProjectConfig, settings, path)
    config = config.replace(
        cohorts={name: _complete_cohort(config, name) for name in config.cohorts}
    )
    problems = [
        f"cohorts.{name}.{problem}"
        for name, cohort in config.cohorts.items()
        for problem in _find_cohort_problems(cohort)
    ]
    problems += collect_problems(config)
    problems += find_class_order_problems(config.style, list_class_names(config))
    raise_problems(problems, path)
    return config


def apply_layout(cohort: CohortConfig) -> CohortConfig:
    """Return `cohort` with the settings that its `layout` supplies, if it has one."""
    return _apply_defaults(cohort, LAYOUTS[cohort.layout].defaults) if cohort.layout else cohort


def _complete_cohort(config: ProjectConfig, name: str) -> CohortConfig:
    cohort = config.cohorts[name]
    if cohort.phantom is None:
        if cohort.images is None:
            raise UserError(f"Add 'images' to cohorts.{name}: the directory that holds the images.")
        return apply_layout(cohort)
    if cohort.images or cohort.sheet or cohort.layout:
        raise UserError(f"cohorts.{name}: `phantom` makes its own images and sheet; remove one.")
    directory = config.get_cohort_directory(name) / "phantom"
    cohort = cohort.replace(images=directory / "images", sheet=directory / "sheet.csv")
    assert cohort.phantom is not None
    return _apply_defaults(cohort, get_phantom_defaults(cohort.phantom))


def _apply_defaults(cohort: CohortConfig, defaults: SourceConfig) -> CohortConfig:
    """Merge `defaults` into `cohort`, key by key. The cohort's own settings take precedence."""
    roles = defaults.columns.get_assigned_roles() | cohort.columns.get_assigned_roles()
    return cohort.replace(
        columns=ColumnsConfig.model_validate(roles),
        pattern=defaults.pattern if cohort.pattern is None else cohort.pattern,
        labels=defaults.labels | cohort.labels,
        exclude=defaults.exclude | cohort.exclude,
    )


def _find_cohort_problems(cohort: CohortConfig) -> Iterator[str]:
    for name, label in cohort.labels.items():
        for problem in scales.find_label_problems(label, cohort.labels):
            yield f"labels.{name}: {problem}"
    if cohort.columns.image is not None and cohort.columns.folder is not None:
        yield "columns: a row names an `image` or a `folder`; remove one."
    try:
        if cohort.pattern is not None:
            compile_pattern(cohort.pattern)
    except UserError as error:
        yield f"pattern: {error}"
    try:
        codecs.lookup(cohort.encoding or "utf-8")
    except LookupError:
        yield f"encoding: '{cohort.encoding}' is unknown. Try gb18030 or cp1252."


def list_class_names(config: ProjectConfig) -> list[str]:
    """Return the names of the classes of every label, and of those that studies define."""
    labels = [label for cohort in config.cohorts.values() for label in cohort.labels.values()]
    names = [name for label in labels for name in scales.list_class_names(label)]
    names += [name for kind in STUDY_KINDS.values() for name in kind.default_class_names]
    return names + [name for study in config.studies.values() for name in study.list_class_names()]


def find_class_order_problems(style: StyleConfig, class_names: Iterable[str]) -> Iterator[str]:
    """Yield a message for each entry of `style.class_order` that is not in `class_names`."""
    class_names = list(class_names)
    for name in style.class_order:
        if name not in class_names:
            suggestion = format_suggestion(name, class_names)
            yield f"style.class_order: no label has a class '{name}'. {suggestion}"
