"""Starting, failing to start, losing a worker and stopping, with a tiny random model."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import LLAMA_8B, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.timed_faults import Brake
from tests.support.clients import Stream, client, survivors, wait_for, wait_for_restart, wait_until_idle, workers

DUMMY = ["--load-format", "dummy", "--device", "cpu"]
SAMPLED = {"model": "", "prompt": "Hello there", "seed": 1, "extra_body": {"return_token_ids": True}}


def refusal(*arguments):
    """The last line of a `kvrelay serve` that must fail cleanly."""
    command = [sys.executable, "-m", "kvrelay", "serve", *arguments]
    process = psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    children = set()
    wait_for(lambda: process.poll() is not None or children.update(process.children(recursive=True)), 120)
    output = process.communicate()[0]
    assert process.returncode == 1 and "Traceback" not in output and output.count("error:") == 1, output
    assert not survivors(children)
    return output.splitlines()[-1]


def test_an_unknown_model_is_one_clear_message():
    assert "Cannot get the model 'nobody/nothing'" in refusal("nobody/nothing", "--port", "0")


def test_a_busy_port_is_one_clear_message(tiny_model):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = str(busy.getsockname()[1])
        assert f"Port {port} on 127.0.0.1 is in use" in refusal(tiny_model, *DUMMY, "--port", port, "--frontends", "2")


def test_missing_weights_are_one_clear_message(tiny_model):
    assert "model.safetensors is missing" in refusal(tiny_model, "--port", "0")


def test_a_size_that_does_not_divide_the_heads_is_one_clear_message(tiny_model):
    assert "The sizes that work are 1, 2, 4" in refusal(tiny_model, "--port", "0", "--tensor-parallel-size", "3")


def test_too_little_memory_is_one_clear_message(tmp_path):
    giant = write_checkpoint(tmp_path, LLAMA_8B | {"vocab_size": 512, "num_hidden_layers": 10_000})
    assert "Too little memory on cpu" in refusal(str(giant), *DUMMY, "--port", "0", "--prefill", "0")


def test_several_of_each_over_tcp_with_a_key_and_streams_outlive_a_worker(tiny_model, tmp_path):
    flags = ["--prefill", "2", "--decode", "2", "--frontends", "2", "--transfer", "tcp", "--api-key", "k"]
    flags += ["--prefill-tensor-parallel-size", "2", "--disagg", "always", "--max-request-bytes", "10000"]
    brake = Brake(tmp_path)
    with serve(tiny_model, *DUMMY, *flags, env=brake.env) as server:
        api, key = client(server, "k"), {"x-api-key": "k"}
        assert [len(worker["rank_pids"]) for worker in workers(server, **key)] == [1, 1, 0, 0]
        with pytest.raises(openai.AuthenticationError):
            client(server, "wrong").models.list()
        assert [httpx.get(server.url + path).status_code for path in ("/health", "/cluster")] == [200, 401]
        assert httpx.post(f"{server.url}/v1/completions", content=iter([b" " * 10001]), headers=key).status_code == 413
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            api.chat.completions.create(model="", messages=[{"role": "user", "content": "Hi"}])

        with ThreadPoolExecutor(16) as threads:
            replies = list(threads.map(lambda _: api.completions.create(**SAMPLED, max_tokens=20), range(32)))
        assert len({reply.choices[0].text for reply in replies}) == 1
        seen = {reply.kvrelay[field] for reply in replies for field in ("prefill_worker", "decode_worker", "transport")}
        assert seen == {"w0", "w1", "w2", "w3", "tcp"}

        undisturbed = api.completions.create(**SAMPLED, max_tokens=300).choices[0].token_ids
        computed = {worker["id"]: worker["computed_tokens"] for worker in wait_until_idle(server, **key)}

        def has_the_stream(worker):
            """The other frontend may still show the last request as running."""
            is_newer = worker["computed_tokens"] > computed[worker["id"]]
            return worker["role"] == "decode" and worker["running"] and is_newer

        with brake.apply(100):
            stream = api.completions.create(**SAMPLED, max_tokens=300, stream=True)
            (busy,) = wait_for(lambda: list(filter(has_the_stream, workers(server, **key))))
            os.kill(busy["pid"], signal.SIGKILL)
        chunks = list(stream)
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == undisturbed
        assert chunks[-1].kvrelay["migrations"] == 1

        # Its successor has the same pool, and computes the same tokens.
        again = wait_for_restart(server, busy, **key)
        assert (again["restarts"], again["kv_blocks"]["total"]) == (1, busy["kv_blocks"]["total"])

        def reply_of_successor():
            reply = api.completions.create(**SAMPLED, max_tokens=20)
            return reply.kvrelay["decode_worker"] == busy["id"] and reply

        assert wait_for(reply_of_successor).choices[0].token_ids == undisturbed[:20]


def test_sigterm_fails_readiness_lets_admitted_requests_finish_and_leaves_no_process(tiny_model):
    flags = ["--engine", "sim", "--prefill", "0", "--max-num-seqs", "1", "--drain-timeout-s", "3600"]
    with serve(tiny_model, *flags) as server:
        processes = server.processes()
        endless = Stream(server, max_tokens=100_000).read(1)
        queued = Stream(server, sim_output="All of it.")  # It cannot start before the other leaves.
        os.killpg(server.process.pid, signal.SIGTERM)  # As `kill %1` and `timeout` do.

        wait_for(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        assert httpx.get(f"{server.url}/live").status_code == 200
        refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi"})
        assert refused.status_code == 503 and "shutting down" in refused.text
        endless.close()
        assert queued.read().text == "All of it." and queued.done
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text() and not survivors(processes)
