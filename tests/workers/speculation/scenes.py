"""Random requests for tiny models, and real runners in a `Rig` that serve them with and without drafts."""

import random
from functools import partial
from typing import NamedTuple

import pytest
import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.token_masks import token_mask
from kvrelay.core.protocol.wire import Drafts
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.execution.draft_model import DraftModel
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.startup.speculation import DraftLoader
from kvrelay.workers.tensors.kv_cache import KVPool, PoolLayout, allocate_blocks
from tests.support.drafters import KINDS, BoastingDrafter, Guesser, draft_at_random
from tests.support.rig import Rig

CPU = torch.device("cpu")
BLOCK_SIZE, STEP_TOKENS, MODEL_LEN = 4, 40, 64
FORBIDDEN = frozenset(range(40, 100))  # By the requests that have a token mask. In ASCII, that includes "a" to "c".
GRAMMARS = [
    r"start: /[a-z]{3,9}( [a-z]{1,4})*/",  # It may stop at most tokens.
    r'start: /[d-f]{2}/ "forced text" /[g-m]{2}/',  # It ends by itself.
    r'start: /[d-k]{5}/ "ab" /[d-k]{9}/',  # With a token mask, it fails in the middle.
]


class Tiny:
    """A loaded checkpoint, with a draft model if one is named."""

    def __init__(self, folder, draft=None, kernels=None, dtype=torch.float32, kv_dtype=None):
        kernels, kv_dtype = kernels or fastest_cpu_kernels(dtype), kv_dtype or dtype
        self.model = ModelLoader(Checkpoint.from_folder(folder)).load(CPU, dtype, kernels)
        self.vocab_size, self._draft, draft_layout = self.model.vocab_size, None, None
        if draft:
            loader = DraftLoader(ServeConfig(model="tiny", block_size=BLOCK_SIZE), Checkpoint.from_folder(draft))
            self._draft, draft_layout = loader.load(CPU, dtype, kv_dtype, kernels)
        self.layout = PoolLayout(self.model.layer_states, BLOCK_SIZE, kv_dtype, draft=draft_layout)
        self.settings = SpeculationSettings(
            STEP_TOKENS, has_model=bool(draft), shape_changes_bits=dtype != torch.float32
        )
        spellings = [bytes([byte]) for byte in range(256)] + [b"w%d" % n for n in range(256, self.vocab_size)]
        self.matchers = MatcherFactory(lambda: spellings, self.vocab_size)

    def add_to(self, rig, name="decode", *, drafts=True, pools=8, seqs=8):
        """Its pool holds `pools` requests of the greatest length."""
        blocks = pools * self.layout.groups.most_blocks(MODEL_LEN, BLOCK_SIZE, STEP_TOKENS)
        pool = KVPool(self.layout, allocate_blocks(self.layout, int(blocks), CPU))
        drafter = partial(DraftModel, self._draft, pool.of_draft(), self.vocab_size) if self._draft and drafts else None
        runner = Runner(self.model, pool, Capacity(seqs, STEP_TOKENS, MODEL_LEN, STEP_TOKENS * drafts), None, drafter)
        options = {"matchers": self.matchers, "speculation": self.settings if drafts else None}
        return rig.add(name, runner, block_size=BLOCK_SIZE, step_tokens=STEP_TOKENS, seqs=seqs, **options)


class Ask(NamedTuple):
    name: str
    prompt: list[int]
    max_tokens: int
    params: dict

    def submit(self, rig, **options):
        rig.submit(self.name, self.prompt, self.max_tokens, **self.params, **options)


def draw_noise(rng):
    """The fields that a draft model obeys too."""
    if rng.random() < 0.3:
        return {}
    filters = {"top_k": rng.choice([3, 20]), "top_p": rng.choice([0.5, 0.9]), "min_p": 0.1}
    noise = {"temperature": rng.choice([0.5, 1.0, 1.5]), "seed": rng.randrange(99)}
    return noise | {name: value for name, value in filters.items() if rng.random() < 0.3}


def draw_params(rng, vocab_size):
    some_tokens = partial(rng.sample, range(vocab_size))
    favourites = some_tokens(3)
    fields = [
        {"repetition_penalty": rng.choice([0.5, 1.8])},
        {"presence_penalty": rng.choice([-2.0, 2.0])},
        {"frequency_penalty": rng.choice([-0.5, 2.0])},
        {"logit_bias": dict.fromkeys(favourites, 5.0)},
        {"stop_token_ids": frozenset(some_tokens(vocab_size // 12))},
        {"stop_token_ids": frozenset(favourites), "logit_bias": {favourites[0]: 30.0}, "min_tokens": rng.randint(2, 9)},
        {"token_mask": token_mask(vocab_size, None, FORBIDDEN)},
        {"first_token_mask": token_mask(vocab_size, frozenset(range(100, 110)), frozenset())},
        {"score_prompt": True},
        *([{"grammar": rng.choice(GRAMMARS)}] if vocab_size > 256 else []),
    ]
    params = draw_noise(rng) | {"logprobs": rng.choice([None, 0, 0, 2])}
    for field in fields:
        params |= field if rng.random() < 0.25 else {}
    return params | ({"logprobs": 1} if "score_prompt" in params else {})


def draw_asks(rng, vocab_size, count, draw=None):
    return [
        Ask(
            f"r{index}",
            rng.choices(range(vocab_size), k=rng.choice([1, 3, 8, 13, 22])),
            rng.choice([2, 7, 16, 24, 36]),
            draw(rng) if draw else draw_params(rng, vocab_size),
        )
        for index in range(count)
    ]


def serve(rig, asks):
    for ask in asks:
        ask.submit(rig)
    rig.run()
    rig.assert_idle()


def without_drafts(tiny, asks):
    """A rig that has served them."""
    tiny.add_to(rig := Rig(), drafts=False)
    serve(rig, asks)
    return rig


def mislead(node, rng, expected, kinds=KINDS, policy="random"):
    """Gives the node drafts of those kinds, which its own policy cuts or a random one."""
    guesser = Guesser(rng, lambda it: expected.tokens[it.id], node.runner.model.vocab_size, kinds, sorted(FORBIDDEN))
    if policy == "random":
        draft_at_random(node.scheduler, guesser, STEP_TOKENS)
    else:
        node.engine.speculator.make_drafters = lambda sequence: [BoastingDrafter(guesser, sequence)]


def drafts_of(node, source="context"):
    return node.engine.status().drafts.get(source, Drafts())


def assert_same_replies(rig, expected, asks, tolerance=1e-3):
    """A request that came with some output has only its later tokens' log probabilities."""
    for ask in asks:
        name = ask.name
        assert rig.tokens[name] == expected.tokens[name], ask
        assert (rig.finishes[name], rig.errors.get(name)) == (expected.finishes[name], expected.errors.get(name)), ask
        ours, theirs = rig.sampled[name], expected.sampled[name]
        if len(ours) == len(theirs):
            ours, theirs = ([*it.prompt_scores.get(name, ()), *it.sampled[name]] for it in (rig, expected))
        assert len(ours) <= len(theirs)
        assert _numbers(ours) == pytest.approx(_numbers(theirs[len(theirs) - len(ours) :]), abs=tolerance), ask


def check_exact(tiny, seed, kinds=KINDS, count=5, prepare=lambda node: None, tolerance=1e-3):
    """Serves some random requests with drafts of those kinds. Returns the node."""
    rng = random.Random(seed)
    expected = without_drafts(tiny, asks := draw_asks(rng, tiny.vocab_size, count))
    mislead(node := tiny.add_to(rig := Rig(), seqs=4), rng, expected, kinds)
    prepare(node)
    serve(rig, asks)
    assert_same_replies(rig, expected, asks, tolerance)
    assert any(chunk.slack for step in node.launched for chunk in step)
    return node


def _numbers(tokens):
    return [number for it in tokens for pair in [(it.id, it.logprob), *it.top_logprobs] for number in pair]
