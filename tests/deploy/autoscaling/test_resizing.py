from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.wire import Status
from kvrelay.deploy.autoscaling.resizing import Moves, Sizes, begin_switch, choose_moves, finish_switch, pool_of


def always(member, role):
    return True


def worker(name, role, running=0, **fields):
    return Member(name, role, **{"state": "ready"} | fields), Status(running=running)


def test_the_least_busy_workers_change_role():
    pool = [worker("p", "prefill"), worker("a", "decode", 9), worker("b", "decode", 1), worker("c", "decode", 4)]
    assert choose_moves(pool, Sizes(3, 1), always) == Moves(switch={"b": "prefill", "c": "prefill"})


def test_a_lost_worker_leaves_before_an_idle_one():
    pool = [worker("a", "decode"), worker("b", "decode", 5, state="lost")]
    assert choose_moves(pool, Sizes(0, 1), always) == Moves(leave=["b"])


def test_a_sound_worker_takes_the_place_of_one_that_is_down_and_does_not_leave():
    pool = [worker("p", "prefill"), worker("d", "decode", state="starting", restarts=1)]
    assert choose_moves(pool, Sizes(0, 1), always) == Moves(switch={"p": "decode"}, leave=["d"])
    assert choose_moves(pool, Sizes(0, 1), lambda *_: False) == Moves(leave=["p"])
    assert choose_moves(pool, Sizes(1, 1), always) == Moves()


def test_a_worker_that_cannot_take_the_other_role_is_replaced():
    pool = [worker("a", "decode", 1), worker("b", "decode")]
    assert choose_moves(pool, Sizes(1, 1), lambda *_: False) == Moves(leave=["b"], join=["prefill"])


def test_a_change_under_way_is_called_back_before_another_worker_is_disturbed():
    turning = worker("b", "decode", 7, state="draining", next_role="prefill")
    pool = [worker("p", "prefill"), worker("a", "decode"), turning]
    assert choose_moves(pool, Sizes(1, 2), always) == Moves(switch={"b": "decode"})


def test_only_a_serving_worker_drains_before_it_changes_role_and_it_can_be_called_back():
    starting, _ = worker("a", "decode", state="starting")
    begin_switch(starting, "prefill")
    assert starting == Member("a", "prefill", "starting")
    member, _ = worker("b", "decode")
    begin_switch(member, "prefill")
    assert member == Member("b", "decode", "draining", next_role="prefill")
    begin_switch(member, "decode")
    assert member == Member("b", "decode", "ready")
    begin_switch(member, "prefill")
    finish_switch(member)
    assert member == Member("b", "prefill", "ready")


ROLE = st.sampled_from(["prefill", "decode"])
STATES = [(state, None) for state in ("ready", "starting", "lost", "draining")]
STATES += [("draining", "prefill"), ("draining", "decode")]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(ROLE, st.sampled_from(STATES), st.booleans())), st.integers(0, 6), st.integers(1, 6))
def test_the_moves_reach_the_target_and_no_pool_both_gains_and_loses(drawn, prefill, decode):
    pool = [worker(str(at), role, state=state, next_role=to) for at, (role, (state, to), _) in enumerate(drawn)]
    moves = choose_moves(pool, Sizes(prefill, decode), lambda member, _: drawn[int(member.id)][2])
    before = {member.id: pool_of(member) for member, _ in pool}
    after = [role for name, role in (before | moves.switch).items() if name not in moves.leave] + moves.join
    assert (after.count("prefill"), after.count("decode")) == (prefill, decode)
    if not any(member.state == "lost" for member, _ in pool):
        assert not {before[name] for name in [*moves.leave, *moves.switch]} & {*moves.join, *moves.switch.values()}
