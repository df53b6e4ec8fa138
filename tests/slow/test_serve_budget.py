"""Behind Ray Serve too, unread replies stay within the budget, and work ends with its client."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints.hub import fetch_checkpoint
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.capped import cpu_s, growth, send, status
from tests.support.checkpoints import HI
from tests.support.clients import wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = f"--ray-address {ADDRESS} --engine sim --prefill 0 --frontends 1 --api-key k --max-request-bytes {2**23}"
KEY = "x-api-key: k\r\n"

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


def test_unread_replies_and_abandoned_bodies():
    fetch_checkpoint(MODEL)
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        with (
            serve(MODEL, *FLAGS.split()) as server,
            httpx.Client(base_url=server.url, headers={"x-api-key": "k"}, timeout=120) as http,
        ):
            [seat] = http.get("/cluster").json()["frontends"]
            frontend = SimpleNamespace(port=httpx.URL(server.url).port, process=psutil.Process(seat["pid"]))

            def chat(**fields):
                return http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 2} | fields).status_code

            body = {"input": "a", "max_output_tokens": 1, "stream": True, "metadata": {"a": "x" * 8_000_000}}
            assert http.post("/v1/responses", json=body).text.count("x" * 8_000_000) == 3
            with growth(frontend) as grown, ExitStack() as stack:
                for _ in range(24):  # 576 MB of replies.
                    unread = stack.enter_context(send(frontend, "/v1/responses", json.dumps(body).encode(), KEY))
                    assert status(unread) in (200, 429)
                assert chat() == 200
            assert grown.mib < 200

            before = cpu_s(frontend)
            with ExitStack() as stack:
                for _ in range(10):  # Some 20 s of CPU.
                    stack.enter_context(send(frontend, "/tokenize", {"prompt": "1" * 1_160_000}, KEY))
                wait_for(lambda: cpu_s(frontend) - before > 0.5)
            assert chat(user="u" * 2**21) == 200
            assert cpu_s(frontend) - before < 5
