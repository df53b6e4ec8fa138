"""Chat's `prediction`: text that the reply is expected to resemble."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from kvrelay.frontend.api.fields.bodies import Fields, Replayed


class _TextPart(Fields):
    path = "prediction.content[]."
    ignored = Replayed.ignored

    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class PredictedContent(Fields):
    path = "prediction."

    type: Literal["content"]
    content: Annotated[list[_TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[_TextPart])]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)
