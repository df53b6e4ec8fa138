"""Who may see the cluster, and each tenant's usage in /metrics and /status."""

import pytest

from kvrelay.core.tenants import Tenant
from kvrelay.frontend.http import api_keys
from kvrelay.frontend.monitoring.reply_models import RequestRecord
from kvrelay.frontend.monitoring.requests.tenant_usage import TenantUsage
from tests.frontend.monitoring.scrapes import Scrape, through
from tests.frontend.monitoring.tenants import TENANTS, TRIAL, ask, ask_until_limited, key, stalled_stream
from tests.support.clients import wait_for

OPS = key("ops")


@pytest.fixture(autouse=True)
def files_are_read_at_once(monkeypatch):
    monkeypatch.setattr(api_keys, "_REREAD_S", 0)


def status(cluster):
    return through(cluster, 0, "/status", **OPS).json()


def cards(cluster):
    return {card["name"]: card for card in status(cluster)["tenants"]}


def test_only_an_admin_sees_the_cluster(shared):
    cluster = shared(api_key="root-key")
    described = through(cluster, 0, "/openapi.json", **key("coding")).json()["paths"]
    for path in "/cluster", "/status", "/metrics":
        for spelling in path, f"{path}/", f"/.{path}":
            refusal = through(cluster, 0, spelling, **key("coding"))
            assert refusal.status_code == 403 and "needs an admin's key" in refusal.json()["error"]["message"]
        assert [through(cluster, 0, path, **key(it)).status_code for it in ("ops", "root", "nobody")] == [200, 200, 401]
        assert "403" in described[path]["get"]["responses"]
    assert through(cluster, 0, "/health", **key("coding")).status_code == 200
    assert list(cards(cluster)) == ["_api_key", "coding", "evals", "ops"]


def test_without_a_file_there_is_no_tenant_to_report(serve):
    cluster = serve(prefill=0, api_key="ops-key")
    ask(cluster, "ops")
    assert "kvrelay_tenant" not in Scrape(cluster, **OPS).text and cards(cluster) == {}


def test_series_begin_at_zero_and_add_up_to_the_replies_on_all_frontends(shared):
    cluster = shared()
    before = Scrape(cluster, **OPS)
    usages = [
        ask(cluster, "coding", index % 2, max_tokens=3 + index, n=1 + index).json()["usage"] for index in range(3)
    ]
    ask(cluster, "evals", 1, max_tokens="many"), ask(cluster, "nobody", 1)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    output = sum(usage["completion_tokens"] for usage in usages)
    for scrape in Scrape(cluster, 0, **OPS), Scrape(cluster, 1, **OPS):
        own = {series for series in scrape.counters if series[0].startswith("kvrelay_tenant_")}
        assert {before.counters[series] for series in own} == {0}
        assert {dict(labels)["tenant"] for _, labels in own} == {"ops", "coding", "evals"}
        assert scrape("tenant_requests_total", tenant="coding", outcome="ok") == 3
        assert scrape("tenant_requests_total") - 3 == scrape("tenant_requests_total", tenant="evals", outcome="invalid")
        assert scrape("tenant_prompt_tokens_total", tenant="coding") == scrape("prompt_tokens_total") == 120
        assert scrape("tenant_cached_prompt_tokens_total", tenant="coding") == cached > 0
        assert scrape("tenant_output_tokens_total", tenant="coding") == output
        for name in "time_to_first_token_seconds_sum", "request_duration_seconds_sum", "request_stage_seconds_total":
            assert scrape(f"tenant_{name}", tenant="coding") == pytest.approx(scrape(name))
        assert scrape("tenant_info", tenant="evals", priority="batch") == 1
    card = cards(cluster)["coding"]
    assert (card["priority"], card["weight"], card["requests"], card["output_tokens"]) == ("interactive", 3, 3, output)
    minute = card["last_minute"]
    assert (minute["outcomes"], minute["cached_share"]) == ({"ok": 3}, round(cached / 120, 4))
    assert minute["first_token"]["p50_ms"] > 0 and minute["duration"]["p99_ms"] > 0


def test_a_streams_tokens_count_while_it_runs_and_stay_when_its_client_leaves(shared):
    cluster = shared()
    with stalled_stream(cluster, "evals", tokens=7):
        during = wait_for(
            lambda: (it := Scrape(cluster, **OPS))("tenant_output_tokens_total", tenant="evals") >= 7 and it
        )
        assert during("tenant_open_requests") == cards(cluster)["evals"]["open_requests"] == 1
    after = wait_for(lambda: (it := Scrape(cluster, **OPS))("tenant_requests_total", outcome="cancelled") and it)
    assert after("tenant_output_tokens_total") == after("output_tokens_total") >= during("tenant_output_tokens_total")
    assert (after("tenant_prompt_tokens_total", tenant="evals"), after("tenant_open_requests")) == (40, 0)


def test_a_new_tenants_limit_is_told_from_overload(shared, tenants_file):
    cluster = shared(frontends=1, max_queued_requests=1)
    tenants_file.write_text(TENANTS + TRIAL)
    assert Scrape(cluster, **OPS)("tenant_limited_requests_total", tenant="trial") == 0
    ask_until_limited(cluster)
    with stalled_stream(cluster, "evals", tokens=0):
        assert ask(cluster, "evals").status_code == 429
        scrape = Scrape(cluster, **OPS)
    assert scrape("tenant_limited_requests_total", tenant="trial", limit="requests-per-minute") == 1
    for tenant, outcome in ("trial", "limited"), ("evals", "overloaded"):
        assert scrape("tenant_requests_total", tenant=tenant, outcome=outcome) == 1
        assert scrape("tenant_requests_total", outcome=outcome) == scrape("requests_total", outcome=outcome) == 1


def test_a_removed_tenant_keeps_its_counts_and_a_refused_file_is_shown_until_it_is_mended(shared, tenants_file):
    cluster = shared()
    ask(cluster, "evals")
    tenants_file.write_text(fewer := TENANTS.partition("  evals")[0])
    scrape = Scrape(cluster, **OPS)
    assert (scrape("tenant_requests_total", tenant="evals"), scrape("tenant_info", tenant="evals")) == (1, None)
    assert cards(cluster)["evals"]["priority"] is None and scrape("key_file_refused") == 0

    tenants_file.write_text(fewer + "  late: {keys: [secret-key], weight: heavy}\n")
    (reason,) = (refused := status(cluster))["refused_files"]
    assert "line 5: `weight` of late" in reason and "secret" not in reason and refused["verdict"] == "degraded"
    assert Scrape(cluster, **OPS)("key_file_refused") == 2 and through(cluster, 0, "/health").status_code == 200
    tenants_file.write_text(fewer)
    assert (status(cluster)["verdict"], Scrape(cluster, **OPS)("key_file_refused")) == ("ready", 0)


def test_the_last_minute_moves_on_and_a_tenant_that_has_left_is_forgotten():
    usage, in_file = TenantUsage(0.0), {"a": Tenant("a")}
    for now in range(2, 200, 2):
        usage.add("a", RequestRecord("id", "chat", "ok", output_tokens=10), 0.1)
        figures = usage.figures(in_file, (), now)
        assert figures.tenants["a"].last_minute.tokens[2] / figures.window_s == 5 and figures.window_s == min(now, 60)
    assert [now for now in range(200, 600, 100) if usage.figures({}, (), now + 1).tenants] == [200, 300, 400, 500]
    assert usage.figures({}, (), 502).tenants == {}
    assert usage.figures(in_file, (), 503).tenants["a"].last_minute.tokens == [0, 0, 0]


@pytest.mark.parametrize(("outcome", "output", "counted"), [("cancelled", 0, 9), ("error", 1, 9), ("overloaded", 0, 0)])
def test_a_prompt_does_not_count_if_the_server_gave_nothing_for_it(outcome, output, counted):
    usage = TenantUsage(0.0)
    usage.add("a", RequestRecord("id", "chat", outcome, prompt_tokens=9, output_tokens=output), 0.1)
    assert usage.counts["a"].prompt_tokens == counted
