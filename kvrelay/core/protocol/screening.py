"""Finds messages that decode but hold impossible values, before they reach an engine or a router.

Only holders of the secret can send one, so its cause is a bug. It must cost one request, and not a worker.
"""

import re
from collections.abc import Collection
from math import isfinite, prod

from msgspec.structs import astuple

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits

_ADDRESS = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9][A-Za-z0-9.-]*):(?P<port>[1-9][0-9]{0,4})")
_HASH_BYTES = 16
_MAX_NUMBER = 1e30  # Sums and products of these stay finite.


def fault_in(message: wire.Message, limits: Limits, block_size: int) -> str | None:
    """For a worker: the part that makes no sense, if there is one."""
    match message:
        case wire.Submit(request, peer, plan):
            if peer and not _has_address(peer):
                return "prefill worker's address"
            return _fault_in_plan(plan) or _fault_in_request(request, limits, block_size)
        case wire.Prefill(request, first_block, plan):
            if not 0 <= first_block * block_size < len(request.prompt) + len(request.output):
                return "first block"
            return _fault_in_plan(plan) or _fault_in_request(request, limits, block_size)
        case wire.Pull(_, hashes, first_block, token_s):
            if len(hashes) % _HASH_BYTES or not 0 <= first_block < len(hashes) // _HASH_BYTES:
                return "block hashes"
            return _fault_in_plan(wire.FetchPlan(token_s=token_s))
        case wire.Offer(first_token=first) if first and not _are_ids([first.token.id], limits):
            return "first token"
    return None


def _has_address(peer: wire.Peer) -> bool:
    return (address := _ADDRESS.fullmatch(peer.address)) is not None and int(address["port"]) < 2**16


def _fault_in_plan(plan: wire.FetchPlan) -> str | None:
    is_sound = plan.tokens >= 0 and 0 <= plan.token_s < _MAX_NUMBER and (not plan.donor or _has_address(plan.donor))
    return None if is_sound else "fetch plan"


def _fault_in_request(request: wire.Request, limits: Limits, block_size: int) -> str | None:
    p, (hashes, spare_bytes) = request.params, divmod(len(request.block_hashes), _HASH_BYTES)
    numbers = (p.temperature, p.repetition_penalty, p.presence_penalty, p.frequency_penalty, *p.logit_bias.values())
    id_lists = (request.prompt, request.output, request.prediction, p.stop_token_ids, p.logit_bias, p.sim_output or ())
    checks = {
        "prompt": bool(request.prompt),
        "length": len(request.output) < p.max_tokens <= limits.max_model_len - len(request.prompt),
        "prediction": len(request.prediction) <= limits.max_model_len,
        "token ids": all(_are_ids(ids, limits) for ids in id_lists),
        "token mask": {len(p.token_mask), len(p.first_token_mask)} <= {0, -(-limits.vocab_size // 8)},
        "block hashes": not spare_bytes and hashes <= len(request.prompt) // block_size,
        "resume marks": min(request.resume_marks, default=0) >= 0,
        "sampling": all(map(isfinite, numbers))
        and min(p.temperature, p.top_k, p.logprobs or 0) >= 0
        and p.repetition_penalty > 0
        and 0 <= p.top_p <= 1
        and 0 <= p.min_p <= 1,
        "order": request.order.choice >= 0 and 0 <= request.order.age_s < _MAX_NUMBER,
        "flow": _is_flow(request.order.flow),
        "prompt scoring": not p.score_prompt or (p.logprobs is not None and not request.images),
        "adapter": request.adapter is None or (limits.takes_adapters and bool(request.adapter.digest)),
        "images": not request.images or (limits.takes_images and _are_in_order(request.images, len(request.prompt))),
    }
    return next((part for part, sound in checks.items() if not sound), None)


def _are_in_order(images: tuple[wire.Image, ...], prompt_tokens: int) -> bool:
    edges = [0, *(edge for it in images for edge in (it.start, it.end)), prompt_tokens - 1]
    is_shaped = all(
        it.num_tokens > 0 and (it.grid == (0, 0) or 0 < it.grid[0] <= it.num_tokens == prod(it.grid)) for it in images
    )
    return is_shaped and edges == sorted(edges)


def _is_flow(flow: wire.Flow) -> bool:
    return 0 <= flow.priority < len(wire.PRIORITIES) and 1 / _MAX_NUMBER < flow.weight < _MAX_NUMBER


def _are_ids(ids: Collection[int], limits: Limits) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < limits.vocab_size)


def is_sound(status: wire.Status) -> bool:
    """A router divides by some of these, and ranks the workers by the others."""
    numbers: list[float] = [status.running, status.waiting, status.pinned_blocks, status.wanted_blocks]
    samples = [status.prefill, status.decode, status.link, status.bulk]
    samples += [tier.speed for tier in (status.host, status.disk) if tier]
    samples += [status.pulls.near, status.pulls.far] if status.pulls else []
    for sample in samples:
        numbers += sample.count, sample.seconds
    numbers += [status.shortest_step_s, *astuple(status.work)]
    if adapters := status.adapters:
        numbers += adapters.slots, adapters.in_use, adapters.loads.done, adapters.loads.seconds
    if images := status.images:
        numbers += images.waiting, images.encodes.done, images.encodes.seconds
    for drafts in status.drafts.values():
        numbers += drafts.accepted, drafts.proposed - drafts.accepted
    for flow, count in status.flows:
        if count <= 0 or not _is_flow(flow):
            return False
    return (
        min(status.total_blocks, status.max_running) > 0 and min(numbers) >= 0 and sum(numbers) < _MAX_NUMBER
    )  # Not so with a NaN.
