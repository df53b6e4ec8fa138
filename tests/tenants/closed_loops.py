"""Tenants that keep requests open on the real routers and schedulers, in virtual time."""

import random
from dataclasses import dataclass, field
from itertools import count
from math import inf

from kvrelay.benchmarks.replay.cluster import VirtualCluster
from kvrelay.benchmarks.replay.timing import Hardware, Rates
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire

STEP_S = 0.01 + 8192 / 40_000  # One that is full.


@dataclass
class Load:
    flow: wire.Flow
    streams: int
    prompt: int
    output: int
    pause_s: float = 0.0
    begins_s: float = 0.0
    frontend: int | None = None
    ends: list = field(default_factory=list)
    first_token_s: list = field(default_factory=list)

    def done(self, after_s=0.0):
        return sum(at > after_s for at in self.ends)

    @property
    def p90_s(self):
        return [*sorted(self.first_token_s), inf][int(0.9 * len(self.first_token_s))]


def run(loads, seconds, blocks=2**15, **flags):
    """Lengths vary by up to half around each load's own. Returns the cluster."""
    config = ServeConfig(**{"model": "m", "engine": "sim", "frontends": 2} | flags)
    cluster = VirtualCluster(config, blocks, Hardware(Rates(10, 40_000)))
    routers, rng, numbers = list(cluster.routers.values()), random.Random(0), count()

    def send(load):
        number, sent_at, spread = next(numbers), cluster.now, rng.uniform(0.5, 1.5)
        params = wire.SamplingParams(max(1, round(load.output * rng.uniform(0.5, 1.5))))
        request = wire.Request(f"r{number}", [number] * round(load.prompt * spread), params)
        request.order = wire.Order(flow=load.flow)

        def on_tokens(tokens, finish):
            if len(state.output) == len(tokens):
                load.first_token_s.append(cluster.now - sent_at)
            if finish:
                load.ends.append(cluster.now)
                cluster.at(cluster.now + 0.001 + load.pause_s * rng.random(), lambda: send(load))

        router = rng.choice(routers) if load.frontend is None else routers[load.frontend]
        state = router.submit(request, on_tokens, None)

    for load in loads:
        for _ in range(load.streams):
            cluster.at(cluster.now + load.begins_s + rng.uniform(0, 0.05), lambda load=load: send(load))
    cluster.run(until=lambda: cluster.now > seconds)
    return cluster
