"""The chaos run's checks can fail: each is shown a server or a result that deserves it."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest

from kvrelay.benchmarks.chaos.calls import Call
from kvrelay.benchmarks.chaos.faults import Outage
from kvrelay.benchmarks.chaos.report import Report, Tally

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
    assert Tally().add(call_server(answer), []) == verdict


def test_a_stream_that_stands_still_is_hung():
    assert Tally().add(call_server(HEAD + text("a"), hangs=True), []) == "hung"


def test_a_frontends_death_excuses_only_its_own_streams_at_that_time():
    call = call_server(HEAD + text("ab"))
    outages = Outage(0, {call.local_port}), Outage(0, {1}), Outage(0, {call.local_port}, call.began_at - 1)
    assert [Tally().add(call, [outage]) for outage in outages] == ["cut", "lost", "lost"]


def test_a_frontend_that_is_killed_just_after_a_pause_excuses_only_the_streams_that_broke_at_that_moment():
    call = call_server(HEAD)
    outages = [Outage(0, died_awake_at=call.ended_at + seconds) for seconds in (0.01, 1, -1)]
    assert [Tally().add(call, [outage]) for outage in outages] == ["cut", "lost", "lost"]


GOOD = Report(burst=Tally(errors=Counter(["429 Busy"])), stormy=Tally(Counter(right=9), migrated=1), offered=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(({"calm": Tally(Counter([name]))}, name) for name in ("wrong", "hung", "lost")),
        ({"burst": Tally(errors=Counter(["503 No"]))}, "no fault"),
        ({"burst": Tally()}, "never refused"),
        ({"stormy": Tally(Counter(right=9, error=1), migrated=1)}, "too many"),
        ({"stormy": Tally()}, "tested nothing"),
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
