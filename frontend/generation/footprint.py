"""Estimates the bytes that a generation keeps in the frontend, for the memory budget.

One prompt and the tokens of running choices are left out. The workers' pools bound those, and a large cluster has more
of them than any budget would hold. They count once a stream is paused, and a long prompt also until it runs.
"""

from dataclasses import dataclass

import msgspec

from kvrelay.frontend.generation.generation import MAX_UNSENT_TOKENS
from kvrelay.frontend.generation.request import ChildRequest, GenerationRequest
from kvrelay.frontend.output.events import Delta

_CHOICE_BYTES = 4096
_ID_BYTES = 40  # An integer in a list.
_PREDICTED_BYTES = _ID_BYTES + 16  # With its entry in the index of runs.
_LOGPROB_BYTES = 100
_DELTA_BYTES = 400
_USUAL_PROMPT_TOKENS = 2**14  # Shorter prompts count nothing while they wait: `--max-queued-requests` bounds them.


@dataclass(frozen=True, slots=True)
class Footprint:
    waiting: int
    running: int
    paused: int


def footprint(request: GenerationRequest, children: list[ChildRequest], repeated_bytes: int) -> Footprint:
    """Includes what the reply is sure to need, so that too large a request is refused before a worker gets it."""
    prompts = {child.prompt_index: child for child in children}.values()
    lengths, params = [len(child.prompt) for child in prompts], children[0].params
    token_bytes = 0 if params.logprobs is None else _LOGPROB_BYTES * (1 + params.logprobs)
    size = _CHOICE_BYTES * (len(children) - 1) + _ID_BYTES * (sum(lengths) - max(lengths))
    size += repeated_bytes * (3 if request.options.stream else 2)  # A stream's opening has it twice.
    if prediction := children[0].prediction:  # It takes no room in a pool, so nothing else bounds it.
        size += _PREDICTED_BYTES * len(prediction.ids)
    files = sum(len(image.data) for image in children[0].images)  # They are kept for a migration.
    size += files
    if request.echo:
        copies = 1 if request.options.stream else 1 + request.options.n
        size += copies * sum(len(msgspec.json.encode(child.echoed)) for child in prompts)
        size += token_bytes * sum(lengths) * request.options.n
    unsent = min(MAX_UNSENT_TOKENS, params.max_tokens * len(children)) * (_DELTA_BYTES + token_bytes)
    waiting = size + _ID_BYTES * max(0, max(lengths) - _USUAL_PROMPT_TOKENS)
    waiting += files * len(children)  # Each choice's message to its worker has them.
    return Footprint(waiting, size, size + _ID_BYTES * max(lengths) + len(params.grammar or "") + unsent)


def count_logprobs(delta: Delta) -> int:
    lists = (delta.tokens, delta.echo.tokens if delta.echo else [])
    return sum(len(it) * (1 + len(it[-1].top_logprobs)) for it in lists if it and it[-1].logprob is not None)


def size_of_finished(choice: Delta) -> int:
    """Without its echo, which was counted from the start."""
    tokens = choice.tokens
    each = _LOGPROB_BYTES * (1 + len(tokens[-1].top_logprobs)) if tokens else 0
    return each * len(tokens) + len(choice.text) + len(choice.reasoning) + sum(len(c.arguments) for c in choice.calls)
