"""Anthropic's built-in tools that the client runs. Clients send no schema for them, so it is given here."""

from typing import Any


def _arguments(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _of(kind: str, description: str) -> dict[str, Any]:
    return {"type": kind, "description": description}


def _commands(*names: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(names)}


_EDITS = ("view", "create", "str_replace", "insert")
_FILE_ARGUMENTS = {
    "path": _of("string", "The file or folder."),
    "view_range": _of("array", "For view: the first and last line, from 1. A last line of -1 is the file's end.")
    | {"items": {"type": "integer"}},
    "file_text": _of("string", "For create: the whole file."),
    "old_str": _of("string", "For str_replace: the exact text to replace, which must stand once in the file."),
    "new_str": _of("string", "For str_replace: the text to put in its place."),
    "insert_line": _of("integer", "For insert: the line after which to insert. 0 is the file's start."),
    "insert_text": _of("string", "For insert: the text."),
}
_BASH = (
    "Runs a command in a bash session that keeps its state between calls.",
    _arguments([], command=_of("string", "The command."), restart=_of("boolean", "Starts a new session instead.")),
)
_MEMORY = (
    "Reads and changes files under /memories, which last between conversations. View that folder before you start.",
    _arguments(
        ["command"],
        command=_commands(*_EDITS, "delete", "rename"),
        **_FILE_ARGUMENTS,
        old_path=_of("string", "For rename: the present path."),
        new_path=_of("string", "For rename: the new path."),
    ),
)


def describe(tool_type: str) -> tuple[str, dict[str, Any]] | None:
    """The description and the schema, or None for a type that is none of these."""
    name, _, version = tool_type.rpartition("_")
    if name != "text_editor":
        return {"bash": _BASH, "memory": _MEMORY}.get(name)
    commands, arguments = _commands(*_EDITS), dict(_FILE_ARGUMENTS)
    if version < "20250429":
        commands = _commands(*_EDITS, "undo_edit")
    if version < "20250728":
        del arguments["insert_text"]
        arguments["new_str"] = _of("string", "For str_replace and insert: the new text.")
    return "Views, creates and edits files.", _arguments(["command", "path"], command=commands, **arguments)
