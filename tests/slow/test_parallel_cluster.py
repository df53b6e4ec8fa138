"""Workers of several ranks under `kvrelay serve`: the answers, the loss of one rank, resizing, and refusals."""

import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, TINY_MOE, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.deploy.support.timed_faults import Brake, freeze
from tests.support.clients import (
    Stream,
    kvrelay,
    member,
    survivors,
    wait_for,
    wait_for_restart,
    wait_until_idle,
    workers,
)

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs NIXL"), pytest.mark.timeout(900)]

FLAGS = ["--device", "cpu", "--transfer", "nixl", "--disagg", "always", "--kv-blocks", "256"]
DUMMY = [*FLAGS, "--load-format", "dummy"]
REQUEST = {"prompt": list(range(3, 90)), "seed": 7, "temperature": 0.9, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    config = TINY_LLAMA | TINY_MOE | {"mlp_only_layers": [0]}
    return str(write_checkpoint(tmp_path_factory.mktemp("tiny"), config))


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


def ask(server, max_tokens=400, **changes):
    return Stream(server, **REQUEST | changes, max_tokens=max_tokens, cache_salt=uuid.uuid4().hex)


def tokens(stream):
    assert stream.done, stream.chunks[-1:]
    return [token for chunk in stream.chunks for token in chunk["choices"][0]["token_ids"]]


def report(stream):
    return stream.chunks[-1]["kvrelay"]


def ranks_of(worker):
    return [psutil.Process(pid) for pid in (worker["pid"], *worker["rank_pids"])]


def running_ranks(server):
    pids = set()
    for process in server.processes():
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(("ray::WorkerActor", "ray::RankActor")):
                pids.add(process.pid)
    return pids


def assert_only_listed_ranks_run(server):
    listed = {rank.pid for worker in wait_until_idle(server) for rank in ranks_of(worker)}
    wait_for(lambda: running_ranks(server) == listed)


def test_smollm_on_three_ranks_and_one_gives_transformers_tokens(smollm, prompts, stock_greedy):
    with serve(str(smollm.path), *FLAGS, "--prefill-tensor-parallel-size", "3") as server:
        assert [(worker["devices"], len(worker["rank_pids"])) for worker in workers(server)] == [(3, 2), (1, 0)]
        for prompt in prompts[1:]:
            reply = ask(server, 16, prompt=prompt, temperature=0).read()
            assert tokens(reply) == stock_greedy(prompt, 16, eos_token_id=None)
            assert (report(reply)["transport"], report(reply)["transferred_tokens"]) == ("nixl", len(prompt))
        processes = server.processes()
    assert server.process.returncode == 0 and not survivors(processes)


@pytest.fixture(scope="class")
def server(tiny, brake):
    flags = ["--tensor-parallel-size", "2", "--worker-timeout-s", "5", "--drain-timeout-s", "300"]
    with serve(tiny, *DUMMY, *flags, env=brake.env) as server:
        yield server
        processes, log = server.processes(), server.log.read_text()
    assert "Traceback" not in log, log
    assert server.process.returncode == 0 and not survivors(processes)


@pytest.fixture(scope="class")
def undisturbed(server):
    return tokens(ask(server).read())


class TestTwoRanksOnEachSide:
    @pytest.fixture(autouse=True)
    def all_ready(self, server):
        wait_for(lambda: all(worker["state"] == "ready" for worker in workers(server)), 240)

    def test_every_rank_listens_on_loopback_alone(self, server, undisturbed):
        for rank in (rank for worker in workers(server) for rank in ranks_of(worker)):
            assert {it.laddr.ip.removeprefix("::ffff:") for it in rank.net_connections()} == {"127.0.0.1"}

    def test_doctor_examines_every_rank_and_measures_the_link(self, server):
        lines = kvrelay("doctor", "--port", server.url.rpartition(":")[2]).stdout.splitlines()
        examined = [line.split()[1] for line in lines if " on 127.0.0.1: cpu" in line]
        assert examined == ["w0", "w0.1", "w1", "w1.1"]
        (link,) = httpx.get(f"{server.url}/cluster").json()["links"]
        assert link["transport"] == "nixl" and link["gb_per_s"] > 0

    @pytest.mark.parametrize("fault", ["kill", "freeze"])
    @pytest.mark.parametrize("rank", [1, 0])
    def test_losing_a_rank_mid_stream_restarts_its_worker_and_changes_no_token(
        self, server, brake, undisturbed, rank, fault
    ):
        ranks = ranks_of(before := member(server, "w1"))
        with brake.apply(len(REQUEST["prompt"]) + 100):
            stream = ask(server).read(3)
            ranks[rank].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        assert tokens(stream.read()) == undisturbed
        assert (report(stream)["migrations"], report(stream)["decode_worker"]) == (1, "w0")
        self.assert_is_back(server, before, ranks, undisturbed)

    @pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
    def test_losing_a_prefill_rank_with_a_prompt_under_way_changes_no_token(self, server, undisturbed, fault):
        ranks = ranks_of(before := member(server, "w0"))
        freeze(ranks[1])
        with ThreadPoolExecutor(1) as reader:
            reading = reader.submit(lambda: ask(server).read())
            wait_for(lambda: member(server, "w0")["kv_blocks"]["pinned"])
            ranks[1].send_signal(fault)
            assert tokens(reading.result()) == undisturbed and report(reading.result())["transferred_tokens"] == 0
        self.assert_is_back(server, before, ranks, undisturbed)

    def test_sigterm_to_a_rank_drains_its_worker(self, server, undisturbed):
        ranks = ranks_of(before := member(server, "w1"))
        stream = ask(server).read(3)
        ranks[1].terminate()
        assert tokens(stream.read()) == undisturbed and report(stream)["migrations"] <= 1
        self.assert_is_back(server, before, ranks, undisturbed)
        assert "w1 has drained" in server.log.read_text()

    def test_a_new_controller_restarts_a_worker_that_lost_a_rank_meanwhile(self, server, undisturbed):
        ranks = ranks_of(before := member(server, "w1"))
        server.controller().kill()
        ranks[1].kill()
        self.assert_is_back(server, before, ranks, undisturbed)

    def test_a_rank_that_dies_while_its_worker_restarts_takes_the_others_with_it(self, server, undisturbed):
        def successor():
            worker = member(server, "w1")
            return worker["state"] == "starting" and worker["rank_pids"] and worker

        ranks_of(member(server, "w1"))[0].kill()
        ranks = ranks_of(starting := wait_for(successor, 120))
        ranks[1].kill()
        self.assert_is_back(server, starting, ranks, undisturbed)

    def test_a_role_change_between_equal_pools_keeps_every_process(self, server, undisturbed):
        before, port = running_ranks(server), server.url.rpartition(":")[2]
        for prefill, decode in ("02", "11"):
            kvrelay("scale", "--port", port, "--prefill", prefill, "--decode", decode)
        assert running_ranks(server) == before and tokens(ask(server).read()) == undisturbed

    def assert_is_back(self, server, before, ranks, undisturbed):
        again = wait_for_restart(server, before, 240)
        assert again["restarts"] == before["restarts"] + 1 and len(again["rank_pids"]) == 1
        assert not survivors(ranks)
        reply = ask(server, 20).read()
        assert tokens(reply) == undisturbed[:20] and report(reply)["transferred_tokens"] == len(REQUEST["prompt"])
        assert len(wait_until_idle(server)) == 2
        assert_only_listed_ranks_run(server)


def test_a_role_change_between_unequal_pools_is_a_restart_that_fails_no_request(tiny):
    with serve(tiny, *DUMMY, "--prefill-tensor-parallel-size", "2") as server, ThreadPoolExecutor(1) as load:
        expected, done = tokens(ask(server, 20).read()), Event()

        def keep_asking():
            while not done.wait(0.5):
                assert tokens(ask(server, 20).read()) == expected

        asking, ranks, port = load.submit(keep_asking), ranks_of(workers(server)[0]), server.url.rpartition(":")[2]
        try:
            kvrelay("scale", "--port", port, "--prefill", "0", "--decode", "2")
            assert [(it["id"], it["devices"]) for it in workers(server)] == [("w1", 1), ("w2", 1)]
            kvrelay("scale", "--port", port, "--prefill", "1", "--decode", "1")
            assert [(it["role"], it["devices"]) for it in workers(server)] == [("decode", 1), ("prefill", 2)]
        finally:
            done.set()
        asking.result()
        assert not survivors(ranks) and report(ask(server, 2).read())["prefill_worker"] == "w3"
        assert_only_listed_ranks_run(server)


@needs_namespaces
def test_a_worker_that_fits_no_node_spans_two_and_starts_again_when_one_is_lost(tiny):
    flags = ["--ray-address", ADDRESS, "--ingress", "direct", "--decode-tensor-parallel-size", "2"]
    flags += ["--prefill-labels", "pool=prefill", "--decode-labels", "pool=decode"]
    with ray_nodes(UCX_TCP_BRIDGE_ENABLE="y") as nodes:  # The head's only interface is a bridge.
        nodes.add("--num-cpus=1", "--include-dashboard=false", "--labels=pool=prefill")
        pair = {nodes.add("--num-cpus=1", "--labels=pool=decode") for _ in range(2)}
        with serve(tiny, *DUMMY, *flags) as server:
            whole, before = ask(server).read(), member(server, "w1")
            assert report(whole)["transferred_tokens"] == len(REQUEST["prompt"])
            (second,) = pair - {before["node"]}
            assert f"decode on {second}" in kvrelay("doctor", "--ray-address", ADDRESS).stdout

            stream = ask(server).read(3)
            nodes.lose(second)
            assert tokens(stream.read()) == tokens(whole) and report(stream)["migrations"] == 1
            nodes.add("--num-cpus=1", "--labels=pool=decode")
            wait_for_restart(server, before | {"pid": None}, 300)
            again = ask(server, 20).read()
            assert tokens(again) == tokens(whole)[:20] and report(again)["decode_worker"] == "w1"


def test_a_pool_that_the_ranks_cannot_hold_ends_the_start_with_the_reason(tiny):
    flags = ["--port", "0", "--prefill", "0", "--tensor-parallel-size", "2", "--kv-blocks", str(10**9)]
    assert "Lower --kv-blocks" in kvrelay("serve", tiny, "--load-format", "dummy", *flags, status=1).stderr


def test_doctors_trial_has_the_ranks_that_it_is_asked_for():
    output = kvrelay("doctor", "--name", uuid.uuid4().hex, "--decode-tensor-parallel-size", "2").stdout
    assert "w1.1" in output and "w0.1" not in output and "No check failed" in output
