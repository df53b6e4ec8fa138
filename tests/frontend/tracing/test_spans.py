"""What a collector gets for a request."""

import time
from itertools import pairwise

import pytest
from opentelemetry import trace

from tests.support.clients import Stream, wait_for
from tests.support.held_steps import held_after

STAGES = ["frontend", "queue", "prefill", "transfer", "decode"]
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
STREAM = {"prompt": "Hi", "stream": True}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


@pytest.mark.parametrize(("endpoint", "protocol"), [("http://{}", "http"), ("grpc://{}", "grpc")])
def test_a_request_has_the_genai_attributes_and_the_stages_of_its_reply(traced, endpoint, protocol):
    cluster = traced(endpoint, protocol, disagg="always", sim_token_ms=2)
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 7, "presence_penalty": 0.25, "max_tokens": 8}
    before_ns = time.time_ns()
    reply = cluster.ask("a", prompt="x" * 100, ignore_eos=True, **sampling).json()
    server, timing = cluster.receiver.trace_of("a"), reply["kvrelay"]
    assert (server.name, server.parent_id, server.has_failed) == ("text_completion tiny", "", False)
    assert before_ns <= server.start_ns < server.end_ns <= time.time_ns()
    assert server.attributes == {f"gen_ai.request.{name}": value for name, value in sampling.items()} | {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "kvrelay",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.stream": False,
        "gen_ai.response.model": "tiny",
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 8,
        "http.request.method": "POST",
        "http.route": "/v1/completions",
        "http.response.status_code": 200,
        "kvrelay.request.id": "a",
        "kvrelay.priority": "standard",
    }
    children = server.children
    assert [(span.name, span.trace_id) for span in children] == [(name, server.trace_id) for name in STAGES]
    assert [span.ms for span in children] == pytest.approx([timing[f"{name}_ms"] for name in STAGES], abs=0.3)
    assert all(first.end_ns == second.start_ns for first, second in pairwise(children))
    assert children[0].start_ns == server.start_ns and children[-1].end_ns <= server.end_ns
    assert [span.attributes.get("kvrelay.worker") for span in children] == [None, "w0", "w0", "w1", "w1"]
    assert server.stages["transfer"].attributes["kvrelay.transferred_tokens"] == timing["transferred_tokens"] > 0
    assert server.resource.items() >= {"service.name": "kvrelay", "kvrelay.frontend": "f0"}.items()
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_each_api_has_its_replys_id_and_no_other_route_has_a_span(traced):
    cluster = traced(prefill=0)
    cluster.http.get("/health"), cluster.http.get("/v1/completions"), cluster.ask("count", "/tokenize", prompt="Hi")
    bodies = {"/v1/chat/completions": CHAT, "/v1/messages": CHAT}
    bodies["/v1/responses"] = {"input": "Hi", "max_output_tokens": 16}
    for path, body in bodies.items():
        reply_id = cluster.ask(path, path, **body).json()["id"]
        server = cluster.receiver.trace_of(path)
        assert (server.name, server.attributes["gen_ai.response.id"]) == ("chat tiny", reply_id)
        assert list(server.stages) == ["frontend", "queue", "prefill", "decode"]
        assert server.stages["prefill"].attributes["kvrelay.worker"] == "w0"
    assert cluster.receiver.servers().keys() == bodies.keys()


def test_a_stream_of_several_choices_with_a_seed_that_otlp_cannot_hold(traced):
    cluster = traced()
    cluster.ask("a", n=3, stream=True, seed=2**64 - 1, temperature=1, ignore_eos=True).raise_for_status()
    server = cluster.receiver.trace_of("a")
    about = {name.removeprefix("gen_ai."): value for name, value in server.attributes.items()}
    assert (about["request.choice.count"], about["usage.output_tokens"], about["request.stream"]) == (3, 12, True)
    assert about["response.finish_reasons"] == ["length"] * 3 and "request.seed" not in about
    assert 0 < about["response.time_to_first_chunk"] * 1000 <= server.ms


def test_refusals_have_a_span_and_no_span_has_any_text_of_the_users(traced, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("version: 1\ntenants: {evals: {keys: [sesame], priority: batch}}")
    cluster, key = traced(tenants_file=str(file), model_aliases="any-*"), [("authorization", "Bearer sesame")]
    text = {"prompt": "sesame", "sim_output": "open sesame", "stop": ["sesame"], "user": "sesame", "max_tokens": 50}
    answers = {
        "ok": cluster.ask("ok", headers=key, model="any-sesame", cache_salt="sesame", **text),
        "key": cluster.ask("key", headers=[("authorization", "Bearer sesame2")]),
        "model": cluster.ask("model", headers=key, model="sesame"),
        "field": cluster.ask("field", headers=key, temperature="sesame"),
    }
    assert "sesame" in answers["model"].text
    spans = {name: cluster.receiver.trace_of(name) for name in answers}
    names = ["http.response.status_code", "error.type", "kvrelay.tenant"]
    assert {name: [it.has_failed, *map(it.attributes.get, names)] for name, it in spans.items()} == {
        "ok": [False, 200, None, "evals"],
        "key": [True, 401, "invalid_api_key", None],
        "model": [True, 404, "model_not_found", "evals"],
        "field": [True, 400, "400", "evals"],
    }
    assert (spans["ok"].attributes["kvrelay.priority"], spans["key"].children) == ("batch", [])
    assert not any(b"sesame" in call.data for call in cluster.receiver.calls)


def test_a_refusal_by_a_tenants_limit_names_the_limit(traced, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("version: 1\ntenants: {a: {keys: [k], max-concurrent: 1}}")
    cluster, key = traced(tenants_file=str(file), prefill=0), [("x-api-key", "k")]
    with held_after(0), cluster.http.stream("POST", "/v1/completions", json=STREAM, headers=key):
        assert cluster.ask("second", headers=key).status_code == 429
    about = cluster.receiver.trace_of("second").attributes
    assert (about["error.type"], about["kvrelay.limit"]) == ("rate_limit_exceeded", "max-concurrent")


def test_a_client_that_leaves_before_its_first_token_has_only_queued(traced):
    cluster = traced(prefill=0)
    with held_after(0):
        (stream := Stream(cluster)).close()
        server = cluster.receiver.trace_of(stream.response.headers["x-request-id"])
    assert (server.attributes["error.type"], server.has_failed) == ("cancelled", False)
    assert list(server.stages) == ["frontend", "queue"]


def test_a_stream_that_fails_after_its_200_has_failed(traced):
    cluster = traced(prefill=0)
    with held_after(2):
        stream = Stream(cluster, max_tokens=50, ignore_eos=True).read(1)

        async def give_up():
            cluster.frontends[0].replica.give_up()

        cluster.on_loop(give_up())
        server = cluster.receiver.trace_of(stream.read().response.headers["x-request-id"])
    assert (server.attributes["http.response.status_code"], server.attributes["error.type"]) == (200, "503")
    assert server.has_failed and "gen_ai.response.finish_reasons" not in server.attributes


def test_a_migration_is_a_span_from_the_lost_worker_to_the_next(traced):
    cluster = traced(decode=2, disagg="always")
    with held_after(5):
        stream = Stream(cluster, prompt="x" * 100, max_tokens=20, ignore_eos=True)
        (state,) = cluster.frontends[0].replica.routers.dispatchers[0].states.values()
        wait_for(lambda: len(state.output) > 1)
        lost = state.decode_worker
        cluster.membership.workers = [it for it in cluster.membership.workers if it.id != lost]
        cluster.publish()
        wait_for(lambda: state.migrations)
    timing = stream.read().chunks[-1]["kvrelay"]
    server = cluster.receiver.trace_of(stream.response.headers["x-request-id"])
    transfer, decode, migration = (server.stages[name] for name in ("transfer", "decode", "migration"))
    assert migration.attributes == {
        "kvrelay.cause": "loss",
        "kvrelay.choice": 0,
        "kvrelay.source_worker": lost,
        "kvrelay.worker": timing["decode_worker"],
    }
    assert transfer.attributes["kvrelay.worker"] == lost != decode.attributes["kvrelay.worker"]
    assert transfer.attributes["kvrelay.transferred_tokens"] == 100
    assert server.start_ns < migration.start_ns < migration.end_ns <= server.end_ns
    assert (server.attributes["kvrelay.migrations"], server.has_failed) == (1, False)


def test_traceparent_and_tracestate_are_honoured_and_bad_ones_are_harmless(traced, log):
    cluster, sampled = traced(), ("traceparent", f"00-{TRACE}-{PARENT}-01")
    cluster.ask("unsampled", headers=[("traceparent", f"00-{TRACE}-{PARENT}-00")]).raise_for_status()
    cluster.ask("child", headers=[sampled, ("tracestate", "a=1"), ("tracestate", "b=2")])
    server = cluster.receiver.trace_of("child")
    assert (server.trace_id, server.parent_id, server.trace_state) == (TRACE, PARENT, "a=1,b=2")
    assert {span.parent_id for span in cluster.receiver.spans} == {PARENT, server.id}

    for state in b"\xff=", b"a=1,a=2", b"a=" + b"1" * 9000:
        cluster.ask(name := f"state{len(state)}", headers=[sampled, ("tracestate", state)]).raise_for_status()
        assert ((server := cluster.receiver.trace_of(name)).parent_id, server.trace_state) == (PARENT, "")
    for parent in b"", b"\xff\xfe", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-01", "0" * 9000:
        cluster.ask(name := f"parent{len(parent)}", headers=[("traceparent", parent)]).raise_for_status()
        assert cluster.receiver.trace_of(name).parent_id == ""
    assert not log


def test_the_standard_variables_name_the_service_and_choose_the_sampler(traced, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=loses,team=a%2Cb")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
    cluster = traced()
    cluster.ask("high", headers=[("traceparent", f"00-{'f' * 32}-{PARENT}-01")])
    cluster.ask("low", headers=[("traceparent", f"00-{'1' * 32}-{PARENT}-00")])
    server = cluster.receiver.trace_of("low")
    assert (server.resource["service.name"], server.resource["team"]) == ("llm", "a,b")
    assert (cluster.receiver.servers().keys(), server.attributes["gen_ai.operation.name"]) == ({"low"}, "text")
