"""The items of a response's `output`. Each writes its own events, from `output_item.added` to `output_item.done`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from pydantic_core import from_json

from kvrelay.core.json_input import decode_object
from kvrelay.frontend.api.openai.responses.builtin_tools import BUILT_IN
from kvrelay.frontend.api.openai.responses.toolset import Callee
from kvrelay.frontend.chat_request import CUSTOM_ARGUMENT

Event = dict[str, Any]
Status = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, reply_id: str, index: int) -> None:
        self._id = f"{self.id_prefix}_{reply_id}{index:x}"
        self._index = index
        self._pieces: list[str] = []
        self.status: Status = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def to_dict(self) -> dict[str, Any]:
        return {"id": self._id, "status": self.status} | self._fields()

    def open(self) -> list[Event]:
        added = {"type": "response.output_item.added", "output_index": self._index, "item": self.to_dict()}
        return [added, *self._opening()]

    def add(self, text: str) -> list[Event]:
        self._pieces.append(text)
        return self._adding(text) if text else []

    def close(self, status: Status) -> list[Event]:
        self.status = status
        ending = self._closing()
        return [*ending, {"type": "response.output_item.done", "output_index": self._index, "item": self.to_dict()}]

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._index, **fields}

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    def _opening(self) -> list[Event]:
        return []

    @abstractmethod
    def _adding(self, text: str) -> list[Event]: ...

    @abstractmethod
    def _closing(self) -> list[Event]: ...


class _OnePart(OutputItem):
    """An item whose content is one part, which is added after the item is."""

    @abstractmethod
    def _part(self) -> dict[str, Any]: ...

    def _content(self) -> list[dict[str, Any]]:
        return [] if self.status == "in_progress" else [self._part()]

    def _event(self, name: str, /, **fields: Any) -> Event:
        return super()._event(name, content_index=0, **fields)

    def _opening(self) -> list[Event]:
        return [self._event("content_part.added", part=self._part())]


class ReasoningOutput(_OnePart):
    id_prefix = "rs"

    def _part(self) -> dict[str, Any]:
        return {"type": "reasoning_text", "text": self.text}

    def _fields(self) -> dict[str, Any]:
        return {"type": "reasoning", "summary": [], "content": self._content()}

    def _adding(self, text: str) -> list[Event]:
        return [self._event("reasoning_text.delta", delta=text)]

    def _closing(self) -> list[Event]:
        return [self._event("reasoning_text.done", text=self.text), self._event("content_part.done", part=self._part())]


class MessageOutput(_OnePart):
    id_prefix = "msg"

    def __init__(self, reply_id: str, index: int) -> None:
        super().__init__(reply_id, index)
        self._logprobs: list[dict[str, Any]] = []

    def add_scored(self, text: str, logprobs: list[dict[str, Any]]) -> list[Event]:
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in self.add(text)]

    def _part(self) -> dict[str, Any]:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> dict[str, Any]:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _adding(self, text: str) -> list[Event]:
        return [self._event("output_text.delta", delta=text, logprobs=[])]

    def _closing(self) -> list[Event]:
        done = self._event("output_text.done", text=self.text, logprobs=self._logprobs)
        return [done, self._event("content_part.done", part=self._part())]


class CallOutput(OutputItem):
    """Its text is the arguments."""

    id_prefix = "fc"

    def __init__(self, reply_id: str, index: int, call_id: str | None, callee: Callee) -> None:
        super().__init__(reply_id, index)
        self._type = callee.type
        self._names = {"call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._names["namespace"] = callee.namespace

    @property
    def is_whole(self) -> bool:
        return decode_object(self.text) is not None

    def _fields(self) -> dict[str, Any]:
        return {"type": "function_call", **self._names, "arguments": self.text}

    def _adding(self, text: str) -> list[Event]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closing(self) -> list[Event]:
        return [self._event("function_call_arguments.done", name=self._names["name"], arguments=self.text)]


class CustomCallOutput(CallOutput):
    """Its input is sent in one piece, because what the model's arguments hold is known only at their end."""

    id_prefix = "ctc"

    def _fields(self) -> dict[str, Any]:
        return {"type": "custom_tool_call", **self._names, "input": self._input()}

    def _adding(self, text: str) -> list[Event]:
        return []

    def _closing(self) -> list[Event]:
        text = self._input()
        deltas = [self._event("custom_tool_call_input.delta", delta=text)] if text else []
        return [*deltas, self._event("custom_tool_call_input.done", input=text)]

    def _input(self) -> str:
        """The one string among the arguments, or else all that the model wrote."""
        try:
            arguments = from_json(self.text, allow_partial="trailing-strings")
        except ValueError:
            return self.text
        if isinstance(arguments, dict):
            only = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_ARGUMENT)
            if isinstance(only, str):
                return only
        return self.text


class BuiltInCallOutput(CallOutput):
    """Its arguments are an object, so they come with the item's `done` event."""

    def close(self, status: Status) -> list[Event]:
        return super().close(status if BUILT_IN[self._type].is_complete(self._arguments()) else "incomplete")

    def _fields(self) -> dict[str, Any]:
        tool = BUILT_IN[self._type]
        fields: dict[str, Any] = {"type": f"{self._type}_call", "call_id": self._names["call_id"]}
        fields[tool.field] = tool.fit(self._arguments())
        return fields | {"execution": "client"} if self._type == "tool_search" else fields

    def _adding(self, text: str) -> list[Event]:
        return []

    def _closing(self) -> list[Event]:
        return []

    def _arguments(self) -> dict[str, Any]:
        """Empty for a call that was cut off, so that the client does not run it."""
        return decode_object(self.text) or {}
