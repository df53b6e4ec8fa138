"""GET /metrics and GET /status, from whichever frontend answers."""

import asyncio
import gc
import socket
import weakref
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace

from kvrelay.core.protocol.membership import Link
from kvrelay.frontend.monitoring import history, monitor, peers
from kvrelay.frontend.monitoring.journal import Journal
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor
from tests.frontend.monitoring.scrapes import Scrape, complete, through
from tests.support.checkpoints import HI
from tests.support.clients import Stream, wait_for
from tests.support.held_steps import held_after

pytestmark = pytest.mark.usefixtures("patient_monitors")


@pytest.fixture
def clock(monkeypatch):
    """The monitors' time stands still, until a test sets `now`. Their wall clock is `error_s` ahead of it."""
    clock = SimpleNamespace(now=1000.0, error_s=0.0)
    clocks = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 1e9 + clock.now + clock.error_s)
    for module in (history, monitor):
        monkeypatch.setattr(module, "time", clocks)
    return clock


def assert_none_fell(before, after):
    assert not {series for series, value in after.counters.items() if value < before.counters.get(series, 0)}


def test_each_frontend_reports_what_all_the_replies_add_up_to(serve):
    cluster = serve(frontends=3, disagg="always")
    replies = [complete(cluster, index % 3, max_tokens=4 + index, n=1 + index // 4).json() for index in range(5)]
    usages = [reply["usage"] for reply in replies]
    wait_for(lambda: Scrape(cluster)("transfers_total", outcome="done") > 0)
    for scrape in (Scrape(cluster, index) for index in range(3)):
        assert scrape("requests_total") == scrape("requests_total", api="completions", outcome="ok") == 5
        assert [scrape("requests_total", frontend=name) for name in ("f0", "f1", "f2")] == [2, 2, 1]
        assert scrape("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
        assert scrape("cached_prompt_tokens_total") == 4 * 32
        assert scrape("output_tokens_total") == (tokens := sum(usage["completion_tokens"] for usage in usages))
        assert scrape("time_to_first_token_seconds_count") == scrape("request_duration_seconds_count") == 5
        assert scrape("inter_token_latency_seconds_bucket", le="+Inf") == tokens - 6
        assert scrape("routing_decisions_total", prefill="remote") == scrape("dispatches_total", worker="w0") == 6
        prefill_s = sum(reply["kvrelay"]["prefill_ms"] for reply in replies) / 1000
        assert scrape("request_stage_seconds_total", stage="prefill") == pytest.approx(prefill_s)
        assert scrape("transfer_bytes_total", worker="w1") > 0 and scrape("open_requests") == 0
        assert scrape("worker_kv_blocks", worker="w1") == cluster.workers[1].size_pool(1)[0]


def test_each_way_of_ending_has_its_outcome(serve, monkeypatch):
    cluster, key = serve(api_key="k", prefill=0, sim_token_ms=5, max_queued_requests=1), {"x-api-key": "k"}
    chat = {"messages": HI, "max_tokens": 2}
    assert through(cluster, 0, "/metrics").status_code == through(cluster, 0, "/status").status_code == 401
    through(cluster, 0, "/v1/messages", chat, **key)
    through(cluster, 0, "/v1/responses", {})
    through(cluster, 0, "/v1/chat/completions", {}, **key)
    through(cluster, 0, "/tokenize", {"prompt": "Only what generates is counted."}, **key)
    endless = chat | {"max_tokens": 40_000, "stream": True}
    with httpx.stream("POST", f"{cluster.url}/v1/chat/completions", json=endless, headers=key) as stream:
        next(stream.iter_bytes())
    wait_for(lambda: Scrape(cluster, **key)("requests_total", outcome="cancelled"))
    dispatcher = cluster.frontends[0].replica.routers.dispatchers[0]
    with held_after(0), httpx.stream("POST", f"{cluster.url}/v1/chat/completions", json=endless, headers=key):
        through(cluster, 0, "/v1/completions", {"prompt": "a"}, **key)
    wait_for(lambda: Scrape(cluster, **key)("requests_total", outcome="cancelled") == 2)
    for target, name, value in (Preprocessor, "preprocess", None), (dispatcher, "closed", True):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            through(cluster, 0, "/v1/completions", {"prompt": "a"}, **key)

    counted = [
        dict(labels) for (name, labels), n in Scrape(cluster, **key).counters.items() if "ts_total" in name and n
    ]
    assert {(labels["api"], labels["outcome"]) for labels in counted} == {
        ("messages", "ok"),
        ("responses", "unauthorized"),
        ("chat", "invalid"),
        ("chat", "cancelled"),
        ("completions", "error"),
        ("completions", "overloaded"),
        ("completions", "unavailable"),
    }


def test_a_frontend_that_lags_reports_what_another_has_heard(serve, monkeypatch):
    cluster = serve(frontends=2, prefill=0)
    lagging = cluster.frontends[1].replica
    monkeypatch.setattr(lagging.routers.dispatchers[0].fleet, "_take_status", lambda *_: None)
    monkeypatch.setattr(lagging, "set_membership", lambda _: None)
    cluster.membership.workers[0].restarts = 1
    cluster.publish()
    complete(cluster)
    first = wait_for(lambda: (scrape := Scrape(cluster, 0))("worker_computed_tokens_total") == 44 and scrape)
    assert first("worker_restarts_total") == 1 and Scrape(cluster, 1).counters == first.counters


def test_a_silent_frontend_is_left_out_and_named(serve, monkeypatch):
    cluster = serve(frontends=2, prefill=0)
    complete(cluster, 0), complete(cluster, 1)
    assert Scrape(cluster, 0)("requests_total") == 2
    complete(cluster, 1)
    before, seat = Scrape(cluster, 1), cluster.membership.frontends[1]
    with socket.create_server(("127.0.0.1", 0)) as frozen, monkeypatch.context() as patch:
        patch.setattr(peers, "PATIENCE_S", 0.05)
        patch.setattr(seat, "peer_address", f"tcp://127.0.0.1:{frozen.getsockname()[1]}")
        cluster.publish()
        during = Scrape(cluster, 0)
        assert through(cluster, 0, "/status").json()["silent_frontends"] == ["f1"]
    assert (during("frontend_up", frontend="f1"), during("requests_total", frontend="f1")) == (0, None)
    assert_none_fell(before, during)
    cluster.publish()
    assert Scrape(cluster, 0)("requests_total", frontend="f1") == 2


def test_a_successor_with_the_same_name_counts_in_series_of_its_own(serve):
    cluster = serve(frontends=2, prefill=0)
    complete(cluster, 0), complete(cluster, 1)
    old, new = cluster.membership.frontends
    old.state, new.id, new.restarts = "draining", "f0", 1
    cluster.frontends[1].replica._monitor._name = "f0"
    cluster.membership.frontends.append(replace(new, id="gone"))  # Its port has since passed to another.
    cluster.publish()
    both = Scrape(cluster, 1)
    assert both("requests_total") == both("requests_total", frontend="f0") == 2
    assert both("frontend_restarts_total", frontend="f0") == 1 and both("frontend_up", frontend="gone") == 0

    cluster.restart_frontends()
    after = Scrape(cluster)
    assert after("requests_total") == 0
    assert not {series for series in after.counters.keys() & both.counters.keys() if "run" in dict(series[1])}


def test_counters_only_grow_under_load_wherever_the_scrapes_land(serve):
    cluster = serve(frontends=2, decode=2, sim_token_ms=1)
    streams = [Stream(cluster, max_tokens=40_000).read(1) for _ in range(4)]
    scrapes = [Scrape(cluster, index % 2) for index in range(8)]
    first = scrapes[0]("output_tokens_total")
    if scrapes[-1]("output_tokens_total") == first:
        scrapes.append(wait_for(lambda: (scrape := Scrape(cluster))("output_tokens_total") > first and scrape))
    for index in range(1, len(scrapes)):
        assert_none_fell(scrapes[index - 1], scrapes[index])
    assert scrapes[-1]("output_tokens_total") > scrapes[0]("output_tokens_total") and scrapes[0]("open_requests") == 4
    for stream in streams:
        stream.close()


def test_scrapes_that_come_together_share_their_questions(serve, monkeypatch):
    cluster = serve(frontends=2, prefill=0)
    asking, asked = (frontend.replica._monitor for frontend in cluster.frontends)
    questions = []
    monkeypatch.setattr(asked._peers, "_own_figures", lambda: questions.append(1) or asked._figures())

    async def flood():
        return await asyncio.gather(*(asking.census() for _ in range(2000)))

    assert {len(census.figures) for census in cluster.on_loop(flood())} == {2} and len(questions) == 2


def test_a_lost_worker_shows_as_a_migration_and_has_no_counts(serve, caplog):
    cluster = serve(prefill=0, decode=2, sim_token_ms=2)
    stream = Stream(cluster, max_tokens=40_000).read(1)
    lost = 0 if Scrape(cluster)("dispatches_total", worker="w0") else 1
    cluster.workers[lost].loop.stop()
    scrape = wait_for(lambda: (scrape := Scrape(cluster))("migrations_total") and scrape)
    assert (scrape("workers", state="lost"), scrape("worker_up", worker=f"w{lost}")) == (1, 0)
    assert scrape("worker_computed_tokens_total", worker=f"w{lost}") is None and scrape("ready") == 1
    stream.close()
    (record,) = wait_for(lambda: [it for it in caplog.records if hasattr(it, "figures")])
    assert (record.request_id, record.figures["migrations"]) == (stream.response.headers["x-request-id"], 1)


def test_what_the_controller_says_reaches_the_metrics_and_the_state(serve):
    cluster = serve()
    membership, worker = cluster.membership, cluster.membership.workers[0]
    membership.links = [Link("w0", "w1", "nixl", 0.5, "it is at TCP's speed")]
    membership.warning, membership.unfit = "KV moves slowly.", "Fast transfer is required."
    worker.state, worker.next_role, worker.devices, worker.rank_pids = "draining", "decode", 2, [7]
    cluster.publish()
    scrape, state = Scrape(cluster), through(cluster, 0, "/cluster")
    assert [scrape(name) for name in ("ready", "warning", "unfit", "link_slow")] == [0, 1, 1, 1]
    assert scrape("link_bytes_per_second", source="w0", target="w1") == 5e8
    assert state.json()["workers"][0].items() >= {"next_role": "decode", "devices": 2}.items()
    assert (state.json()["workers"][0]["rank_pids"], state.json()["links"][0]["gb_per_s"]) == ([7], 0.5)
    assert state.json()["warning"] == membership.warning
    status = through(cluster, 0, "/status")
    assert status.json()["problem"] == membership.unfit and "tcp://" not in state.text + status.text + scrape.text


def test_the_status_has_every_frontends_traffic_and_none_of_its_text(serve, clock):
    cluster = serve(frontends=2, disagg="always")
    clock.now += 100
    through(cluster, 0, "/status")  # Both notice the new time.
    replies = [complete(cluster, index, "secret " * 10, sim_output="hush!") for index in (0, 1, 1)]
    clock.now += 2
    response = through(cluster, 0, "/status")
    status, minute = response.json(), response.json()["last_minute"]
    assert (minute["outcomes"], minute["output_tokens_per_s"]) == ({"ok": 3}, 15 / 60)
    assert minute["cached_share"] == round(128 / 210, 4)
    assert 0 < minute["first_token"]["p50_ms"] <= minute["first_token"]["p99_ms"]
    assert [point["prompt_tokens_per_s"] for point in status["history"][-2:]] == [0, 210 / 6]
    by_id = {entry["id"]: entry for entry in status["recent"]}
    for reply in replies:
        entry, timing = by_id[reply.headers["x-request-id"]], reply.json()["kvrelay"]
        assert all(entry[name] == timing[name] for name in timing.keys() - {"transport", "transferred_tokens"})
    assert not any(word in response.text + Scrape(cluster).text for word in ("secret", "hush"))

    clock.now += 60
    assert through(cluster, 1, "/status").json()["last_minute"]["first_token"] is None


@pytest.mark.parametrize("jump_s", [-3600, -20, 20, 3600])
def test_setting_the_wall_clock_changes_no_figure(serve, clock, jump_s):
    cluster = serve(frontends=2, prefill=0)
    for second in range(0, 40, 2):
        clock.error_s = jump_s * (second >= 20)
        complete(cluster, second // 2 % 2)
        clock.now += 2
        status = through(cluster, 0, "/status").json()
        assert status["last_minute"]["output_tokens_per_s"] == 5 / 2
    assert [point["output_tokens_per_s"] for point in status["history"][-21:]] == [0] + [5 / 2] * 20
    assert Scrape(cluster)("frontend_start_time_seconds", frontend="f0") == 1e9 + 1000


@pytest.mark.parametrize("offset_s", [-900.5, -0.5, 0.5, 86_401.5])
def test_a_frontend_on_another_machine_adds_its_whole_share_to_the_present(serve, clock, monkeypatch, offset_s):
    cluster = serve(frontends=2, prefill=0)
    other, own_steps = cluster.frontends[1].replica._monitor, []

    def by_its_own_clock():
        figures, now = other._figures(), clock.now + offset_s
        own_steps[:] = own_steps or [growth for _, growth in figures.steps]
        # It has been serving a request in each step, for ten minutes.
        steps = [(history.step_at(now) - age, growth) for age in range(1, 94) for growth in own_steps]
        return replace(figures, taken_at=now, started_at=now - 600, steps=steps)

    monkeypatch.setattr(other._peers, "_own_figures", by_its_own_clock)
    complete(cluster, 1)
    clock.now += 2
    for _ in range(5):
        status = through(cluster, 0, "/status").json()
        assert {it["output_tokens_per_s"] for it in [status["last_minute"], *status["history"]]} == {5 / 2}
        clock.now += 0.45


def test_an_idle_connection_keeps_neither_a_prompt_nor_a_refused_body(serve, monkeypatch):
    held, note_end = [], Journal.note_end

    def noting(journal, visit):
        held.append(weakref.ref(visit.generation or visit.error))
        note_end(journal, visit)

    monkeypatch.setattr(Journal, "note_end", noting)
    cluster = serve(prefill=0)
    with httpx.Client(base_url=cluster.url) as served, httpx.Client(base_url=cluster.url) as refused:
        assert served.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert refused.post("/v1/completions", json={"prompt": {}}).status_code == 400
        wait_for(lambda: gc.collect() >= 0 and [it() for it in held] == [None, None])
