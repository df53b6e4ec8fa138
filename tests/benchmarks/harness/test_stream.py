import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.benchmarks.harness.client.settings import ClientSettings
from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError
from kvrelay.benchmarks.records.results import RequestResult
from tests.cli.scripted import DONE, delta, event

STREAM = (
    ': hello\r\n\r\nevent: chunk\ndata:{"choices": [{"delta":\r\ndata: {"content": "Grüß\u2028 "}}]}\r\n\r\n'.encode()
    + delta("stop", content="dich")
    + event(choices=[], usage={"completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 16}})
    + DONE
)


def read(*frames):
    """Frame i arrives at time i."""
    reply = Reply()
    for time, frame in enumerate(frames):
        reply.feed(frame, time)
    reply.close(len(frames))
    return reply


@given(st.lists(st.integers(0, len(STREAM)), max_size=8).map(sorted))
def test_how_the_bytes_were_cut_does_not_matter(cuts):
    reply = read(*(STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))
    assert (reply.text, reply.count_output_tokens(9), reply.usage.cached_tokens) == ("Grüß\u2028 dich", 5, 16)


def test_only_output_moves_the_times():
    idle = b":\n\n" + delta(role="assistant", content="") + b"data:\n\n"
    reply = read(idle, delta(reasoning="a"), idle, delta(content="b"), delta(tool_calls=[{}]), delta("stop"), DONE)
    assert (reply.first_at, reply.second_at, reply.last_at) == (1, 3, 4)


def test_a_chunk_of_several_tokens_counts_each_in_the_time_between_tokens():
    chunks = (event(choices=[{"text": "x", "token_ids": ids}]) for ids in ([5], [6, 7, 8], [9, 10, 11, 12, 13]))
    reply = read(*chunks, event(choices=[], usage={"completion_tokens": 9}) + DONE)
    assert reply.token_ids == list(range(5, 14)) and reply.token_times == [0, 1, 1, 1, 2, 2, 2, 2, 2]
    times = reply.first_at, reply.second_at, reply.last_at
    assert RequestResult(0, 3, *times, output_tokens=reply.count_output_tokens(9)).itl_ms == 2 / 8


@pytest.mark.parametrize(("finish", "tokens"), [("length", 64), ("stop", 4)])
def test_without_usage_a_chunk_is_not_taken_for_one_token(finish, tokens):
    assert read(delta(content="one two"), delta(finish, content=" three four")).count_output_tokens(64) == tokens


@pytest.mark.parametrize("ending", [delta("stop"), DONE, b"data: [DONE]", delta("stop")[:-1]])
def test_a_finish_reason_or_done_ends_a_reply(ending):
    assert read(delta(content="Hi"), ending).text == "Hi"


@pytest.mark.parametrize(
    "stream",
    [
        b"",
        DONE,
        delta(content="Hi"),
        delta("stop", content="Hi") + b'data: {"usa',
        delta("abort", content="Hi") + DONE,
        delta("stop", content="Hi") + event(error="Lost.") + DONE,
        delta(content="Hi") + event(object="error", message="Lost.") + DONE,
        b"data: {oops}\n\n" + delta("stop") + DONE,
        b'data: {"choices": [{"text": "\xff"}]}\n\n' + delta("stop") + DONE,
    ],
)
def test_a_stream_that_breaks_off_is_an_error(stream):
    with pytest.raises(ReplyError):
        read(stream)


def test_an_endless_line_is_not_buffered():
    with pytest.raises(ReplyError, match="over 16 MiB"):
        Reply().feed(b"x" * (2**24 + 1), 0)


@pytest.mark.parametrize(
    ("given_url", "root"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000/v1"),
        ("https://localhost/llm", "https://localhost/llm/v1"),
        ("https://localhost/v2beta/openai/chat/completions", "https://localhost/v2beta/openai"),
    ],
)
def test_a_url_may_be_given_as_people_write_it(given_url, root):
    assert ClientSettings(url=given_url).url == root
