"""Infer a cohort's labels from its sheet, and its `pattern` from its paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from fundusflow.cohort.cells import (
    SIDE_SPELLINGS,
    SPLIT_SPELLINGS,
    is_missing,
    normalize_identifier,
    normalize_text,
    normalize_value,
)
from fundusflow.cohort.listing import remove_image_suffix
from fundusflow.cohort.scales import SCALES, encode_grades
from fundusflow.cohort.sheets import Sheet
from fundusflow.cohort.sources import DATE_REGEX, list_headers, parse_paths
from fundusflow.config.labels import Column, EyeColumns, LabelConfig
from fundusflow.core.errors import UserError

MAX_CLASSES = 15
# These five are searched for in a normalised header.
GRADE_PATTERN = re.compile(
    r"\b(dr|icdr|davis|grade|grading|level|stage|severity|retinopathy|diagnosis|label|class)\b"
    r"|分级|分期|诊断"
)
UNRELATED_GRADE_PATTERN = re.compile(
    r"quality|o?edema|\b(dme|cataract|hba1c|glucose|education)\b|质量|水肿"
)
GRADER_PATTERN = re.compile(
    r"\b(grader|reader|rater|observer|annotator|doctor|expert) ?(\d|[a-z]\b)|医生"
)
ADJUDICATION_PATTERN = re.compile(r"adjudicat|consensus|final|arbitrat")
EYE_PATTERN = re.compile(r"\b(od|os|re|le|r|l|right|left)\b( eye\b)?|[左右]眼?")
# These three apply to a segment of a path.
PATH_DATE_REGEX = rf"{DATE_REGEX}|(?:19|20)\d\d(?:0\d|1[0-2])[0-3]\d"
TOKEN_PATTERN = re.compile(rf"((?:{PATH_DATE_REGEX})(?!\d)|[^\W_]+)")
NUMBERED_EYE_PATTERN = re.compile(r"(od|os|[lr])\d", re.IGNORECASE)


class InferredLabel(NamedTuple):
    """A label's settings, with a comment on what the user should check."""

    config: LabelConfig
    comment: str


def normalize_header(header: str) -> str:
    """Convert `header` to lower-case words: `PatientID` and `patient_id` become `patient id`."""
    return normalize_text(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", header))


def find_eye_pairs(headers: Collection[str]) -> list[EyeColumns]:
    """Return the pairs of `headers` that differ only in the eye that they name."""
    headers_by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for header in headers:
        if match := EYE_PATTERN.search(normalize_header(header)):
            stem = " ".join(EYE_PATTERN.sub("", normalize_header(header)).split())
            headers_by_stem[stem][SIDE_SPELLINGS[match[0]]] = header
    return [
        EyeColumns(right=pair["R"], left=pair["L"])
        for pair in headers_by_stem.values()
        if len(pair) == 2
    ]


def _find_scale_by_names(cells: list[str]) -> str | None:
    """Return the scale whose class names cover the most `cells`, if that is at least 80%."""
    text_cells = [cell for cell in cells if not normalize_value(cell).isdecimal()]
    coverage_by_scale = {}
    for name, scale in SCALES.items():
        config = LabelConfig(scale=name, codes=[*scale.classes])
        grade_by_cell, _ = encode_grades(text_cells, config)
        if len({grade for grade in grade_by_cell.values() if grade >= 0}) > 1:
            coverage_by_scale[name] = sum(cell in grade_by_cell for cell in cells) / len(cells)
    if max(coverage_by_scale.values(), default=0) < 0.8:
        return None
    return max(coverage_by_scale, key=coverage_by_scale.__getitem__)


def infer_labels(sheet: Sheet, assigned_headers: Collection[str]) -> dict[str, InferredLabel]:
    """Return the labels among the columns of `sheet` that are not in `assigned_headers`.

    These are all the columns on a built-in scale, or else the first one with other classes.
    """
    headers = [header for header in sheet.columns if header not in assigned_headers]
    eye_pairs = find_eye_pairs(headers)
    paired_headers = {header for pair in eye_pairs for header in list_headers(pair)}
    columns: list[Column] = [*eye_pairs, *(name for name in headers if name not in paired_headers)]
    columns = [column for column in columns if not _search_header(UNRELATED_GRADE_PATTERN, column)]
    grader_columns = [column for column in columns if _search_header(GRADER_PATTERN, column)]
    candidates = []
    if len(grader_columns) > 1:
        adjudication_column = next(
            (column for column in columns if _search_header(ADJUDICATION_PATTERN, column)), None
        )
        candidates.append(LabelConfig(graders=grader_columns, column=adjudication_column))
        columns = [
            column for column in columns if column not in [*grader_columns, adjudication_column]
        ]
    candidates += [LabelConfig(column=column) for column in columns]
    labels = [label for config in candidates if (label := _infer_scale(sheet, config))]
    labels = [label for label in labels if isinstance(label.config.scale, str)] or labels[:1]
    return {
        "grade" if label_number == 1 else f"grade_{label_number}": label
        for label_number, label in enumerate(labels, 1)
    }


def _search_header(pattern: re.Pattern[str], column: Column) -> bool:
    return bool(pattern.search(normalize_header(list_headers(column)[0])))


def _infer_scale(sheet: Sheet, config: LabelConfig) -> InferredLabel | None:
    """Return `config` with a `scale`, or None if its columns do not appear to hold grades."""
    columns = config.graders or ([] if config.column is None else [config.column])
    headers = [header for column in columns for header in list_headers(column)]
    cells = [cell for header in headers for cell in sheet[header]]
    cell_counts = Counter(cell for cell in cells if not is_missing(cell))
    title = normalize_header(headers[0])
    if not 0 < len(cell_counts) <= 4 * MAX_CLASSES:
        return None
    if scale := _find_scale_by_names(list(cell_counts.elements())):
        return InferredLabel(config.replace(scale=scale), "")
    is_eye_only = isinstance(columns[0], EyeColumns) and not EYE_PATTERN.sub("", title).strip()
    if not (GRADE_PATTERN.search(title) or config.graders or is_eye_only):
        return None
    code_by_cell = {
        cell: int(match[1])
        for cell in cell_counts
        if (match := re.fullmatch(r"(?:(?:grade|level) ?)?0?([0-6])", normalize_value(cell)))
    }
    numeric_count = sum(cell_counts[cell] for cell in code_by_cell)
    if numeric_count >= 0.7 * cell_counts.total() and max(code_by_cell.values()) > 1:
        is_chinese = 6 in code_by_cell.values() or re.search("chinese|分期", title)
        scale = "davis" if "davis" in title else "chinese" if is_chinese else "icdr"
        comment = "Numbers do not show their scale: check it (icdr, chinese or davis)."
        try:
            encode_grades(cells, LabelConfig(scale=scale))
        except UserError as error:
            comment = f"To resolve: {error}"
        return InferredLabel(config.replace(scale=scale), comment)
    spelling_by_key = {normalize_value(cell): cell for cell in sorted(cell_counts)}
    class_names = sorted(spelling_by_key.values(), key=normalize_text)
    if not 2 <= len(class_names) <= MAX_CLASSES:
        return None
    comment = "Put the classes in order, from lowest to highest."
    return InferredLabel(config.replace(scale=class_names), comment)


def infer_pattern(
    images: list[str], patient_ids: Collection[str] = (), *, detect_grade: bool = False
) -> str:
    """Return the most frequent path pattern that has a placeholder and matches 80% of `images`.

    The result is "" if there is none. `patient_ids` are those of the sheet, if it has any. With
    `detect_grade`, a directory level can become the `{grade}` placeholder.
    """
    paths = [remove_image_suffix(image).split("/") for image in images]
    depth = Counter(map(len, paths)).most_common(1)[0][0]
    paths = [segments for segments in paths if len(segments) == depth]
    names_by_level = [set(names) for names in zip(*paths, strict=True)]
    directory_levels = list(enumerate(names_by_level[:-1]))
    placeholder_by_level = {
        level: "{split}" for level, names in directory_levels if _are_split_names(names)
    }
    grade_levels = [
        level
        for level, names in directory_levels
        if level not in placeholder_by_level and _are_class_names(names)
    ]
    if detect_grade and grade_levels:
        placeholder_by_level[grade_levels[-1]] = "{grade}"
    id_keys = set(map(normalize_identifier, patient_ids))
    is_level_variable = [len(names) > 2 for names in names_by_level]
    pattern_counts = Counter(
        _build_pattern(segments, placeholder_by_level, is_level_variable, id_keys)
        for segments in paths[:: 1 + len(paths) // 500]
    )
    for pattern, _ in pattern_counts.most_common(3):
        if "{" in pattern:
            cells = next(iter(parse_paths(images, pattern).columns.values()))
            if sum(map(bool, cells)) >= 0.8 * len(images):
                return pattern
    return ""


def _are_split_names(names: set[str]) -> bool:
    return len(names) > 1 and all(normalize_text(name) in SPLIT_SPELLINGS for name in names)


def _are_class_names(names: set[str]) -> bool:
    keys = list(map(normalize_text, names))
    if not 2 <= len(names) <= MAX_CLASSES or all(key in SIDE_SPELLINGS for key in keys):
        return False
    return (
        all(re.fullmatch(r"((grade|level) ?)?[0-6]", key) for key in keys)
        or bool(_find_scale_by_names(list(names)))
        or not re.search(r"\d", "".join(names))
    )


def _build_pattern(
    segments: list[str],
    placeholder_by_level: dict[int, str],
    is_level_variable: list[bool],
    id_keys: set[str],
) -> str:
    """Return the pattern of one path, in which each token becomes a placeholder or `*`."""
    segment_patterns: list[str] = []
    for level, segment in enumerate(segments):
        if level in placeholder_by_level:
            segment_patterns.append(placeholder_by_level[level])
            continue
        tokens = TOKEN_PATTERN.split(segment)  # words at odd indices, delimiters at even ones
        template = ["*" if index % 2 else token for index, token in enumerate(tokens)]
        prefix = "/".join(segment_patterns)
        if "{patient}" not in prefix and id_keys:
            _mark_patient_id(tokens, template, id_keys)
        _mark_eye_and_visit(tokens, template, prefix)
        # Without IDs from a sheet, the patient is the first token with a digit in a directory's
        # name, or before the eye in a file's name.
        if "{patient}" not in prefix and not id_keys and is_level_variable[level]:
            eye_index = next((index for index, item in enumerate(template) if "{eye}" in item), 0)
            for index in range(1, len(tokens) if level < len(segments) - 1 else eye_index, 2):
                if template[index] == "*" and re.search(r"\d", tokens[index]):
                    template[index] = "{patient}"
                    break
        pattern = "".join(template)
        segment_patterns.append(re.sub(r"\*[^{]*$", "*", pattern) if "{" in pattern else "*")
    return re.sub(r"^(\*/)+", "", "/".join(segment_patterns))


def _mark_patient_id(tokens: list[str], template: list[str], id_keys: set[str]) -> None:
    """Put `{patient}` in `template` for the first and longest run of `tokens` that is an ID."""
    for start in range(1, len(tokens), 2):
        for end in range(len(tokens) - 1, start, -2):
            if normalize_identifier("".join(tokens[start:end])) in id_keys:
                template[start:end] = ["{patient}", *[""] * (end - start - 1)]
                return


def _mark_eye_and_visit(tokens: list[str], template: list[str], prefix: str) -> None:
    """Put `{eye}` and `{visit}` in `template` for their first tokens, unless `prefix` has them."""
    for index in range(1, len(tokens), 2):
        if template[index] != "*":
            continue
        if "{eye}" not in prefix + "".join(template):
            if normalize_text(tokens[index]) in SIDE_SPELLINGS:
                template[index] = "{eye}"
            elif NUMBERED_EYE_PATTERN.fullmatch(tokens[index]):
                template[index] = "{eye}*"
        has_visit = "{visit}" in prefix + "".join(template)
        if not has_visit and re.fullmatch(PATH_DATE_REGEX, tokens[index]):
            template[index] = "{visit}"
