"""Builds K3's prompt, for which the checkpoint has no template.

Only the four control tokens are encoded as special tokens. Tag names and attributes are ordinary text, and the
client's text comes escaped, so a marker that a user types cannot become structure.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.extensions import Rendered

EFFORTS = ("low", "high", "max")
_CONTROLS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")

# The notices are part of the model's format, and must match byte for byte.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
    "```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


class _Prompt:
    def __init__(self) -> None:
        self._segments: list[str] = []  # Each is tokenised by itself.

    def text(self, text: str) -> None:
        self._segments.append(text)

    def open(self, tag: str, **attributes: object) -> None:
        head = tag + "".join(f' {key}="{escape_attribute(str(value))}"' for key, value in attributes.items())
        self._segments += ["<|open|>", head, "<|sep|>"]

    @contextmanager
    def element(self, tag: str, **attributes: object) -> Iterator[None]:
        self.open(tag, **attributes)
        yield
        self._segments += ["<|close|>", tag, "<|sep|>"]
        if tag == "message":
            self._segments.append("<|end_of_msg|>")

    def leaf(self, tag: str, body: str, **attributes: object) -> None:
        with self.element(tag, **attributes):
            self.text(body)

    def notice(self, kind: str, body: str) -> None:
        self.leaf("message", body, role="system", type=kind)

    def encode(self, tokenizer: Tokenizer) -> Rendered:
        texts = [text for text in self._segments if text not in _CONTROLS]
        encoded = iter(tokenizer.encode_each([*_CONTROLS, *texts]))
        controls = {text: next(encoded) for text in _CONTROLS}
        ids = [i for text in self._segments for i in controls.get(text) or next(encoded)]
        return Rendered("".join(self._segments), ids)


def render(request: ChatRequest, tools: list[dict[str, Any]], tokenizer: Tokenizer) -> Rendered:
    kwargs, prompt = request.template_kwargs, _Prompt()
    thinking = kwargs.get("thinking") is not False
    if tools:
        prompt.notice("tool-declare", _TOOLS.format(_compact(tools)))
    if thinking:
        if (effort := kwargs.get("thinking_effort", "max")) not in EFFORTS:
            raise InvalidRequestError("thinking_effort must be low, high or max.", param="chat_template_kwargs")
        prompt.notice("thinking-effort", _EFFORT.format(effort))

    *earlier, last = request.messages
    _conversation(prompt, earlier if request.continue_final_message else request.messages, thinking)

    if (choice := kwargs.get("tool_choice")) in ("required", "none"):
        demand = "call tools" if choice == "required" else "NOT call any tools"
        prompt.notice("tool-choice", _CHOICE.format(choice, demand))
    if (kind := kwargs.get("response_format")) in ("json_object", "json_schema"):
        schema = _SCHEMA.format(_compact(kwargs.get("response_schema"))) if kind == "json_schema" else ""
        prompt.notice("response-format", _FORMAT.format(kind) + schema)

    if request.continue_final_message:
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise InvalidRequestError("Only an assistant's text can be continued.", param="continue_final_message")
        prompt.open("message", **_speaker(last))
        if thinking:
            prompt.leaf("think", last.get("reasoning_content", ""))
        prompt.open("response")
        prompt.text(text_of(last, ""))
    elif request.add_generation_prompt:
        prompt.open("message", role="assistant")
        prompt.open("think" if thinking else "response")
    return prompt.encode(tokenizer)


def _conversation(prompt: _Prompt, messages: list[Message], thinking: bool) -> None:
    calls: list[dict[str, Any]] = []
    num_results = 0
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            for name, result in _named_results(list(run), calls, num_results):
                num_results += 1
                prompt.leaf("message", text_of(result, ""), role="tool", tool=name, index=num_results)
            continue
        for message in run:
            if message.get("tools"):
                prompt.notice("tool-declare", _MORE_TOOLS.format(_compact(message["tools"])))
            elif message["role"] == "assistant":
                calls, num_results = message.get("tool_calls", []), 0
                _assistant(prompt, message, thinking)
            else:
                prompt.leaf("message", text_of(message, ""), **_speaker(message))


def _named_results(results: list[Message], calls: list[dict[str, Any]], skipped: int) -> list[tuple[str, Message]]:
    """In the order of their calls, if every id matches one."""
    order = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
    if all(result.get("tool_call_id") in order for result in results):
        results = sorted(results, key=lambda result: order[result["tool_call_id"]])
        return [(calls[order[result["tool_call_id"]]]["function"]["name"], result) for result in results]
    named = []
    for at, result in enumerate(results, skipped):
        name = result.get("tool") or result.get("name") or (at < len(calls) and calls[at]["function"]["name"])
        if not name:
            raise InvalidRequestError("A tool message matches no call, and has no name.", param="messages")
        named.append((name, result))
    return named


def _assistant(prompt: _Prompt, message: Message, thinking: bool) -> None:
    with prompt.element("message", **_speaker(message)):
        if thinking:
            prompt.leaf("think", message.get("reasoning_content", ""))
        prompt.leaf("response", text_of(message, ""))
        if calls := message.get("tool_calls"):
            with prompt.element("tools"):
                for index, call in enumerate(calls, 1):
                    with prompt.element("call", tool=call["function"]["name"], index=index):
                        _arguments(prompt, call["function"]["arguments"])


def _arguments(prompt: _Prompt, arguments: dict[str, Any] | str) -> None:
    if isinstance(arguments, str):  # It did not parse, and is shown as the model wrote it.
        prompt.leaf("json", arguments, type="object")
        return
    for key, value in arguments.items():
        body = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        prompt.leaf("argument", body, key=key, type=_TYPES.get(type(value), "null"))


def _speaker(message: Message) -> dict[str, str]:
    role = "system" if message["role"] == "developer" else message["role"]
    return {"role": role} | ({"name": message["name"]} if message.get("name") else {})


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
