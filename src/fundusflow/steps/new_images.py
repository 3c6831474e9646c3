"""The ingest of `fundusflow predict`. It needs the analysis environment, for Tesseract."""

from pathlib import Path

from fundusflow.cohort.ingest import ingest_directory
from fundusflow.config.cohort import SourceConfig
from fundusflow.core.files import read_json
from fundusflow.core.job import Job
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import NUMBER, TEXT, TableSchema, write_table
from fundusflow.models.metadata import read_model_metadata
from fundusflow.timing.timestamps import assign_exams, read_exam_times

# Private. One row per file or DICOM frame.
NEW_IMAGES = TableSchema(
    dict.fromkeys(("image", "image_id", "field", "excluded"), TEXT),
    optional={"exam": TEXT, "seconds": NUMBER},
)


@validate_settings
def index_new_images(
    job: Job,
    *,
    model_directory: Path,
    image_directory: Path,
    source: SourceConfig | None = None,
    time_column: str | None = None,
) -> None:
    """Ingest the files in the input `names` with the preprocessing of the model's cohort.

    Each image gets its `exam` if `source` has a sheet, and for a model of exams also its `seconds`.
    """
    metadata, has_sheet = read_model_metadata(model_directory), source is not None
    table = ingest_directory(
        image_directory,
        read_json(job.input["names"]),
        source,
        timer_boxes=metadata.timer_boxes,
        thread_count=job.threads,
    ).table
    if metadata.unit == "exam":
        times = read_exam_times(
            image_directory,
            table,
            has_sheet=has_sheet,
            timer_boxes=metadata.timer_boxes,
            max_seconds=metadata.max_seconds,
            column=time_column,
            thread_count=job.threads,
        )
        table = table.assign(**times[["exam", "seconds", "excluded"]])
    elif has_sheet:
        table = table.assign(exam=assign_exams(table, has_sheet=True, by_series=False))
    columns = [*NEW_IMAGES.names, *NEW_IMAGES.optional]
    write_table(table.filter(columns), job.output["images"], NEW_IMAGES)
