"""OpenAI's built-in tools that the client runs. A model sees each as a function. Each has its own type of item."""

from dataclasses import dataclass
from typing import Any

from jsonschema_rs import is_valid

_TEXTS = {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"type": "integer", "description": "The longest that it may take, in milliseconds."}


@dataclass(frozen=True, slots=True)
class BuiltIn:
    description: str
    properties: dict[str, Any]
    required: tuple[str, ...]
    field: str  # Of the call's item, which holds the arguments.
    blank: dict[str, Any]  # What the API requires there, with the values of a call that has not given them.

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": self.properties, "required": list(self.required)}

    def as_function(self) -> dict[str, Any]:
        return {"description": self.description, "parameters": self.schema}

    def fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in the item's shape. An invalid one counts as not given."""
        given = self._given(arguments).items()
        return self.blank | {name: it for name, it in given if is_valid(self.properties.get(name, {}), it)}

    def is_complete(self, arguments: dict[str, Any]) -> bool:
        return is_valid(self.schema, self._given(arguments))

    def _given(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if isinstance(inner := arguments.get(self.field), dict):  # From a model that knows the item.
            arguments = inner
        if isinstance(command := arguments.get("commands"), str):
            arguments = arguments | {"commands": [command]}
        return {name: value for name, value in arguments.items() if value is not None}


BUILT_IN = {
    "shell": BuiltIn(
        "Runs shell commands, one after another.",
        {
            "commands": _TEXTS,
            "timeout_ms": _TIMEOUT,
            "max_output_length": {"type": "integer", "description": "The most characters of output to return."},
        },
        ("commands",),
        "action",
        {"commands": []},
    ),
    "local_shell": BuiltIn(
        "Runs a program on the user's machine.",
        {
            "command": _TEXTS | {"description": 'The program and its arguments, such as ["bash", "-lc", "ls"].'},
            "working_directory": {"type": "string"},
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
            "timeout_ms": _TIMEOUT,
        },
        ("command",),
        "action",
        {"type": "exec", "command": [], "env": {}},
    ),
    "apply_patch": BuiltIn(
        "Creates, changes or deletes one file.",
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": {"type": "string"},
            "diff": {
                "type": "string",
                "description": "For create_file, each line of the file after a +. For update_file, hunks that begin "
                "with a line @@, whose lines begin with a space (context), - (removed) or + (added).",
            },
        },
        ("type", "path"),
        "operation",
        {"type": "update_file", "path": "", "diff": ""},
    ),
    # The client may describe this one itself.
    "tool_search": BuiltIn(
        "Finds further tools, and loads them.", {"query": {"description": "What to look for."}}, (), "arguments", {}
    ),
}
