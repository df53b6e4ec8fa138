"""Drafts and their acceptance, in the metrics and the status."""

import pytest

from tests.frontend.monitoring.scrapes import Scrape, complete, through
from tests.support.clients import wait_for

pytestmark = pytest.mark.usefixtures("patient_monitors")


def test_acceptance_is_counted_by_worker_and_source_and_every_token_has_its_gap(serve):
    cluster = serve(prefill=0, ranks=2, frontends=2, speculative_method="ngram", sim_token_ms=2)
    assert wait_for(lambda: Scrape(cluster)("worker_draft_tokens_total", worker="w0", source="grammar") == 0)
    complete(cluster, 1, "Hi", 600)  # The filler repeats itself.
    wait_for(lambda: through(cluster, 0, "/cluster").json()["workers"][0]["running"] == 0)
    scrape = wait_for(lambda: ((it := Scrape(cluster))("worker_accepted_draft_tokens_total") or 0) > 200 and it)
    accepted = scrape("worker_accepted_draft_tokens_total", worker="w0", source="context")
    assert 200 < accepted < 600 and accepted <= scrape("worker_draft_tokens_total", source="context")
    assert (scrape("output_tokens_total"), scrape("inter_token_latency_seconds_count")) == (600, 599)

    view = through(cluster, 0, "/status").json()["cluster"]
    assert view["speculation"] == view["workers"][0]["speculation"]
    assert view["speculation"]["method"] == "ngram" and view["speculation"]["drafts"]["context"]["accepted"] >= accepted


def test_the_simulated_engine_does_not_speculate_unasked(serve):
    cluster = serve(prefill=0)
    complete(cluster, 0, "Hi", 300)
    assert "draft" not in Scrape(cluster).text
    assert through(cluster, 0, "/cluster").json()["speculation"] == {"method": "off", "obstacle": None, "drafts": {}}
