"""The audit: from indexed and scanned files to the `images` table and its findings."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fundusflow.cohort.duplicates import (
    assign_opaque_ids,
    find_duplicate_pairs,
    group_linked_patients,
    label_components,
)
from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.splits import SPLIT_ROLES, rank_given_roles
from fundusflow.config.cohort import AuditConfig
from fundusflow.config.labels import Label
from fundusflow.core.tables import AUDIT

# The values of `problem` in the findings. Those in AUDIT_EXCLUSIONS are also values of `excluded`.
FILE_PROBLEMS = ("unreadable", "truncated", "too large", "blank")
PLACEHOLDER = "picture shared by many patients"
DUPLICATE_CONFLICT = "duplicate with conflicting labels"
EXAM_CONFLICT = "exam with conflicting labels"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near-duplicate"
SAME_EYE_FRAME = "near-identical frame of one eye"
SPLIT_LEAK = "patient linked across the given split"
AUDIT_EXCLUSIONS = (
    *FILE_PROBLEMS,
    PLACEHOLDER,
    DUPLICATE_CONFLICT,
    EXAM_CONFLICT,
    DUPLICATE,
    NEAR_DUPLICATE,
)
MAX_PATIENTS_PER_IMAGE = 5  # an image filed under more is a placeholder or a test pattern
SCAN_ONLY_COLUMNS = ["problem", "detail", "file_camera", "pixel_hash"]


def audit_images(
    rows: pd.DataFrame, scans: pd.DataFrame, labels: Mapping[str, Label], config: AuditConfig
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Join the index's `rows` to their `scans`, and return the IMAGES and AUDIT tables."""
    # The signatures take most of the memory, so they stay out of the table that is copied.
    signatures = scans["signature"].set_axis(scans["image"])
    images = rows.merge(
        scans.drop(columns=["signature", "thumbnail"], errors="ignore"), on="image", validate="1:1"
    )
    images["camera"] = images["camera"].where(images["camera"] != "", images["file_camera"])
    auditor = _Auditor(assign_opaque_ids(images), labels)
    auditor.exclude_invalid_files()
    pairs = find_duplicate_pairs(auditor.images, signatures, config.similarity)
    pairs = auditor.exclude_placeholders(pairs)
    is_duplicate = pairs["is_identical"] | ~pairs["is_same_eye"]
    auditor.resolve_label_conflicts(pairs[is_duplicate], keep_conflicts=config.conflicts == "keep")
    auditor.exclude_duplicates(pairs[is_duplicate])
    auditor.report_same_eye_frames(pairs[~is_duplicate])
    auditor.images["group"] = group_linked_patients(auditor.images["patient"], pairs)
    auditor.resolve_split_leaks()
    findings = pd.DataFrame(auditor.findings, columns=AUDIT.names, dtype="str")
    return auditor.images.drop(columns=SCAN_ONLY_COLUMNS), findings


def merge_findings(sheet_findings: pd.DataFrame, image_findings: pd.DataFrame) -> pd.DataFrame:
    """Concatenate two AUDIT tables. Where both have a problem, keep the sheet's detailed row."""
    sheet_keys = pd.MultiIndex.from_frame(sheet_findings[["image", "problem"]])
    is_repeated = image_findings.set_index(["image", "problem"]).index.isin(sheet_keys)
    return pd.concat([sheet_findings, image_findings[~is_repeated]])


class _Auditor:
    """The audit's checks. Each records findings and excludes images, identified by row index."""

    def __init__(self, images: pd.DataFrame, labels: Mapping[str, Label]) -> None:
        self.images, self.labels = images, labels
        self.image_names = images["image"].tolist()
        self.image_ids = images["image_id"].tolist()
        self.given_roles = images["given_split"].tolist()
        self.grades = {name: images[f"label.{name}"].fillna(-1).to_numpy(int) for name in labels}
        self.findings: list[tuple[str, ...]] = []

    @property
    def included_images(self) -> pd.DataFrame:
        return self.images[self.images["excluded"] == ""]

    def exclude_invalid_files(self) -> None:
        """Report the index's exclusions, and exclude the files that have no usable image."""
        for row, reason in self.images["excluded"][self.images["excluded"] != ""].items():
            self._add_finding(row, reason, "excluded", "")
        invalid_files = self.images[self.images["problem"] != ""]
        for row, problem, detail in invalid_files[["problem", "detail"]].itertuples():
            self._add_finding(row, problem, "excluded", detail)
        self._exclude_rows(invalid_files.index, self.images["problem"])

    def exclude_placeholders(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """Exclude placeholder images, and drop their `pairs`, which must not link patients."""
        components = self._label_components(pairs[pairs["is_identical"]])
        patient_ids = self.images["patient_id"].where(self.images["patient_id"] != "")
        patient_counts = patient_ids.groupby(components).transform("nunique")
        rows = patient_counts.index[patient_counts > MAX_PATIENTS_PER_IMAGE]
        for row in rows:
            detail = f"It is filed under {patient_counts[row]} patients."
            self._add_finding(row, PLACEHOLDER, "excluded", detail)
        self._exclude_rows(rows, PLACEHOLDER)
        return pairs[~(pairs["first"].isin(rows) | pairs["second"].isin(rows))]

    def resolve_label_conflicts(self, pairs: pd.DataFrame, *, keep_conflicts: bool) -> None:
        """Report duplicates and exams whose labels differ, and exclude them unless kept."""
        images = self.included_images
        # Without a side, two grades at one visit may be those of the two eyes.
        exams = images["exam"][(images["side"] != "") & (images["patient_id"] != "")]
        exam_labels = [name for name, label in self.labels.items() if label.per_exam]
        action = "kept" if keep_conflicts else "excluded"
        for problem, groups, label_names in (
            (DUPLICATE_CONFLICT, self._label_components(pairs)[images.index], list(self.labels)),
            (EXAM_CONFLICT, exams, exam_labels),
        ):
            conflicts = self._find_conflicts(groups, label_names)
            for row, (other_row, detail) in sorted(conflicts.items()):
                if problem == DUPLICATE_CONFLICT:
                    detail = f"{self._describe_pair(row, other_row)} {detail}"
                elif not self.images.at[row, "visit"]:
                    detail += " If they are from different visits, name `columns.visit`."
                self._add_finding(row, problem, action, detail, other_row)
            if not keep_conflicts:
                self._exclude_rows(list(conflicts), problem)

    def exclude_duplicates(self, pairs: pd.DataFrame) -> None:
        """Keep one copy of each image: the most held out, then most labelled, then largest."""
        images = self.included_images
        priority = pd.DataFrame(
            {
                "split": rank_given_roles(images),
                "labels": images[[f"label.{name}" for name in self.labels]].notna().sum(axis=1),
                "area": images["width"] * images["height"],
                "name": -images.index.to_series(),
            }
        )
        ranked_rows = priority.sort_values(list(priority), ascending=False).index.to_series()
        eyes, has_id = self.images["eye"].tolist(), (self.images["patient_id"] != "").tolist()
        for problem, edges in ((DUPLICATE, pairs[pairs["is_identical"]]), (NEAR_DUPLICATE, pairs)):
            ranked_rows = ranked_rows[self.images["excluded"][ranked_rows] == ""]
            components = self._label_components(edges)[ranked_rows]
            best_rows = ranked_rows.groupby(components).transform("first")
            excluded_rows = []
            for row, best_row in best_rows[best_rows != ranked_rows].sort_index().items():
                detail = self._describe_pair(row, best_row)
                has_eye_mismatch = eyes[row] != eyes[best_row] and has_id[row] and has_id[best_row]
                crosses_split = self.given_roles[row] != self.given_roles[best_row]
                if problem == DUPLICATE or has_eye_mismatch or crosses_split:
                    excluded_rows.append(row)
                    self._add_finding(row, problem, "excluded", detail, best_row)
                else:  # they may be frames of one angiogram
                    self._add_finding(row, problem, "kept in one split", detail, best_row)
            self._exclude_rows(excluded_rows, problem)
        self._report_excluded_duplicates(pairs, images.index)

    def report_same_eye_frames(self, pairs: pd.DataFrame) -> None:
        """Report the near-identical frames of one eye, which stay included."""
        is_included = self.images["excluded"].eq("").to_numpy()
        pairs = pairs[is_included[pairs["first"]] & is_included[pairs["second"]]]
        for first_row, second_row, similarity in pairs[["first", "second", "similarity"]].values:
            detail = f"Similarity {similarity:.2f}."
            self._add_finding(int(second_row), SAME_EYE_FRAME, "kept", detail, int(first_row))

    def resolve_split_leaks(self) -> None:
        """Give all patients that duplicates link the most held-out of their given roles."""
        images = self.included_images
        ranks = rank_given_roles(images)
        group_ranks = ranks.groupby(images["group"]).transform("max")
        new_roles = group_ranks[group_ranks > ranks].map(dict(enumerate(SPLIT_ROLES)))
        for row, role in new_roles.items():
            detail = f"This patient, or one who shares a picture with them, is in the {role} set."
            self._add_finding(row, SPLIT_LEAK, f"moved to {role}", detail)
        if len(new_roles):
            self.images.loc[new_roles.index, "given_split"] = new_roles

    def _report_excluded_duplicates(self, pairs: pd.DataFrame, compared_rows: pd.Index) -> None:
        """Report the pairs with an image that had already been excluded for another reason."""
        reasons = self.images["excluded"]
        was_excluded = reasons.ne("").to_numpy() & ~self.images.index.isin(compared_rows)
        was_excluded &= reasons.ne(DUPLICATE_CONFLICT).to_numpy()
        for first_row, second_row, is_identical in pairs[
            ["first", "second", "is_identical"]
        ].to_numpy(int):
            if was_excluded[first_row] or was_excluded[second_row]:
                row, other_row = (
                    (second_row, first_row) if was_excluded[second_row] else (first_row, second_row)
                )
                detail = self._describe_pair(row, other_row)
                detail += " This one is left out for another reason."
                problem = DUPLICATE if is_identical else NEAR_DUPLICATE
                self._add_finding(row, problem, "excluded", detail, other_row)

    def _add_finding(
        self, row: int, problem: str, action: str, detail: str, other_row: int | None = None
    ) -> None:
        other_image = "" if other_row is None else self.image_names[other_row]
        self.findings.append((self.image_names[row], problem, other_image, action, detail))

    def _exclude_rows(self, rows: pd.Index | list[int], reason: str | pd.Series) -> None:
        self.images = exclude_images(self.images, self.images.index.to_series().isin(rows), reason)

    def _label_components(self, pairs: pd.DataFrame) -> pd.Series:
        sources, targets = pairs[["first", "second"]].to_numpy(int).T
        return pd.Series(label_components(len(self.images), sources, targets))

    def _find_conflicts(
        self, groups: pd.Series, label_names: list[str]
    ) -> dict[int, tuple[int, str]]:
        """Map each row of a group with differing labels to a row that differs, and a sentence."""
        conflicts: dict[int, tuple[int, str]] = {}
        for name in label_names:
            grades, codes = self.grades[name], self.labels[name].codes
            graded_groups = groups[grades[groups.index] >= 0]
            group_grades = pd.Series(grades[graded_groups.index], graded_groups.index).groupby(
                graded_groups
            )
            has_conflict = group_grades.transform("min") != group_grades.transform("max")
            conflicting_groups = graded_groups[has_conflict]
            for members in conflicting_groups.groupby(conflicting_groups).groups.values():
                rows = np.asarray(members)
                min_row, max_row = rows[grades[rows].argmin()], rows[grades[rows].argmax()]
                for row in rows:
                    other_row = max_row if grades[row] == grades[min_row] else min_row
                    code, other_code = codes[grades[row]], codes[grades[other_row]]
                    detail = f"'{name}' is {code} here and {other_code} there."
                    conflicts.setdefault(row, (other_row, detail))
        return conflicts

    def _describe_pair(self, row: int, other_row: int) -> str:
        is_same_file = self.image_ids[row] == self.image_ids[other_row]
        text = "The files are identical." if is_same_file else "The files show the same picture."
        role, other_role = self.given_roles[row], self.given_roles[other_row]
        if role and other_role and role != other_role:
            text += f" This one is in the {role} set and the other in the {other_role} set."
        return text
