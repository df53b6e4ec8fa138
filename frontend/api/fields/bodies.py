"""What the request bodies of every API share. A field works, is refused by name, or is ignored and named."""

from abc import abstractmethod
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.json_input import load_object
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.fields import other_servers
from kvrelay.frontend.generation.request import ChildRequest, GenerationRequest
from kvrelay.frontend.http.delivery import Encoder
from kvrelay.frontend.ignored_fields import is_strict, note_ignored, note_unknown

_MAX_FIELDS = 256  # Each unknown one is an error, and a great many errors take long to list.
_MAX_REASON_CHARS = 500  # A reason may quote the input.


def _stop_at_first_error(schema: Any) -> None:
    """Only the first error is reported, and collecting one for each of a million items holds the GIL for seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [schema["schema"]] if schema.get("type") == "default" else list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        _stop_at_first_error(inner)


def _is_whole(value: Any) -> bool:
    """JSON has one kind of number, and some languages write 12 as 12.0."""
    return type(value) is float and value.is_integer() and abs(value) <= 2**53


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    path: ClassVar[str] = ""  # What precedes its fields' names in the list of those that were ignored.
    # Fields that are refused, with the values at which they ask for nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that have no bearing on the reply.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Fields of a reply, which come back with it and ask for nothing.
    bookkeeping: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        declared = _declared(cls)
        return {
            name: int(value) if _is_whole(value) else value
            for name, value in data.items()
            if value is not None and (name in declared or cls._is_refused(name, value))
        }

    @classmethod
    def _is_refused(cls, name: str, value: Any) -> bool:
        """A refused field is left in for pydantic to reject, so that the error has the field's whole path."""
        if name in cls.bookkeeping:
            return False
        if name in cls.ignored:
            note_ignored(cls.path + name)
        elif name in cls.neutral:
            return value not in cls.neutral[name]
        elif is_strict():
            return True
        else:
            note_unknown(cls.path + name)
        return False

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        _stop_at_first_error(schema := handler(source))
        return schema

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        described = handler.resolve_ref_schema(schema)
        described.pop("additionalProperties", None)
        properties = described.setdefault("properties", {})
        for name in sorted(cls.ignored):
            properties.setdefault(name, {"description": "Ignored."})
        for name, values in cls.neutral.items():
            if values:
                properties.setdefault(name, {"enum": list(values), "description": "Other values are not supported."})
        return schema


@cache
def _declared(fields: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in fields.model_fields.items())


class Replayed(Fields):
    """A part of a conversation. Clients send back what any server or SDK gave them."""

    ignored = frozenset({"cache_control", "prompt_cache_breakpoint"})
    bookkeeping = frozenset({
        "id", "index", "status", "type", "annotations", "citations", "logprobs", "caller", "created_by", "phase",
        "parsed", "parsed_arguments", "parsed_output",
    })  # fmt: skip


class Body(Fields):
    model: str = ""

    @property
    def is_quick_to_preprocess(self) -> bool:
        """Whether a small body means little work. A small schema can take long to compile."""
        return True

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        return cls.from_object(load_object(raw))

    @classmethod
    def from_object(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _describe(error) from None


class PromptBody(Body):
    """A body that holds a prompt or a conversation."""

    neutral = other_servers.REFUSED
    ignored = other_servers.HINTS

    add_special_tokens: bool | None = None

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...


class GenerationBody(PromptBody):
    stream: bool = False
    priority: Any = Field(default=None, description="A class, or a number of classes to go down by.")
    service_tier: Any = Field(default=None, description="flex: the batch class. default: at most the standard one.")

    @property
    def repeated_bytes(self) -> int:
        """How much of the request its reply repeats, besides an echoed prompt."""
        return 0

    def own_name(self, param: str | None) -> str | None:
        """This API's name for a field that the preprocessor has refused under the chat API's name."""
        return param

    @abstractmethod
    def encoder(
        self, request: GenerationRequest, child: ChildRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> Encoder: ...


def _describe(error: ValidationError) -> InvalidRequestError:
    problem = error.errors(include_input=False, include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in problem["loc"] if step != "[key]")
    param = "".join(steps).removeprefix(".")
    match problem["type"]:
        case "extra_forbidden":
            return InvalidRequestError(f"{param} is not supported.", param=param)
        case "missing":
            return InvalidRequestError(f"{param} is required.", param=param)
        case "model_type":
            return InvalidRequestError(f"{param} must be an object.", param=param)
    reason = str(problem["ctx"]["error"] if problem["type"] == "value_error" else problem["msg"])[:_MAX_REASON_CHARS]
    return InvalidRequestError(f"{param or 'The request body'}: {reason}.", param=param or None)
