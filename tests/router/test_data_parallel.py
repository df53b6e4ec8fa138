"""Workers with two data-parallel ranks, each of which is a simulated worker's real loop."""

import asyncio

import pytest
from typer.testing import CliRunner

from kvrelay.cli.app import app
from kvrelay.core.protocol.membership import Member
from kvrelay.deploy.runtime.health import LostError, Silence, listen_to_engine, race, raise_after
from tests.frontend.monitoring.scrapes import Scrape, complete, through
from tests.router.harness import Harness
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.clients import Stream, wait_for
from tests.support.held_steps import held_after
from tests.support.threads import sim_cluster


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("ranks"), "qwen3", QWEN)


@pytest.mark.usefixtures("patient_monitors")
def test_each_rank_has_its_own_cache_and_load_and_the_worker_reports_their_sum(folder):
    with sim_cluster(folder, ranks=2, disagg="always", router="round-robin") as cluster:

        def path(letter):
            report = complete(cluster, prompt=letter * 400).json()["kvrelay"]
            assert report["transferred_tokens"] or dispatcher.policy.mode == "kv"
            return report["prefill_worker"], report["decode_worker"]

        (dispatcher,) = cluster.frontends[0].replica.routers.dispatchers
        assert [path("a"), path("b")] == [("w0/0", "w1/0"), ("w0/1", "w1/1")]
        dispatcher.policy.mode = "kv"
        assert [path(letter)[0] for letter in "bbaab"] == ["w0/1", "w0/1", "w0/0", "w0/0", "w0/1"]

        prefill, decode = through(cluster, 0, "/cluster").json()["workers"]
        ranks, blocks = decode["data_parallel_ranks"], cluster.workers[0].size_pool(1)[0]
        assert (prefill["id"], [it["id"] for it in ranks]) == ("w0", ["w1/0", "w1/1"])
        assert decode["kv_blocks"]["total"] == 2 * blocks == sum(it["kv_blocks"]["total"] for it in ranks)
        scrape = wait_for(lambda: (it := Scrape(cluster))("transfers_total", worker="w1", outcome="done") == 7 and it)
        assert scrape("workers", state="ready") == 2 and scrape("dispatches_total", worker="w1") == 7
        assert scrape("rank_running_requests", worker="w1", rank="1") == 0
        rows = CliRunner().invoke(app, ["status", "--url", cluster.url]).stdout.splitlines()
        assert [row.split()[0] for row in rows if row.startswith("w1")] == ["w1", "w1/0", "w1/1"]


def test_a_stream_whose_rank_dies_moves_once_and_to_another_worker(folder):
    script = " ".join(map(str, range(60)))
    with sim_cluster(folder, ranks=2, prefill=0, decode=2, router="round-robin") as cluster:
        with held_after(10, cluster.workers[:1]):
            stream = Stream(cluster, sim_output=script, max_tokens=400).read(1)  # On w0/0, and w0/1 has the next turn.
            cluster.workers[0].loop.stop()
            report = stream.read().chunks[-1]["kvrelay"]
        assert stream.text == script and report["migrations"] == 1 and report["decode_worker"].startswith("w1/")
        assert [it["state"] for it in through(cluster, 0, "/cluster").json()["workers"]] == ["lost", "ready"]


def test_the_controller_hears_the_sum_and_loses_a_worker_with_one_silent_rank(folder):
    with sim_cluster(folder, ranks=2, prefill=0, kv_blocks=50) as cluster:
        heard, silence = [], Silence(1)

        def hear(status):
            heard.append(status)
            cluster.workers[1].loop.stop()

        addresses = cluster.membership.workers[0].targets.values()
        listening = listen_to_engine(addresses, cluster.launch.secret, silence, hear)
        with pytest.raises(LostError):
            asyncio.run(asyncio.wait_for(race(listening, raise_after(silence, "silent")), 20))
        assert heard[0].total_blocks == 100


def with_ranks(workers):
    harness = Harness(prefill=0, decode=0)
    members = [Member(name, "decode", "ready", address=name, further_addresses=[f"{name}b"]) for name in workers]
    harness.dispatcher.set_members(members)
    for target in harness.dispatcher.fleet.workers:
        harness.status(target)
    return harness


def test_one_draining_rank_closes_its_whole_worker():
    harness = with_ranks("ab")
    harness.status("a/1", draining=True)
    assert [it.id for it in harness.dispatcher.fleet.open["decode"]] == ["b/0", "b/1"]


@pytest.mark.parametrize("beside", [0, 1])
def test_a_request_is_not_alone_on_a_worker_whose_other_rank_is_busy(beside):
    harness = with_ranks("a")
    state = harness.submit()
    other = "a/1" if state.decode_worker == "a/0" else "a/0"
    harness.status(other, running=beside)
    harness.dispatcher.disconnected(other)
    harness.dispatcher.disconnected(state.decode_worker)
    assert (state.route, state.losses.lengths, state.losses._tries) == (None, [0], [] if beside else [0])
