"""What a seed draws before its run begins: a cluster and a workload."""

import random
from dataclasses import dataclass, field
from itertools import cycle

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.workers.engine.cache.groups import ALL_FULL, FULL, LayerGroups, Window
from kvrelay.workers.engine.step import Finish
from tests.simulation.workers.drafting import Drafting
from tests.simulation.workers.inputs import Inputs, failure_of
from tests.support.toy_model import GRAMMARS, undisturbed

VOCABULARY = 48  # Small, so that stop tokens come up.
START_S = 0.1  # By now the routers have heard from the workers.
# The toy vLLM refuses a request with either. A prefill worker is given only the salt.
REFUSED_SALT, REFUSED_MIN_P = "refused", 0.5


def runs_vllm(seed):
    """The last quarter of every thousand seeds has vLLM's adapter in each worker."""
    return seed % 1000 >= 750


def speculates(seed):
    """Two in five of the other seeds draw drafts. The first 300 do not, so that their runs depend on no policy."""
    return seed >= 300 and seed % 5 >= 3 and not runs_vllm(seed)


def has_inputs(seed):
    """From 2,000 on, the first 400 and the last 50 of every thousand seeds have adapters and images."""
    return seed >= 2000 and not 400 <= seed % 1000 < 950


@dataclass(slots=True)
class Order:
    """What one client sends, and what it does afterwards."""

    at: float
    requests: list[wire.Request]  # Its choices.
    cancel_after_s: float | None = None
    stop_string_at: int | None = None  # The frontend ends a choice once it has this many tokens.
    pauses: list[tuple[float, float]] = field(default_factory=list)  # When, and for how long.
    backs_up_at: int | None = None  # It is paused as this token is handed to it.


class Scenario:
    def __init__(self, rng, *, is_vllm=False, has_drafts=False, has_inputs=False):
        self._rng = rng
        self._flow_rng = random.Random(str(rng.getstate()[1][:4]))  # Its own, so that the other draws do not move.
        self.flows = self._draw_flows()
        self.draft_rng = random.Random(str(rng.getstate()[1][:5]))  # Likewise.
        self.drafting = Drafting.drawn(self.draft_rng) if has_drafts else None
        self.is_vllm = is_vllm
        pick = rng.choice
        # Wrong KV takes several things at once: a lease that is over, a read that goes on, and blocks that are reused.
        self.is_about_leases = leases = rng.random() < 0.2
        # Few prefixes that come again and again, to other workers and after they have left the small pools.
        self.is_about_caches = caches = not (leases or is_vllm) and rng.random() < 0.3
        self.config = config = ServeConfig(
            model="toy",
            prefill=1 if leases else pick([0, 1, 1, 1, 1, 2]),
            decode=pick([2, 3] if caches else [1, 1, 2, 2, 3]),
            frontends=pick([1, 1, 2, 2, 3]),
            block_size=pick([1, 2, 4, 4, 8]),
            max_num_seqs=pick([1, 2, 4, 8, 8]),
            max_num_batched_tokens=pick([3, 8, 16, 64]),
            async_scheduling=rng.random() < 0.85,
            router=pick(["kv", *(["random"] if caches else ["kv", "kv"]), "least-loaded", "round-robin", "random"]),
            disagg="always" if leases else pick(["always", "always", "always", "auto", "auto", "never"]),
            max_queued_requests=pick([2, 6, 1024, 1024]),
            worker_timeout_s=pick([1, 1, 1, 1, 2]),
            migration_timeout_s=pick([0, 1, 60, 60]),
        )
        self.max_model_len = pick([16, 24, 40])
        self.groups = ALL_FULL if is_vllm or rng.random() < 0.5 else self._draw_groups()
        if has_drafts:
            self.groups = LayerGroups(self.groups.windows)
        self.input_rng = random.Random(str(rng.getstate()[1][:6]))
        self.inputs = Inputs.drawn(self.input_rng, config, self.groups) if has_inputs else None
        fewest = self.groups.most_blocks(self.max_model_len, config.block_size, config.max_num_batched_tokens)
        self.roles = {f"p{index}": "prefill" for index in range(config.prefill)}
        self.roles |= {f"d{index}": "decode" for index in range(config.decode)}
        self.num_blocks = {seat: int(fewest * pick([1, 1, 1.5, 2, 6])) for seat in self.roles}
        if leases:
            self.num_blocks["p0"] = fewest
        self.blocks_in_a_read = pick([1, 2, 64])
        self.reads_need_source = rng.random() < 0.5  # As with TCP. RDMA reads a frozen process too.
        self.latency_s = pick([0.0005, 0.003, 0.02])
        self.step_s = pick([0.003, 0.015, 0.04])
        self.copy_s = pick([0.0005, 0.004, 0.015])  # Of a block.
        self.long_steps = pick([0, 0, 0, 0, 0, 1])  # Longer than the timeout, which is no fault.
        # Clients come within this, and faults begin.
        self.span_s = config.worker_timeout_s * (2.5 if leases or caches else pick([0.3, 1.5, 2.5]))
        # How long after its end a fault may still be felt.
        self.echo_s = config.worker_timeout_s + 0.5

        self.hasher = BlockHasher(b"simulation", config.block_size)
        self.truths = {}  # By request id.
        self.contents = {}  # By block hash.
        self.poison = {}  # By request id, the position from which computing it kills a worker.
        self._stems = [self._tokens(self.max_model_len) for _ in range(4 if caches else pick([1, 2, 5]))]
        self._impatience = pick([0, 0.1, 0.4])
        bursts = [START_S + rng.uniform(0, self.span_s) for _ in range(30 if leases or caches else pick([1, 3, 12]))]
        self.orders = [
            self._impatient(self.order(pick(bursts) + rng.uniform(0, 0.05)))
            for _ in range(14 if leases else 24 if caches else pick([5, 9, 14]))
        ]
        self.patience_s = pick([0.05, 0.3, 1])
        if rng.random() < 0.25:  # A greedy client, with many choices or many prompts.
            self.orders.append(self._impatient(self.order(pick(bursts), rng.randint(5, 12), pick([1, 1, 4]))))
        # So many more clients send one small request after another, until all the others are done.
        self.crowd = 0 if leases or rng.random() > 0.1 else config.decode * pick([2, 3, config.max_num_seqs + 1])
        if self.crowd and rng.random() < 0.5:  # A prompt that fits beside no other.
            self.num_blocks = dict.fromkeys(self.roles, fewest)
            self.orders.append(self.order(pick(bursts), 1, length=self.max_model_len - 1))
        self.poison_spares_decode = rng.random() < 0.15
        self.tier_blocks = dict.fromkeys(self.roles, (0, 0))  # Of the host, and of the disk.
        self.batch_blocks = max(self.groups.state_blocks, pick([1, 2, 8]))
        if not is_vllm and rng.random() < (0.85 if caches else 0.4):
            host, disk = pick([(1, 0), (1, 0), (0, 1), (1, 1)])
            sizes = [max(self.batch_blocks, int(fewest * it)) for it in (0.5, 2, 8, 8)]
            self.tier_blocks = {seat: (host * pick(sizes), disk * pick(sizes)) for seat in self.roles}
        self.nodes = {seat: pick(["n0", "n1"]) for seat in self.roles}
        if is_vllm:
            self.num_ranks = {seat: pick([1, 1, 1, 2]) for seat in self.roles}
            self.front_s = pick([0.0005, 0.005, 0.04])  # The most that an `Add` or an `Abort` takes.
            self.step_timeout_s = 1.6 * config.worker_timeout_s

    def __str__(self):
        own = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        settings = self.config.model_dump(exclude_unset=True) | own
        settings |= {"groups": self.groups, "blocks": self.num_blocks, "tiers": self.tier_blocks, "poison": self.poison}
        settings |= {"flows": self.flows, "drafting": self.drafting, "inputs": self.inputs}
        return " ".join(f"{name}={value}" for name, value in settings.items() if name[0] != "_")

    def order(self, at, num_choices=None, num_prompts=1, length=None):
        rng = self._rng
        length = length or rng.randint(1, self.max_model_len - 1)
        shared = rng.choice([length if self.is_about_caches else 0, length, rng.randint(0, length)])
        prompts = [rng.choice(self._stems)[:shared] + self._tokens(length - shared) for _ in range(num_prompts)]
        options = {
            "max_tokens": rng.randint(1, min(self.max_model_len - length, rng.choice([3, 10, 24]))),
            "stop_token_ids": frozenset(self._tokens(rng.choice([0, 0, 3]))),
            "logprobs": 0,
            "score_prompt": rng.random() < 0.15,
        }
        if rng.random() < 0.2:
            options["grammar"] = f"{rng.choices(GRAMMARS, [4, 4, 2, 1])[0]}:{rng.randint(0, 8)}"
        salt, name = rng.choice([*[""] * (12 if self.is_about_caches else 3), "a", "b"]), f"r{len(self.truths)}"
        if self.is_vllm:
            options["is_seeded"] = True
            if rng.random() < 0.02:
                salt, options["min_p"] = rng.choice([(REFUSED_SALT, 0.0), (salt, REFUSED_MIN_P)])
        requests = [
            wire.Request(f"{name}-{index}", prompt, wire.SamplingParams(seed=rng.randrange(3), **options), [], 0, salt)
            for index, prompt in zip(range(num_choices or rng.choice([1, 1, 1, 1, 2, 3])), cycle(prompts))
        ]
        marks = [] if self.groups.resumes_anywhere else rng.choice([[], [shared], [shared, rng.randint(0, length)]])
        order = wire.Order(flow=self._flow_rng.choice(self.flows))
        if self.inputs:
            self.inputs.give(self.input_rng, requests)
        for request in requests:
            request.resume_marks, request.order = marks, order
            self._learn(request)
        return Order(at, requests)

    def small_order(self, at):
        params = wire.SamplingParams(self._rng.randint(4, 10))
        self._learn(request := wire.Request(f"s{len(self.truths)}", self._tokens(self._rng.randint(1, 4)), params))
        request.order = wire.Order(flow=self.flows[0])
        return Order(at, [request])

    def add_poison(self):
        request = self._rng.choice(self._rng.choice(self.orders).requests)
        if tokens := self.truths[request.id].tokens:
            self.poison[request.id] = self._rng.randrange(len(request.prompt) + len(tokens) - 1)

    def _draw_flows(self):
        """The crowd has the first, which is the most favoured."""
        rng = self._flow_rng
        if rng.random() < 0.6:
            return [wire.DEFAULT_FLOW]
        weights = {name: rng.choice([0.01, 1, 1, 3, 100]) for name in rng.choice([[""], "ab", "abcd"])}
        flows = [wire.Flow(name, rng.randrange(3), weight) for name, weight in weights.items() for _ in range(2)]
        return sorted(flows, key=lambda flow: (flow.priority, -flow.weight))

    def _draw_groups(self):
        rng = self._rng
        first = FULL if rng.random() < 0.85 else Window(rng.randint(2, 12))
        others = [Window(rng.randint(1, 12), rng.random() < 0.3) for _ in range(rng.choice([0, 0, 1, 2]))]
        return LayerGroups((first, *others), rng.choice([0, 1, 3] if others else [1, 2, 3]))

    def _impatient(self, order):
        rng = self._rng

        def moment():
            return rng.expovariate(1 / (self.step_s + self.latency_s)) * rng.choice([1, 4, 12])

        if rng.random() < self._impatience:
            order.cancel_after_s = moment()
        if rng.random() < self._impatience / 2:
            order.stop_string_at = rng.randint(1, 4)
        if rng.random() < self._impatience:
            order.pauses = [(moment(), rng.choice([0, moment()])) for _ in range(rng.randint(1, 3))]
        if rng.random() < self._impatience / 2:
            order.backs_up_at = rng.randint(1, 4)
        return order

    def _learn(self, request):
        truth = self.truths[request.id] = undisturbed(request, VOCABULARY, self.groups.windows[0])
        if request.cache_salt == REFUSED_SALT or request.params.min_p == REFUSED_MIN_P:
            truth.tokens, truth.finish = [], Finish("error", "vLLM refuses the request: no")
        if failure := failure_of(request, self.is_vllm):
            truth.tokens, truth.finish = [], failure
        block_hashes, size = [], self.config.block_size
        self.hasher.extend(block_hashes, request.prompt + truth.tokens, request)
        for index, block_hash in enumerate(block_hashes):
            self.contents[block_hash] = truth.slots[index * size : (index + 1) * size]

    def _tokens(self, count):
        return self._rng.choices(range(VOCABULARY), k=count)
