"""Adapters through HTTP: their names, who may use them, and what is reported of them."""

import asyncio

import httpx
import openai
import pytest
import yaml
from msgspec.json import decode
from rich.console import Console

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.cli.terminal.status_screen import status_screen
from kvrelay.frontend.monitoring.reply_models import StatusView
from tests.support.adapters import quick_adapter
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster
from tests.tenants.test_serving import BODIES, MESSAGES

ADAPTERS = ["red-1", "red[2]", "org/blue"]
TENANTS = {"ops": {"admin": True}, "red": {"adapters": ["red-*", "red[2]"]}, "plain": {"adapters": []}}
ROUTES = {f"/v1/{route}": body for route, body in BODIES.items()} | {
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/responses/input_tokens": {"input": MESSAGES},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def ask(folder, tmp_path_factory):
    """Besides its own name, the base model answers to every name that begins with `org/`."""
    files = tmp_path_factory.mktemp("adapters")
    tenants = {name: {"keys": [name]} | settings for name, settings in TENANTS.items()}
    (file := files / "tenants.yaml").write_text(yaml.safe_dump({"version": 1, "tenants": tenants}))
    modules = {name: str(quick_adapter(files / str(seed), folder, seed=seed)) for seed, name in enumerate(ADAPTERS)}
    flags = {"lora_modules": modules, "max_loras": 2, "served_model_name": "base", "model_aliases": "org/*"}
    with sim_cluster(folder, prefill=0, tenants_file=str(file), **flags) as cluster, httpx.Client(timeout=30) as http:

        def ask(key, path, body=None):
            return http.request("POST" if body else "GET", cluster.url + path, json=body, headers={"x-api-key": key})

        ask.url, ask.files = cluster.url, files
        yield ask


def test_each_tenant_is_shown_its_own_with_their_parent(ask):
    for key, own in {"ops": ADAPTERS, "red": ADAPTERS[:2], "plain": []}.items():
        with openai.OpenAI(base_url=f"{ask.url}/v1", api_key=key) as client:
            assert [(it.id, it.parent) for it in client.models.list()] == [
                ("base", None),
                *((it, "base") for it in own),
            ]
    assert ask("ops", "/v1/models/org/blue").json()["parent"] == "base"
    assert str(ask.files) not in ask("ops", "/v1/models").text


@pytest.mark.parametrize("route", BODIES)
def test_a_reply_and_its_record_name_the_adapter_which_wins_over_an_alias(ask, route):
    for key, name, used in ("ops", "org/blue", "org/blue"), ("ops", "org/other", None), ("red", "org/blue", None):
        reply = ask(key, f"/v1/{route}", BODIES[route] | {"model": name}).json()
        (record,) = ask(key, f"/requests/{reply['id']}").json()["requests"]
        assert (reply["model"], record["adapter"]) == (used or "base", used)


def test_anothers_adapter_is_like_an_unknown_name_on_every_route(ask):
    def answers(name):
        replies = [ask("plain", path, body | {"model": name}) for path, body in ROUTES.items()]
        replies.append(ask("plain", f"/v1/models/{name}"))
        return [(it.status_code, it.json()["error"]["message"].replace(name, "NAME")) for it in replies]

    assert answers("red-1") == answers("red-9")
    assert all(status == 404 and "adapter" not in message for status, message in answers("red-1"))
    assert all(ask("red", path, body | {"model": "red[2]"}).is_success for path, body in ROUTES.items())


@pytest.mark.parametrize("verb", ["load", "unload"])
def test_vllms_routes_point_to_apply_even_for_an_admin(ask, verb):
    answer = ask("ops", f"/v1/{verb}_lora_adapter", {"lora_name": "red-1", "lora_path": str(ask.files / "2")})
    assert answer.status_code == 403 and "kvrelay apply" in answer.json()["error"]["message"]


def test_the_slots_show_in_the_status_and_the_metrics(ask):
    for name in ADAPTERS:
        assert ask("ops", "/v1/completions", BODIES["completions"] | {"model": name}).is_success

    def settled():
        status = decode(ask("ops", "/status").content, type=StatusView)
        return status.cluster.adapters.resident == ADAPTERS[1:] and not status.cluster.adapters.in_use and status

    status = wait_for(settled)
    assert status.cluster.adapter_names == ADAPTERS and status.cluster.adapters.loads.done >= 3
    with (console := Console(width=120)).capture() as screen:
        console.print(status_screen(status))
    assert "2 of 2" in screen.get() and "red[2], org/blue" in screen.get()
    metrics = ask("ops", "/metrics").text
    assert "kvrelay_adapters 3.0" in metrics and "blue" not in metrics
    assert 'kvrelay_worker_adapter_slots{role="decode",use="cached",worker="w0"} 2.0' in metrics
    assert 'kvrelay_worker_adapter_loads_total{outcome="failed",worker="w0"} 0.0' in metrics


def test_our_own_clients_take_the_base_model_unless_they_name_an_adapter(ask):
    async def find():
        async with Endpoint.at(ask.url, key="ops") as endpoint:
            return await endpoint.find_model()

    assert asyncio.run(find()) == "base"
