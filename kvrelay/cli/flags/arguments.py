"""Rewrites a command's arguments before typer reads them, for what typer cannot do.

typer drops a repeated flag silently, and knows neither vLLM's spellings nor a flag with several values after it.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_sources import gives_model
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm import flags as vllm_flags

_SPACED = ("--api-key", "--served-model-name")  # vLLM takes several values after one of these.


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
            self._settle_model()
        return [*self._flags(), "--", *self._positional]

    def _read_flag(self, word: str, words: deque[str]) -> str | None:
        """Returns the flag if it ends the command: `--help`, or an unknown flag that typer then reports."""
        written, equals, attached = word.partition("=")
        flag = self._respell(written)
        option = self._options.get(flag)
        name = flag.lstrip("-").partition(".")[0]  # vLLM sets one key of a JSON value as --flag.key.
        is_model = flag == "--model" and self._takes_model
        if option is not None and option.is_eager:
            return flag
        value = attached if equals else None
        if value is None and (not option.is_flag if option else is_model or vllm_flags.takes_value(name)):
            if not words or self._respell(words[0]) in self._options:
                raise StartupError(f"{written} needs a value.")
            value = words.popleft()
        if is_model:
            self._positional.append(str(value))
        elif option is not None:
            self._given.append((flag, values := [] if value is None else [value]))
            if flag in _SPACED and option.multiple:
                values += _take_while(words, lambda it: not _is_flag(it))
        elif self._takes_model and (note := vllm_flags.judge(name, value, written, ServeConfig.model_fields)):
            self._warn(note)
            if value is not None and value.isdigit():
                _take_while(words, str.isdigit)  # A list of sizes.
        else:
            return written
        return None

    def _respell(self, written: str) -> str:
        flag = written.replace("_", "-")
        ours = f"--{vllm_flags.RENAMED.get(flag.lstrip('-'))}"
        return ours if _is_flag(flag) and ours in self._options else flag

    def _settle_model(self) -> None:
        """In `--api-key KEY WORD`, the word is MODEL if nothing else is. A wrong guess would make it a key."""
        runs = [(flag, values) for flag, values in self._given if len(values) > 1]
        if runs and not self._positional:
            (flag, values), file = runs[0], dict(self._given).get("--config")
            if len(runs) > 1 or gives_model(os.environ, Path(file[0]) if file else None):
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
            elif earlier_flag != flag:
                self._warn(f"{flag} overrides the {earlier_flag} before it.")
            elif earlier not in (None, values):
                self._warn(f"{flag} is repeated with another value. The last one counts.")
            latest[option.name] = flag, values
        return [word for flag, values in latest.values() for word in [f"{flag}={it}" for it in values] or [flag]]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _take_while(words: deque[str], test: Callable[[str], bool]) -> list[str]:
    taken = []
    while words and test(words[0]):
        taken.append(words.popleft())
    return taken
