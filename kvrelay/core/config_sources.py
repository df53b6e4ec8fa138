"""Reads the settings from flags, variables and a config file, and names the source of a bad one."""

import difflib
import json
import logging
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvrelay.core.config import FORMAT_FIELDS, KEY_FIELDS, VLLM_ARGS_FIELDS, ServeConfig, flag_name, variable_name
from kvrelay.core.config_values import without_repeats
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm import flags as vllm_flags
from kvrelay.core.vllm.arguments import normalized, overridden, without
from kvrelay.core.vllm.engine_flags import arity, long_name
from kvrelay.core.vllm_settings import check_engine_settings

logger = logging.getLogger(__name__)

# By field: its value, and the words that tell the user where it came from. A key of vLLM's is here as "--name",
# until `settle_vllm_keys` knows the engine.
Given = dict[str, tuple[Any, str]]
_Warn = Callable[[str], None]  # Is told of each key that has no effect.


def load_config(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: Path | None = None,
    warn: _Warn = logger.warning,
    passed_on: Sequence[str] = (),
) -> ServeConfig:
    """Merges the three sources: a flag beats a variable, which beats the file. `passed_on` are flags for vLLM."""
    return _merge(flags, environ, read_config_file(file) if file else {}, warn, passed_on)


def value_without_flag(field: str, environ: Mapping[str, str], file: Path | None) -> object:
    """What a variable or the file gives, unchecked."""
    return environ.get(variable_name(field)) or (read_config_file(file) if file else {}).get(field, [None])[0]


def load_settings(settings: Mapping[str, Any], environ: Mapping[str, str], origin: str) -> ServeConfig:
    """For a config file's keys that come as a mapping, as from Ray Serve. A variable beats a key."""
    return _merge({}, environ, _by_field(settings.items(), origin), logger.warning)


def _merge(
    flags: Mapping[str, Any], environ: Mapping[str, str], given: Given, warn: _Warn, passed_on: Sequence[str] = ()
) -> ServeConfig:
    for field in ServeConfig.model_fields:
        if flags.get(field) is not None:
            given[field] = flags[field], flag_name(field)
        elif value := environ.get(variable_name(field)):
            given[field] = value, variable_name(field)
    if "model" not in given:
        raise StartupError("No model was given. Run `kvrelay serve MODEL` with a hub name or a folder.")
    return validate(settle_vllm_keys(given, warn, passed_on=passed_on))


def settle_vllm_keys(
    given: Given, warn: _Warn, running: ServeConfig | None = None, passed_on: Sequence[str] = ()
) -> Given:
    """With `--engine vllm`, the keys of its engine join `vllm_args`. Any other key of vLLM's is noted or refused."""
    ours = {field: it for field, it in given.items() if not field.startswith("--")}
    theirs = {key[2:]: it for key, it in given.items() if key.startswith("--")}
    for name, (value, source) in list(theirs.items()):
        if translation := vllm_flags.translated(*_as_flag(name, value)):
            ours[translation[0].replace("-", "_")] = translation[1], source
            del theirs[name]
    runs_vllm = (given["engine"][0] if "engine" in given else running and running.engine) == "vllm"
    passed = {name: it for name, it in theirs.items() if runs_vllm and arity(long_name(name))}
    for name, (value, source) in theirs.items():
        if name not in passed:
            warn(vllm_flags.judge(*_as_flag(name, value), source, runs_vllm=runs_vllm))
    if runs_vllm and "load_format" in ours and not _is_our_load_format(ours["load_format"][0]):
        passed["load-format"], ours["load_format"] = ours["load_format"], ("auto", "")
    elif runs_vllm and "load_format" in ours and running and running.vllm_args:
        passed["load-format"] = None, ""  # It replaces one of vLLM's formats too.
    for field in FORMAT_FIELDS if runs_vllm else ():
        if field in ours:
            passed[field.replace("_", "-")], ours[field] = ours[field], (ServeConfig.model_fields[field].default, "")
    if not (passed or passed_on):
        return ours
    words = shlex.split(running.vllm_args or "") if running and "vllm_args" not in ours else []
    for name, (value, source) in passed.items():
        name = long_name(name)
        words = without(words, name) if value is None else overridden(words, _checked(_as_words(name, value), source))
    value, source = ours.get("vllm_args", (None, "vLLM's flags"))
    words = overridden(overridden(words, _checked(value, source)), _checked(shlex.join(passed_on), "vLLM's flags"))
    return ours | {"vllm_args": (shlex.join(words), "vLLM's flags")}


def validate(given: Given) -> ServeConfig:
    try:
        config = ServeConfig(**{field: value for field, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        value, source = given[str(problem["loc"][0])]
        reason = problem["ctx"]["error"] if problem["type"] == "value_error" else problem["msg"]
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        quoted = "" if problem["loc"][0] in ("api_key", "otlp_traces_endpoint", *VLLM_ARGS_FIELDS) else f" {value!r}"
        raise StartupError(f"Bad value{quoted} for {source}: {reason}.") from None
    if config.has_api_key and config.no_api_key:
        field = next(it for it in KEY_FIELDS if getattr(config, it))
        sources = f"{given[field][1]} and {given['no_api_key'][1]}"
        raise StartupError(f"Give {flag_name(field)} or --no-api-key, not both. They come from {sources}.")
    check_engine_settings(config, lambda field: given[field][1])
    return config


def read_config_file(file: Path) -> Given:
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
    return _by_field(((_as_text(key), _as_value(key, value, file)) for key, value in pairs), file)


def _by_field(pairs: Iterable[tuple[Any, Any]], origin: object) -> Given:
    settings: Given = {}
    for key, value in pairs:
        name, source = str(key).replace("_", "-"), f"{key!r} in {origin}"
        field = vllm_flags.RENAMED.get(name, name).replace("-", "_")
        if field not in ServeConfig.model_fields:
            if "." in name or not vllm_flags.is_theirs(name, ServeConfig.model_fields):
                raise _unknown_key(name, source)
            field = f"--{name}"
        if field in settings:
            raise StartupError(f"The key {key!r} is in {origin} twice.")
        settings[field] = value, source
    return settings


def _unknown_key(name: str, source: str) -> StartupError:
    close = difflib.get_close_matches(name.replace("-", "_"), ServeConfig.model_fields, n=1)
    hint = f" Did you mean {close[0].replace('_', '-')!r}?" if close else ""
    return StartupError(f"Unknown key {source}.{hint}")


def _is_our_load_format(value: object) -> bool:
    return value in (None, "auto", "dummy", "hf", "safetensors")


def _checked(value: object, source: str) -> list[str]:
    try:
        return shlex.split(normalized(value) or "")
    except ValueError as error:
        raise StartupError(f"Bad value for {source}: {error}.") from None


def _as_words(name: str, value: object) -> list[str]:
    """A key of vLLM's engine, as its command line has it."""
    if arity(name) == "switch" and (flag := _as_flag(name, value))[1] is None:
        return [f"--{flag[0]}"]
    items = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(it) if isinstance(it, dict) else str(it) for it in items)]


def _as_value(key: yaml.Node, node: yaml.Node, file: Path) -> Any:
    """vLLM reads a mapping as JSON, which has types and any depth."""
    if isinstance(node, yaml.MappingNode):
        try:
            without_repeats((str(_as_text(name, depth=0)), item) for name, item in node.value)
        except ValueError as error:
            raise StartupError(f"Bad value for {key.value!r} in {file}: {error}.") from None
    if not (isinstance(node, yaml.MappingNode) and arity(long_name(str(_as_text(key))))):
        return _as_text(node)
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError):
        raise StartupError(f"The value of {key.value!r} in {file} cannot be written as JSON.") from None


def _as_flag(name: str, value: object) -> tuple[str, str | None]:
    is_on = False if value is None else yaml.SafeLoader.bool_values.get(str(value).lower())
    return (name, str(value)) if is_on is None else (name if is_on else f"no-{name}", None)


def _as_text(node: yaml.Node, *, depth: int = 2) -> Any:
    """A value as it was typed, as a flag's is. YAML would read the key 0123 as 83, and the revision 1.10 as 1.1."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and depth:
        return [_as_text(item, depth=depth - 1) for item in node.value]
    if isinstance(node, yaml.MappingNode) and depth:
        return {str(_as_text(key, depth=0)): _as_text(item, depth=depth - 1) for key, item in node.value}
    return {}  # No setting takes a deeper value, and its check says so.
