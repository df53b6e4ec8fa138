"""Earlier tool calls and their results, in the forms that templates need."""

from collections import deque
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count

from kvrelay.core.tokenization.control_tokens import unescape
from kvrelay.frontend.chat_request import Message, text_of
from kvrelay.frontend.parsing.tools import ToolFormat

_SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other.
_RESULT = "<tool_response>"
CALLS_IN_TEXT = "calls_in_text"  # The key that marks a message whose calls have become part of its text.


def exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow its calls. A result that follows no call is a message."""
    at = 0
    while at < len(messages):
        end = at + 1
        while messages[at].get("tool_calls") and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[at], messages[at + 1 : end]
        at = end


def with_ids(messages: list[Message], *, short: bool) -> list[Message]:
    """Gives every call an id, the same in each request, and pairs the results that match none by their order."""
    fresh = (f"call{number:05}" for number in count())

    def fitted(given: str | None) -> str:
        given = given or next(fresh)
        if short and len(given) != _SHORT_ID_LENGTH:
            return blake2b(unescape(given).encode()).hexdigest()[:_SHORT_ID_LENGTH]
        return given

    paired = []
    for message, results in exchanges(messages):
        if not message.get("tool_calls"):
            paired.append(message)
            continue
        calls = [call | {"id": fitted(call.get("id"))} for call in message["tool_calls"]]
        answers = [fitted(result.get("tool_call_id")) for result in results]
        asked, answered = {call["id"] for call in calls}, set(answers)
        waiting = deque(call["id"] for call in calls if call["id"] not in answered)
        paired.append(message | {"tool_calls": calls})
        for result, answer in zip(results, answers, strict=True):
            if answer in asked or waiting:
                paired.append(result | {"tool_call_id": answer if answer in asked else waiting.popleft()})
            else:  # Templates look the tool's name up by the id.
                paired.append({"name": "unknown"} | result | {"tool_call_id": answer})
    return paired


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each of several parallel calls gets a turn, then its result."""
    turns = []
    for message, results in exchanges(messages):
        if len(calls := message.get("tool_calls", ())) <= 1:
            turns += [message, *results]
            continue
        by_id: dict[str, list[Message]] = {}
        for result in results:
            by_id.setdefault(result["tool_call_id"], []).append(result)
        for at, call in enumerate(calls):
            turns.append((message if at == 0 else {"role": "assistant"}) | {"tool_calls": [call]})
            turns += by_id.pop(call["id"], ())
        turns += [result for unmatched in by_id.values() for result in unmatched]
    return turns


def with_calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    written = [tool_format.write_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text_of(message), *written])), CALLS_IN_TEXT: True}


def with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"{_RESULT}\n{text_of(message)}\n</tool_response>"}


def is_query(message: Message) -> bool:
    """Whether it is the user's own, and so ends a tool loop."""
    return message["role"] == "user" and not text_of(message).startswith(_RESULT)
