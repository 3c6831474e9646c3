"""The commands that extract a table from a directory of images: `features` and `timestamps`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fundusflow.cli.arguments import check_output_path, resolve_image_paths, write_temporary_json
from fundusflow.config.cohort import FeatureConfig, FeatureSet, TimingConfig
from fundusflow.core.errors import UserError
from fundusflow.project.inputs import TIMER_REVIEW_FILES, find_overwritten_sheets
from fundusflow.runtime.environments import run_step
from fundusflow.runtime.features import build_feature_config, run_feature_library

EXPORT_BATCH_SIZE = 200  # the files whose regions are on disk at the same time


def write_features(
    path: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A directory of images, or one image.")
    ],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")],
    feature_set: Annotated[
        FeatureSet,
        typer.Option("--set", help="The feature set. pyfeats takes minutes on a large photograph."),
    ] = "texture",
    region: Annotated[
        Literal["retina", "whole"], typer.Option(help="The retina alone, or the frame as it is.")
    ] = "retina",
    channel: Annotated[
        Literal["grey", "red", "green", "blue"], typer.Option(help="The plane of a colour image.")
    ] = "grey",
    grey: Annotated[
        Literal["bt601", "bt709", "mean"], typer.Option(help="How grey weights the channels.")
    ] = "bt601",
    scale: Annotated[
        bool, typer.Option("--scale", help="Give the Gabor filters levels of -0.5 to 0.5.")
    ] = False,
    diameter: Annotated[
        int | None, typer.Option(min=64, help="Resample each retina to this many pixels across.")
    ] = None,
    parameters: Annotated[Path | None, typer.Option(help="A pyradiomics parameter file.")] = None,
    core_count: Annotated[
        int | None,
        typer.Option("--cores", min=1, help="How many images at once.", show_default="all cores"),
    ] = None,
) -> None:
    """Write a row of texture features for each image in a directory."""
    config = build_feature_config(
        set=feature_set,
        region=region,
        channel=channel,
        grey=grey,
        scale=scale,
        diameter=diameter,
        parameters=parameters,
    )
    image_directory, file_names = resolve_image_paths(path)
    check_output_path(output)
    if config.set == "texture":
        with write_temporary_json(file_names) as names_path:
            run_step(
                "analysis",
                "steps.features:write_directory_texture",
                input={"names": names_path},
                output={"csv": output},
                thread_count=core_count,
                image_directory=image_directory,
                config=config,
            )
    else:
        rows = _compute_library_rows(image_directory, file_names, config, core_count)
        with write_temporary_json(rows) as rows_path:
            run_step(
                "analysis",
                "steps.features:write_feature_csv",
                input={"rows": rows_path},
                output={"csv": output},
            )
    typer.echo(f"Wrote {output}.")


def _compute_library_rows(
    image_directory: Path, file_names: list[str], config: FeatureConfig, core_count: int | None
) -> dict[str, dict[str, float]]:
    """Export the regions and run pyfeats or pyradiomics on them, one batch of files at a time."""
    rows: dict[str, dict[str, float]] = {}
    for start in range(0, len(file_names), EXPORT_BATCH_SIZE):
        stop = start + EXPORT_BATCH_SIZE
        with write_temporary_json(file_names[start:stop]) as names_path:
            export_directory = names_path.with_name("regions")
            run_step(
                "analysis",
                "steps.features:export_directory_regions",
                input={"names": names_path},
                output={"regions": export_directory},
                thread_count=core_count,
                image_directory=image_directory,
                config=config,
            )
            rows |= run_feature_library(export_directory, config, core_count)
        if stop < len(file_names):
            typer.echo(f"{stop} of {len(file_names)} files", err=True)
    return rows


def write_timestamps(
    path: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A directory of angiograms, or one frame.")
    ],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")],
    box: Annotated[
        tuple[int, int, int, int] | None,
        typer.Option(metavar="LEFT TOP RIGHT BOTTOM", help="Read the timer here, in pixels."),
    ] = None,
    corrections: Annotated[
        Path | None,
        typer.Option(help="A sheet of `image` and `true_time` that overrides the other sources."),
    ] = None,
    review_directory: Annotated[
        Path | None,
        typer.Option("--review", help="A directory for the review page and the sample to check."),
    ] = None,
    sample_size: Annotated[
        int, typer.Option("--sample", min=0, help="How many frames to sample for checking.")
    ] = 150,
    checked_sample: Annotated[
        Path | None,
        typer.Option("--checked", help="Your filled-in sample, to report the accuracy."),
    ] = None,
    max_seconds: Annotated[
        float, typer.Option("--longest", min=1, help="The longest valid time, in seconds.")
    ] = 3600,
    core_count: Annotated[
        int | None,
        typer.Option("--cores", min=1, help="How many cores to use.", show_default="all"),
    ] = None,
) -> None:
    """Write each frame's time since injection, from its DICOM tags or its burned-in timer."""
    image_directory, file_names = resolve_image_paths(path)
    outputs, csv_paths = {"csv": output}, [output]
    if review_directory:
        outputs["review"] = review_directory
        csv_paths += [review_directory / name for name in TIMER_REVIEW_FILES if ".csv" in name]
    for csv_path in csv_paths:
        check_output_path(csv_path)
    if box and min(box) < 0:
        raise UserError(f"--box: {list(box)} has a negative coordinate.")
    for option, sheet_path in (("corrections", corrections), ("checked", checked_sample)):
        if sheet_path and not sheet_path.is_file():
            raise UserError(f"--{option}: there is no file {sheet_path}.")
    config = TimingConfig(
        corrections=corrections,
        box=list(box) if box else None,
        longest=max_seconds,
        sample=sample_size,
        checked=checked_sample,
    )
    if problem := next(find_overwritten_sheets(config, csv_paths), None):
        raise UserError(f"--{problem}")
    with write_temporary_json(file_names) as names_path:
        run_step(
            "analysis",
            "steps.timing:write_directory_timestamps",
            input={"names": names_path},
            output=outputs,
            thread_count=core_count,
            image_directory=image_directory,
            config=config,
        )
    review_note = f" and {review_directory / TIMER_REVIEW_FILES[0]}" if review_directory else ""
    typer.echo(f"Wrote {output}{review_note}.")
