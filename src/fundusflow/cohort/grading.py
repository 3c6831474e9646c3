"""Assign each image its class under each label, and measure the agreement between graders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.joins import NO_ROW
from fundusflow.cohort.metadata import GraderAgreement
from fundusflow.cohort.scales import (
    DISPUTED,
    EMPTY,
    OFF_SCALE,
    UNGRADABLE,
    derive_label,
    encode_grades,
)
from fundusflow.cohort.sheets import ProblemLog, Sheet
from fundusflow.cohort.sources import list_headers
from fundusflow.config.labels import EyeColumns, Label, LabelConfig
from fundusflow.core.errors import UserError

EXCLUSION_REASONS = {
    UNGRADABLE: "ungradable",
    DISPUTED: "graders disagree",
    OFF_SCALE: "not on the scale",
}
WRONG_EYE_REASON = "grade in the other eye's column"


class JoinedSheet(NamedTuple):
    """A sheet, with each image's row index in it or NO_ROW."""

    sheet: Sheet
    row_indices: np.ndarray


SheetLookup = Callable[[str], JoinedSheet]  # from a column's name to the sheet that has it


@dataclass
class GradingResult:
    """The images with their labels, and each label's classes and agreement between graders."""

    rows: pd.DataFrame
    labels: dict[str, Label] = field(default_factory=dict)
    agreement: dict[str, GraderAgreement] = field(default_factory=dict)


def grade_images(
    rows: pd.DataFrame,
    find_sheet: SheetLookup,
    label_configs: Mapping[str, LabelConfig],
    problems: ProblemLog,
) -> GradingResult:
    """Add a column `label.<name>` of class indices to `rows` for each of `label_configs`.

    An image is excluded if it has no class under any label, and one of EXCLUSION_REASONS applies.
    """
    result, grades_by_label = GradingResult(rows), {}
    for name, config in label_configs.items():
        if config.source_label is None:
            with problems.capture_errors():
                grades_by_label[name] = _read_label(result, name, config, find_sheet, problems)
    if grades_by_label:
        grade_matrix = np.column_stack(list(grades_by_label.values()))
        for sentinel, reason in EXCLUSION_REASONS.items():
            is_unlabelled = (grade_matrix == sentinel).any(axis=1) & (grade_matrix < 0).all(axis=1)
            result.rows = exclude_images(result.rows, pd.Series(is_unlabelled), reason)
    columns = {
        name: pd.Series(grades, dtype="Int64").where(grades >= 0)
        for name, grades in grades_by_label.items()
    }
    for name, config in label_configs.items():
        if config.source_label is not None and config.source_label in grades_by_label:
            mapping, result.labels[name] = derive_label(config, label_configs[config.source_label])
            source_column = columns[config.source_label]
            columns[name] = source_column.map(dict(enumerate(mapping))).astype("Int64")
    label_columns = {f"label.{name}": column for name, column in columns.items()}
    result.rows = result.rows.assign(**label_columns)
    return result


def _read_label(
    result: GradingResult,
    name: str,
    config: LabelConfig,
    find_sheet: SheetLookup,
    problems: ProblemLog,
) -> np.ndarray:
    """Return each image's class index or sentinel value, and add the label to `result`."""
    columns = [*(config.graders or []), *([] if config.column is None else [config.column])]
    headers = [header for column in columns for header in list_headers(column)]
    try:
        # Rows without a file are included, since they can show whether the codes start at 0.
        all_cells = (cell for header in headers for cell in find_sheet(header).sheet[header])
        grade_by_cell, label = encode_grades(all_cells, config)
    except UserError as error:
        file_name = find_sheet(headers[0]).sheet.path.name or "the files' names"
        raise UserError(f"labels.{name}: in {file_name}, column '{headers[0]}', {error}") from None
    result.labels[name] = label
    is_included = (result.rows["excluded"] == "").to_numpy()
    invalid_grade_message = (
        f"is none of {', '.join(label.classes)}. Correct it, or add to labels.{name} "
        "the sheet's own `codes`, or the values that mean `ungradable`."
    )

    def read_grades(header: str) -> np.ndarray:
        sheet, row_indices = find_sheet(header)
        cells = sheet[header]
        included_rows = set(row_indices[is_included]) - {NO_ROW}
        invalid_rows = [index for index in included_rows if cells[index] not in grade_by_cell]
        problems.add_errors(sheet.format_cell_errors(header, invalid_rows, invalid_grade_message))
        grades = np.array([*(grade_by_cell.get(cell, EMPTY) for cell in cells), EMPTY])
        return np.take(grades, row_indices)  # NO_ROW selects the last element

    column_grades = [
        read_grades(column)
        if isinstance(column, str)
        else _read_eye_grades(result, column, read_grades, find_sheet, problems)
        for column in columns
    ]
    if config.graders is None:
        return column_grades[0]
    votes = np.column_stack(column_grades[: len(config.graders)])
    row_indices = find_sheet(headers[0]).row_indices
    subject_indices = _select_subjects(result.rows, row_indices, votes, label.per_exam)
    result.agreement[name] = compute_agreement(votes[subject_indices])
    consensus = compute_consensus(votes, config.disagreement or "majority")
    if config.column is None:
        return consensus
    adjudicated_grades = column_grades[-1]
    return np.where(adjudicated_grades != EMPTY, adjudicated_grades, consensus)


def _read_eye_grades(
    result: GradingResult,
    column: EyeColumns,
    read_grades: Callable[[str], np.ndarray],
    find_sheet: SheetLookup,
    problems: ProblemLog,
) -> np.ndarray:
    """Return each image's grade from the column of its eye, and exclude those with no eye."""
    sides, is_included = result.rows["side"].to_numpy(), result.rows["excluded"] == ""
    if is_included.any() and (sides == "").all():
        raise UserError(
            f"'{column.right}' and '{column.left}' are one column per eye, but no setting gives "
            "an image's eye. Add `columns.eye`, or {eye} to `pattern`."
        )
    right_grades, left_grades = read_grades(column.right), read_grades(column.left)
    side_masks = [sides == "R", sides == "L"]
    grades = np.select(side_masks, [right_grades, left_grades], EMPTY)
    fellow_grades = np.select(side_masks, [left_grades, right_grades], EMPTY)
    result.rows = exclude_images(result.rows, pd.Series(sides == ""), "eye unknown")
    # If any row grades both eyes, an empty cell only means that the eye was not graded.
    if not ((right_grades != EMPTY) & (left_grades != EMPTY)).any():
        sheet, row_indices = find_sheet(column.right)
        is_row_used = np.isin(row_indices, row_indices[grades != EMPTY])
        is_in_fellow_column = is_included & (fellow_grades != EMPTY) & ~is_row_used
        for image_index in np.flatnonzero(is_in_fellow_column):
            is_right_eye = sides[image_index] == "R"
            eye, fellow_header = ("right", column.left) if is_right_eye else ("left", column.right)
            location = sheet.format_location(
                [row_indices[image_index]], sheet.find_header(fellow_header)
            )
            detail = (
                f"{location}: the image is of the {eye} eye. Move the grade, or correct the eye."
            )
            image = result.rows.at[image_index, "image"]
            problems.add_finding(image, WRONG_EYE_REASON, "excluded", detail)
        result.rows = exclude_images(result.rows, is_in_fellow_column, WRONG_EYE_REASON)
    return grades


def _select_subjects(
    rows: pd.DataFrame, row_indices: np.ndarray, votes: np.ndarray, per_exam: bool
) -> np.ndarray:
    """Return the index of one image per graded subject, so that an exam's frames count once."""
    is_exam = (rows["patient_id"] != "") & (rows["side"] != "") & per_exam
    keys = rows[["patient_id", "side", "visit"]].assign(row=np.where(is_exam, NO_ROW, row_indices))
    keys = keys.join(pd.DataFrame(votes).add_prefix("vote"))
    return np.asarray(keys[rows["excluded"] == ""].drop_duplicates().index)


def _count_votes(votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the categories in `votes`, and counts of shape (subject_count, category_count)."""
    categories = np.unique(votes[votes != EMPTY])
    return categories, (votes[:, :, None] == categories).sum(axis=1)


def compute_consensus(votes: np.ndarray, disagreement: Literal["majority", "drop"]) -> np.ndarray:
    """Return one grade per subject from `votes` of shape (subject_count, grader_count).

    A grade needs more than half of the non-empty votes with "majority", and all of them with
    "drop". Otherwise the result is DISPUTED.
    """
    categories, counts = _count_votes(votes)
    if not len(categories):
        return np.full(len(votes), EMPTY)
    max_counts, total_counts = counts.max(axis=1), counts.sum(axis=1)
    has_consensus = (
        2 * max_counts > total_counts if disagreement == "majority" else max_counts == total_counts
    )
    modal_grades = categories[counts.argmax(axis=1)]
    return np.select([total_counts == 0, has_consensus], [EMPTY, modal_grades], DISPUTED)


def compute_agreement(votes: np.ndarray) -> GraderAgreement:
    """Compute Fleiss' kappa and percent agreement over the subjects that every grader rated.

    `votes` has shape (subject_count, grader_count). κ = (P − Pₑ) / (1 − Pₑ), where P is the
    fraction of grader pairs that agree, and Pₑ is the sum of the squared category proportions
    (Fleiss, Psychological Bulletin 1971).
    """
    complete_votes = votes[(votes != EMPTY).all(axis=1)]
    subject_count, grader_count = complete_votes.shape
    if not subject_count:
        return GraderAgreement(grader_count=grader_count, subject_count=0)
    counts = _count_votes(complete_votes)[1]
    pair_count = subject_count * grader_count * (grader_count - 1)
    observed_agreement = float((counts * (counts - 1)).sum() / pair_count)
    chance_agreement = float(((counts.sum(axis=0) / counts.sum()) ** 2).sum())
    kappa = None
    if chance_agreement < 1:
        kappa = (observed_agreement - chance_agreement) / (1 - chance_agreement)
    return GraderAgreement(
        grader_count=grader_count,
        subject_count=subject_count,
        kappa=kappa,
        percent_agreement=100 * float((counts.max(axis=1) == grader_count).mean()),
        percent_pairwise=100 * observed_agreement,
    )
