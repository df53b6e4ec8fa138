"""The plug-in: vLLM's own scheduler, which reports its steps to the adapter. It changes no scheduling but this:

- Grammars and token masks are ours (`constraint.py`), and a request whose mask is slow sits steps out.
- The adapter decides when a hand-off's blocks are freed or used (`holds.py`).
"""

import os
import time
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from vllm.utils.network_utils import get_open_port
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import LENGTH, STOP, Finish
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher, MatcherFactory
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child import abilities
from kvrelay.workers.vllm.child.constraint import Constraint
from kvrelay.workers.vllm.child.holds import Holds
from kvrelay.workers.vllm.child.reporter import Reporter
from kvrelay.workers.vllm.child.translation import KvEventCollector, count_drafts, scored_tokens

_FINISHES = {FinishReason.STOP: STOP, FinishReason.LENGTH: LENGTH}
_FAILED = Finish("error", "vLLM ended the request with an error, and the worker's log says why.")


def create(vllm_config: Any, **options: Any) -> "Plugin":
    """What `--scheduler-cls` names."""
    if vllm_config.model_config.is_diffusion:
        raise ValueError("kvrelay does not serve diffusion models.")
    # vLLM adds the rank to this port. Only this process knows which ports its node has free.
    port = get_open_port() - vllm_config.parallel_config.data_parallel_index
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port)
    return (AsyncPlugin if vllm_config.scheduler_config.async_scheduling else Plugin)(vllm_config, **options)


class Plugin(Scheduler):
    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        ready, group = abilities.describe(self), abilities.routed_group(self)
        self._pool = self.kv_cache_manager.block_pool
        is_cached = partial(self._pool.get_cached_block, kv_cache_group_ids=[group])
        self.kv_event_publisher = self._kv_events = KvEventCollector(group, ready.limits.block_size, is_cached)
        self._reporter = reporter = Reporter(ready)
        self._matchers = MatcherFactory(lambda: reporter.spellings, ready.limits.vocab_size)
        words = -(-ready.limits.vocab_size // 32)
        self.structured_output_manager.backend = SimpleNamespace(  # Some versions ask it for the masks' tensor.
            allocate_token_bitmask=lambda rows: torch.full((rows, words), -1, dtype=torch.int32), destroy=lambda: None
        )
        self._holds = Holds()
        self._slow: dict[Any, Constraint] = {}  # By request.
        self._in_flight: dict[int, tuple[float, list[tuple[int, int, int]]]] = {}  # Each step's start, and its chunks.
        self._updated_at = 0.0
        self._preemptions = 0

    def add_request(self, request: Any) -> None:
        # It is taken out, because vLLM logs a request's arguments when a step fails.
        if packed := (request.sampling_params.extra_args or {}).pop(messages.CONSTRAINT_ARGUMENT, None):
            request.structured_output_request = StructuredOutputRequest(params=None)
            request.structured_output_request.grammar = self._constrain(
                msgspec.msgpack.decode(packed, type=wire.Request)
            )
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        super().add_request(request)

    def schedule(self, *args: Any, **options: Any) -> Any:
        began = time.monotonic()
        for request, constraint in list(self._slow.items()):
            if request.is_finished() or not constraint.is_slow:
                del self._slow[request]
            elif request.num_output_placeholders or constraint.is_busy:
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        scheduled = super().schedule(*args, **options)
        chunks = []
        for name, count in scheduled.num_scheduled_tokens.items():
            if count > 1 + len(scheduled.scheduled_spec_decode_tokens.get(name, ())):
                chunks.append((int(name), (end := self.requests[name].num_computed_tokens) - count, end))
        self._in_flight[id(scheduled)] = began, chunks
        self._preemptions += len(scheduled.preempted_req_ids or ())
        return scheduled

    def update_from_output(self, scheduled: Any, result: Any) -> dict[int, Any]:
        if transfers := result.kv_connector_output:
            self._holds.loaded.update(map(int, transfers.finished_recving or ()))
            transfers.finished_sending = transfers.finished_recving = None
        requests = self.requests.copy()  # vLLM drops those that end.
        by_client = super().update_from_output(scheduled, result)
        outputs = [
            self._translate(requests[output.request_id], output, result)
            for batch in by_client.values()
            for output in batch.outputs
        ]
        if self._holds:
            self._settle_holds()
        self._report(scheduled, outputs)
        # The front needs only to forget which rank had a request.
        ended = {client: batch.finished_requests for client, batch in by_client.items() if batch.finished_requests}
        return {client: EngineCoreOutputs(finished_requests=names) for client, names in ended.items()}

    def _constrain(self, request: wire.Request) -> Future[Constraint]:
        made = Future[Constraint]()

        def finish(matcher: Future[LLGuidanceMatcher | Finish]) -> None:
            made.set_result(Constraint(request, _FAILED if matcher.exception() else matcher.result()))

        if request.params.grammar is None:
            made.set_result(Constraint(request, None))
        else:
            self._matchers.submit(Sequence(request, b"", time.monotonic())).add_done_callback(finish)
        return made

    def _translate(self, request: Any, output: Any, result: Any) -> messages.Generated:
        name, ids, params = output.request_id, output.new_token_ids, request.sampling_params
        if params.logprobs is None or not ids:
            tokens = list(map(wire.Token, ids))
        else:
            tokens = scored_tokens(result.logprobs.slice_request(result.req_ids.index(name), len(ids)), params.logprobs)
        generated = messages.Generated(int(name), tokens)
        if output.finish_reason is not None:
            generated.finish = _FINISHES.get(output.finish_reason, _FAILED)
        if stats := output.prefill_stats:
            generated.hits = stats.num_local_cached_tokens, stats.num_external_cached_tokens
        if output.new_prompt_logprobs_tensors is not None:
            generated.prompt_scores = scored_tokens(output.new_prompt_logprobs_tensors, params.prompt_logprobs)
        if output.kv_transfer_params and name in self.requests:  # The connector has kept it.
            generated.ticket = msgspec.msgpack.encode(output.kv_transfer_params)
            self._holds.leased.add(generated.job)
        if request.structured_output_request and ids:
            self._apply_constraint(request, request.structured_output_request.grammar, generated)
        return generated

    def _apply_constraint(self, request: Any, constraint: Constraint, generated: messages.Generated) -> None:
        count, finish = constraint.judge(len(generated.tokens))
        if finish:
            generated.tokens, generated.finish = generated.tokens[:count], finish
            self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        elif constraint.is_slow:
            self._slow[request] = constraint
            constraint.prepare_mask(self._matchers.step_threads)

    def _settle_holds(self) -> None:
        sent, received = self._holds.settle(self._reporter.orders(), lambda job: self.requests[str(job)].is_finished())
        if sent or received:
            ended = KVConnectorOutput(finished_sending=set(map(str, sent)), finished_recving=set(map(str, received)))
            self._update_from_kv_xfer_finished(ended)

    def _report(self, scheduled: Any, outputs: list[messages.Generated]) -> None:
        (began, chunks), now, holds = self._in_flight.pop(id(scheduled)), time.monotonic(), self._holds
        seconds, self._updated_at = now - max(began, self._updated_at), now
        free = self._pool.get_num_free_blocks()
        load = messages.Load(len(self.running), free, self._preemptions, list(holds.leased), list(holds.loaded))
        count, events = len(scheduled.num_scheduled_tokens), self._kv_events.take()
        self._reporter.turns += 1
        if count or outputs or events or load != self._reporter.load:  # vLLM turns every millisecond while it waits.
            step = messages.Step(load, seconds, count - len(chunks), chunks, outputs, events)
            step.drafts = count_drafts(scheduled, outputs)
            self._reporter.send(step)


class AsyncPlugin(Plugin, AsyncScheduler):
    pass
