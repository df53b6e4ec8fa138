"""Whether a reply reasons, and whether it starts inside reasoning. Only a parser's declaration is read."""

import logging
from collections.abc import Callable, Mapping, Set
from functools import cache
from typing import Any, Literal

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.ignored_fields import note_unknown
from kvrelay.frontend.parsing.reasoning import Gate, ReasoningParser, ReasoningState

logger = logging.getLogger(__name__)

Decision = Literal["enabled", "disabled", "adaptive"]

# Comparisons are with the JSON booleans exactly: 0, null and "false" are not false.
MODES: dict[str, Gate] = {
    "always": Gate("", lambda _: True),
    "thinking": Gate("thinking", lambda value: value is not False),
    "enable_thinking": Gate("enable_thinking", lambda value: value is not False),
    "explicit_thinking": Gate("thinking", lambda value: value is True),
    "explicit_enable_thinking": Gate("enable_thinking", lambda value: value is True),
    "mistral": Gate("reasoning_effort", lambda effort: effort not in (None, "none")),
}
_DECISIONS: dict[str, Decision] = {"enabled": "enabled", "disabled": "disabled", "adaptive": "adaptive"}
_OFF_LEVELS = ("none", "no_think")
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")


def is_on(
    parser: ReasoningParser, kwargs: Mapping[str, Any], effort: str | None, template_default: Callable[[], bool]
) -> bool:
    """The gate if there is one, else the mode. `effort` is the top-level field, which beats the kwarg."""
    if (switch := parser.gate or MODES.get(parser.mode)) is None:
        _warn_of_mode(parser.name, parser.mode)
        return template_default()
    return switch.is_on(effort if effort and switch.kwarg == "reasoning_effort" else kwargs.get(switch.kwarg))


def resolve(parser: ReasoningParser, kwargs: Mapping[str, Any], prompt: str, prefix: str | None) -> ReasoningState:
    """A marker at the prompt's end decides first. `prefix` is the assistant text that the reply continues."""
    tail = prompt[-4096:].rstrip()
    if tail.endswith(parser.start.rstrip()):
        return ReasoningState(on=True, inside=True)
    if tail.endswith((parser.end, *parser.also_ends)):
        return ReasoningState(on=False, inside=False)
    if prefix:
        inside = prefix.rfind(parser.start) > prefix.rfind(parser.end)
        return ReasoningState(on=inside, inside=inside)
    # This prompt opens no block, which is all that a template's default could have said.
    on = is_on(parser, kwargs, None, template_default=lambda: False)
    inside = parser.starts_inside == "always" or (parser.starts_inside == "if_on" and on)
    return ReasoningState(on=on or inside, inside=inside)


def may_reason(parser: ReasoningParser | None, state: ReasoningState) -> bool:
    return parser is not None and (state.on or parser.may_reason_when_off)


def forces_content(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("force_nonempty_content") is True


def write_switches(
    request: ChatRequest, parser: ReasoningParser | None, template_reads: Set[str], default: str
) -> None:
    """Makes one decision from the request's controls, and writes it into the kwargs that something reads."""
    kwargs = request.template_kwargs
    effort = request.reasoning_effort or kwargs.get("reasoning_effort")
    if not isinstance(effort, str | None):
        raise InvalidRequestError("The kwarg reasoning_effort must be a string.", param="chat_template_kwargs")
    asked = _decide(request, effort)
    decision = asked or _DECISIONS.get(default)

    values: dict[str, Any] = {"reasoning_effort": effort}
    if decision:
        switch = None if decision == "adaptive" else decision == "enabled"
        values |= dict.fromkeys(("thinking", "enable_thinking", *(parser.switches if parser else ())), switch)
        values["thinking_mode"] = decision
    if parser and parser.efforts and (asked or decision in parser.efforts):
        values["reasoning_effort"] = _level(parser, effort, decision, nearest=request.nearest_thinking)

    switch_read = parser and (parser.gate or MODES.get(parser.mode))
    for name in values.keys() & (template_reads | ({switch_read.kwarg} if switch_read else set())):
        if values[name] is None:
            kwargs.pop(name, None)
        else:
            kwargs[name] = values[name]


def thinking_type(thinking: bool | dict[str, Any], also_allowed: Set[str] = frozenset()) -> Decision:
    """What the top-level `thinking` field asks for."""
    if isinstance(thinking, bool):
        return "enabled" if thinking else "disabled"
    for name in sorted(thinking.keys() - {"type"} - also_allowed):
        note_unknown(f"thinking.{name}")
    if (decision := _DECISIONS.get(str(thinking.get("type")))) is None:
        raise InvalidRequestError("thinking.type must be enabled, disabled or adaptive.", param="thinking")
    return decision


def _decide(request: ChatRequest, effort: str | None) -> Decision | None:
    kwargs = request.template_kwargs
    if request.thinking is not None:
        return thinking_type(request.thinking)
    for name in ("thinking", "enable_thinking"):
        if isinstance(kwargs.get(name), bool):
            return thinking_type(kwargs[name])
    if decision := _DECISIONS.get(str(kwargs.get("thinking_mode")).lower()):
        return decision
    return None if effort is None else "disabled" if effort in _OFF_LEVELS else "enabled"


def _level(parser: ReasoningParser, effort: str | None, decision: Decision | None, *, nearest: bool) -> str | None:
    """The level for a family that reads it. A switch beats a level that contradicts it."""
    level = effort
    if decision != "adaptive" and (effort is None or (effort in _OFF_LEVELS) != (decision == "disabled")):
        level = decision
    if level is None or level in parser.efforts:
        return parser.efforts.get(level or "")
    if level == "enabled" or (level == "disabled" and (parser.gate or parser.mode != "always")):
        return None
    if nearest and (level == "disabled" or level in _LEVELS):
        wanted = 0 if level == "disabled" else _LEVELS.index(level)
        if taken := [at for at, name in enumerate(_LEVELS) if name in parser.efforts]:
            return parser.efforts[_LEVELS[min(reversed(taken), key=lambda at: abs(at - wanted))]]
    if level == "disabled":
        raise InvalidRequestError("This model's reasoning cannot be turned off.", param="thinking")
    known = ", ".join(name for name in parser.efforts if name not in _DECISIONS)
    raise InvalidRequestError(
        f"reasoning_effort {level[:50]!r} is not supported by this model, which takes {known}.",
        param="reasoning_effort",
    )


@cache
def _warn_of_mode(name: str, mode: str) -> None:
    logger.warning("The reasoning parser %s declares the unknown mode %r, so the template decides.", name, mode)
