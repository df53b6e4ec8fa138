"""Renders a conversation as a prompt, with the chat template or the family's own renderer."""

from functools import lru_cache, partial
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenization.control_tokens import unescape
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest, decode_arguments
from kvrelay.frontend.extensions import Rendered
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.prompt import history, thinking
from kvrelay.frontend.prompt.escaping import Escaper
from kvrelay.frontend.prompt.model_family import ModelFamily
from kvrelay.frontend.prompt.templates.image_tags import TAG
from kvrelay.frontend.prompt.templates.kwargs import check_kwargs
from kvrelay.frontend.prompt.templates.results import with_calls_as_text, with_result_as_text
from kvrelay.frontend.prompt.templates.template import ChatTemplate
from kvrelay.frontend.prompt.tool_prompt import with_tool_prompt


class PromptRenderer:
    def __init__(self, config: ServeConfig, family: ModelFamily, tokenizer: Tokenizer) -> None:
        self._config = config
        self._family = family
        self._tokenizer = tokenizer
        self._escaper = lru_cache(maxsize=20)(partial(Escaper, tokenizer, family))  # By template.

    def render(self, request: ChatRequest, sent_kwargs: set[str]) -> Rendered:
        """The prompt's text may hold escapes, which the tokenizer reads. So may the request's messages afterwards."""
        config, extension, parser = self._config, self._family.extension, self._family.reasoning
        if request.template and not config.allow_request_chat_template:
            raise InvalidRequestError(
                "chat_template needs a server that was started with --allow-request-chat-template.",
                param="chat_template",
            )
        tools = extension.dump_tools(request)
        template = self._family.templates.choose(request.template, with_tools=bool(tools))
        if self._family.taught_format:  # The template will be given no tools.
            template = self._family.templates.choose(request.template) or template
        if template is None and not extension.renders:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        read = template.variables if template else frozenset(extension.renderer_kwargs)
        controls = {"thinking_mode", "reasoning_effort"} if parser else set()
        checkable = read | controls | set(extension.renderer_kwargs) if template and template.is_whole else None
        check_kwargs(sent_kwargs, checkable, only_warn=config.allow_unused_chat_template_kwargs)
        if not extension.resolves_thinking:
            thinking.write_switches(request, parser, read, config.default_thinking)
        messages = decode_arguments(request.messages, lenient=extension.keeps_unparsed_arguments)
        request.messages = history.with_results_beside_calls(history.without_billing_line(messages))
        if not request.messages:
            raise InvalidRequestError("The conversation is empty.", param="messages")
        if not config.allow_control_tokens:  # Before the server adds text of its own, whose markers are meant.
            tools = self._escaper(template).escape(request, tools)
        try:
            if template is None:
                return extension.render(request, tools, self._tokenizer)
            marker = template.image_parts(request.image_marker).marker if request.image_marker else ""
            return Rendered(self._fill(template, request, tools), image_marker=marker)
        except InvalidRequestError as refusal:  # It may quote the client.
            refusal.args = (TAG.sub("[image]", unescape(str(refusal))),)
            raise

    def _fill(self, template: ChatTemplate, request: ChatRequest, tools: list[dict[str, Any]]) -> str:
        """Tools, calls and results go in as text where the template has no place for them in the format in use."""
        taught = self._family.taught_format
        if taught or "tool_calls" not in template.source:
            written_in = self._family.tool_format or taught or PLAIN_JSON
            request.messages = [with_calls_as_text(message, written_in) for message in request.messages]
        if taught:
            request.messages = list(map(with_result_as_text, request.messages))
        if tools and (taught or "tools" not in template.variables):
            request.messages, tools = with_tool_prompt(request.messages, tools, self._family.tool_format or taught), []
        return template.render(request, tools)
