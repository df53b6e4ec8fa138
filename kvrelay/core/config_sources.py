"""Reads the settings from flags, variables and a config file, and names the source of a bad one."""

import difflib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvrelay.core.config import ServeConfig, flag_name, variable_name
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm import flags as vllm_flags

logger = logging.getLogger(__name__)

Given = dict[str, tuple[Any, str]]  # By field: its value, and the words that tell the user where it came from.
_Warn = Callable[[str], None]  # Is told of each key that has no effect.


def load_config(
    flags: Mapping[str, Any], environ: Mapping[str, str], file: Path | None = None, warn: _Warn = logger.warning
) -> ServeConfig:
    """Merges the three sources: a flag beats a variable, which beats the file."""
    return _merge(flags, environ, read_config_file(file, warn) if file else {})


def gives_model(environ: Mapping[str, str], file: Path | None) -> bool:
    return bool(environ.get(variable_name("model")) or (file and "model" in read_config_file(file, lambda _: None)))


def load_settings(settings: Mapping[str, Any], environ: Mapping[str, str], origin: str) -> ServeConfig:
    """For a config file's keys that come as a mapping, as from Ray Serve. A variable beats a key."""
    return _merge({}, environ, _by_field(settings.items(), origin, logger.warning))


def _merge(flags: Mapping[str, Any], environ: Mapping[str, str], given: Given) -> ServeConfig:
    for field in ServeConfig.model_fields:
        if flags.get(field) is not None:
            given[field] = flags[field], flag_name(field)
        elif value := environ.get(variable_name(field)):
            given[field] = value, variable_name(field)
    if "model" not in given:
        raise StartupError("No model was given. Run `kvrelay serve MODEL` with a hub name or a folder.")
    return validate(given)


def validate(given: Given) -> ServeConfig:
    try:
        config = ServeConfig(**{field: value for field, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        value, source = given[str(problem["loc"][0])]
        reason = problem["ctx"]["error"] if problem["type"] == "value_error" else problem["msg"]
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        quoted = "" if problem["loc"][0] == "api_key" else f" {value!r}"
        raise StartupError(f"Bad value{quoted} for {source}: {reason}.") from None
    if config.has_api_key and config.no_api_key:
        field = "api_key" if config.api_key else "api_key_file"
        sources = f"{given[field][1]} and {given['no_api_key'][1]}"
        raise StartupError(f"Give {flag_name(field)} or --no-api-key, not both. They come from {sources}.")
    return config


def read_config_file(file: Path, warn: _Warn) -> Given:
    try:
        content = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"Cannot read the config file {file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        mark = error.context_mark or error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if isinstance(error, yaml.composer.ComposerError) and error.context is None:  # An undefined alias.
            problem = "a value that begins with * needs quotes"
        raise StartupError(
            f"{file} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}."
        ) from None
    except yaml.YAMLError as error:
        raise StartupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, yaml.MappingNode | None):
        raise StartupError(f"{file} must hold `key: value` lines.")
    pairs = content.value if content else ()
    return _by_field(((_as_text(key), _as_text(value)) for key, value in pairs), file, warn)


def _by_field(pairs: Iterable[tuple[Any, Any]], origin: object, warn: _Warn) -> Given:
    settings: Given = {}
    for key, value in pairs:
        name, source = str(key).replace("_", "-"), f"{key!r} in {origin}"
        if (field := vllm_flags.RENAMED.get(name, name).replace("-", "_")) in settings:
            raise StartupError(f"The key {key!r} is in {origin} twice.")
        if field in ServeConfig.model_fields:
            settings[field] = value, source
        elif words := vllm_flags.judge(*_as_flag(name, value), source, ServeConfig.model_fields):
            warn(words)
        else:
            close = difflib.get_close_matches(field, ServeConfig.model_fields, n=1)
            hint = f" Did you mean {close[0].replace('_', '-')!r}?" if close else ""
            raise StartupError(f"Unknown key {key!r} in {origin}.{hint}")
    return settings


def _as_flag(name: str, value: object) -> tuple[str, str | None]:
    is_on = False if value is None else yaml.SafeLoader.bool_values.get(str(value).lower())
    return (name, str(value)) if is_on is None else (name if is_on else f"no-{name}", None)


def _as_text(node: yaml.Node, *, nested: bool = False) -> Any:
    """A value as it was typed, as a flag's is. YAML would read the key 0123 as 83, and the revision 1.10 as 1.1."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_as_text(item, nested=True) for item in node.value]
    if isinstance(node, yaml.MappingNode) and not nested:
        return {str(_as_text(key, nested=True)): _as_text(item, nested=True) for key, item in node.value}
    return {}  # No setting takes a deeper value, and its check says so.
