"""Command-line flags made from the fields of a settings model, so that there is one list of them."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError

from kvrelay.cli.flags.headings import heading_of
from kvrelay.cli.terminal.safe_text import printable
from kvrelay.core.config import LIST_FIELDS, ServeConfig, variable_name
from kvrelay.core.config_values import json_list
from kvrelay.core.errors import StartupError

_Command = TypeVar("_Command", bound=Callable[..., None])
_Settings = TypeVar("_Settings", bound=BaseModel)
_SHAPES = {
    "lora_modules": "NAME=PATH",
    "limit_mm_per_prompt": "image=N",
    "allowed_media_domains": "HOST",
    "image": "PATH",
}


def flags_from(
    settings: type[BaseModel], names: Iterable[str] | None = None, heading: str | None = None
) -> Callable[[_Command], _Command]:
    """Gives a command's `**flags` one flag for each of those fields, or for all. A flag that is left out is None."""

    def decorate(command: _Command) -> _Command:
        own = inspect.signature(command).parameters.values()
        parameters = [
            *(_flag(settings, name, heading or heading_of(settings, name)) for name in names or settings.model_fields),
            *(p.replace(kind=p.KEYWORD_ONLY) for p in own if p.kind is not p.VAR_KEYWORD),
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def client_settings(settings: type[_Settings], flags: Mapping[str, Any]) -> _Settings:
    """Checks the flags of a command that talks to a server. Only the key may also come from a variable."""
    if (key := flags.get("api_key")) is None:  # `serve` reads the same variable, where it may list several keys.
        key = next(iter(json_list(os.environ.get(variable_name("api_key"), ""))), None)
    return checked_settings(settings, {**flags, "api_key": key})


def checked_settings(settings: type[_Settings], flags: Mapping[str, Any]) -> _Settings:
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, str) and any("\ud800" <= character <= "\udfff" for character in value):
            raise StartupError(f"Bad value for {_spelling(name)}: it is not valid UTF-8.")
    try:
        return settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "missing":
            raise StartupError(f"No {problem['loc'][0]} was given.") from None
        # The value is not quoted, as it may hold a secret.
        subject = f"Bad value for {_spelling(str(problem['loc'][0]))}: " if problem["loc"] else ""
        raise StartupError(f"{subject}{problem['msg'].removeprefix('Value error, ')}.") from None


def warn(words: str) -> None:
    typer.echo(printable(f"warning: {words}"), err=True)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag(settings: type[BaseModel], name: str, heading: str | None) -> inspect.Parameter:
    """Values stay text here. The settings model checks them, in the same way whatever their source."""
    field = settings.model_fields[name]
    if field.is_required():
        argument = typer.Argument(metavar=name.upper(), help=field.description, show_default=False)
        return _parameter(name, Annotated[str | None, argument])
    flag = _spelling(name)
    if field.annotation is bool:
        switch = flag if name.startswith("no_") else f"{flag}/{_spelling('no_' + name)}"
        words = f"{field.description}{' Default: on.' if field.default else ''}"
        return _parameter(name, Annotated[bool | None, typer.Option(switch, help=words, rich_help_panel=heading)])
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    shape = _SHAPES.get(name) or "|".join(choices) or ("N" if {int, float} & {*kinds} else "TEXT")
    default = "" if field.default in (None, {}) else f" Default: {field.default}."
    words = f"{field.description}{default}"
    if (settings is ServeConfig and name in LIST_FIELDS) or list[str] in kinds:
        shape += "" if name == "limit_mm_per_prompt" else "..."
        option = typer.Option(flag, metavar=shape, help=words, show_default=False, rich_help_panel=heading)
        return _parameter(name, Annotated[list[str] | None, option])
    option = typer.Option(flag, metavar=shape, help=words, show_default=False, rich_help_panel=heading)
    return _parameter(name, Annotated[str | None, option])
