"""The commands. `serve`'s flags are made from `ServeConfig`, so that there is one list of them."""

import inspect
import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kvrelay.cli.serve import run_cluster
from kvrelay.core.config import ENV_PREFIX, ServeConfig, flag_name, load_config, variable_name
from kvrelay.core.errors import StartupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _kvrelay() -> None:
    """A disaggregated LLM serving cluster."""


def serve(config: Path | None, **flags: Any) -> None:
    """Serve MODEL on this machine, until Ctrl-C.

    Each flag is also a key in the --config file, and a variable such as KVRELAY_PORT.
    """
    known = {variable_name(field) for field in ServeConfig.model_fields}
    for name in sorted(os.environ):
        if name.startswith(ENV_PREFIX) and name not in known:
            typer.echo(f"warning: {name} is not a setting, and has no effect.", err=True)
    try:
        raise typer.Exit(run_cluster(load_config(flags, os.environ, config)))
    except StartupError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here. `load_config` checks them, in the same way for all three sources."""
    if name == "model":
        return _parameter(name, Annotated[str | None, typer.Argument(help=field.description, show_default=False)])
    if field.annotation is bool:
        switch = f"{flag_name(name)}/{flag_name('no_' + name)}"
        return _parameter(name, Annotated[bool | None, typer.Option(switch, help=field.description)])
    kinds = get_args(field.annotation) or (field.annotation,)
    shape = "|".join(kinds) if get_origin(field.annotation) is Literal else "TEXT" if str in kinds else "N"
    default = "" if field.default is None else f" Default: {field.default}."
    option = typer.Option(flag_name(name), metavar=shape, help=f"{field.description}{default}", show_default=False)
    return _parameter(name, Annotated[str | None, option])


_parameters = [
    *(_flag(name, field) for name, field in ServeConfig.model_fields.items()),
    _parameter("config", Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]),
]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
app.command()(serve)


def main() -> None:
    app(prog_name="kvrelay")
