"""`fundusflow predict`: grade new images with a saved model."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fundusflow.cli.arguments import check_output_path, resolve_image_paths, write_temporary_json
from fundusflow.config.cohort import CohortConfig, SourceConfig
from fundusflow.core.errors import UserError
from fundusflow.models.metadata import read_model_metadata
from fundusflow.project.loading import apply_layout
from fundusflow.project.proposal import propose_cohort
from fundusflow.runtime.environments import run_step
from fundusflow.runtime.machine import resolve_device


def predict_images(
    model_directory: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model's directory, such as models/final.")
    ],
    image_path: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A directory of images, or one image.")
    ],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")],
    sheet: Annotated[
        Path | None, typer.Option(help="A sheet that says which images show one eye at one visit.")
    ] = None,
    time_column: Annotated[
        str | None, typer.Option(help="The sheet's column of frame times, for a model of exams.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(help="Pretrained weights, for a model that holds only its head.")
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option()] = "auto",
) -> None:
    """Grade new images with a saved model. For research only: this is not a medical device."""
    metadata = read_model_metadata(model_directory)
    if weights and not metadata.pretrained_sha256:
        raise UserError(f"{model_directory} holds all its weights. Leave out --weights.")
    if time_column and metadata.unit == "image":
        raise UserError(f"{model_directory} grades single images. Leave out --time-column.")
    image_directory, names = resolve_image_paths(image_path)
    check_output_path(output)
    if sheet and sheet.resolve() == output.resolve():
        raise UserError(f"--output would overwrite your sheet {sheet}. Name another file.")
    if time_column and not sheet:
        raise UserError("--time-column needs a --sheet.")
    resolved_device = resolve_device(device)
    with write_temporary_json(names) as names_path:
        table_path = names_path.with_name("images.parquet")
        run_step(
            "analysis",
            "steps.new_images:index_new_images",
            input={"names": names_path},
            output={"images": table_path},
            model_directory=model_directory,
            image_directory=image_directory,
            source=_infer_source(image_directory, sheet) if sheet else None,
            time_column=time_column,
        )
        run_step(
            f"torch-{resolved_device}",
            "steps.prediction:predict_directory",
            input={"images": table_path} | ({"weights": weights} if weights else {}),
            output={"csv": output},
            model_directory=model_directory,
            image_directory=image_directory,
            device=resolved_device,
        )
    typer.echo(f"Wrote {output}.")


def _infer_source(image_directory: Path, sheet: Path) -> SourceConfig:
    """Return the settings that `init` would propose for the images and `sheet`, without labels."""
    proposal = propose_cohort(image_directory, sheet)
    if not proposal.is_joined:
        raise UserError(f"No column of {sheet} names the files. Add one, headed File.")
    return apply_layout(CohortConfig(**vars(proposal.config))).get_source().replace(labels={})
