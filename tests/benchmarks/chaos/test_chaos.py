"""The chaos run's checks can fail: each is shown a server or a result that deserves it."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from kvrelay.benchmarks.chaos import changed_files, damaged_files, greedy_client, tiers
from kvrelay.benchmarks.chaos.calls import Call
from kvrelay.benchmarks.chaos.faults import Outage
from kvrelay.benchmarks.chaos.report import Counts, Report, hits_of
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.workers.engine.tiers.copies import File
from kvrelay.workers.offload.block_files import BlockFiles
from kvrelay.workers.offload.disk_folder import DiskFolder
from tests.support.threads import sim_cluster

HEAD, END = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", b"0\r\n\r\n"


def event(data):
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def text(piece, finish=None):
    return event({"choices": [{"text": piece, "finish_reason": finish}]})


def ending(tokens):
    return event({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": tokens}}) + event("[DONE]") + END


def call_server(answer, *, hangs=False):
    async def respond(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(answer)
        if hangs:
            await reader.read()
        writer.close()

    async def run():
        async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
            return await Call("p", "abc").send(server.sockets[0].getsockname()[1], 0.05 if hangs else 60)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (HEAD + text("ab") + text("c", "stop") + ending(3), "right"),
        (HEAD + text("ab") + text("bc", "stop") + ending(3), "wrong"),
        (HEAD + text("ab", "stop") + ending(2), "wrong"),
        (HEAD + text("abc", "stop") + ending(4), "wrong"),
        (HEAD + text("ab") + END, "wrong"),
        (HEAD + text("x") + event({"error": {"message": "No."}}) + END, "wrong"),
        (HEAD + text("a") + event({"error": {"message": "No."}}) + END, "error"),
        (b"HTTP/1.1 429 No\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n", "error"),
        (b"HTTP/1.1 429 No\r\ncontent-length: 0\r\n\r\n", "wrong"),
        (HEAD + text("ab"), "lost"),
        (b"", "lost"),
    ],
    ids=range(11),
)
def test_each_answer_gets_its_verdict(answer, verdict):
    assert Counts().add(call_server(answer), []) == verdict


def test_a_stream_that_stands_still_is_hung():
    assert Counts().add(call_server(HEAD + text("a"), hangs=True), []) == "hung"


def test_a_frontends_death_excuses_only_its_own_streams_at_that_time():
    call = call_server(HEAD + text("ab"))
    outages = Outage(0, {call.local_port}), Outage(0, {1}), Outage(0, {call.local_port}, call.began_at - 1)
    assert [Counts().add(call, [outage]) for outage in outages] == ["cut", "lost", "lost"]


def test_a_frontend_that_is_killed_just_after_a_pause_excuses_only_the_streams_that_broke_at_that_moment():
    call = call_server(HEAD)
    outages = [Outage(0, died_awake_at=call.ended_at + seconds) for seconds in (0.01, 1, -1)]
    assert [Counts().add(call, [outage]) for outage in outages] == ["cut", "lost", "lost"]


STORMY = Counts(Counter(right=9), migrated=1, hits=Counter(host=1, peer=1))
GOOD = Report(burst=Counts(errors=Counter(["429 Busy"])), stormy=STORMY, offered=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(({"calm": Counts(Counter([name]))}, name) for name in ("wrong", "hung", "lost")),
        ({"burst": Counts(errors=Counter(["503 No"]))}, "no fault"),
        ({"burst": Counts()}, "never refused"),
        ({"stormy": replace(STORMY, verdicts=Counter(right=9, error=1))}, "too many"),
        ({"stormy": replace(STORMY, migrated=0)}, "tested nothing"),
        ({"stormy": replace(STORMY, hits=Counter(device=9, peer=1))}, "host hit"),
        ({"stormy": replace(STORMY, hits=Counter(device=9, host=1))}, "peer hit"),
        ({"capacity": 1}, "fell short"),
        ({"first_token_ms": (30, 300)}, "latency"),
        ({"pinned": 1}, "pinned"),
        ({"unsettled": ["w1"]}, "w1"),
        ({"memory_mib": {"f0": [100, 105, 110]}}, "grew in f0"),
        ({"exit_status": 1}, "status 1"),
    ],
)
def test_each_bad_result_fails_the_run(change, words):
    assert GOOD.failures() == []
    [failure] = replace(GOOD, **change).failures()
    assert words in failure


TIERS = tiers.TiersReport(Counter(right=9), Counter(host=1, disk=1, peer=1), Counter(["file cut"]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(({"replies": Counter([name])}, name) for name in ("wrong", "hung")),
        *(({"hits": TIERS.hits - Counter([source])}, f"{source} hit") for source in TIERS.hits),
        ({"replies": Counter(right=9, error=1)}, "too many"),
        ({"faults": Counter({"worker kill": 1, "file cut": 0})}, "no file"),
        ({"pinned": 1}, "pinned"),
        ({"unsettled": ["w1"]}, "w1"),
        ({"memory_mib": (400, 500)}, "memory grew"),
    ],
)
def test_each_bad_result_with_every_tier_fails_the_run(change, words):
    assert TIERS.failures() == []
    [failure] = replace(TIERS, **change).failures()
    assert words in failure


def test_only_a_source_that_gave_tokens_is_a_hit():
    assert hits_of({"cached_from": {"device": 32, "host": 0, "disk": 16, "peer": 0}}) == {"device": 1, "disk": 1}
    assert hits_of(None) == {}


@pytest.mark.parametrize("fault", ["changed", "cut", "deleted", "swapped", "cleared"])
def test_each_kind_of_damage_makes_misses_of_a_real_store(fault, tmp_path):
    folder, rng = DiskFolder(str(tmp_path)), random.Random(0)
    store, key = BlockFiles(folder, "store-a", "f" * 32, (0, 1), 256, 10**6), folder.key()
    files = [File(bytes([index]) * 16, 0) for index in range(40)]
    assert all(store.write(file, [memoryview(rng.randbytes(256))]) for file in files)
    count = damaged_files.damage(tmp_path, fault, rng)
    assert 0 < sum(not store.read(file, [memoryview(bytearray(256))]) for file in files) <= count
    assert folder.key() == key


SERVED = greedy_client.Turn(greedy_client.GREEDS[1], Counts(Counter(right=9)), [0.5], Counter([200, 429]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"others": Counts(Counter(right=9, error=1))}, "not every other reply"),
        ({"reply_s": [0.5, 20]}, "waited"),
        ({"growth_mib": 2000}, "memory grew"),
        ({"statuses": Counter([200, 500])}, "5xx"),
        ({"statuses": Counter([400])}, "tested nothing"),
    ],
)
def test_each_bad_result_beside_a_greedy_client_fails_the_run(change, words):
    assert SERVED.failures() == []
    [failure] = greedy_client.GreedReport([SERVED, replace(SERVED, **change)]).failures()
    assert failure.startswith("with 64 choices") and words in failure


def test_a_turn_of_greed_serves_every_kind_of_client_and_ends_early_if_memory_grows(tmp_path):
    greed = greedy_client.Greed("two", "/v1/completions", lambda: {"prompt": "a", "max_tokens": 1}, 2, admitted=True)
    with sim_cluster(
        write_checkpoint(tmp_path, {"vocab_size": 256}), prefill=0, sim_prefill_tokens_per_s=10**7
    ) as cluster:
        turn = asyncio.run(greedy_client.take_turn(cluster.port, greed, 0, random.Random(0), lambda: 1))
        assert (turn.others.verdicts, turn.statuses) == ({"right": 4}, {200: 2})
        turn = asyncio.run(greedy_client.take_turn(cluster.port, greed, 3600, random.Random(0), lambda: 2000))
        assert any("memory grew" in failure for failure in turn.failures())


def test_a_frontend_that_read_the_spoilt_tokenizer_would_give_wrong_replies(tmp_path):
    with sim_cluster(write_checkpoint(tmp_path, {"vocab_size": 256}), prefill=0) as cluster:
        changed_files.spoil_tokenizer(tmp_path)
        cluster.restart_frontends()  # These read the folder itself, and no pinned copy.
        assert asyncio.run(Call("p", "Some text").send(cluster.port, 60)).verdict == "wrong"


def test_a_reply_that_differs_from_the_first_fails_the_run_with_changed_weights(monkeypatch):
    def reply(token):
        return {"choices": [{"token_ids": [token]}], "kvrelay": {"transferred_tokens": 0}}

    answers = [*map(reply, (1, 2, 3, 4, 1, 2, 9)), ReplyError("HTTP 503", 503)]
    monkeypatch.setattr(changed_files, "fetch", Mock(side_effect=answers))
    client = changed_files._Client("http://localhost")
    assert not client.check_replies() and client.report.replies == {"right": 2, "wrong": 1, "error": 1}
    assert len(client.report.failures()) == 4
    assert changed_files.WeightsReport(Counter(right=9), "a has changed", rejoined=True).failures() == []
