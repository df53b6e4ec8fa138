"""The commands. Each imports what it runs only when it is run, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.cli.chat_settings import ChatSettings
from kvrelay.cli.flags import client_settings, flags_from, plain_errors
from kvrelay.core.config import ENV_PREFIX, ServeConfig, load_config, variable_name
from kvrelay.core.errors import StartupError

_Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with plots.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_bench = typer.Typer(subcommand_metavar="[compare FILE...]")
app.add_typer(_bench, name="bench")


@app.callback()
def _kvrelay() -> None:
    """A disaggregated LLM serving cluster."""


@app.command()
@flags_from(ServeConfig)
def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")] = None, **flags: Any
) -> None:
    """Serve MODEL on this machine, until Ctrl-C.

    Each flag is also a key in the --config file, and a variable such as KVRELAY_PORT.
    """
    from kvrelay.cli.serve import run_cluster

    known = {variable_name(field) for field in ServeConfig.model_fields}
    for name in sorted(os.environ):
        if name.startswith(ENV_PREFIX) and name not in known:
            typer.echo(f"warning: {name} is not a setting, and has no effect.", err=True)
    with plain_errors():
        raise typer.Exit(run_cluster(load_config(flags, os.environ, config)))


@app.command()
@flags_from(ChatSettings)
def chat(**flags: Any) -> None:
    """Chat with a running server. From a pipe, each line is a turn."""
    from kvrelay.cli.chat import run_chat

    with plain_errors():
        raise typer.Exit(run_chat(client_settings(ChatSettings, flags)))


@_bench.callback(invoke_without_command=True)
@flags_from(BenchSettings)
def bench(
    context: typer.Context,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the run as JSON.")] = None,
    html: _Html = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the run as JSON, in place of the table.")] = False,
    **flags: Any,
) -> None:
    """Load-test any OpenAI-compatible server."""
    from kvrelay.cli.bench import run_bench

    with plain_errors():
        if context.invoked_subcommand is None:
            raise typer.Exit(run_bench(client_settings(BenchSettings, flags), save, html, as_json))
        if save or html or as_json or any(value is not None for value in flags.values()):
            raise StartupError("`compare` starts no run, and takes no flag before it. Put --html after it.")


@_bench.command()
def compare(
    files: Annotated[list[Path], typer.Argument(help="Runs that --save wrote.", show_default=False)], html: _Html = None
) -> None:
    """Put saved runs side by side."""
    from kvrelay.cli.bench import compare_runs

    with plain_errors():
        compare_runs(files, html)


def main() -> None:
    app(prog_name="kvrelay")
