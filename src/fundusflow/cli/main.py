"""The entry point of the `fundusflow` command, and the table of its subcommands."""

import pkgutil
import sys
from collections.abc import Iterable

import typer

from fundusflow.core.errors import UserError, format_user_error

# Each subcommand's function, in the order of the help text.
COMMANDS = {
    "init": "fundusflow.cli.init:init_project",
    "prepare": "fundusflow.cli.run:prepare_offline",
    "check": "fundusflow.cli.check:check_project",
    "run": "fundusflow.cli.run:run_workflow",
    "timestamps": "fundusflow.cli.extraction:write_timestamps",
    "features": "fundusflow.cli.extraction:write_features",
    "predict": "fundusflow.cli.predict:predict_images",
    "release": "fundusflow.cli.releases:create_release",
    "verify": "fundusflow.cli.releases:verify_release",
    "diff": "fundusflow.cli.releases:diff_releases",
    "figures": "fundusflow.cli.releases:redraw_release",
}
# `run` passes its arguments to Snakemake.
CONTEXT_SETTINGS = {"run": {"allow_extra_args": True, "ignore_unknown_options": True}}


def build_app(command_names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Return the Typer application with these subcommands, importing only their modules."""
    app = typer.Typer(
        help="From retinal images and a sheet of grades to a paper's tables and figures.",
        callback=lambda: None,  # or Typer would treat a single subcommand as the whole program
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in command_names:
        register_command = app.command(name, context_settings=CONTEXT_SETTINGS.get(name))
        register_command(pkgutil.resolve_name(COMMANDS[name]))
    return app


def main() -> None:
    """Run the subcommand in `sys.argv`. A user error prints one message and exits with status 2."""
    app = build_app(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)
    try:
        app(prog_name="fundusflow")
    except (UserError, OSError) as error:
        if (message := format_user_error(error)) is None:
            raise
        print(f"fundusflow: {message}", file=sys.stderr)
        sys.exit(2)
