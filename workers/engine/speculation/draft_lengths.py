"""Chooses how many of each proposal's tokens a step verifies.

It maximises the product of the streams' speeds. A sum would let one stream whose drafts succeed slow all the others.
"""

from math import log

from kvrelay.workers.engine.speculation.drafters import Proposal
from kvrelay.workers.engine.speculation.step_costs import StepCosts

_LEAST_CHANCE = 0.05  # Of a draft token with all those before it.
_VERIFICATION = 0.02  # Of a step: what having any draft adds, and a margin for errors in the estimates.


def choose_lengths(proposals: list[Proposal], streams: int, most_rows: int, costs: StepCosts) -> list[int]:
    """`streams` counts all in the step, also those with no proposal."""
    rows = []  # Each with what it adds to the logarithm of its stream's tokens. That falls along a proposal.
    for index, proposal in enumerate(proposals):
        reached = tokens = 1.0
        for depth, chance in enumerate(proposal.chances, 1):
            if (reached := reached * chance) < _LEAST_CHANCE:
                break
            rows.append((-log(1 + reached / tokens), depth, index))
            tokens += reached
    rows.sort()
    gain = best = 0.0
    passes = best_count = 0
    for count, (loss, depth, index) in enumerate(rows[: most_rows - streams], 1):
        gain -= loss
        passes = passes if proposals[index].tokens else max(passes, depth)
        time = costs.growth(streams, streams + count) + passes * costs.draft_pass + _VERIFICATION
        if (value := gain - streams * log(time)) > best:
            best, best_count = value, count
    lengths = [0] * len(proposals)
    for *_, index in rows[:best_count]:
        lengths[index] += 1
    return lengths
