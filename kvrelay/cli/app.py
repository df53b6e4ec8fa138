"""The commands. Each imports what it runs only when it is run, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli.flags import flags_from, plain_errors
from kvrelay.core.config import ENV_PREFIX, ServeConfig, load_config, variable_name

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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


def main() -> None:
    app(prog_name="kvrelay")
