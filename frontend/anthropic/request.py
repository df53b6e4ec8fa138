"""POST /v1/messages and /v1/messages/count_tokens."""

from kvrelay.frontend.bodies import GenerationBody, PromptBody


class CountTokensBody(PromptBody): ...


class MessagesBody(GenerationBody): ...
