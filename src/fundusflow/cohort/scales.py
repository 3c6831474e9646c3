"""Grading scales: encode a sheet's grades as class indices, and derive tasks from them.

This module imports no scientific library.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fundusflow.cohort.cells import BOOLEAN_SPELLINGS, MISSING_VALUES, normalize_value
from fundusflow.config.base import ClassName
from fundusflow.config.labels import Label, LabelConfig
from fundusflow.core.errors import UserError, format_suggestion

# Sentinel values, for a grade that is not a class index.
EMPTY, UNGRADABLE, OFF_SCALE, DISPUTED = -1, -2, -3, -4
UNGRADABLE_SPELLINGS = (
    "ungradable|ungradeable|not gradable|not gradeable|non gradable|nongradable|ungraded|u|ug"
    "|unreadable|unassessable|无法分级|无法判读|不可分级"
)
NO_DR_SPELLINGS = (
    "none|no|normal|ndr|no dr|no apparent dr|no apparent retinopathy|no retinopathy|无|正常"
)
TASK_CLASSES = {
    "npdr_vs_pdr": ["NPDR", "PDR"],
    "any_dr": ["No DR", "Any DR"],
    "referable_dr": ["Not referable", "Referable DR"],
}


@dataclass(frozen=True)
class Scale:
    """A grading scale. Alternative spellings are separated by `|`."""

    classes: dict[str, str]  # each class name in order, with its alternative spellings
    is_ordinal: bool = True  # only then can a number denote a class
    below_scale_spellings: str = ""  # of a grade below the scale, which is 0 if it starts at 1
    tasks: dict[str, list[int | None]] = field(default_factory=dict)  # each class's derived class


def _build_prognosis_classes() -> dict[str, str]:
    """Return the classes of Takahashi et al., PLoS ONE 2017, Table 2."""
    outcomes = ("improved", "stable", "worse")
    treatments = ["DME treatment"] + [
        f"{procedure}, {outcome}" for procedure in ("PRP", "Vitrectomy") for outcome in outcomes
    ]
    class_names = [
        f"{treatment} ({visit} visit)" for visit in ("next", "current") for treatment in treatments
    ]
    return {"No treatment": "none", **dict.fromkeys(class_names, "")}


SCALES = {
    "icdr": Scale(
        {
            "No DR": NO_DR_SPELLINGS,
            "Mild NPDR": "mild|mild dr|轻度|轻度npdr",
            "Moderate NPDR": "moderate|moderate dr|mod|mod npdr|中度|中度npdr",
            "Severe NPDR": "severe|severe dr|重度|重度npdr",
            "PDR": "proliferative|proliferative dr|proliferate dr|增殖期|增生期",
        },
        tasks={
            "npdr_vs_pdr": [None, 0, 0, 0, 1],
            "any_dr": [0, 1, 1, 1, 1],
            "referable_dr": [0, 0, 1, 1, 1],
        },
    ),
    "chinese": Scale(
        {
            f"Stage {roman_numeral}": (
                f"{roman_numeral}|{roman_numeral}期|{stage}期|{chinese_numeral}期|stage {stage}"
            )
            for stage, (roman_numeral, chinese_numeral) in enumerate(
                zip(("I", "II", "III", "IV", "V", "VI"), "一二三四五六", strict=True), 1
            )
        },
        below_scale_spellings=NO_DR_SPELLINGS,
        tasks={"npdr_vs_pdr": [0, 0, 0, 1, 1, 1], "referable_dr": [0, 1, 1, 1, 1, 1]},
    ),
    "davis": Scale(
        {
            "NDR": NO_DR_SPELLINGS,
            "SDR": "simple|simple dr",
            "PPDR": "pre proliferative|preproliferative|pre proliferative dr|prepdr",
            "PDR": "proliferative|proliferative dr",
        },
        tasks={
            "npdr_vs_pdr": [None, 0, 0, 1],
            "any_dr": [0, 1, 1, 1],
            "referable_dr": [0, 0, 1, 1],
        },
    ),
    "prognosis": Scale(_build_prognosis_classes()),
    "hyperfluorescence": Scale(
        {
            "None": "no|normal|no hyperfluorescence",
            "Leakage": "leak",
            "Staining": "stain",
            "Pooling": "",
            "Window defect": "window|transmission defect",
        },
        is_ordinal=False,
    ),
}


def get_scale(config: LabelConfig) -> Scale:
    """Return the scale that `config` names, or build one from the classes that it lists."""
    assert config.scale is not None
    if isinstance(config.scale, str):
        return SCALES[config.scale]
    class_names = [
        normalize_value(name).title() if isinstance(name, bool) else str(name)
        for name in config.scale
    ]
    return Scale({name: _get_boolean_spellings(name) for name in class_names})


def _get_boolean_spellings(class_name: str) -> str:
    """Return the non-numeric synonyms of `class_name` if it means yes or no, or else ""."""
    boolean_value = (
        None if class_name.isdigit() else BOOLEAN_SPELLINGS.get(normalize_value(class_name))
    )
    return "|".join(
        spelling
        for spelling, value in BOOLEAN_SPELLINGS.items()
        if value == boolean_value and not spelling.isdigit()
    )


def list_class_names(config: LabelConfig) -> list[str]:
    """Return the class names of a label, or an empty list if `config` does not determine them."""
    if isinstance(config.scale, list) or config.scale in SCALES:
        return list(get_scale(config).classes)
    return list(config.groups or TASK_CLASSES.get(config.task or "", []))


def _normalize_grade(grade: object) -> str:
    """Return the lookup key of a grade: "02" becomes "2", and "Mild_NPDR." "mild npdr"."""
    text = normalize_value(grade)
    if re.fullmatch(r"-?\d{1,9}", text):
        return str(int(text))
    if text in MISSING_VALUES:
        return text
    return " ".join(re.sub(r"(?<=\w)[_-](?=\w)|[,.]$", " ", text).split())


def _build_grade_lookup(scale: Scale, config: LabelConfig) -> dict[str, int]:
    """Map the key of each spelling in `scale` to its class index or sentinel value."""
    lookup = dict.fromkeys(MISSING_VALUES, EMPTY)
    lookup |= dict.fromkeys(UNGRADABLE_SPELLINGS.split("|"), UNGRADABLE)
    lookup |= {key: OFF_SCALE for key in scale.below_scale_spellings.split("|") if key}
    for index, spellings in enumerate(scale.classes.values()):
        lookup |= {_normalize_grade(word): index for word in spellings.split("|") if word}
    lookup |= {_normalize_grade(name): index for index, name in enumerate(scale.classes)}
    return lookup | {_normalize_grade(code): UNGRADABLE for code in config.ungradable or []}


def encode_grades(cells: Iterable[str], config: LabelConfig) -> tuple[dict[str, int], Label]:
    """Return the class index or sentinel value of each distinct cell, and the resolved label.

    Unrecognised cells are omitted. Raises UserError if numeric grades could start at 0 or at 1.
    """
    scale, cell_counts = get_scale(config), Counter(cells)
    class_names, lookup = list(scale.classes), _build_grade_lookup(scale, config)
    key_by_cell = {cell: _extract_grade_key(_normalize_grade(cell), lookup) for cell in cell_counts}
    codes = [normalize_value(code) for code in config.codes or []]
    numeric_grades = {
        int(key) for key in key_by_cell.values() if key.isdecimal() and key not in lookup
    }
    has_numeric_names = any(name.isdecimal() for name in class_names)
    if not codes and numeric_grades and scale.is_ordinal and not has_numeric_names:
        first_code: int | None = config.starts_at
        if first_code is None:
            first_code = _infer_first_code(numeric_grades, scale)
        codes = [str(first_code + index) for index in range(len(class_names))]
        if first_code == 1 and scale.below_scale_spellings:
            lookup.setdefault("0", OFF_SCALE)
    lookup |= {_normalize_grade(code): index for index, code in enumerate(codes)}
    grade_by_cell = {cell: lookup[key] for cell, key in key_by_cell.items() if key in lookup}
    if not scale.is_ordinal:  # "leakage,staining" is not a single class
        for cell in cell_counts.keys() - grade_by_cell.keys():
            tokens = [token for token in re.split("[,;]", cell) if token.strip()]
            grades = {lookup.get(_normalize_grade(token)) for token in tokens}
            if grades and None not in grades:
                grade_by_cell[cell] = (grades.pop() or 0) if len(grades) == 1 else OFF_SCALE
    # A class's code is its most frequent spelling in the sheet.
    cell_by_grade = {
        grade_by_cell.get(cell): cell for cell, _ in reversed(cell_counts.most_common())
    }
    label = Label(
        classes=class_names,
        codes=[cell_by_grade.get(index, code) for index, code in enumerate(codes or class_names)],
        scale=config.scale if isinstance(config.scale, str) else "own",
        per_exam=config.per_exam is not False,
        ordinal=scale.is_ordinal,
    )
    return grade_by_cell, label


def _extract_grade_key(key: str, lookup: dict[str, int]) -> str:
    """Reduce "2 - moderate" to its name, and "grade 2" to its number."""
    if key in lookup:
        return key
    match = re.fullmatch(r"\d+[ .:=(–-]+(\D.*?)\)?", key)
    if match and match[1] in lookup:
        return match[1]
    return re.sub(r"^(?:grade|level) ?(\d{1,9})$", r"\1", key)


def _infer_first_code(numeric_grades: set[int], scale: Scale) -> int:
    """Return the code of the lowest class, 0 or 1. Raises UserError unless exactly one fits."""
    class_count = len(scale.classes)
    can_start_at_zero = class_count not in numeric_grades
    can_start_at_one = 0 not in numeric_grades or bool(scale.below_scale_spellings)
    if can_start_at_zero != can_start_at_one:
        return 0 if can_start_at_zero else 1
    grade_list = ", ".join(map(str, sorted(numeric_grades)[:20]))
    if can_start_at_zero:
        raise UserError(
            f"the grades {grade_list} could be counted 0–{class_count - 1} or 1–{class_count}. "
            "Add `starts_at: 0` or `starts_at: 1` to the label: the number that means "
            f"'{next(iter(scale.classes))}'."
        )
    raise UserError(
        f"the grades {grade_list} are too many for {class_count} classes. Add `starts_at: 0` or "
        f"`starts_at: 1` to the label, and list any code for ungradable, as in "
        f"`ungradable: [{class_count}]`."
    )


def find_label_problems(config: LabelConfig, labels: Mapping[str, LabelConfig]) -> Iterator[str]:
    """Yield the problems of `config`, one of a cohort's `labels`, that need no sheet to detect."""
    if config.source_label is not None:
        yield from _find_derivation_problems(config, config.source_label, labels)
    elif config.task is not None or config.groups is not None:
        yield "add `from`: the label that this one is derived from."
    elif config.scale is None or (config.column is None and config.graders is None):
        yield "give a `column` (or `graders`) and a `scale`, as in {column: DR grade, scale: icdr}."
    elif isinstance(config.scale, str) and config.scale not in SCALES:
        yield f"there is no scale '{config.scale}'. {format_suggestion(config.scale, SCALES)}"
    elif config.codes is not None:
        class_names = get_scale(config).classes
        if len(config.codes) != len(class_names):
            yield f"`codes` needs one entry for each of {', '.join(class_names)}."


def _find_derivation_problems(
    config: LabelConfig, source_name: str, labels: Mapping[str, LabelConfig]
) -> Iterator[str]:
    source_names = [name for name, label in labels.items() if label.source_label is None]
    assigned_fields = {name for name, value in vars(config).items() if value is not None}
    if source_name not in source_names:
        yield f"`from` names no label with a column. {format_suggestion(source_name, source_names)}"
    elif assigned_fields - {"source_label", "per_exam"} not in ({"task"}, {"groups"}):
        yield "a label with `from` takes either `task` or `groups`, and no column or scale."
    elif not any(find_label_problems(labels[source_name], labels)):
        try:
            derive_label(config, labels[source_name])
        except UserError as error:
            yield str(error)


def assign_class_groups(
    class_names: Sequence[str], groups: Mapping[str, Sequence[ClassName]], label_name: str
) -> list[int | None]:
    """Return the index in `groups` of each class of the label `label_name`, or None if it has none.

    Raises UserError if a group lists an unknown class, or if a class is in two groups.
    """
    index_by_key = {_normalize_grade(name): index for index, name in enumerate(class_names)}
    group_indices: list[int | None] = [None] * len(index_by_key)
    for group_index, members in enumerate(groups.values()):
        for member in members:
            class_index = index_by_key.get(_normalize_grade(member))
            if class_index is None:
                hint = format_suggestion(member, class_names)
                raise UserError(f"'{label_name}' has no class '{member}'. {hint}")
            if group_indices[class_index] is not None:
                raise UserError(f"'{member}' is in two groups. Remove it from one.")
            group_indices[class_index] = group_index
    return group_indices


def derive_label(config: LabelConfig, source_config: LabelConfig) -> tuple[list[int | None], Label]:
    """Return the derived class index of each class of `source_config`, and the derived label."""
    scale = get_scale(source_config)
    if config.groups is not None:
        class_names = list(config.groups)
        mapping = assign_class_groups(list(scale.classes), config.groups, str(config.source_label))
    elif config.task is not None and config.task in scale.tasks:
        class_names, mapping = TASK_CLASSES[config.task], scale.tasks[config.task]
    else:
        raise UserError(
            f"the scale of '{config.source_label}' does not define {config.task}. List the "
            "classes of each derived class in `groups`."
        )
    per_exam = source_config.per_exam if config.per_exam is None else config.per_exam
    return mapping, Label(
        classes=class_names,
        codes=class_names,
        scale=config.task or "own",
        per_exam=per_exam is not False,
        ordinal=scale.is_ordinal or len(class_names) == 2,  # groups of lesion types have no order
    )


def find_lowest_positive_class(label: Label, class_name: ClassName | None = None) -> int | None:
    """Return the index of the lowest class to refer, or None if the classes have no order.

    That is `class_name` if it is set, else the first referable class of the scale, else class 1.
    """
    if class_name is not None:
        key = str(class_name).casefold()
        for spellings in (label.classes, label.codes):
            class_keys = [spelling.casefold() for spelling in spellings]
            if key in class_keys[1:]:
                return class_keys.index(key)
        hint = format_suggestion(str(class_name), label.classes[1:])
        raise UserError(
            f"grading.refer_from: '{class_name}' is not a class above the lowest. {hint}"
        )
    if not label.ordinal:
        return None
    scale = SCALES.get(label.scale)
    return scale.tasks["referable_dr"].index(1) if scale and "referable_dr" in scale.tasks else 1
