"""The dashboard and the alert rules, run by promtool on the series of a real scrape."""

import json
import re
from itertools import count
from unittest import mock

import pytest
import yaml

from kvrelay.core.protocol.membership import Link
from tests.frontend.monitoring.scrapes import Scrape, needs_promtool, promtool
from tests.frontend.monitoring.tenants import TENANTS, ask, key
from tests.support.clients import wait_for
from tests.support.paths import ROOT
from tests.support.threads import sim_cluster

ALERTS = ROOT / "deploy/helm/kvrelay/files/alerts.yaml"
DASHBOARD = ALERTS.with_name("dashboard.json")
FROM_VLLM = ROOT / "docs/operating/from-vllm.md"
MINUTES = 20

# For each alert, what goes wrong: a metric, some of its labels, and its values minute by minute.
FAULTS = {
    "KvrelayUnreachable": ("ready", {}, "1x5 stale"),
    "KvrelayNotReady": ("ready", {}, "1x5 0x20"),
    "KvrelayWarning": ("warning", {}, "1x20"),
    "KvrelayKeyFileRefused": ("key_file_refused", {}, "1x20"),
    "KvrelayRequestsFailing": ("requests_total", {"outcome": "error"}, "0+1x20"),
    "KvrelayOverloaded": ("requests_total", {"outcome": "overloaded"}, "0+1x20"),
    "KvrelaySlowFirstTokens": ("time_to_first_token_seconds_bucket", {"le": "+Inf"}, "0+999x20"),
    "KvrelaySlowTokens": ("inter_token_latency_seconds_bucket", {"le": "+Inf"}, "0+999x20"),
    "KvrelayWorkerDown": ("worker_up", {"worker": "w0"}, "0x20"),
    "KvrelayWorkerRestarting": ("worker_restarts_total", {"worker": "w0"}, "0x5 1x3 2x3 3x9"),
    "KvrelayFrontendSilent": ("frontend_up", {}, "0x20"),
    "KvrelayKvPoolFull": ("worker_kv_usage_ratio", {"worker": "w1"}, "0.99x20"),
    "KvrelayTransfersFailing": ("transfers_total", {"outcome": "failed"}, "0+1x20"),
}


@pytest.fixture(scope="module")
def scrape(folder, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("scrape") / "tenants.yaml").write_text(TENANTS)
    flags = {"disagg": "always", "router": "round-robin", "kv_host_blocks": 64, "tenants_file": str(tenants)}
    flags |= {"speculative_method": "ngram", "max_loras": 1}
    seeing = mock.patch("kvrelay.workers.sim.worker.layout_or_obstacle")  # So that the workers cache images.
    with seeing, sim_cluster(folder, ranks=2, served_model_name='a "quoted\\ name\n', **flags) as cluster:
        cluster.membership.links = [Link("w0", "w1", "nixl", 40.0)]
        cluster.publish()
        wait_for(lambda: ask(cluster, "ops", max_tokens=20).json()["kvrelay"]["transferred_tokens"])
        # The prefill worker's other rank pulls the first one's prefix, if the router has heard of that in time.
        prompts = (f"{number} " * 100 for number in count() for _ in range(2))
        wait_for(lambda: ask(cluster, "ops", prompt=next(prompts)).json()["kvrelay"]["cached_from"]["peer"])
        ask(cluster, "ops", max_tokens=400)  # The filler repeats itself.
        moved = "transfer_bytes_total", "pull_bytes_total", "tier_copy_bytes_total", "worker_draft_tokens_total"
        return wait_for(lambda: all(map(scrape := Scrape(cluster, **key("ops")), moved)) and scrape)


def queries():
    return [target["expr"] for it in json.loads(DASHBOARD.read_text())["panels"] for target in it.get("targets", ())]


def series_of(scrape, fault=("", {}, ""), **target):
    """Each minute brings the scrape's traffic again. Every latency is put in its first bucket, as machines differ."""
    counters, series = scrape.counters, []
    for (name, labels), value in scrape.samples().items():
        if name == f"kvrelay_{fault[0]}" and labels >= {*fault[1].items()}:
            values = fault[2]
        elif (name, labels) in counters:
            values = f"0+{1 if name.endswith('_bucket') else value:f}x{MINUTES}"
        else:
            values = f"{value:f}x{MINUTES}"
        pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in (dict(labels) | target).items())
        series.append({"series": f"{name}{{{pairs}}}", "values": values})
    return series


def run_queries(tmp_path, series, expected, rules=()):
    """`expected` has each query's samples at the last minute, by their labels."""
    checks = [
        {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": [{"labels": k, "value": v} for k, v in it.items()]}
        for query, it in expected.items()
    ]
    suite = {"rule_files": [*map(str, rules)], "tests": [{"input_series": series, "promql_expr_test": checks}]}
    suite["tests"][0]["interval"] = suite["evaluation_interval"] = "1m"
    (path := tmp_path / "suite.yaml").write_text(json.dumps(suite))
    promtool("test", "rules", path)


def test_every_metric_that_the_dashboard_and_the_rules_use_exists(scrape):
    used = set(re.findall(r"\bkvrelay_\w+", DASHBOARD.read_text() + ALERTS.read_text()))
    assert len(used) > 20 and used <= {name for name, _ in scrape.samples()}


def test_the_manual_lists_exactly_the_metrics_and_the_alerts(scrape):
    manual = (ROOT / "docs/operating/monitoring.md").read_text()
    first_cells = re.findall(r"^\| (.*?) \|", manual.partition("## Metrics")[2].partition("## Logs")[0], re.MULTILINE)
    exported = re.findall(r"^# TYPE kvrelay_(\w+)", scrape.text, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted([*exported, *FAULTS])


def test_every_metric_that_the_page_for_vllms_users_names_exists(scrape):
    named = set(re.findall(r"\bkvrelay_\w+", FROM_VLLM.read_text()))
    histograms = {family.name for family in scrape.families if family.type == "histogram"}
    assert len(named) > 20 and not named - histograms - {name for name, _ in scrape.samples()}


@needs_promtool
def test_each_query_of_that_page_has_an_answer(scrape, tmp_path):
    spans = re.findall(r"`([^`]*\bkvrelay_[^`]*)`", FROM_VLLM.read_text())
    expected = {f"count({span}) > bool 0".replace("\\|", "|"): {"{}": 1} for span in spans if {*"({"} & {*span}}
    assert len(expected) > 10
    run_queries(tmp_path, series_of(scrape), expected)


@needs_promtool
def test_a_tenant_at_its_own_limit_fires_no_alert(scrape, tmp_path):
    series = series_of(scrape, ("requests_total", {"outcome": "limited"}, "0+99x20"), namespace="a", job="llm")
    refused = 'sum(kvrelay_requests_total{outcome="limited"}) > bool 0'
    run_queries(tmp_path, series, {refused: {"{}": 1}, "ALERTS": {}}, [ALERTS])


@needs_promtool
def test_promtool_accepts_the_metrics_and_the_rules(scrape):
    promtool("check", "metrics", text=scrape.text)
    promtool("check", "rules", ALERTS)


@needs_promtool
def test_each_fault_fires_its_own_alert_in_its_own_cluster(scrape, tmp_path):
    assert [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]] == [*FAULTS]
    series = series_of(scrape, namespace="well", job="llm")
    for alert, fault in FAULTS.items():
        series += series_of(scrape, fault, namespace=alert, job="llm")
    firing = {f'{{alertname="{alert}", namespace="{alert}", job="llm"}}': 1 for alert in FAULTS}
    query = 'group by (alertname, namespace, job) (ALERTS{alertstate="firing"})'
    run_queries(tmp_path, series, {query: firing}, [ALERTS])


@needs_promtool
def test_every_panel_has_data_and_is_the_same_however_many_frontends_are_scraped(scrape, tmp_path):
    def within(query, namespace):
        return query.replace("$namespace", namespace).replace("$job", "llm").replace("$__rate_interval", "5m")

    series = series_of(scrape, namespace="once", job="llm", instance="service")
    for pod in "ab":
        series += series_of(scrape, namespace="twice", job="llm", instance=pod, pod=pod)
    alike = "count(abs(({}) - ({})) < 1e-9) > bool 0"
    expected = {alike.format(within(query, "once"), within(query, "twice")): {"{}": 1} for query in queries()}
    run_queries(tmp_path, series, expected)
