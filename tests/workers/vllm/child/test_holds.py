from kvrelay.workers.vllm.child.holds import Holds
from kvrelay.workers.vllm.messages import Release, Use


def test_blocks_are_held_until_their_own_order_and_a_repeated_one_does_nothing():
    holds = Holds()
    holds.leased, holds.loaded = {1, 2}, {3, 4}
    orders = [Release(1), Use(2), Use(3), Release(4), Release(9)]
    assert holds.settle(orders, lambda job: False) == ({1}, {3})
    assert holds.settle(orders, lambda job: False) == (set(), set())
    assert (holds.leased, holds.loaded) == ({2}, {4})


def test_a_load_whose_job_has_ended_waits_for_no_order_but_a_lease_does():
    holds = Holds()
    holds.leased, holds.loaded = {1}, {2}
    assert holds.settle([], lambda job: True) == (set(), {2}) and holds
    assert holds.settle([Release(1)], lambda job: True) == ({1}, set()) and not holds
