"""Routing on a live cluster of simulated workers, with two frontends on one port."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from kvrelay.workers.engine import engine
from kvrelay.workers.engine.meter import Meter, Speeds
from tests.support.checkpoints import TURNS, make_checkpoint
from tests.support.clients import wait_until_idle
from tests.support.threads import sim_cluster

# Slow rates, so that requests overlap on a busy test machine too.
RATES = {"sim_token_ms": 20, "sim_prefill_tokens_per_s": 10_000}


class SimulatedSpeeds(Speeds):
    """Those of the model. On the real clock, one stall makes a worker or its link seem slow for the rest of a test."""

    def __init__(self, clock):
        super().__init__(clock)
        self.link.add = lambda tokens, _: Meter.add(self.link, tokens, 0.0)

    def add_step(self, scheduled, result, _, share_in_use):
        return super().add_step(scheduled, result, result.seconds, share_in_use)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), None, TURNS)
    with (
        mock.patch.object(engine, "Speeds", SimulatedSpeeds),
        sim_cluster(folder, prefill=2, decode=4, frontends=2, **RATES) as server,
    ):
        yield server


@pytest.fixture
def complete(server):
    # A new connection each time, so that a conversation's turns meet both frontends.
    with httpx.Client(base_url=server.url, timeout=60, headers={"Connection": "close"}) as http:

        def complete(prompt, max_tokens, **fields):
            body = {"prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True} | fields
            reply = http.post("/v1/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply

        yield complete


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def test_conversations_find_their_history_in_cache(complete):
    def converse(user):
        history, counts = [], []
        for turn in range(4):
            prompt = history + text(f"{user}.{turn}", 100 if turn else 400)
            output, cached, _ = complete(prompt, 24)
            counts.append((cached, len(history)))
            history = prompt + output
        return counts

    with ThreadPoolExecutor(12) as users:
        cached, reusable = zip(*(count for counts in users.map(converse, range(12)) for count in counts), strict=True)
    assert sum(cached) >= 0.9 * sum(reusable)


def test_a_hot_prefix_starves_no_worker(complete):
    prefix = text("hot", 2000)
    complete(prefix, 2)
    with ThreadPoolExecutor(24) as users:
        replies = list(users.map(lambda index: complete(prefix + text(index, 20), 24), range(96)))
    shares = Counter(reply["kvrelay"]["decode_worker"] for *_, reply in replies)
    assert len(shares) == 4 and min(shares.values()) >= 8
    assert sum(cached for _, cached, _ in replies) >= 0.85 * 96 * len(prefix)


def test_a_restarted_frontend_routes_to_the_cache_at_once(server, complete):
    prompts = [text(f"kept {index}", 600) for index in range(8)]
    homes = [complete(prompt, 4)[2]["kvrelay"]["decode_worker"] for prompt in prompts]
    server.restart_frontends()
    again = [complete([*prompt, 1, 2], 4) for prompt in prompts]
    assert [(cached, reply["kvrelay"]["decode_worker"]) for _, cached, reply in again] == [(592, at) for at in homes]


def test_the_choices_of_a_request_share_one_prefill(server, complete):
    before = sum(worker["computed_tokens"] for worker in wait_until_idle(server))
    *_, reply = complete(text("choices", 1602), 3, n=16)
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (16, 1602)
    # Each further choice computes the two tokens past the last full block.
    assert sum(worker["computed_tokens"] for worker in wait_until_idle(server)) - before == 1602 + 15 * 2 + 16 * 2
