"""What one client can make a frontend spend. The frontend runs in a process of its own, under caps."""

import json
import resource
import socket
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import httpx
import pytest

from kvrelay.core.process.open_files import raise_open_file_limit
from tests.support.capped import capped_cluster, cpu_s, growth, head, send, status
from tests.support.checkpoints import HI
from tests.support.clients import Stream, wait_for

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BUDGET_MIB = 64
DIGITS = "1234567890"


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    raise_open_file_limit()
    log, hard = tmp_path_factory.mktemp("greedy") / "log", 1024
    flags = {"prefill": 0, "max_request_bytes": BUDGET_MIB * 2**20 // 8, "sim_token_ms": 3, "max_num_seqs": 256}
    with capped_cluster(smollm.path, log, open_files=(512, hard), **flags) as running:
        assert running.process.rlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        assert chat(running) == 200
        yield running
        assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def long_token(tokenizer):
    return max(range(tokenizer.size), key=lambda token: len(tokenizer.vocabulary.bytes_of(token)))


def chat(server, **fields):
    body = {"messages": HI, "max_tokens": 2} | fields
    return httpx.post(server.url + CHAT, json=body, timeout=120, verify=False).status_code


@contextmanager
def clients(server, count, path, body):
    """They read nothing, and disconnect at the end."""
    data = json.dumps(body, separators=(",", ":")).encode()
    with ExitStack() as stack:
        yield [stack.enter_context(send(server, path, data)) for _ in range(count)]


def test_equal_grammars_are_compiled_once_in_bounded_memory(server):
    body = {"prompt": "a", "structured_outputs": {"regex": "a?" * 100_000}}
    with growth(server) as grown, clients(server, 8, TEXT, body) as greedy:
        assert [status(connection) for connection in greedy] == [400] * 8
        (reply := HTTPResponse(greedy[0])).begin()
        assert b"too much memory" in reply.read()
    assert grown.mib < 450
    assert server.log.read_text().count("memory allocation") == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": DIGITS * 116_000}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": DIGITS * 100_000}]}),
        (TEXT, {"prompt": [DIGITS * 800] * 128, "user": "u" * 2**17}),
    ],
    ids=["tokenize", "count_tokens", "completions"],
)
def test_tokenising_is_dropped_with_its_clients(server, path, body):
    """To their end, the ten would take some 20 s of CPU."""
    before = cpu_s(server)
    with growth(server) as grown:
        with clients(server, 10, path, body):
            wait_for(lambda: cpu_s(server) - before > 0.3)
        assert chat(server, user="u" * 2**21) == 200  # It is large, so it has waited for what was left of them.
    assert cpu_s(server) - before < 3 and grown.mib < 150


def test_prompts_just_under_a_mebibyte_are_refused_in_little_memory(server):
    text, before = DIGITS * 104_000, cpu_s(server)
    with (
        growth(server) as grown,
        clients(server, 6, TEXT, {"prompt": text}) as raw,
        clients(server, 6, CHAT, {"messages": [{"role": "user", "content": " " * 200_000 + text[:400_000]}]}) as chats,
    ):
        assert [status(connection) for connection in raw + chats] == [400] * 12
    assert cpu_s(server) - before < 5 and grown.mib < 150


@pytest.mark.parametrize("case", ["detokenize", "echo", "echo stream", "metadata", "metadata stream"])
def test_unread_replies_stay_within_the_budget_and_others_are_served(server, long_token, case):
    """Unbounded, each case would hold over 300 MB."""
    echo = {"prompt": [long_token] * 3000, "n": 128, "echo": True, "max_tokens": 1}
    count, path, body = {
        "detokenize": (24, "/detokenize", {"tokens": [long_token] * 150_000}),
        "echo": (8, TEXT, echo),
        "metadata": (24, RESPONSES, {"input": "a", "max_output_tokens": 1, "metadata": {"a": "x" * 8_000_000}}),
    }[case.split()[0]]
    body |= {"stream": True} if "stream" in case else {}
    with growth(server) as grown, clients(server, count, path, body) as greedy:
        statuses = set(map(status, greedy))
        assert 200 in statuses and statuses <= {200, 429, None}
        assert chat(server) == chat(server, user="u" * 2**19) == 200
    assert grown.mib < BUDGET_MIB + 130


def test_large_heads_count_against_the_budget(server):
    with growth(server) as grown, ExitStack() as stack:
        for _ in range(300):  # Each takes a megabyte once it is parsed.
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(b"GET /live HTTP/1.1\r\n" + b"ab:cd\r\n" * 9000)
        assert chat(server) == 200
    assert grown.mib < BUDGET_MIB + 60


@pytest.mark.parametrize("sent", [b"", head(TEXT, 100) + b"{"], ids=["silent", "stalled"])
def test_idle_connections_make_way_at_the_limit_on_open_files(server, sent):
    stream = Stream(server, max_tokens=600, ignore_eos=True).read(1)
    with ExitStack() as stack:
        idle = []
        for _ in range(1100):
            idle.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60)))
            idle[-1].sendall(sent)
        assert chat(server) == 200
        assert status(idle[0]) in (503, None)
        assert 800 < server.process.num_fds() < 960
        assert stream.read().done
    assert server.log.read_text().count("open files") == 1
