"""Which links are measured, which are too slow, and what `kvrelay doctor` says of them."""

from kvrelay.cli.doctor import findings
from kvrelay.core.config import ServeConfig
from kvrelay.core.wire import Link, Member, Membership
from kvrelay.deploy.links import judge, may_mend, pairs, warning_for

FACTS = {
    "python": "3.12.1", "torch": "2.11", "dtype": "bfloat16", "hardware": "H100", "niceness": "0", "ucx": "",
    "rdma": "", "memlock": "8 MiB", "visible gpus": "0,1",
}  # fmt: skip


def members(role, *nodes):
    return [Member(f"{role[0]}{at}", role, "ready", node, device="cuda:0") for at, node in enumerate(nodes)]


def failures(membership, facts):
    return [(it.subject, it.text) for it in findings(membership, facts) if it.verdict == "FAIL"]


def test_every_worker_and_every_two_nodes_are_in_some_measured_link():
    workers = members("prefill", *"aaaabb") + members("decode", *"aacccccc")
    chosen = pairs([*workers, Member("late", "decode", "starting", "d")])
    assert {worker.id for pair in chosen for worker in pair} == {worker.id for worker in workers}
    assert {source.node + target.node for source, target in chosen} == {"aa", "ac", "ba", "bc"}
    assert len(chosen) <= 8 + 4
    assert pairs(members("decode", *"ab")) == []


def test_nixl_at_the_speed_of_tcp_is_a_fallback_only_between_gpus_or_under_a_given_limit():
    usual, strict = ServeConfig(model="m"), ServeConfig(model="m", fast_transfer_gb_per_s=1)
    assert "fallen back to TCP" in judge(usual, "nixl", 0.5, on_gpu=True)
    assert judge(usual, "nixl", 20, on_gpu=True) is None
    assert judge(usual, "nixl", 0.5, on_gpu=False) is None
    assert "slower than 1 GB/s" in judge(strict, "nixl", 0.5, on_gpu=False)
    assert "TCP" in judge(usual, "tcp", 20, on_gpu=False)


def test_a_link_that_cannot_be_read_is_a_warning_even_where_speed_does_not_matter():
    slow, broken = Link("p0", "d0", "tcp", 1, "uses TCP"), Link("p0", "d1", "nixl", 0, "cannot be read")
    assert warning_for([slow], speed_matters=False) is None
    assert "1 of 2" in warning_for([slow, broken], speed_matters=False)
    assert "2 of 2" in warning_for([slow, broken], speed_matters=True)


def test_the_doctor_fails_a_slow_gpu_link_and_says_what_to_look_at():
    link = Link("p0", "d0", "nixl", 0.5, "is slow")
    facts = {"p0": FACTS, "d0": FACTS}
    for node, advice in ("a", "PID namespace"), ("b", "no RDMA device"):
        cluster = Membership(members("prefill", "a") + members("decode", node), links=[link])
        assert [subject for subject, _ in failures(cluster, facts)] == ["p0 to d0"]
        assert advice in list(findings(cluster, facts))[-1].text


def test_the_doctor_fails_unequal_versions_and_a_worker_that_does_not_answer():
    cluster = Membership(members("decode", *"abc"))
    assert failures(cluster, {"d0": FACTS, "d1": FACTS | {"torch": "2.13"}, "d2": "its process died"}) == [
        ("torch", "2.11 on d0; 2.13 on d1"),
        ("d2", "Not examined: its process died."),
    ]


def test_a_link_is_measured_again_only_if_that_could_clear_it():
    assert may_mend(Link("p", "d", "nixl", 0.5, "is slow")) and may_mend(Link("p", "d", "tcp", 0, "cannot be read"))
    assert not may_mend(Link("p", "d", "nixl", 20)) and not may_mend(Link("p", "d", "tcp", 1, "uses TCP"))


def test_the_doctor_passes_over_the_link_of_a_worker_that_has_just_left():
    cluster = Membership(members("decode", "a"), links=[Link("p0", "d0", "nixl", 20)])
    assert list(findings(cluster, {"d0": FACTS}))[-1].text.startswith("None was measured")
