"""Sends a trace's requests through a virtual cluster, each at its own time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle

from kvrelay.benchmarks.records.results import RequestResult
from kvrelay.benchmarks.records.traces import TRACE_BLOCK_TOKENS, TraceRequest
from kvrelay.benchmarks.replay.cluster import VirtualCluster
from kvrelay.benchmarks.replay.controller import Change, VirtualController
from kvrelay.benchmarks.replay.timing import Hardware, Timing
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import RequestError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.router.request_state import RequestState
from kvrelay.workers.sim.worker import default_blocks, step_limits
from kvrelay.workers.startup.interface import pool_limits

_LONGEST_BY_DEFAULT = 2**21


@dataclass(slots=True)
class Replayed:
    results: list[RequestResult]  # In the order in which they ended.
    remote_prefills: int = 0
    preemptions: int = 0
    changes: list[Change] = field(default_factory=list)  # The planner's.
    device_seconds: float = 0.0


def replay(
    trace: Sequence[TraceRequest], config: ServeConfig, timing: Timing | Hardware, *, fast_forward: bool = True
) -> Replayed:
    """With no `max_model_len`, the limit is the pool, which by default holds the longest request."""
    longest = config.max_model_len or min(max(r.input_length + r.output_length for r in trace), _LONGEST_BY_DEFAULT)
    blocks = config.kv_blocks or default_blocks(config, longest)
    hardware = timing if isinstance(timing, Hardware) else Hardware(timing)
    cluster = VirtualCluster(config, blocks, hardware, fast_forward=fast_forward)
    fewest, (_, step_tokens) = min(blocks, hardware.prefill_blocks or blocks), step_limits(config)
    run = _Run(cluster, pool_limits(config, fewest, longest, 2**32, hardware.groups, step_tokens))
    start_s = cluster.now - trace[0].timestamp_ms / 1000
    for index, request in enumerate(trace):
        cluster.at(max(cluster.now, start_s + request.timestamp_ms / 1000), partial(run.send, str(index), request))
    controller = VirtualController(cluster)
    cluster.run(until=lambda: len(run.replayed.results) == len(trace))
    run.replayed.changes, run.replayed.device_seconds = controller.changes, controller.device_seconds()
    run.replayed.preemptions = sum(worker.engine.scheduler.preemptions for worker in cluster.workers.values())
    return run.replayed


class _Run:
    def __init__(self, cluster: VirtualCluster, limits: Limits) -> None:
        self.replayed = Replayed([])
        self._cluster = cluster
        self._limits = limits
        self._routers = cycle(cluster.routers.values())
        self._fresh = count(1)  # Outputs are all token 0.
        self._token_of: defaultdict[int, int] = defaultdict(self._fresh.__next__)  # By hash id.

    def send(self, name: str, request: TraceRequest) -> None:
        cluster, router, results = self._cluster, next(self._routers), self.replayed.results
        sent_ms, arrivals_ms = cluster.now * 1000, list[float]()

        def on_tokens(_: list[wire.Token], finish: wire.FinishReason | None) -> None:
            now_ms = cluster.now * 1000
            if len(arrivals_ms) < 2:
                arrivals_ms.append(now_ms)
            if finish:
                assert state.report is not None
                self.replayed.remote_prefills += state.report.prefill_worker is not None
                first_ms, second_ms, *_rest = *arrivals_ms, None
                counts = request.input_length, len(state.output), state.report.cached_tokens
                hits = state.report.fetched.by_source(state.report.cached_tokens)
                results.append(RequestResult(sent_ms, now_ms, first_ms, second_ms, now_ms, *counts, cached_from=hits))

        def on_error(error: RequestError) -> None:
            results.append(RequestResult(sent_ms, cluster.now * 1000, error=str(error)))

        try:
            if request.input_length + request.output_length > (most := self._limits.max_model_len):
                raise RequestError(f"Longer than the {most} tokens that --max-model-len and --kv-blocks allow.")
            router.check_room()
        except RequestError as error:
            on_error(error)
            return
        sent = wire.Request(name, self._prompt(request), wire.SamplingParams(request.output_length))
        state: RequestState = router.submit(sent, on_tokens, on_error)

    def _prompt(self, request: TraceRequest) -> list[int]:
        tokens: list[int] = []
        for hash_id in request.hash_ids:
            tokens += [self._token_of[hash_id]] * min(TRACE_BLOCK_TOKENS, request.input_length - len(tokens))
        tokens += [next(self._fresh)] * (request.input_length - len(tokens))
        return tokens
