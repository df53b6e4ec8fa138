"""Rewrites a command's arguments before typer reads them, for what typer cannot do.

typer drops a repeated flag silently, and knows neither vLLM's spellings nor a flag with several values after it.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvrelay.core.config import FORMAT_FIELDS, VLLM_ARGS_FIELDS, ServeConfig
from kvrelay.core.config_sources import value_without_flag
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm import flags as vllm_flags
from kvrelay.core.vllm.arguments import is_flag as is_vllms_flag
from kvrelay.core.vllm.engine_flags import SHORT, arity, long_name

_SPACED = ("--api-key", "--served-model-name", "--allowed-media-domains")  # vLLM takes several values after one.
_ADAPTERS = "--lora-modules"  # So it does here, where their shape tells them from MODEL.


class Arguments:
    """One use only. `params` are the command's, and `warn` is told of each flag that has no effect."""

    def __init__(self, params: Sequence[Any], warn: Callable[[str], None], *, has_subcommands: bool) -> None:
        options = [param for param in params if param.param_type_name == "option"]
        self._options = {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}
        self._takes_model = any(param.name == "model" and param not in options for param in params)
        self._warn = warn
        self._has_subcommands = has_subcommands
        self._given: list[tuple[str, list[str]]] = []  # Each flag with its values. A switch has none.
        self._positional: list[str] = []
        self._theirs: list[tuple[str, list[str]]] = []  # vLLM's flags as they were written, with their values.
        self.passed_on: list[str] = []  # Those of them that go to vLLM's engine.

    def rewrite(self, arguments: Sequence[str]) -> list[str]:
        words = deque(arguments)
        while words and words[0] != "--" and (_is_flag(words[0]) or not self._has_subcommands):
            if not _is_flag(word := words.popleft()):
                self._positional.append(word)
            elif (last_word := self._read_flag(word, words)) is not None:
                return [last_word]
        if self._has_subcommands:
            return [*self._flags(), *words]
        self._positional += list(words)[1:]
        if self._takes_model:
            self._settle_theirs()
            self._settle_model()
        return [*self._flags(), "--", *self._positional]

    def _read_flag(self, word: str, words: deque[str]) -> str | None:
        """Returns the flag if it ends the command: `--help`, or an unknown flag that typer then reports."""
        written, equals, attached = word.partition("=")
        flag = self._respell(written)
        if self._takes_model and self._translate(flag, attached if equals else None, words):
            return None
        option = self._options.get(flag)
        is_model = flag == "--model" and self._takes_model
        if option is not None and option.is_eager:
            return flag
        value = attached if equals else None
        if option is not None and option.name in FORMAT_FIELDS and self._takes_model:  # The engine decides whose.
            self._theirs.append((written, [attached] if equals else _take_values(written, words)))
            return None
        if option is None and not is_model:
            if not (self._takes_model and vllm_flags.is_theirs(_name(written), ServeConfig.model_fields)):
                return written
            self._theirs.append((written, [attached] if equals else _take_values(written, words)))
            return None
        if value is None and not (option and option.is_flag):
            takes_flags = option is not None and option.name in VLLM_ARGS_FIELDS
            if not words or (self._respell(words[0]) in self._options and not takes_flags):
                raise StartupError(f"{written} needs a value.")
            value = words.popleft()
        if option is None:
            self._positional.append(str(value))
        else:
            self._given.append((flag, values := [] if value is None else [value]))
            if flag in _SPACED and option.multiple:
                values += _take_while(words, lambda it: not _is_flag(it))
            elif flag == _ADAPTERS:
                values += _take_while(words, lambda it: not _is_flag(it) and ("=" in it or it.startswith("{")))
        return None

    def _translate(self, flag: str, attached: str | None, words: deque[str]) -> bool:
        """Takes a flag of vLLM's that says what one of ours does, in another form."""
        has_value_next = "." in flag and attached is None and bool(words)
        ours = vllm_flags.translated(flag.removeprefix("--"), words[0] if has_value_next else attached)
        if ours is None or f"--{ours[0]}" not in self._options:
            return False
        if has_value_next:
            words.popleft()
        self._given.append((f"--{ours[0]}", [ours[1]]))
        return True

    def _respell(self, written: str) -> str:
        flag = written.replace("_", "-")
        ours = f"--{vllm_flags.RENAMED.get(flag.lstrip('-'))}"
        return ours if _is_flag(flag) and ours in self._options else flag

    def _setting(self, field: str) -> object:
        """Unchecked, from whichever source gives it."""
        flags = {flag: values[-1] for flag, values in self._given if values}
        file = Path(flags["--config"]) if "--config" in flags else None
        return flags.get(f"--{field}") or value_without_flag(field, os.environ, file)

    def _settle_theirs(self) -> None:
        runs_vllm = bool(self._theirs) and "--engine" in self._options and self._setting("engine") == "vllm"
        for written, values in self._theirs:
            if runs_vllm and arity(long_name(written)):
                self.passed_on += [("-" if _name(written) in SHORT else "--") + written.lstrip("-"), *values]
            elif (flag := self._respell(written)) in self._options:
                self._given.append((flag, values))
            else:
                self._warn(vllm_flags.judge(_name(written), next(iter(values), None), written, runs_vllm=runs_vllm))

    def _settle_model(self) -> None:
        """In `--api-key KEY WORD`, the word is MODEL if nothing else is. A wrong guess would make it a key."""
        runs = [(flag, values) for flag, values in self._given if len(values) > 1 and flag in _SPACED]
        if runs and not self._positional:
            flag, values = runs[0]
            if len(runs) > 1 or self._setting("model"):
                raise StartupError(
                    f"It is unclear whether MODEL is among the words after {flag}. Put MODEL first, or write {flag} "
                    "before each value."
                )
            self._positional.append(values.pop())
        self._positional = list(dict.fromkeys(self._positional))
        if len(self._positional) > 1:
            raise StartupError(f"MODEL is given more than once: {', '.join(map(repr, self._positional))}.")

    def _flags(self) -> list[str]:
        """Lists add up. Of any other flag the last counts, so that a script's caller can override its defaults."""
        latest: dict[str, tuple[str, list[str]]] = {}
        for flag, values in self._given:
            option = self._options[flag]
            earlier_flag, earlier = latest.get(option.name, (flag, None))
            if option.multiple:
                values = [*(earlier or ()), *values]
            elif option.name in VLLM_ARGS_FIELDS:
                values = ["\n".join([*(earlier or ()), *values])]
            elif earlier_flag != flag:
                self._warn(f"{flag} overrides the {earlier_flag} before it.")
            elif earlier not in (None, values):
                self._warn(f"{flag} is repeated with another value. The last one counts.")
            latest[option.name] = flag, values
        return [word for flag, values in latest.values() for word in [f"{flag}={it}" for it in values] or [flag]]


def _name(written: str) -> str:
    return written.lstrip("-").partition(".")[0].replace("_", "-")  # vLLM sets one key of a JSON value as --flag.key.


def _take_values(written: str, words: deque[str]) -> list[str]:
    """Those of one of vLLM's flags."""
    kind = arity(long_name(written)) or ("value" if vllm_flags.takes_value(_name(written)) else "switch")
    if kind == "switch" or written in ("-O0", "-O1", "-O2", "-O3"):
        return []
    if not words or is_vllms_flag(words[0]):
        raise StartupError(f"{written} needs a value.")
    if (first := words.popleft()).isdigit():
        return [first, *_take_while(words, str.isdigit)]  # A list of sizes ends before MODEL.
    return [first, *(_take_while(words, lambda it: not _is_flag(it)) if kind == "list" else ())]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _take_while(words: deque[str], test: Callable[[str], bool]) -> list[str]:
    taken = []
    while words and test(words[0]):
        taken.append(words.popleft())
    return taken
