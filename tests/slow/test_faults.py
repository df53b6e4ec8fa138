"""SmolLM2 in float32 over NIXL, in real processes: each role is killed and frozen in each phase of a request."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.timed_faults import Brake, freeze
from tests.support.clients import Stream, survivors, wait_for, wait_for_restart, wait_until_idle, workers

STEP_TOKENS = 32
PROMPT = "The lighthouse keeper counted the ships that passed the northern cape each night. " * 16 + "He wrote that "
REQUEST = {
    "prompt": PROMPT,
    "max_tokens": 200,
    "n": 2,
    "seed": 7,
    "temperature": 0.9,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "structured_outputs": {"regex": r"([a-z]{1,9} ){24}THE END[a-z ]{200}"},
    "stop": ["THE END"],
    "return_token_ids": True,
    "stream_options": {"include_usage": True},
}


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def server(smollm, brake):
    flags = f"--dtype float32 --device cpu --transfer nixl --disagg always --max-num-batched-tokens {STEP_TOKENS}"
    with serve(str(smollm.path), *flags.split(), "--kv-blocks", "512", env=brake.env) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    choices, usage, reports = outcome(ask(server).read())
    assert choices[0] != choices[1] and [finish for _, _, finish in choices] == ["stop", "stop"]
    assert all(len(text.split()) == 24 for text, _, _ in choices)
    assert (reports[0]["transport"], most_transferred(reports)) == ("nixl", usage["prompt_tokens"])
    return choices, usage


def ask(server):
    return Stream(server, **REQUEST, cache_salt=uuid.uuid4().hex)


def pieces(stream, index):
    return [(chunk, it) for chunk in list(stream.chunks) for it in chunk["choices"] if it["index"] == index]


def tokens(stream, index):
    return [token for _, piece in pieces(stream, index) for token in piece["token_ids"]]


def outcome(stream):
    assert stream.done, stream.chunks[-1:]
    choices, reports = [], []
    for index in range(2):
        chunk, last = pieces(stream, index)[-1]
        text = "".join(piece["text"] for _, piece in pieces(stream, index))
        choices.append((text, tokens(stream, index), last["finish_reason"]))
        reports.append(chunk["kvrelay"])
    return choices, stream.chunks[-1]["usage"], reports


def most_transferred(reports):
    """Either choice may be the one that brings the prompt's KV."""
    return max(report["transferred_tokens"] for report in reports)


class Scene:
    """Each phase has a method that brings the request there, and returns a check that it still is."""

    def __init__(self, server, brake, reader, prompt_tokens):
        self.server, self.brake, self.reader, self.prompt_tokens = server, brake, reader, prompt_tokens
        self.before = dict(zip(("prefill", "decode"), wait_until_idle(server), strict=True))
        self.processes = {role: psutil.Process(worker["pid"]) for role, worker in self.before.items()}
        self.ahead = None

    def send(self):
        self.stream = ask(self.server)
        self.reading = self.reader.submit(self.stream.read)

    def computed(self):
        return workers(self.server)[0]["computed_tokens"] - self.before["prefill"]["computed_tokens"]

    def queued(self):
        self.ahead = Stream(self.server, prompt=[5] * 4000, max_tokens=1, cache_salt=uuid.uuid4().hex)
        wait_for(self.computed)
        self.send()

        def holds():
            prefill = workers(self.server)[0]
            return (prefill["running"], prefill["waiting"]) == (1, 1) and self.computed() < 3000

        return holds

    def prefilling(self):
        self.brake.apply(2 * STEP_TOKENS)
        self.send()
        return lambda: 0 < self.computed() < self.prompt_tokens - 2 * STEP_TOKENS and not self.stream.chunks

    def transferring(self):
        """A transfer takes a millisecond. This one stays open, as its two sides are never let run together."""
        prefill, decode = self.processes.values()
        wait_for(self.prefilling(), 60)
        freeze(decode)
        self.brake.release()
        wait_for(lambda: self.computed() == self.prompt_tokens and not workers(self.server)[0]["running"])
        freeze(prefill)
        decode.resume()

        def holds():
            lender, reader = workers(self.server)
            unconfirmed = lender["kv_blocks"]["pinned"] and (reader["running"], reader["waiting"]) == (0, 2)
            return unconfirmed and len(tokens(self.stream, 0) + tokens(self.stream, 1)) == 1

        return holds

    def decoding(self):
        self.brake.apply(self.prompt_tokens + 14)
        self.send()
        return lambda: all(4 <= len(tokens(self.stream, index)) < 20 for index in range(2))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "transferring", "decoding"])
def test_the_reply_is_the_undisturbed_one(server, brake, undisturbed, phase, role, fault):
    wait_for(lambda: all(worker["state"] == "ready" for worker in workers(server)), 120)
    with ThreadPoolExecutor(1) as reader, brake:
        scene = Scene(server, brake, reader, undisturbed[1]["prompt_tokens"])
        victim, other = scene.processes[role], scene.processes["decode" if role == "prefill" else "prefill"]
        is_in_phase = getattr(scene, phase)()
        wait_for(is_in_phase, 60)
        freeze(victim)
        assert is_in_phase()
        if fault == "kill":
            victim.kill()
        other.resume()
        brake.release()
        if scene.ahead:
            scene.ahead.close()
        choices, usage, reports = outcome(scene.reading.result())

    assert (choices, usage) == undisturbed
    if role == "decode":
        assert [(report["migrations"], report["decode_worker"]) for report in reports] == [(1, "w0")] * 2
    else:
        assert (reports[0]["decode_worker"], most_transferred(reports) > 0) == ("w1", phase == "decoding")
    again = wait_for_restart(server, scene.before[role])
    assert again["restarts"] == scene.before[role]["restarts"] + 1
    assert survivors([victim, other]) == [other]
    assert len(wait_until_idle(server)) == 2
