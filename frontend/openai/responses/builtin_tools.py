"""OpenAI's built-in tools that the client runs. A model sees each as a function. Their calls are items apart."""

from dataclasses import dataclass
from typing import Any

_TEXTS = {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"type": "integer", "description": "The longest that it may take, in milliseconds."}


@dataclass(frozen=True, slots=True)
class BuiltIn:
    description: str
    properties: dict[str, Any]
    required: tuple[str, ...]
    field: str  # Of the call's item, which holds the arguments.
    blank: dict[str, Any]  # What the API requires there, with the values of a call that has not given them.

    def as_function(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": self.properties, "required": list(self.required)}
        return {"description": self.description, "parameters": parameters}

    def fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in the item's shape. One of a wrong type counts as not given."""
        if isinstance(inner := arguments.get(self.field), dict):  # From a model that knows the item.
            arguments = inner
        wrong = {name for name, blank in self.blank.items() if type(arguments.get(name)) is not type(blank)}
        return self.blank | {name: value for name, value in arguments.items() if name not in wrong}

    def is_complete(self, arguments: dict[str, Any]) -> bool:
        fitted = self.fit(arguments)
        return all(fitted[name] for name in self.required)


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
    "tool_search": BuiltIn("Finds further tools, and loads them.", {"query": {"type": "string"}}, (), "arguments", {}),
}
