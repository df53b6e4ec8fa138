"""Rearranges a conversation that a template would refuse, or would drop or move part of.

What the template can read stays as it was sent. A change touches only a message and its neighbours, so a
conversation that grows keeps its prefix.
"""

from collections.abc import Callable
from itertools import groupby, takewhile

from kvrelay.frontend.chat_request import INSTRUCTORS, Message, reasoning_keys, text_of
from kvrelay.frontend.prompt.templates.results import exchanges, one_call_a_turn, with_ids, with_result_as_text

# Whether the template renders all of a sample conversation, in order. `probes.sample` names the kinds of turn.
Shows = Callable[[str], bool]

_ACKNOWLEDGEMENT = "Noted."  # For templates that need the assistant to speak between a result and the user.


def fit_turns(messages: list[Message], shows: Shows, *, knows_developer: bool) -> list[Message]:
    if not shows("user"):  # Then nothing can be learnt from trying it.
        return messages
    messages = with_ids(messages, short=shows("user call tool") and not shows("user call_with_long_id tool"))
    messages = _fit_results(messages, shows)
    if not shows("user empty user"):
        messages = [m for m in messages if m["role"] != "assistant" or m.get("content") or m.get("tool_calls")]
        messages = messages or [{"role": "user", "content": ""}]

    opening = list(takewhile(lambda message: message["role"] in INSTRUCTORS, messages))
    turns = _fit_later_instructions(messages[len(opening) :], shows, knows_developer)
    opening = _fit_opening(opening, shows, knows_developer)
    turns = _alternate(turns, shows)
    if not shows("user two_calls tool tool"):
        turns = one_call_a_turn(turns)

    users = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if not opening or not users:
        return opening + turns
    if not shows("system user"):
        carrier = users[0]
    elif turns[-1]["role"] != "user" and not shows("system user assistant"):
        carrier = users[-1]  # It puts the system prompt into the last message, and loses it if that is not the user's.
    else:
        return opening + turns
    turns[carrier] = _joined([*opening, turns[carrier]]) | {"role": "user"}
    return turns


def _fit_results(messages: list[Message], shows: Shows) -> list[Message]:
    if not shows("user call tool"):
        return list(map(with_result_as_text, messages))
    if shows("user tool") and shows("user assistant tool assistant"):
        return messages
    # An agent that trims its history can leave a result without its call.
    return [turn for message, results in exchanges(messages) for turn in (with_result_as_text(message), *results)]


def _fit_opening(opening: list[Message], shows: Shows, knows_developer: bool) -> list[Message]:
    roles = [message["role"] for message in opening]
    if not opening or ((knows_developer or "developer" not in roles) and shows(" ".join([*roles[:3], "user"]))):
        return opening
    return [_joined(opening) | {"role": "system"}]


def _fit_later_instructions(messages: list[Message], shows: Shows, knows_developer: bool) -> list[Message]:
    """A later system message that the template cannot show in place is added to the turn before it.

    As a user's turn of its own it would end a tool loop, at which templates drop the loop's reasoning.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] not in INSTRUCTORS:
            groups.append([message])
        elif text := text_of(message):
            role = message["role"] if knows_developer else "system"
            note = {"role": "user", "content": f"<system>\n{text}\n</system>"}
            if shows(f"user assistant {role} user") and shows(f"system user {role}"):
                groups.append([message | {"role": role}])
            elif groups and groups[-1][0]["role"] in ("user", "tool"):
                groups[-1].append(note)
            else:
                groups.append([note])
    return list(map(_joined, groups))


def _alternate(messages: list[Message], shows: Shows) -> list[Message]:
    repeats = {"user": shows("user user"), "assistant": shows("user assistant assistant user")}
    needs_answer = shows("user call tool") and not shows("user call tool user")
    turns: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "user" and needs_answer and turns and (turns[-1]["role"] == "tool" or turns[-1].get("tool_calls")):
            turns.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        neighbours = list(run)
        turns += neighbours if repeats.get(role, True) else [_joined(neighbours)]
    return turns if _may_open(turns, shows) else [{"role": "user", "content": ""}, *turns]


def _may_open(turns: list[Message], shows: Shows) -> bool:
    """Whether the template can do without a user's turn at the start."""
    if not turns:
        return shows("system")
    if turns[0]["role"] == "user":
        return True
    later = " user" if any(turn["role"] == "user" for turn in turns) else ""
    return shows(f"assistant{later}") and (not turns[0].get("tool_calls") or shows(f"marked_call tool{later}"))


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    joined = messages[0] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    thoughts = filter(None, (message.get("reasoning_content") for message in messages))
    return joined | reasoning_keys("\n\n".join(thoughts))
