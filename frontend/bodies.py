"""What the request bodies of every API share. A field works, is known not to matter, or is refused by name."""

from abc import abstractmethod
from codecs import BOM_UTF8
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.vocabulary import Vocabulary
from kvrelay.frontend.delivery import Encoder
from kvrelay.frontend.request import GenerationRequest


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # Fields that are not supported, with the values at which they ask for nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that have no bearing on the reply.
    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


class Body(Fields):
    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = from_json(raw.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequestError(f"The request body is not valid JSON: {error}.") from None
        if not isinstance(data, dict):
            raise InvalidRequestError("The request body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _describe(error) from None


class PromptBody(Body):
    """A body that holds a prompt or a conversation."""

    @property
    def is_quick_to_plan(self) -> bool:
        """Whether a small body means little work. A small schema can take long to compile."""
        return True

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...


class GenerationBody(PromptBody):
    stream: bool = False

    @abstractmethod
    def encoder(self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary) -> Encoder: ...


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
    return InvalidRequestError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param=param)
