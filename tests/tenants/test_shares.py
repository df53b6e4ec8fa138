"""Classes and weighted shares, on the real routers and schedulers in virtual time."""

import pytest

from kvrelay.core.protocol.wire import BATCH, INTERACTIVE, Flow
from tests.tenants.closed_loops import STEP_S, Load, run

AGGREGATED, SPLIT = {"prefill": 0, "decode": 2}, {"prefill": 1, "decode": 2, "disagg": "always"}
layouts = pytest.mark.parametrize("layout", [AGGREGATED, SPLIT], ids=["aggregated", "split"])


@layouts
@pytest.mark.parametrize(
    ("shape", "scarce"),
    [((60, 3000, 2), {}), ((32, 100, 50), {"max_num_seqs": 8}), ((30, 500, 60), {"blocks": 400})],
    ids=["a step's tokens", "rows", "blocks"],
)
def test_two_tenants_share_what_is_scarce_by_their_weights_and_waste_little(layout, shape, scarce):
    streams, *lengths = shape
    heavy, light = Load(Flow("a", weight=3), *shape, frontend=0), Load(Flow("b"), *shape)
    run([heavy, light], 30, **layout, **scarce)
    run([alike := Load(Flow(), 2 * streams, *lengths)], 30, **layout, **scarce)
    assert heavy.done(5) / light.done(5) == pytest.approx(3, rel=0.1)
    assert heavy.done(5) + light.done(5) >= 0.95 * alike.done(5)


def test_weights_hold_among_many_tenants_whose_turns_are_far_apart():
    heavy, lights = Load(Flow("a", weight=10), 30, 3000, 300), [Load(Flow(str(it)), 3, 3000, 300) for it in range(10)]
    run([heavy, *lights], 120, blocks=2000, prefill=0)
    assert heavy.done(20) == pytest.approx(sum(it.done(20) for it in lights), rel=0.1)


def test_large_batch_requests_of_many_tenants_take_little_from_a_better_class():
    def chats_beside(count):
        batches = [Load(Flow(str(it), BATCH), 2, 6000, 2000) for it in range(count)]
        run([chat := Load(Flow("chat", INTERACTIVE), 40, 1000, 200), *batches], 50, blocks=2048, prefill=0)
        return chat.done()

    assert chats_beside(8) > 0.8 * chats_beside(0)


def test_a_long_batch_stream_does_not_keep_its_turn_from_others():
    chat, batch = Load(Flow("chat", INTERACTIVE), 24, 100, 50), Load(Flow("evals", BATCH), 1, 100, 30_000)
    run([chat, batch, team := Load(Flow("team"), 1, 50, 20, begins_s=7)], 30, prefill=0, max_num_seqs=8)
    assert batch.first_token_s and team.first_token_s[0] < 15


def test_shares_count_tokens_and_not_requests():
    long, short = Load(Flow("a"), 30, 6000, 1), Load(Flow("b"), 100, 600, 1)
    run([long, short], 20, prefill=0)
    assert short.done(5) / long.done(5) == pytest.approx(10, rel=0.1)


def test_a_tenant_saves_nothing_up_while_it_asks_for_little():
    busy, trickle = Load(Flow("a"), 16, 100, 50), Load(Flow("b"), 1, 10, 1000)
    run([busy, trickle, late := Load(Flow("b"), 16, 100, 50, begins_s=40)], 50, prefill=0, max_num_seqs=8)
    assert busy.done(43) / late.done(43) == pytest.approx(4 / 3, rel=0.25)


@layouts
@pytest.mark.parametrize(
    ("output", "scarce"),
    [(1, {}), (300, {"blocks": 4096}), (300, {"max_num_seqs": 8})],
    ids=["tokens", "blocks", "rows"],
)
def test_a_short_request_passes_another_tenants_long_ones(layout, output, scarce):
    def p90_s(flow):
        run([Load(Flow("a"), 60, 7000, output), short := Load(flow, 1, 30, 4, 0.2, 1)], 14, **layout, **scarce)
        return short.p90_s

    assert p90_s(Flow("b")) < 1.5 * STEP_S < p90_s(Flow("a"))


@layouts
def test_batch_work_has_an_idle_cluster_gives_way_and_is_never_stopped(layout):
    batch, chat = Load(Flow("a", BATCH, 100), 32, 100, 50), Load(Flow("b", INTERACTIVE), 48, 100, 50, begins_s=10)
    run([batch, chat], 30, max_num_seqs=8, **layout)
    run([alone := Load(Flow(), 32, 100, 50)], 10, max_num_seqs=8, **layout)
    assert batch.done() - batch.done(10) >= 0.95 * alone.done()
    assert 0 < batch.done(20) < 0.15 * chat.done(20)
