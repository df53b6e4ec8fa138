from collections import Counter

from kvrelay.core.protocol import wire
from tests.router.harness import Harness

PROMPT = list(range(40))
A, B = wire.Adapter("a", "digest of a"), wire.Adapter("b", "digest of b")


def slots(*resident, in_use=0, load_s=0.1):
    return wire.AdapterStatus(2, [it.digest for it in resident], in_use, wire.Transfers(1, seconds=load_s))


def test_a_request_goes_to_the_workers_that_have_its_adapter_though_they_are_busier():
    harness = Harness(prefill=3, decode=3)
    for worker in ("p0", "p2", "d0", "d1"):
        harness.status(worker, adapters=slots(B))
    for worker in ("p1", "d2"):
        harness.status(worker, adapters=slots(A), running=3)
    assert harness.route(PROMPT, adapter=A) == ("d2", "p1")
    assert harness.route(PROMPT)[0] != "d2"


def test_a_burst_for_a_new_adapter_loads_it_once_and_a_flood_spreads():
    harness = Harness(prefill=0, decode=3)
    for worker in ("d0", "d1", "d2"):
        harness.status(worker, adapters=slots())
    chosen = [harness.route([index] * 9, adapter=A)[0] for index in range(150)]
    assert len(set(chosen[:8])) == 1
    assert min(Counter(chosen)[it] for it in ("d0", "d1", "d2")) > 20


def test_a_worker_whose_slots_are_all_in_use_is_avoided():
    harness = Harness(prefill=0, decode=2)
    harness.status("d0", adapters=slots(B, in_use=2), running=2)
    harness.status("d1", adapters=slots(B, in_use=1), running=30)
    assert harness.route(PROMPT, adapter=A)[0] == "d1"


def test_the_base_models_cached_prefix_is_not_an_adapters():
    harness = Harness(prefill=0, decode=1)
    harness.cache("d0", PROMPT)
    assert [harness.submit(str(it), PROMPT, adapter=it).route.plan.tokens for it in (A, None)] == [0, 32]


def test_only_a_prompt_with_images_avoids_a_busy_encoder():
    harness = Harness(prefill=2, decode=1)
    for worker, running, waiting in (("p0", 1, 3), ("p1", 3, 0)):
        harness.status(worker, running=running, images=wire.ImageStatus(99, 0, 0, wire.Transfers(4, 0, 0, 2), waiting))
    assert harness.route([7] * 9)[1] == "p0"
    assert harness.route(PROMPT, images=(wire.Image(b"cat", 1, 9),))[1] == "p1"
