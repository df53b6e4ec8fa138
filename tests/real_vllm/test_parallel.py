"""Workers of several ranks, on one node and on two, and speculation."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.real_vllm.scenes import finish, listening_hosts, send
from tests.support.apis import ask
from tests.support.clients import wait_until_idle, workers

pytestmark = pytest.mark.timeout(1200)


def spread_over_ranks(server, native):
    """Sends prompts together until each of two ranks has one, and checks that a repeat goes back to its rank."""
    salts = [uuid.uuid4().hex for _ in range(4)]
    with ThreadPoolExecutor(4) as clients:
        firsts = list(clients.map(lambda salt: finish(send(server, "long", cache_salt=salt)), salts))
    assert [reply.outcome for reply in firsts] == [native["long"].outcome] * 4
    assert len({reply.report["decode_worker"] for reply in firsts}) == 2
    return salts, firsts


def test_a_hand_off_from_three_ranks_to_each_of_two_data_parallel_ranks(smollm, engine_flags, native):
    sizes = ["--prefill-tensor-parallel-size", "3", "--decode-vllm-args=--data-parallel-size 2"]
    with serve(str(smollm.path), *engine_flags, *sizes, "--disagg", "always", timeout_s=900) as server:
        assert [worker["devices"] for worker in workers(server)] == [3, 2]
        _, replies = spread_over_ranks(server, native)
        assert all(reply.report["transferred_tokens"] == reply.prompt_tokens for reply in replies)
        assert listening_hosts(server) == {"127.0.0.1"}
        wait_until_idle(server)


@contextmanager
def on_two_nodes(model, *flags):
    """One aggregated worker, which has a device on each."""
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false", '--resources={"seat": 1}')
        nodes.add("--num-cpus=1", '--resources={"seat": 1}')
        place = f"--ray-address {ADDRESS} --ingress direct --no-api-key --decode-resources seat=1"
        with serve(model, *flags, *place.split(), "--prefill", "0", "--disagg", "never", timeout_s=900) as server:
            yield server


@needs_namespaces
def test_a_worker_spans_two_nodes_and_each_rank_is_routed_by_its_own_cache(smollm, engine_flags, native):
    with on_two_nodes(str(smollm.path), *engine_flags, "--data-parallel-size", "2") as server:
        for salt, first in zip(*spread_over_ranks(server, native), strict=True):
            again = finish(send(server, "long", max_tokens=2, cache_salt=salt))
            assert (again.report["decode_worker"], again.cached) == (first.report["decode_worker"], 256)


@needs_namespaces
def test_one_pipeline_spans_two_nodes(smollm, engine_flags, native):
    # On a CPU, vLLM makes a pipeline's buffers only as it compiles.
    flags = [it for it in engine_flags if it != "--enforce-eager"]
    flags += ["--compilation-config", '{"mode": 2, "backend": "eager"}', "--migration-timeout-s", "0"]
    with on_two_nodes(str(smollm.path), *flags, "--pipeline-parallel-size", "2") as server:
        streams = {name: send(server, name) for name in ("long", "grammar")}
        assert all(finish(stream).outcome == native[name].outcome for name, stream in streams.items())


def test_grammars_hold_with_speculation_and_after_reasoning(smollm, engine_flags, native):
    speculation = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
    flags = ["--prefill", "0", "--speculative-config", speculation, "--reasoning-parser", "deepseek_r1"]
    with serve(str(smollm.path), *engine_flags, *flags, timeout_s=900) as server:
        for name in ("long", "grammar", "token mask"):
            assert finish(send(server, name)).outcome == native[name].outcome
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        wanted = {
            "type": "json_schema",
            "json_schema": {"name": "it", "schema": schema | {"additionalProperties": False}},
        }
        reply = ask(server, "chat", response_format=wanted, thinking_token_budget=6, temperature=0, max_tokens=60)
        assert reply.reasoning and json.loads(reply.text).keys() == {"ok"}
