import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from tests.cli.scripted import CUT, DONE, delta, event, kvrelay, says
from tests.support.pictures import data_url, quadrants, saved


def turns(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_against_a_cluster_the_reply_is_apart_from_its_reasoning_and_timing(cluster):
    script = json.dumps({"sim_output": "<think>Hmm.</think>High tide."})
    result = kvrelay("chat", "--url", cluster.url, "--quick", "When?", "--extra-body", script)
    assert (result.exit_code, result.stdout) == (0, "High tide.\n")
    reasoning, measured, reported = result.stderr.splitlines()
    assert reasoning == "Hmm."
    assert measured.startswith("[first token ") and "cached" in measured
    assert reported.startswith("[w0: frontend ")


@pytest.mark.parametrize(
    ("host", "words"), [(0, "(2,048 cached)"), (2000, "(2,048 cached: 48 from device, 2,000 from host)")]
)
def test_the_sources_of_cached_tokens_are_named_unless_all_were_on_the_device(server, host, words):
    usage = {"prompt_tokens": 3000, "prompt_tokens_details": {"cached_tokens": 2048}}
    report = {"cached_from": {"device": 2048 - host, "host": host, "disk": 0, "peer": 0}}
    server.script = lambda body: [delta(content="Hi"), event(choices=[], usage=usage, kvrelay=report), DONE]
    assert f"prompt 3,000 {words}" in server.run("chat", "--quick", "Hi").stderr


def test_each_piped_line_is_a_turn_that_carries_the_history(server):
    server.script = lambda body: [delta(reasoning_content="Hmm", reasoning="Hmm"), *says("Yes")]
    lines = b"\xef\xbb\xbfOne\r\n\nTwo \xff\n/clear\nThree"
    result = server.run("chat", "--system-prompt", "Be brief.", "--temperature", "0", input=lines)
    assert (result.exit_code, result.stdout) == (0, "Yes\n" * 3)
    assert result.stderr.count("Hmm") == 3
    system = ("system", "Be brief.")
    assert turns(server.bodies[1]) == [system, ("user", "One"), ("assistant", "Yes"), ("user", "Two \ufffd")]
    assert turns(server.bodies[2]) == [system, ("user", "Three")]
    assert server.bodies[0]["model"] == "tiny"
    assert server.bodies[0]["temperature"] == 0 and "top_p" not in server.bodies[0]


def test_nothing_from_the_server_reaches_the_terminal_as_a_command(server):
    hostile = "\x1b]0;title\x07\x9b2J\r\u202e[red]:smile:"
    report = event(choices=[], kvrelay={"decode_worker": hostile, "queue_ms": hostile})
    server.script = lambda body: [report, delta(reasoning=hostile), *says("\x1b", "[2J", hostile, finish=hostile)]
    shown = server.run("chat", "--quick", "Hi").output
    assert "\\x1b[2J\\x1b]0;title\\x07\\x9b2J\\u202e[red]:smile:" in shown
    server.script = lambda body: (500, hostile)
    shown += server.run("chat", "--quick", "Hi").output
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([delta(content="Hal"), CUT], "The connection broke off before the reply ended."),
        ([delta(content="Hal")], "The stream ended before the reply did."),
        ([event(error={"message": "Worker\nlost."}), DONE], "The reply failed: Worker lost."),
        ((400, "Too long."), "HTTP 400: Too long."),
        ((200, "Not a stream."), "The server did not stream. It sent: Not a stream."),
    ],
)
def test_a_failed_reply_is_one_line_and_ends_a_piped_chat(server, answer, message):
    server.script = lambda body: answer
    result = server.run("chat", input="One\nTwo\n")
    assert (result.exit_code, result.stderr, len(server.bodies)) == (1, f"error: {message}\n", 1)


def test_a_dead_server_is_one_line(dead_url):
    result = kvrelay("chat", "--url", dead_url, "--quick", "Hi")
    assert (result.exit_code, result.stderr) == (1, f"error: Cannot connect to {dead_url}/v1: Connection refused.\n")


def test_a_silent_server_times_out(server):
    server.script = lambda body: server.closing.wait() and []
    result = server.run("chat", "--model", "tiny", "--quick", "Hi", "--timeout-s", "0.05")
    assert result.stderr == "error: No whole reply came in 0.05 s.\n"


def test_the_key_comes_from_the_flag_or_else_the_variable(server):
    server.key, env = "right", {"KVRELAY_API_KEY": "right"}
    assert "needs an API key" in server.run("chat", "--quick", "Hi").stderr
    assert "refused the API key" in server.run("chat", "--quick", "Hi", "--api-key", "wrong", env=env).stderr
    assert server.run("chat", "--quick", "Hi", env=env).stdout == "Hello there\n"


def test_among_several_models_one_must_be_named(server):
    server.models = ["a", "b"]
    assert "lists 2 models (a, b)" in server.run("chat", "--quick", "Hi").stderr
    server.run("chat", "--quick", "Hi", "--model", "b")
    assert [body["model"] for body in server.bodies] == ["b"]


def test_a_server_that_refuses_to_give_usage_still_chats(server):
    server.script = lambda body: (400, "stream_options is unknown") if "stream_options" in body else says("A", "B")
    result = server.run("chat", "--quick", "Hi")
    assert result.stdout == "AB\n" and "about 2 tokens" in result.stderr


def test_at_a_terminal_the_chat_outlives_a_cancel_and_an_error(server, shots):
    def script(body):
        yield from (delta(reasoning="Hmm"), delta(content="Once upon"))
        server.closing.wait()

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvrelay", "chat", "--url", server.url]
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})

    def expect(*texts):
        shown = b""
        for text in texts:
            while text not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
            shown = shown.partition(text)[2]

    try:
        expect(b"Chatting with tiny", b"> ")
        server.script = script
        os.write(ours, b"A story\n")
        expect(b"\x1b[2mHmm\x1b[0m", b"Once upon")
        chat.send_signal(signal.SIGINT)
        expect(b"[cancelled]", b"> ")
        server.script = lambda body: (503, "Busy.")
        os.write(ours, b"Lost\n")
        expect(b"error: HTTP 503: Busy.", b"> ")
        server.script = lambda body: (400, "Too many pixels.")
        os.write(ours, b"/image a.png\n")
        expect(b"error: Cannot attach a.png", b"> ")
        os.write(ours, b"/image b.png\n")
        expect(b"[1 image attached", b"> ")
        os.write(ours, b"Look\n")
        expect(b"Too many pixels.", b"[1 image dropped with the message]", b"> ")
        server.script = lambda body: says("The end")
        os.write(ours, b"Go on\n")
        expect(b"The end", b"first token", b"> ")
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    assert turns(server.bodies[-1]) == [("user", "A story"), ("assistant", "Once upon"), ("user", "Go on")]


@pytest.fixture
def shots(tmp_path, monkeypatch):
    """A home folder with two pictures, of which one has the wrong ending."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Ann's shot 1.png").write_bytes(png := saved(quadrants()))
    (tmp_path / "b.png").write_bytes(jpeg := saved(quadrants(), "JPEG"))
    return [{"type": "image_url", "image_url": {"url": url}} for url in (data_url(png), data_url(jpeg, "image/jpeg"))]


def text(words):
    return {"type": "text", "text": words}


def test_images_go_with_the_next_message_and_stay_in_the_history(server, shots):
    url = f"{server.url}/a b.png"
    lines = f"One\nTwo\n/image b.png\n/image {url}\nThree\n/image b.png\n/clear\n/imagery"
    result = server.run("chat", "--image", "~/Ann's shot 1.png", "--image", "b.png", input=lines)
    assert result.exit_code == 0 and "[2 images attached to the next message]" in result.stderr
    fetched = {"type": "image_url", "image_url": {"url": url}}
    sent = [content for role, content in turns(server.bodies[2]) if role == "user"]
    assert sent == [[*shots, text("One")], "Two", [shots[1], fetched, text("Three")]]
    assert turns(server.bodies[3]) == [("user", "/imagery")]


def test_a_path_may_be_as_terminals_paste_it(server, shots, tmp_path):
    forms = ["Ann's shot 1.png", '"~/Ann\'s shot 1.png" ', r"Ann\'s\ shot\ 1.png", r"'Ann'\''s shot 1.png'"]
    forms += [(tmp_path / forms[0]).as_uri(), f"{forms[2]} b.png"]
    server.run("chat", input="".join(f"/image {form}\r\n" for form in forms) + "Hi")
    assert turns(server.bodies[0]) == [("user", [shots[0]] * 6 + [shots[1], text("Hi")])]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "/image needs a path"),
        ("no such.png", "Cannot attach no such.png: No such file or directory."),
        ("~nobody-here/a.png", "No such file"),
        ("~", "Is a directory."),
        ("a" * 5000, "too long"),
        ("a.pdf", "Cannot attach a.pdf: The file is PDF, which is not supported."),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_attached_ends_a_piped_chat(server, shots, tmp_path, path, message):
    (tmp_path / "a.pdf").write_text("%PDF-1.7")
    result = server.run("chat", input=f"/image {path}\nHi")
    assert (result.exit_code, server.bodies) == (1, []) and message in result.stderr
