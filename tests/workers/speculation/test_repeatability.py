"""In 16-bit types a step's shape changes its last bits. So no timing may decide the steps of a seeded request."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvrelay.core.protocol.token_masks import token_mask
from kvrelay.workers.engine.speculation.drafters import Proposal
from tests.support.rig import Rig
from tests.workers.speculation.scenes import Tiny

# Replies of a few tokens repeat themselves in part, so the context's drafts come and go.
FEW_TOKENS = {"token_mask": token_mask(300, frozenset(range(3)), frozenset()), "temperature": 2.0, "is_seeded": True}


def steps_of(tiny, seed, choices, early_share, max_tokens=30, make_drafters=None):
    """That share of the steps end before the next is scheduled. Each one's times are drawn anew."""
    timing, node = random.Random(early_share), tiny.add_to(rig := Rig(overlap=early_share < 1))
    if make_drafters:
        node.engine.speculator.make_drafters = make_drafters
    for choice in range(choices):
        rig.submit(str(choice), [5, 0, 1], max_tokens, order=("group", choice), seed=10 * seed + choice, **FEW_TOKENS)
    while len(rig.finishes) < choices:
        node.turn.take()
        for _ in range(len(node.pending) if timing.random() < early_share else 1):
            rig.now += (seconds := timing.choice([0.001, 0.01, 0.1])) * timing.uniform(1, 2)
            result = node.pending.popleft().wait()
            node.engine.finish_step(
                replace(result, seconds=seconds, draft_seconds=result.draft_seconds and seconds / 2)
            )
        node.turn.send()
    return [[(it.request.id, it.lookahead) for it in step] for step in node.launched], rig.tokens


@pytest.mark.parametrize("choices", [1, 3])
@pytest.mark.parametrize("has_model", [False, True], ids=["ngram", "draft model"])
def test_a_seeded_request_alone_has_the_same_steps_whenever_results_come(llama, has_model, choices):
    tiny, lengths = Tiny(llama, llama if has_model else None, dtype=torch.bfloat16), set()
    for seed in range(2):
        late, *others = (steps_of(tiny, seed, choices, share) for share in (0, 0.5, 0.9, 1))
        assert others == [late] * 3
        lengths |= {length for step in late[0] for _, length in step}
    assert 0 in lengths and len(lengths) > 1


def test_a_choice_whose_drafts_fail_at_its_max_tokens_stays_in_step_with_one_that_has_none(llama):
    def make_drafters(sequence):
        def propose(most):
            return Proposal("context", [0.99] * most, (9,) * most)

        return [SimpleNamespace(chance=0.99, follow=lambda *_: 0, propose=propose)] * sequence.request.order.choice

    tiny = Tiny(llama, dtype=torch.bfloat16)
    late, early = (steps_of(tiny, 0, 2, share, 6, make_drafters)[0] for share in (0, 1))
    assert late == early and any(length for step in late for _, length in step)


def test_a_seeded_request_drafts_alike_after_chunks_a_cache_hit_and_a_hand_off(llama):
    tiny, runs = Tiny(llama, dtype=torch.bfloat16), []
    node = tiny.add_to(rig := Rig())
    tiny.add_to(rig, "prefill")
    for name, route in {"chunks": {}, "hit": {}, "hand-off": {"salt": "x", "via": "prefill"}}.items():
        node.launched.clear()
        rig.submit(name, [7] * 46, 14, logit_bias={7: 100.0}, is_seeded=True, **route)
        rig.run()
        runs.append([(it.start, it.lookahead) for step in node.launched for it in step if it.decodes])
    assert runs[0] == runs[1] == runs[2] and any(length for _, length in runs[0])
