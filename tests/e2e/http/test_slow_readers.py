import http.client
import json
import socket

import httpx

from kvrelay.workers.sim.runner import SimRunner
from tests.support.checkpoints import TURNS
from tests.support.clients import wait_for, workers

TOKENS = 6000
LEAD = 256  # The most tokens by which the worker gets ahead of the frontend.


def test_a_client_that_stops_reading_frees_its_worker_and_later_gets_every_token(serve, monkeypatch):
    # One place on the worker, and chunks large enough to fill the kernel's buffers.
    server = serve(None, TURNS, prefill=0, max_num_seqs=1, served_model_name="m" * 8000)
    states, forward = server.frontends[0].replica.routers.dispatchers[0].states, SimRunner.forward

    def is_far_ahead(chunk):
        state = states.get(chunk.request.id)
        is_served = chunk.request.key in server.workers[0].loop._engine._streams
        return is_served and state and chunk.num_output > len(state.output) + LEAD

    def paced(runner, step):
        """Its steps take no time, so it would finish the reply during one stall of the frontend."""
        wait_for(lambda: not any(map(is_far_ahead, step)))
        forward(runner, step)

    monkeypatch.setattr(SimRunner, "forward", paced)
    script = "".join(f"{number:05}" for number in range(TOKENS // 5))
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
    body = {"prompt": "a", "sim_output": script, "max_tokens": TOKENS, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    response = connection.getresponse()

    other = httpx.post(f"{server.url}/v1/completions", json={"prompt": "b", "sim_output": "hello"}, timeout=60)
    assert other.json()["choices"][0]["text"] == "hello"
    [worker] = wait_for(lambda: [worker for worker in workers(server) if not worker["kv_blocks"]["pinned"]])
    assert worker["computed_tokens"] < TOKENS / 2

    *chunks, done = response.read().decode().removesuffix("\n\n").split("\n\n")
    replies = [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
    assert "".join(reply["choices"][0]["text"] for reply in replies) == script
    assert (done, replies[-1]["kvrelay"]["migrations"]) == ("data: [DONE]", 0)
