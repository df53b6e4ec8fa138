"""The order of service as one number, which is what vLLM orders by: the time at which a request counts as arriving."""

from collections.abc import Iterable

from kvrelay.core.protocol.wire import STANDARD
from kvrelay.workers.engine.sequence import Sequence

CHOICE_DELAY_S = 0.5  # A later choice counts as this much younger than the one before it.
CLASS_DELAY_S = 120.0  # Likewise for a class. One that has waited this long is level with the class above.


def place_of(sequence: Sequence) -> float:
    """The lowest is served first, and the highest is preempted first."""
    key = sequence.key
    return key.arrival + CHOICE_DELAY_S * key.choice + key.share


def give_place(sequence: Sequence, others: Iterable[Sequence], token_s: float, class_delay_s: float) -> None:
    """vLLM cannot change a place, so a share is fixed here.

    A tenant's request counts as arriving when that tenant's earlier prompts would be done, at its share of the worker.
    """
    flow = sequence.flow
    delay_s = (flow.priority - STANDARD) * class_delay_s
    if flow.tenant and not sequence.request.output:
        unserved = [it for it in others if not it.num_output]
        flows = {flow, *(it.flow for it in unserved)}
        weights = sum(it.weight for it in flows if it.priority == flow.priority)
        tokens = sum(len(it.tokens) - it.expected_hit for it in unserved if it.flow == flow)
        delay_s += min(tokens * token_s * weights / flow.weight, class_delay_s / 2)
    sequence.key = sequence.key._replace(share=delay_s)
