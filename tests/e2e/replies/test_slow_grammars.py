"""Grammars that do not finish compiling. A process that reads its input and never answers stands in for that."""

import subprocess
from contextlib import ExitStack

import httpx
import pytest

from kvrelay.frontend.grammar import helper_pool
from kvrelay.frontend.preprocessing.preprocessing_pool import PreprocessingPool
from tests.support.capped import send
from tests.support.checkpoints import QWEN
from tests.support.clients import wait_for


@pytest.fixture
def stuck(monkeypatch):
    def start():
        command = ["sh", "-c", "while read -r _; do :; done"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    started = []
    monkeypatch.setattr(helper_pool, "_start", start)
    return started


def ask(server, regex):
    return send(server, "/v1/completions", {"prompt": "a", "structured_outputs": {"regex": regex}})


@pytest.fixture
def waiting(monkeypatch):
    """Has an entry for each request that waits for its grammar."""

    async def counted(*arguments):
        entries.append(None)
        try:
            await share(*arguments)
        finally:
            entries.pop()

    entries, share = [], PreprocessingPool._share
    monkeypatch.setattr(PreprocessingPool, "_share", counted)
    return entries


def test_equal_grammars_share_a_process_that_ends_with_their_last_client(serve, stuck, waiting):
    server = serve("qwen3", QWEN, prefill=0)
    first, *rest = [ask(server, "a?" * 100_000) for _ in range(8)]
    wait_for(lambda: len(waiting) == 8 and stuck)
    first.close()
    wait_for(lambda: len(waiting) == 7)
    assert [process.returncode for process in stuck] == [None]
    for connection in rest:
        connection.close()
    wait_for(lambda: stuck[0].returncode)
    assert len(stuck) == 1


def test_large_grammars_leave_a_process_for_anothers_schema(serve, stuck, waiting, monkeypatch):
    server = serve("qwen3", QWEN, prefill=0)
    with ExitStack() as stack:
        for number in range(8):
            stack.enter_context(ask(server, "a?" * 100_000 + str(number)))
        wait_for(lambda: len(waiting) == 8 and len(stuck) == 2)
        monkeypatch.undo()
        body = {"prompt": "a", "max_tokens": 2, "response_format": {"type": "json_object"}}
        assert httpx.post(f"{server.url}/v1/completions", json=body, timeout=60, verify=False).status_code == 200
        assert [process.returncode for process in stuck] == [None, None]
    wait_for(lambda: all(process.returncode for process in stuck) and not waiting)
