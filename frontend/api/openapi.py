"""GET /openapi.json: the API's description, made from the routes and the models that check their bodies."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from kvrelay.frontend.api.cluster_routes import ADMIN_PATHS, LOOKUP_PATH
from kvrelay.frontend.api.errors import is_anthropic
from kvrelay.frontend.api.fields.bodies import Body
from kvrelay.frontend.monitoring.reply_models import SOURCES, STAGES, RequestRecord

Schema = dict[str, Any]


class PostRoute(Route):
    """A route whose body is one of `bodies`."""

    def __init__(self, path: str, endpoint: Any, about: str, *bodies: type[Body]) -> None:
        super().__init__(path, endpoint, methods=["POST"])
        self.about = about
        self.bodies = bodies


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


_TEXT: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
_OBJECT: Schema = {"type": "object"}
_TEXT_OR_NULL: Schema = {"type": ["string", "null"]}
_MODEL = _object(id=_TEXT, object={"const": "model"}, created=_INTEGER, max_model_len={"type": ["integer", "null"]})
_REPORT = _object(
    prefill_worker=_TEXT_OR_NULL,
    decode_worker=_TEXT,
    transport=_TEXT_OR_NULL,
    transferred_tokens=_INTEGER,
    migrations=_INTEGER,
    cached_from=_object(**dict.fromkeys(SOURCES, _INTEGER))
    | {"description": "The request's cached prompt tokens, by source. They add up to the count in `usage`."},
    **{f"{stage}_ms": {"type": "number", "minimum": 0} for stage in STAGES},
) | {"description": "Where the request ran, and its time in each stage. The times add up to the whole."}
_FIGURES: dict[str, Schema] = {"usage": _OBJECT, "kvrelay": {"$ref": "#/components/schemas/Report"}}
_CHOICES = _object(id=_TEXT, object=_TEXT, created=_INTEGER, model=_TEXT, choices=_list(_OBJECT), **_FIGURES)

_REPLIES: dict[str, Schema] = {
    "/v1/chat/completions": _CHOICES,
    "/v1/completions": _CHOICES,
    "/v1/responses": _object(id=_TEXT, object={"const": "response"}, status=_TEXT, output=_list(_OBJECT), **_FIGURES),
    "/v1/messages": _object(id=_TEXT, type={"const": "message"}, content=_list(_OBJECT), **_FIGURES),
    "/v1/messages/count_tokens": _object(input_tokens=_INTEGER),
    "/v1/responses/input_tokens": _object(object={"const": "response.input_tokens"}, input_tokens=_INTEGER),
    "/tokenize": _object(
        count=_INTEGER,
        max_model_len=_INTEGER,
        tokens=_list(_INTEGER),
        token_strs={"type": ["array", "null"], "items": _TEXT},
    ),
    "/detokenize": _object(prompt=_TEXT),
    "/v1/models": _object(object={"const": "list"}, data=_list(_MODEL)),
    "/v1/models/{name}": _MODEL,
    "/requests/{id}": _object(
        requests=_list({"$ref": "#/components/schemas/RequestRecord"}), is_complete={"type": "boolean"}
    ),
}
_ERROR_SHAPES = {
    "OpenAIError": _object(error=_object(message=_TEXT, type=_TEXT, param=_TEXT_OR_NULL, code=_TEXT_OR_NULL)),
    "AnthropicError": _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT), request_id=_TEXT),
}
_ERRORS = {
    401: "The key is missing or wrong.",
    404: "The model is not served here.",
    500: "A fault of the server's.",
    503: "No worker can take the request now.",
}
_BODY_ERRORS = {
    400: "The request is invalid or asks for something unsupported. The message names the field.",
    408: "The body stopped arriving.",
    413: "The body is larger than --max-request-bytes.",
    415: "The body has a Content-Encoding.",
    429: "The server is overloaded, or the key's tenant has reached a limit. Try again after Retry-After seconds.",
}

_QUESTION = "When is high water at Brest?"
_TURNS = [{"role": "user", "content": _QUESTION}]
_PORT = _object(port=_TEXT) | {"additionalProperties": False}
_TOOL = {"name": "get_tide", "description": "The next high water at a port."}
_EXAMPLES: dict[str, dict[str, Schema]] = {
    "/v1/chat/completions": {
        "plain": {"messages": _TURNS, "max_completion_tokens": 64},
        "streamed": {"messages": _TURNS, "max_tokens": 64, "stream": True, "stream_options": {"include_usage": True}},
        "tool": {
            "messages": _TURNS,
            "max_completion_tokens": 64,
            "tools": [{"type": "function", "function": _TOOL | {"parameters": _PORT}}],
            "tool_choice": "required",
        },
        "structured": {
            "messages": _TURNS,
            "max_completion_tokens": 64,
            "response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": _PORT}},
        },
    },
    "/v1/completions": {
        "plain": {"prompt": "High water at Brest is", "max_tokens": 16, "stop": ["\n"]},
        "scoring": {"prompt": [[11, 12, 13], [11, 14]], "max_tokens": 1, "echo": True, "logprobs": 1},
    },
    "/v1/responses": {
        "plain": {"instructions": "Be brief.", "input": _QUESTION, "max_output_tokens": 64},
        "tool": {
            "input": _TURNS,
            "max_output_tokens": 64,
            "tools": [{"type": "function", **_TOOL, "parameters": _PORT}],
            "tool_choice": "required",
        },
    },
    "/v1/messages": {
        "plain": {"system": "Be brief.", "messages": _TURNS, "max_tokens": 64},
        "tool": {
            "messages": _TURNS,
            "max_tokens": 64,
            "tools": [_TOOL | {"input_schema": _PORT}],
            "tool_choice": {"type": "any"},
        },
    },
    "/v1/messages/count_tokens": {"plain": {"messages": _TURNS}},
    "/v1/responses/input_tokens": {"plain": {"input": _QUESTION}},
    "/tokenize": {"text": {"prompt": _QUESTION, "return_token_strs": True}, "chat": {"messages": _TURNS}},
    "/detokenize": {"plain": {"tokens": [11, 12, 13]}},
}


def describe_api(routes: Sequence[Route], open_routes: Sequence[Route], model: str) -> Schema:
    bodies = [body for route in routes if isinstance(route, PostRoute) for body in route.bodies]
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    _, records = msgspec.json.schema_components([RequestRecord])
    paths = {}
    for route in (route for route in (*routes, *open_routes) if route.include_in_schema):
        if isinstance(route, PostRoute):
            method, operation = "post", _post(route, [references[body, "validation"] for body in route.bodies])
        else:
            method, operation = "get", _get(route, model)
        operation["operationId"] = "_".join([method, *re.findall(r"\w+", route.path_format)])
        if route in open_routes:
            operation["security"] = []
            del operation["responses"]["401"]
        paths[route.path_format] = {method: operation}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kvrelay",
            "version": version("kvrelay"),
            "description": "In a request, null is the same as leaving an optional field out. "
            "A key is needed only if the server has one, as from --api-key.",
        },
        "paths": paths,
        "security": [{"bearer": []}, {"apiKey": []}],
        "components": {
            "schemas": schemas["$defs"] | _ERROR_SHAPES | {"Report": _REPORT} | records,
            "headers": {"RequestId": {"description": "The request's id in the log.", "schema": _TEXT}},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _post(route: PostRoute, schemas: list[Schema]) -> Schema:
    examples = {name: {"value": value} for name, value in _EXAMPLES[route.path].items()}
    content = {"schema": {"oneOf": schemas} if schemas[1:] else schemas[0], "examples": examples}
    responses = _responses(route, _ERRORS | _BODY_ERRORS)
    if "usage" in _REPLIES[route.path]["properties"]:
        responses["200"]["content"]["text/event-stream"] = {}
    return {
        "description": route.about,
        "requestBody": {"required": True, "content": {"application/json": content}},
        "responses": responses,
    }


def _get(route: Route, model: str) -> Schema:
    examples = {"name": model, "id": "req_56c7bf622563c05ea6d3db03ac5fbcdd"}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT, "example": examples[name]}
        for name in route.param_convertors
    ]
    errors = {status: text for status, text in _ERRORS.items() if status != 404 or parameters}
    if route.path in ADMIN_PATHS:
        errors[403] = "The key is not an admin's."
    elif route.path.startswith(LOOKUP_PATH):
        errors[404] = "No recent request that this key may see has the id."
        errors[503] = "A frontend did not answer, and the others have no such request."
    about = inspect.getdoc(route.endpoint) or ""
    return {"description": about, "parameters": parameters, "responses": _responses(route, errors)}


def _responses(route: Route, errors: dict[int, str]) -> Schema:
    def response(description: str, schema: Schema | None) -> Schema:
        return {
            "description": description,
            "headers": {"x-request-id": {"$ref": "#/components/headers/RequestId"}},
            "content": {"application/json": {"schema": schema}} if schema else {"*/*": {}},
        }

    shape = {"$ref": f"#/components/schemas/{'AnthropicError' if is_anthropic(route.path) else 'OpenAIError'}"}
    refusals = {str(status): response(errors[status], shape) for status in sorted(errors)}
    return {"200": response("The reply.", _REPLIES.get(route.path_format))} | refusals
