"""Which links are measured, which are too slow, and what `kvrelay doctor` says of them."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

from kvrelay.cli.commands.doctor import findings
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Link, Member, Membership
from kvrelay.deploy.control import link_speeds
from kvrelay.deploy.control.link_speeds import Links, judge, may_mend, warning_for
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.runtime.roster import Board, Roster

FACTS = {
    "python": "3.12.1", "torch": "2.11", "dtype": "bfloat16", "hardware": "H100", "niceness": "0", "ucx": "",
    "rdma": "", "memlock": "8 MiB", "visible gpus": "0,1",
}  # fmt: skip


def members(role, *nodes):
    return [Member(f"{role[0]}{at}", role, "ready", node, device="cuda:0") for at, node in enumerate(nodes)]


def failures(membership, facts):
    return [(it.subject, it.text) for it in findings(membership, facts) if it.verdict == "FAIL"]


class Fabric:
    """Stands in for the launcher and its actors. `speed` gives a link's GB/s from its two workers."""

    def __init__(self, prefill, decode, speed=lambda source, target: 20, transport="nixl"):
        self.roster = Roster("c", "", b"", "")
        self.add_set(transport)
        self.board, self.speed = Board(self.roster), speed
        self.probes, self.reading, self.most_at_once = 0, [], 0
        self.prefill = [self.add("prefill", node) for node in prefill]
        self.decode = [self.add("decode", node) for node in decode]
        self.links = Links(self, self.board)

    def add_set(self, transport):
        config = ServeConfig(model="m", require_fast_transfer=True)
        number = self.roster.add_version(LaunchConfig(config, *[None] * 5))
        self.roster.sets[number].device, self.roster.sets[number].transport = "cuda", transport
        return number

    def add(self, role, node, worker_set=0):
        self.roster.workers.append(worker := self.roster.new_worker(role, worker_set))
        worker.state, worker.node, worker.device = "ready", str(node), "cuda:0"
        return worker

    def find(self, worker):
        async def endpoint():
            return worker

        async def probe(peer, source, blocks):
            nodes = {source.node, worker.node}
            assert all(map(nodes.isdisjoint, self.reading))
            self.reading.append(nodes)
            self.probes, self.most_at_once = self.probes + 1, max(self.most_at_once, len(self.reading))
            await asyncio.sleep(0)
            self.reading.remove(nodes)
            return self.speed(source, worker) * 1e9

        return SimpleNamespace(endpoint=SimpleNamespace(remote=endpoint), probe=SimpleNamespace(remote=probe))

    def measure(self, **options):
        """Returns the number of probes."""
        self.probes = 0
        asyncio.run(self.links.measure(**options))
        return self.probes

    def unmeasured(self):
        ends = {end for link in self.roster.links for end in (link.source, link.target)}
        return {worker.id for worker in self.roster.workers} - ends


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(Roster, "save", lambda self: None)
    monkeypatch.setattr(link_speeds, "_NOTICE_S", 0)


LAYOUTS = {
    "a pod each": (range(64), range(64, 128), 64),
    "shared pods": (range(64), range(64), 128),
    "one prefill": ([0], range(1, 65), 64),
    "one decode": (range(64), [0], 64),
    "large nodes": ([*range(8)] * 2, [*range(8)] * 6, 96),
    "one node": ([0] * 2, [0] * 6, 6),
}


@pytest.mark.parametrize(("prefill", "decode", "probes"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_probes_take_in_every_worker_and_grow_linearly(prefill, decode, probes):
    fabric = Fabric(prefill, decode)
    assert fabric.measure() == probes and not fabric.unmeasured()
    assert fabric.measure() == 0
    assert fabric.measure(again=True) == probes


@pytest.mark.parametrize(("prefill", "decode", "_"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_worker_that_restarts_joins_or_leaves_costs_two_probes_at_most(prefill, decode, _):
    fabric = Fabric(prefill, decode)
    fabric.measure()
    for worker in fabric.prefill[0], fabric.decode[0]:
        worker.state = "lost"
        assert fabric.measure() <= 2 and worker.id in fabric.unmeasured()
        worker.state, worker.restarts = "ready", 1
        assert fabric.measure() in (1, 2) and worker.id not in fabric.unmeasured()
        new = fabric.add(worker.role, "new")
        assert fabric.measure() in (1, 2) and new.id not in fabric.unmeasured()
        fabric.roster.workers.remove(worker)
        assert fabric.measure() <= 2 and fabric.roster.links
    fabric.measure(again=True)
    assert not fabric.unmeasured()


def test_links_that_share_no_node_are_measured_side_by_side():
    fabric = Fabric(range(8), range(8, 16))
    fabric.measure()
    assert fabric.most_at_once == 8


@pytest.mark.parametrize("bad", "abcde")
@pytest.mark.parametrize("crossing", [True, False])
def test_one_nodes_slow_network_or_slow_inside_shows_beside_fast_links(bad, crossing):
    def speed(source, target):
        return 1 if bad in (source.node, target.node) and (source.node != target.node) == crossing else 20

    fabric = Fabric("abcde", "abcde", speed)
    fabric.measure()
    assert "slower than 2.5" in fabric.roster.unfit


def test_a_worker_that_changes_role_is_measured_in_the_new_one():
    fabric = Fabric("ab", "c")
    fabric.measure()
    fabric.prefill[1].role = "decode"
    assert fabric.measure() == 1
    assert [(link.source, link.target) for link in fabric.roster.links] == [("w0", "w2"), ("w0", "w1")]


def test_a_slow_worker_is_not_cleared_by_its_partners_leaving():
    fabric = Fabric("ab", "cd", lambda source, target: 1 if target.node == "c" else 20)
    fabric.measure()
    assert "from w0 to w2" in fabric.roster.unfit
    fabric.prefill[0].state = "lost"
    assert fabric.measure() == 1 and "from w1 to w2" in fabric.roster.unfit


def test_the_tcp_transport_is_not_cleared_when_every_link_has_lost_an_end():
    fabric = Fabric("ab", "cd", transport="tcp")
    fabric.measure()
    fabric.prefill[0].state = fabric.decode[1].state = "lost"
    assert fabric.measure() == 1 and "from w1 to w2 uses the TCP" in fabric.roster.unfit


def test_new_workers_are_measured_among_themselves_and_their_slow_links_leave_the_cluster_ready():
    fabric = Fabric("ab", "cd", lambda source, _: 0.5 if source.worker_set else 20)
    new = fabric.add_set("nixl")
    ids = fabric.add("prefill", "a", new).id, fabric.add("decode", "c", new).id
    assert fabric.measure() == 3 and [(it.source, it.target) for it in fabric.roster.links if it.problem] == [ids]
    config = fabric.roster.config
    assert fabric.roster.unfit is None and "slower than 2.5" in fabric.links.problem(new, config)
    assert fabric.links.problem(new, config.model_copy(update={"fast_transfer_gb_per_s": 0.1})) is None


def test_a_link_that_cannot_be_measured_is_a_problem():
    fabric = Fabric("a", "b")
    fabric.find = lambda worker: None
    fabric.measure()
    assert "cannot be read (a worker's process was not found)" in fabric.roster.unfit


def test_a_death_during_a_probe_is_no_fault_of_the_link_and_the_survivor_gets_another():
    def speed(source, target):
        if source.node == "a":
            source.state = "lost"
            raise RayActorError
        return 20

    fabric = Fabric("ab", "cd", speed)
    fabric.measure()
    assert fabric.roster.unfit is None and fabric.unmeasured() == {"w0"}


def test_a_new_controller_keeps_what_the_last_one_measured():
    fabric = Fabric("ab", "c", lambda source, target: 1 if source.node + target.node == "ad" else 20)
    fabric.measure()
    fabric.add("decode", "d")
    fabric.measure()
    fabric.links = Links(fabric, fabric.board)
    assert fabric.measure() == 0 and "from w0 to w3" in fabric.roster.unfit


def test_only_a_slow_link_is_tried_again_however_often_the_roster_changes(monkeypatch):
    monkeypatch.setattr(link_speeds, "_RETRY_S", 0.05)
    tries = Counter()

    def speed(source, target):
        tries[target.node] += 1
        return 1 if target.node == "c" and tries["c"] < 3 else 20

    async def follow():
        task = asyncio.create_task(fabric.links.follow())
        async with asyncio.timeout(20):
            while not fabric.roster.links or fabric.roster.unfit:
                fabric.board.publish()
                await asyncio.sleep(0.001)
        task.cancel()

    fabric = Fabric("ab", "cd", speed)
    asyncio.run(follow())
    assert tries == {"c": 3, "d": 1}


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
