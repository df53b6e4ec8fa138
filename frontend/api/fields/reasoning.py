"""The controls of reasoning that all three chat APIs take beside their own."""

from typing import Literal

from pydantic import Field

from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.generation.request import NO_LIMIT

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ReasoningFields(Fields):
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=NO_LIMIT)

    def _set_reasoning(self, chat: ChatRequest, budget: int | None) -> None:
        """The API's own fields win over these. `budget` comes from them, and the lower of the two budgets holds."""
        chat.reasoning_effort = chat.reasoning_effort or self.reasoning_effort
        chat.include_reasoning &= self.include_reasoning
        if self.enable_thinking is not None:
            chat.template_kwargs.setdefault("enable_thinking", self.enable_thinking)
        budgets = (budget, self.thinking_token_budget)
        chat.thinking_budget = min((it for it in budgets if it is not None and it != NO_LIMIT), default=None)
