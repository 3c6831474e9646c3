"""What `fundusflow check` prints about a cohort. This module imports no scientific library."""

from fundusflow.cohort.metadata import CohortSize
from fundusflow.core.records import Record


class Finding(Record):
    """A row of the AUDIT table. `image` is empty for a finding about the whole cohort."""

    image: str
    problem: str
    other_image: str
    action: str
    detail: str


class CountTable(Record):
    """Formatted counts of patients and images, by class (rows) and partition (columns)."""

    title: str
    header: list[str]
    rows: list[list[str]]


class CohortSurvey(Record):
    """The further problems of a cohort whose ingest fails."""

    errors: list[str] = []
    findings: list[Finding] = []


class CohortPreview(Record):
    """The content of a cohort's `work/preview.json`."""

    file_count: int
    frame_size_counts: dict[str, int]  # by "width × height", most frequent first
    unit_counts: dict[str, int]  # of the included patients, eyes, exams and images
    size: CohortSize
    findings: list[Finding]
    errors: list[str]
    warnings: list[str]
    tables: list[CountTable]
    core_gflops: float  # the measured speed of one core
