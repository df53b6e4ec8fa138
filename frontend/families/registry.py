"""Every known reasoning parser, tool format and serving extension: ours, and other packages'."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType
from typing import TypeVar

from kvrelay.core.errors import StartupError
from kvrelay.frontend import families
from kvrelay.frontend.extensions import ServingExtension
from kvrelay.frontend.parsing.reasoning import ReasoningParser
from kvrelay.frontend.parsing.tools import ToolFormat

ENTRY_POINT_GROUP = "kvrelay.families"
GENERIC = ServingExtension()

Declaration = ReasoningParser | ToolFormat | ServingExtension
D = TypeVar("D", ReasoningParser, ToolFormat, ServingExtension)


class Registry:
    """Where two declarations claim a checkpoint equally, the later one wins, so a plug-in beats a built-in."""

    def __init__(self) -> None:
        self.reasoning_parsers: dict[str, ReasoningParser] = {}
        self.tool_formats: dict[str, ToolFormat] = {}
        self.extensions: dict[str, ServingExtension] = {}

    def register(self, item: Declaration | ModuleType) -> None:
        """Takes one declaration, or a module with any number at its top level."""
        if isinstance(item, ReasoningParser):
            _add(self.reasoning_parsers, item)
        elif isinstance(item, ToolFormat):
            _add(self.tool_formats, item)
        elif isinstance(item, ServingExtension):
            _add(self.extensions, item)
        elif isinstance(item, ModuleType):
            for value in vars(item).values():
                if isinstance(value, Declaration):
                    self.register(value)
        else:
            raise TypeError(f"{item!r} is not a module, a ReasoningParser, a ToolFormat or a ServingExtension")

    def extension_for_model(self, model_type: str | None) -> ServingExtension:
        return next((e for e in reversed(self.extensions.values()) if model_type in e.model_types), GENERIC)

    def extension_for_parser(self, name: str | None) -> ServingExtension:
        return next((e for e in reversed(self.extensions.values()) if name in e.reasoning_parsers), GENERIC)


def find(table: dict[str, D], name: str) -> D | None:
    """By name or alias. Case, `-` and `_` do not matter."""
    return next((item for item in table.values() if _plain(name) in map(_plain, _names(item))), None)


@cache
def load_registry() -> Registry:
    registry = Registry()
    for module in _built_in_modules():
        registry.register(module)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            registry.register(entry.load())
        except Exception as error:  # Serving without it would give wrong replies and no sign of why.
            raise StartupError(
                f"The plug-in {entry.name!r} ({entry.value}) is broken: {type(error).__name__}: {error}"
            ) from error
    return registry


def _built_in_modules() -> Iterator[ModuleType]:
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        if module.name.rpartition(".")[2] not in ("registry", "selection"):
            yield importlib.import_module(module.name)


def _add(table: dict[str, D], item: D) -> None:
    for name in _names(item):
        if (known := find(table, name)) is not None and known is not item:
            raise ValueError(f"the name {name!r} is taken")
    table[item.name] = item


def _names(item: Declaration) -> tuple[str, ...]:
    return item.name, *item.aliases


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
