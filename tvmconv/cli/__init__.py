"""The `tvmconv` command. Each subcommand is a function, listed here."""

from typing import Annotated
lazy from importlib.metadata import version

import typer

from tvmconv.cli.bench import bench
from tvmconv.cli.common import simplify_warnings
from tvmconv.cli.export import compile_model, export
from tvmconv.cli.run import run
from tvmconv.cli.show import show
from tvmconv.cli.tune import best, tune

app = typer.Typer(
    help="Run, tune and cross-compile convolutional networks and their layers on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"tvmconv {version('tvmconv')}")
        raise typer.Exit


@app.callback()
def _prepare_command(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    context.with_resource(simplify_warnings())


app.command()(run)
app.command("compile")(compile_model)
for command in (bench, tune, best, export, show):
    app.command()(command)
