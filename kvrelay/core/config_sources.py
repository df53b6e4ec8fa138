"""Reads the settings from flags, variables and a config file, and names the source of a bad one."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvrelay.core.config import ServeConfig, flag_name, variable_name
from kvrelay.core.errors import StartupError


def load_config(flags: Mapping[str, Any], environ: Mapping[str, str], file: Path | None = None) -> ServeConfig:
    """Merges the three sources: a flag beats a variable, which beats the file."""
    return _merge(flags, environ, _read_file(file) if file else {})


def load_settings(settings: Mapping[str, Any], environ: Mapping[str, str], origin: str) -> ServeConfig:
    """For a config file's keys that come by another way. A variable beats one."""
    return _merge({}, environ, _by_field(settings.items(), origin))


def _merge(flags: Mapping[str, Any], environ: Mapping[str, str], given: dict[str, tuple[Any, str]]) -> ServeConfig:
    for field in ServeConfig.model_fields:
        if flags.get(field) is not None:
            given[field] = flags[field], flag_name(field)
        elif value := environ.get(variable_name(field)):
            given[field] = value, variable_name(field)
    if "model" not in given:
        raise StartupError("No model was given. Run `kvrelay serve MODEL` with a hub name or a folder.")
    try:
        config = ServeConfig(**{field: value for field, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        value, source = given[str(problem["loc"][0])]
        reason = problem["msg"].removeprefix("Value error, ")
        quoted = "" if problem["loc"][0] == "api_key" else f" {value!r}"
        raise StartupError(f"Bad value{quoted} for {source}: {reason}.") from None
    if config.api_key and config.no_api_key:
        sources = f"{given['api_key'][1]} and {given['no_api_key'][1]}"
        raise StartupError(f"Give --api-key or --no-api-key, not both. They come from {sources}.")
    return config


def _read_file(file: Path) -> dict[str, tuple[Any, str]]:
    try:
        content = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"Cannot read the config file {file}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, yaml.MappingNode | None):
        raise StartupError(f"{file} must hold `key: value` lines.")
    return _by_field(((_as_text(key), _as_text(value)) for key, value in content.value), file) if content else {}


def _by_field(pairs: Iterable[tuple[Any, Any]], origin: object) -> dict[str, tuple[Any, str]]:
    """Each setting's value, and the words that tell the user where it came from."""
    settings: dict[str, tuple[Any, str]] = {}
    for key, value in pairs:
        if (field := str(key).replace("-", "_")) in settings:
            raise StartupError(f"The key {key!r} is in {origin} twice.")
        if field not in ServeConfig.model_fields:
            close = difflib.get_close_matches(field, ServeConfig.model_fields, n=1)
            hint = f" Did you mean {close[0].replace('_', '-')!r}?" if close else ""
            raise StartupError(f"Unknown key {key!r} in {origin}.{hint}")
        settings[field] = value, f"{key!r} in {origin}"
    return settings


def _as_text(node: yaml.Node, *, nested: bool = False) -> Any:
    """A value as it was typed, as a flag's is. YAML would read the key 0123 as 83, and the revision 1.10 as 1.1."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_as_text(item, nested=True) for item in node.value]
    if isinstance(node, yaml.MappingNode) and not nested:
        return {str(_as_text(key, nested=True)): _as_text(item, nested=True) for key, item in node.value}
    return {}  # No setting takes a deeper value, and its check says so.
