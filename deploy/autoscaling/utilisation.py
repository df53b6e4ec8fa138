"""How near a cluster is to missing its latency targets: as measured, and as predicted for any split."""

from math import inf

from kvrelay.core.config import ServeConfig
from kvrelay.deploy.autoscaling.demand import Demand
from kvrelay.deploy.autoscaling.resizing import Sizes

_USABLE = 0.9  # Of a worker's room or time. The rest is for random peaks, and for prompts that are being imported.
_STALL = 1.25  # Prompts stall some streams more than others, and the target is for each.
_STREAMS_PER_QUEUED = 8  # Under auto, the router lets one more prompt queue before it stalls this many streams.


def pressure_of(demand: Demand, config: ServeConfig) -> float:
    """From the measured latency and queues: at 1, many requests miss a target.

    It leaves out what no further worker could take away: a prompt's own time, and the shortest step.
    """
    waiting = (demand.ttft_s - demand.prompt_s) / (_slack_s(demand, config) / 3)
    slowing = 1 - demand.shortest_step_s / demand.itl_s if demand.itl_s > demand.shortest_step_s else 0
    # The powers put 1/2 where the first requests miss: at about 70% of the step's budget, and 80% of the room.
    return max(waiting, (slowing / _step_budget(demand, config)) ** 2, demand.fullness**3)


def utilisation_of(demand: Demand, config: ServeConfig, sizes: Sizes) -> float:
    """The demand, over the most that this split could serve within the targets."""
    prefill, decode = sizes.prefill if config.may_hand_off else 0, sizes.decode
    if not decode or (not prefill and config.disagg == "always" and config.prefill):
        return inf
    if not prefill:
        return max(_queueing(demand, config, decode), _decoding(demand, config, decode, demand.prompts))
    streams_alone = _decoding(demand, config, decode)
    utilisation = max(_queueing(demand, config, prefill), streams_alone)
    if config.disagg != "auto":
        return utilisation
    # What a full prefill pool cannot take stays on the decode workers, which helps if its queue is short by then.
    # The queue is a term and not a condition, because noise would flip a condition back and forth.
    streams = demand.tokens_per_s * min(demand.itl_s, config.itl_target_ms / 1000) / decode
    queued_s = demand.prompt_s * streams / _STREAMS_PER_QUEUED
    overflow = 1.5 * queued_s / _slack_s(demand, config) * prefill / max(prefill, demand.prompts)  # For its share.
    shared = _decoding(demand, config, decode, demand.prompts, helpers=prefill * _USABLE)
    return min(utilisation, max(_queueing(demand, config, prefill + decode), shared, streams_alone, overflow))


def _queueing(demand: Demand, config: ServeConfig, workers: int) -> float:
    """A queue stays short while some workers are spare, and more of them the longer a prompt takes."""
    spare = 3 * demand.prompt_s / _slack_s(demand, config)
    return demand.prompts * (workers + spare) / workers**2


def _decoding(demand: Demand, config: ServeConfig, workers: int, prompts: float = 0, helpers: float = 0) -> float:
    """With `prompts` to compute as well, of which other workers take up to `helpers`.

    Steps fill the time that other work leaves, so they come `shortest / (1 - that work's share)` apart. That must
    meet the target, and the streams, which stay for longer the slower they go, must fit.
    """
    gaps = (demand.streams + _STALL * prompts) / (workers * _step_budget(demand, config) + _STALL * helpers)
    room = (demand.room / _USABLE + demand.streams + prompts) / (workers + helpers)
    return max(gaps, room)


def _slack_s(demand: Demand, config: ServeConfig) -> float:
    """How long a prompt may queue. It has a floor, as has the step budget, for targets that cannot be met."""
    return max(config.ttft_target_ms / 1000 - demand.prompt_s, demand.prompt_s / 2)


def _step_budget(demand: Demand, config: ServeConfig) -> float:
    """The share of a decode worker's time that may go to other things than shortest steps."""
    return max(0.1, 1 - demand.shortest_step_s * 1000 / config.itl_target_ms)
