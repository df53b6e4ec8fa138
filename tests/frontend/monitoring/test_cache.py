"""The cache's tiers, pulls and moves, in the metrics, the status and the log."""

import logging

import pytest

from kvrelay.core.protocol import wire
from kvrelay.frontend.monitoring.reply_models import Copies, TierCard
from kvrelay.frontend.monitoring.reports.cache_view import describe_cache
from kvrelay.workers.engine.engine import Engine
from tests.frontend.monitoring.scrapes import Scrape, complete, through
from tests.support.clients import Stream, wait_for
from tests.support.tiers import SMALL_POOL, TWO_PEERS, evict_to_host, hand_over, pulled_reply

pytestmark = pytest.mark.usefixtures("patient_monitors")


def scrape_with(cluster, name, **labels):
    return wait_for(lambda: (scrape := Scrape(cluster))(name, **labels) and scrape)


def status_with(cluster, condition):
    return wait_for(lambda: condition(status := through(cluster, 0, "/status").json()) and status)


def logged(caplog, count):
    return wait_for(lambda: len(ends := [it for it in caplog.records if hasattr(it, "figures")]) == count and ends)


def test_a_host_hit_shows_in_the_metrics_the_status_and_the_log(serve, caplog):
    cluster = serve(**SMALL_POOL, frontends=2, enable_log_requests=True)
    evict_to_host(cluster, "a" * 200)
    from_host, from_device = (complete(cluster, 1, "a" * 200) for _ in range(2))

    scrape = scrape_with(cluster, "tier_copies_total", direction="load")
    by_source = [scrape("cache_hit_tokens_total", source=it) for it in ("device", "host", "disk", "peer")]
    assert by_source == [192, 192, None, 0] and scrape("cached_prompt_tokens_total") == 384
    loads = {"worker": "w0", "tier": "host", "direction": "load"}
    assert scrape("tier_copies_total", outcome="done", **loads) == scrape("tier_copy_bytes_total", **loads) == 12
    assert scrape("tier_copy_seconds_total", **loads) > 0 and 'tier="disk"' not in scrape.text
    assert scrape("worker_tier_blocks", tier="host") == 256 > scrape("worker_tier_blocks", use="cached") >= 12

    status = status_with(cluster, lambda it: it["last_minute"]["outcomes"] == {"ok": 4})
    share, cache = round(192 / 1100, 4), status["cluster"]["cache"]
    assert status["last_minute"]["cached_share_by_source"] == {"device": share, "host": share, "disk": 0, "peer": 0}
    assert cache == status["cluster"]["workers"][0]["cache"] and cache["disk"] is None
    assert (cache["host"]["total_blocks"], cache["host"]["loads"]["done"]) == (256, 12)

    lines = {record.request_id: record.figures.get("cached_from") for record in logged(caplog, 4)}
    line = lines[from_host.headers["x-request-id"]]
    assert line == from_host.json()["kvrelay"]["cached_from"] and f"{line}" == "host:192"
    assert lines[from_device.headers["x-request-id"]] is None


def test_a_cancelled_request_keeps_its_sources(serve):
    cluster = serve(**SMALL_POOL, sim_token_ms=50)
    evict_to_host(cluster, "a" * 100)
    Stream(cluster, prompt="a" * 100, max_tokens=400).read(1).close()
    latest = status_with(cluster, lambda it: len(it["recent"]) == 3)["recent"][0]
    assert latest["cached_from"]["host"] == latest["cached_tokens"] == 96


def test_a_pull_is_counted_apart_from_the_hand_offs(serve):
    cluster = serve(**TWO_PEERS)
    pulled_reply(cluster)
    scrape = scrape_with(cluster, "pulls_total", outcome="done")
    assert (scrape("cache_hit_tokens_total", source="peer"), scrape("pull_bytes_total")) == (192, 12)
    assert scrape("transfers_total") == 0 and "_tier_" not in scrape.text


def test_a_hand_over_is_counted_apart_from_losses_and_is_no_warning(serve, caplog):
    cluster = serve(prefill=0, decode=2, sim_token_ms=1, enable_log_requests=True)
    hand_over(cluster)
    (record,) = logged(caplog, 1)
    assert (record.levelno, record.figures["migrations"], record.figures["hand_overs"]) == (logging.INFO, 1, 1)
    scrape = Scrape(cluster)
    assert [scrape(name) for name in ("hand_overs_total", "migrations_total", "queue_moves_total")] == [1, 0, 0]


def test_a_request_that_leaves_a_queue_for_a_free_worker_is_counted(serve):
    cluster = serve(prefill=0, decode=2, router="least-loaded", sim_token_ms=20, max_num_seqs=1)
    streams = [Stream(cluster, max_tokens=30_000).read(1) for _ in range(2)]
    queued = Stream(cluster, max_tokens=1)
    first, _, third = cluster.frontends[0].replica.routers.dispatchers[0].states.values()
    streams.pop(first.decode_worker == third.decode_worker).close()
    assert queued.read().chunks[-1]["kvrelay"]["migrations"] == 0 and Scrape(cluster)("queue_moves_total") == 1
    streams[0].close()


def test_an_engine_with_no_tiers_and_no_pulls_shows_only_the_device(serve, monkeypatch):
    def as_vllm(engine, status=Engine.status):
        (reported := status(engine)).pulls = None
        return reported

    monkeypatch.setattr(Engine, "status", as_vllm)
    cluster = serve(prefill=0)
    text = Scrape(cluster).text
    assert 'source="device"' in text and not any(word in text for word in ('"peer"', "_pull", "_tier_"))
    assert through(cluster, 0, "/cluster").json()["cache"] == {"host": None, "disk": None, "pulls": None}


def test_tiers_are_added_up_each_with_its_own_block_size():
    disk = wire.TierStatus(10, 4, wire.Sample(), wire.Transfers(3, 1, 600, 0.5), wire.Transfers())
    cache = describe_cache([wire.Status(block_bytes=200, disk=disk), wire.Status(block_bytes=100, disk=disk)])
    assert cache.disk == TierCard(20, 8, 3000, 1200, Copies(6, 2, 1200, 1200), Copies(0, 0, 0, None))
    assert cache.sources == ["device", "disk"]
