"""The ways to ask for structured output that all four APIs take: OpenAI's chat's, vLLM's and SGLang's."""

import re
from typing import Any

from pydantic_core import from_json

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.chat_request import OutputFormat
from kvrelay.frontend.ignored_fields import note_unknown

# Fields that stand for one key of `structured_outputs`.
_SHORTHANDS = {
    "guided_json": "json", "guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar",
    "json_schema": "json", "regex": "regex", "ebnf": "grammar", "grammar": "grammar",
}  # fmt: skip
_KINDS = {"json": "a schema", "json_object": "true", "regex": "a string", "grammar": "a string", "choice": "strings"}
_UNSUPPORTED = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern", "structural_tag")
_FORMAT_KEYS = {"type", "schema", "json_schema", "regex", "pattern", "grammar", "ebnf"}
_FIELDS = frozenset({"response_format", "structured_outputs", *_SHORTHANDS})


class FormatFields(Fields):
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Any = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    @property
    def _has_format(self) -> bool:
        return not _FIELDS.isdisjoint(self.model_fields_set)

    def _output_format(self, *own: OutputFormat | None) -> OutputFormat | None:
        """The one that the request has, among these fields and the API's `own`."""
        formats = [output for output in own if output]
        for name in sorted(_FIELDS & self.model_fields_set):
            if name == "response_format":
                output = _response_format(_present(self.response_format or {}))
            elif name == "structured_outputs":
                output = _structured_outputs(_present(self.structured_outputs or {}))
            else:
                output = _of_kind(_SHORTHANDS[name], value, name) if (value := getattr(self, name)) != "" else None
            formats += [output] if output else []
        if formats[1:]:
            first, second = formats[0].param, formats[1].param
            raise InvalidRequestError(f"Set only one of {first} and {second}.", param=first)
        return formats[0] if formats else None


def _response_format(given: dict[str, Any]) -> OutputFormat | None:
    def payload(kind: type, *names: str) -> Any:
        value = next((given[name] for name in names if name in given), None)
        if not isinstance(value, kind):
            wanted = "an object" if kind is dict else "a string"
            raise InvalidRequestError(f"response_format needs {wanted} under {names[0]!r}.", param="response_format")
        return value

    for name in sorted(given.keys() - _FORMAT_KEYS):
        note_unknown(f"response_format.{name}")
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


def _structured_outputs(given: dict[str, Any]) -> OutputFormat | None:
    param = "structured_outputs"
    for name in given.keys() - _KINDS.keys():
        if name not in _UNSUPPORTED:
            note_unknown(f"{param}.{name}")
        elif given[name] is not False:
            raise InvalidRequestError(f"{param}.{name} is not supported.", param=param)
    kinds = [kind for kind in _KINDS if given.get(kind, False) is not False]
    if kinds[1:]:
        raise InvalidRequestError(f"{param} takes exactly one of {', '.join(_KINDS)}.", param=param)
    return _of_kind(kinds[0], given[kinds[0]], param) if kinds else None


def _of_kind(kind: str, value: Any, param: str) -> OutputFormat:
    match kind, value:
        case "json", str(text):
            try:
                schema = from_json(text, allow_inf_nan=False)
            except ValueError as error:
                raise InvalidRequestError(f"The schema in {param} is not valid JSON: {error}.", param=param) from None
            if isinstance(schema, dict):
                return _of_kind(kind, schema, param)
        case "json", dict(schema):
            return OutputFormat("json_schema", schema, param=param)
        case "json_object", True:
            return OutputFormat("json_object", param=param)
        case "regex", str(source):
            return OutputFormat("regex", source=source, param=param)
        case "grammar", str(source):
            return OutputFormat("grammar", source=source, param=param)
        case "choice", [*choices] if choices and all(isinstance(choice, str) for choice in choices):
            escaped = (re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", choice) for choice in choices)
            return OutputFormat("regex", source="|".join(escaped), param=param)
    raise InvalidRequestError(f"{param} needs {_KINDS[kind]} for {kind}.", param=param)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
