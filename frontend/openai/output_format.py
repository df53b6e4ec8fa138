"""The two ways to ask for structured output: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

import re
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import OutputFormat


def parse_output_format(
    response_format: dict[str, Any] | None, structured_outputs: dict[str, Any] | None
) -> OutputFormat | None:
    ours = _response_format(_present(response_format)) if response_format is not None else None
    theirs = _structured_outputs(given) if (given := _present(structured_outputs or {})) else None
    if ours and theirs:
        raise InvalidRequestError("Set only one of response_format and structured_outputs.", param="response_format")
    return ours or theirs


def _response_format(given: dict[str, Any]) -> OutputFormat | None:
    def payload(kind: type, *names: str) -> Any:
        value = next((given[name] for name in names if name in given), None)
        if not isinstance(value, kind):
            wanted = "an object" if kind is dict else "a string"
            raise InvalidRequestError(f"response_format needs {wanted} under {names[0]!r}.", param="response_format")
        return value

    match given.get("type"):
        case "text":
            return None
        case "json_object" if "schema" not in given:
            return OutputFormat("json_object")
        case "json" | "json_object":
            return OutputFormat("json_schema", payload(dict, "schema"))
        case "json_schema":
            wrapper = payload(dict, "json_schema")
            schema = wrapper.get("schema", {k: v for k, v in wrapper.items() if k not in ("name", "strict")})
            if not isinstance(schema, dict):
                raise InvalidRequestError("json_schema.schema must be an object.", param="response_format")
            return OutputFormat("json_schema", schema, wrapper=wrapper)
        case "regex":
            return OutputFormat("regex", source=payload(str, "regex", "pattern"))
        case "grammar" | "ebnf":
            return OutputFormat("grammar", source=payload(str, "grammar", "ebnf"))
    raise InvalidRequestError(
        f"response_format.type {str(given.get('type'))[:50]!r} is not supported. "
        "The types are text, json_object, json_schema, json, regex, grammar and ebnf.",
        param="response_format",
    )


def _structured_outputs(given: dict[str, Any]) -> OutputFormat:
    param = "structured_outputs"
    match list(given.items()):
        case [("json", dict(schema))]:
            return OutputFormat("json_schema", schema, param=param)
        case [("json_object", True)]:
            return OutputFormat("json_object", param=param)
        case [("regex", str(source))]:
            return OutputFormat("regex", source=source, param=param)
        case [("grammar", str(source))]:
            return OutputFormat("grammar", source=source, param=param)
        case [("choice", [*choices])] if choices and all(isinstance(choice, str) for choice in choices):
            escaped = (re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", choice) for choice in choices)
            return OutputFormat("regex", source="|".join(escaped), param=param)
    raise InvalidRequestError(
        "structured_outputs takes exactly one of json (a schema), json_object (true), regex, grammar and choice.",
        param=param,
    )


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
