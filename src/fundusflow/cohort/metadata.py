"""What ingest records about a cohort as a whole. This module imports no scientific library."""

from pydantic import Field

from fundusflow.config.labels import Label
from fundusflow.core.records import Record


class CohortSize(Record):
    """The size of the included images, from which time and memory are estimated."""

    images: int = 0
    exams: int = 0
    megapixels: float = 0  # per image
    given_test_fraction: float = 0  # of the images, if the cohort has its own split


class GraderAgreement(Record):
    """Inter-grader agreement on one label. A statistic that is undefined is None."""

    grader_count: int = Field(validation_alias="graders", serialization_alias="graders")
    subject_count: int = Field(validation_alias="subjects", serialization_alias="subjects")
    kappa: float | None = None  # Fleiss' kappa
    percent_agreement: float | None = None  # of subjects on which all graders agree
    percent_pairwise: float | None = None  # of pairs of graders that agree


class SheetMetadata(Record):
    """What indexing learns from the sheet."""

    labels: dict[str, Label]
    agreement: dict[str, GraderAgreement]
    warnings: list[str]
    has_patient_ids: bool
    sheet_sha256: str | None


class CohortMetadata(SheetMetadata):
    """The content of a cohort's `work/metadata.json`."""

    file_count: int
    images_hash: str
    size: CohortSize
