"""Makes a `sim_cluster` use its host tier, pull from a peer, or hand a stream over. Its tokens must be bytes."""

from itertools import count

import httpx

from tests.support.clients import Stream, wait_for, workers

SMALL_POOL = {"prefill": 0, "kv_blocks": 32, "kv_host_blocks": 256}
TWO_PEERS = {"prefill": 0, "decode": 2, "router": "round-robin"}

_numbers = count()


def post(cluster, path="/v1/completions", **body):
    limit = {"max_output_tokens": 16} if path == "/v1/responses" else {"max_tokens": 1}
    return httpx.post(cluster.url + path, json=limit | body, timeout=120, verify=False).raise_for_status()


def flush_device(cluster):
    """With `SMALL_POOL`, leaves every earlier prompt in the host tier alone."""
    host = cluster.workers[0].loop._engine.tiers.host
    wait_for(lambda: not (host._backlog or host._is_writing))
    post(cluster, prompt=f"{next(_numbers):05}" * 100)


def evict_to_host(cluster, prompt):
    post(cluster, prompt=prompt)
    flush_device(cluster)


def pulled_reply(cluster):
    """With `TWO_PEERS`. It tries again if the router had not yet heard of the first worker's blocks."""

    def second_reply():
        prompt = f"{next(_numbers):05}" * 40
        _, reply = (post(cluster, prompt=prompt).json() for _ in range(2))
        return reply["kvrelay"]["cached_from"]["peer"] and reply

    return wait_for(second_reply)


def hand_over(cluster):
    """Drains the worker of an endless stream, and closes the stream once that worker has gone."""
    stream = Stream(cluster, prompt="x" * 200, max_tokens=30_000).read(1)
    (state,) = cluster.frontends[0].replica.routers.dispatchers[0].states.values()
    old = int(state.decode_worker[1:])
    cluster.workers[old].loop.drain(600)
    wait_for(lambda: stream.read(20) and workers(cluster)[old]["state"] == "lost")
    stream.close()
