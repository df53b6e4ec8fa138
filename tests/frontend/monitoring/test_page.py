"""The status page, in headless Chromium."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from kvrelay.core.protocol.membership import Link
from tests.frontend.monitoring.scrapes import Scrape, complete, each_verdict
from tests.frontend.monitoring.tenants import ask
from tests.support.adapters import quick_adapter
from tests.support.browsers import chromium
from tests.support.clients import wait_for
from tests.support.pictures import data_url, quadrants, saved
from tests.support.threads import sim_cluster
from tests.support.tiers import SMALL_POOL, evict_to_host, hand_over
from tests.support.vision_models import save_vision_model

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;<b>bold</b> é🌊'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """The test fails if a script throws, or breaks the page's policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    yield page
    page.close()
    assert not faults


def send(page, max_tokens):
    page.fill("#prompt", "Hello")
    page.fill("#max-tokens", str(max_tokens))
    page.click("#send")


def log_in(page, tenant):
    page.fill("#key", f"{tenant}-key")
    page.press("#key", "Enter")


def find(page, request_id):
    page.fill("#wanted", request_id)
    page.press("#wanted", "Enter")


def test_the_files_need_no_key_and_allow_nothing_from_elsewhere(serve):
    with httpx.Client(base_url=serve(api_key="k", prefill=0, served_model_name="our-model").url) as http:
        index = http.get("/")
        assert index.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert "our-model" not in index.text and http.get("/page/main.js").status_code == 200
        assert {http.get(path).status_code for path in ("/status", "/page/__init__.py", "/page/%2e%2e/app.py")} == {401}


def test_it_shows_the_pools_the_traffic_and_what_is_wrong(serve, page):
    cluster, fetched = serve(frontends=2, decode=2, disagg="always", sim_token_ms=1, served_model_name=MARKUP), []
    ids = [complete(cluster, index, "x" * 2000 * (1 + index), 30).headers["x-request-id"] for index in (0, 1)]
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(cluster.url)
    expect(page.locator("#verdict")).to_have_text("Ready")
    expect(page.locator("#prefill .name")).to_have_text(["w0"])
    expect(page.locator("#decode .name")).to_have_text(["w1", "w2"])
    expect(page.locator(".request:not(.heading) code")).to_have_text(ids[::-1])
    assert all(page.locator(f".stages .{stage}").first.is_visible() for stage in ("prefill", "decode"))
    expect(page.locator("#outcomes")).to_contain_text("2 ok")
    expect(page.locator('.line.main[d^="M"]')).to_have_count(4)
    expect(page.locator(".figure strong").first).not_to_have_text("0")

    membership = cluster.membership
    membership.warning, membership.links = MARKUP, [Link("w0", "w1", "tcp", 0.4, MARKUP)]
    membership.workers[0].state, membership.workers[0].next_role = "draining", "decode"
    membership.workers[2].state, membership.workers[2].restarts = "lost", 2
    membership.workers[2].problem = membership.frontends[1].problem = MARKUP
    membership.unfit = "Fast transfer is required."
    cluster.publish()
    banners = [f"Not ready. {membership.unfit}", f"Warning. {MARKUP}", "Outage. Lost: w2."]
    expect(page.locator(".banner")).to_have_text(banners)
    expect(page.locator(".problem")).to_have_text([MARKUP, MARKUP])
    expect(page.locator(".worker .chip")).to_have_text(["draining → decode", "lost", "2 restarts"])
    expect(page.locator("#relay.slow")).to_contain_text("0.4 GB/s")
    assert page.inner_text("#model") == MARKUP and not page.locator("body img, body script").count()
    assert all(url.startswith(f"{cluster.url}/") for url in fetched)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    cluster.on_loop(cluster.frontends.pop().drain()), cluster.on_loop(cluster.frontends.pop().drain())
    expect(page.locator("#verdict")).to_have_text("Unreachable")
    cluster.restart_frontends()
    expect(page.locator("#verdict")).to_have_text("Unfit")


def test_it_shows_the_tiers_that_are_on_and_where_hits_came_from(serve, page):
    cluster = serve(**SMALL_POOL)
    evict_to_host(cluster, "a" * 200)
    complete(cluster, prompt="a" * 200)
    page.goto(cluster.url)
    expect(page.locator(".source > b")).to_have_text(["device", "host", "peer"])
    expect(page.locator(".source.host .number")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator(".source.host")).to_contain_text(re.compile(r"% of 256 B12 loads at [\d.]+ \w+/s"))
    expect(page.locator(".worker .tiers")).to_have_text(re.compile(r"^host \d+% of 256 B$"))
    expect(page.get_by_title("96% of the prompt was cached: 192 from host")).to_have_count(1)
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_hand_over_is_not_shown_as_trouble(serve, page):
    cluster = serve(prefill=0, decode=2, sim_token_ms=1)
    hand_over(cluster)
    page.goto(cluster.url)
    expect(page.locator(".request .chip")).to_have_text(["1 hand-over", "cancelled"])
    expect(page.locator("#moves")).to_have_text("1 hand-over in the last minute")
    assert not page.locator(".request .warn, .request .bad").count()


def test_its_verdict_is_the_servers(serve, page):
    cluster = serve(frontends=2, decode=2)
    page.clock.install()
    page.goto(cluster.url)
    for verdict in each_verdict(cluster):
        page.clock.fast_forward(1000)
        expect(page.locator("#verdict")).to_have_text(verdict.replace("_", " ").capitalize())
        expect(page.locator("#verdict.good")).to_have_count(int(verdict == "ready"))


def test_it_keeps_no_verdict_that_it_cannot_renew(serve, page):
    page.clock.install()
    page.goto(serve(prefill=0).url)
    expect(page.locator("#verdict")).to_have_text("Ready")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true}), null")
    expect(page).to_have_title("Paused · kvrelay")

    held = []
    page.route("**/status", lambda route: held.append(route))  # As a frozen server would.
    page.evaluate("AbortSignal.timeout = () => undefined, delete document.hidden")
    with page.expect_request("**/status"):
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.clock.fast_forward(3000)
    expect(page.locator("#verdict")).to_have_text("Unreachable")
    wait_for(lambda: page.title() and held)[0].continue_()
    expect(page.locator("#verdict")).to_have_text("Ready")


def test_markup_in_a_reply_or_an_error_stays_text(serve, page):
    cluster, more = serve(), {"sim_output": f"<think>{MARKUP}</think>{MARKUP}"}
    page.route("**/v1/**", lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | more)))
    page.goto(cluster.url)
    send(page, 500)
    expect(page.locator("#timing b")).to_have_count(5)
    assert page.text_content("#reasoning") == page.text_content("#text") == MARKUP

    more.update(model=MARKUP)
    page.click("#send")
    expect(page.locator("#timing .bad")).to_contain_text(MARKUP)
    assert not page.locator("body img, body script").count() and page.evaluate("window.ran") is None


def test_it_asks_for_the_key_and_stop_cancels_a_reply(serve, page):
    cluster = serve(api_key="clé", prefill=0, sim_token_ms=20)
    page.goto(cluster.url)
    for key, verdict in (("wrong", "#login-note .bad"), ("clé", "#verdict.good")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator(verdict)).to_be_visible()
    page.reload()
    page.select_option("#api", "completions")
    send(page, 40_000)
    expect(page.locator("#text")).to_contain_text("tide")
    page.click("#send")
    expect(page.locator("#timing")).to_have_text("Stopped.")
    key = {"x-api-key": "clé".encode()}
    assert wait_for(lambda: Scrape(cluster, **key)("requests_total", api="completions", outcome="cancelled")) == 1
    assert page.url == f"{cluster.url}/"


def test_a_tenant_gets_the_prompt_and_its_own_requests_and_an_admin_everybodys_usage(shared, page, tenants_file):
    cluster, polls = shared(), []
    own, others = ask(cluster, "coding", id="a//b+c="), ask(cluster, "evals", 1)
    page.clock.install()
    page.goto(cluster.url)
    log_in(page, "coding")
    expect(page.locator(".banner")).to_contain_text("An admin's key is needed")
    page.on("request", lambda request: request.url.endswith("/status") and polls.append(request))
    page.clock.fast_forward(5000)
    expect(page.locator("main > :visible")).to_have_count(2)
    send(page, 5)
    expect(page.locator("#timing b")).to_have_count(5)
    find(page, " a//b+c= ")
    expect(page.locator(".record code")).to_have_text(["a//b+c=", own.json()["id"]])
    find(page, others.json()["id"])
    expect(page.locator("#found")).to_have_text("No recent request of the tenant coding has this id.")
    find(page, MARKUP)
    expect(page.locator("#found .bad")).to_contain_text("An id has")
    assert not polls

    page.click("#other-key")
    log_in(page, "ops")
    expect(page.locator(".tenant b")).to_have_text(["coding", "evals", "ops"])
    expect(page.locator(".tenant .chip")).to_have_text(["2 ok", "1 ok"])
    expect(page.locator(".request:not(.heading) .owner")).to_have_text(["coding", "evals", "coding"])
    page.locator(".request:not(.heading) code").nth(1).click()
    expect(page.locator(".record")).to_contain_text(re.compile(r"on f1Tenantevalsbatch.*HTTP 200.*40 in, 5 out"))
    tenants_file.write_text("version: 7")
    expect(page.locator(".banner")).to_contain_text(re.compile(r"File refused\..*line 1"))
    expect(page.locator("#verdict")).to_have_text("Degraded")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_it_shows_the_acceptance_of_drafts_or_why_there_are_none(serve, page):
    cluster = serve(prefill=0, speculative_method="ngram", sim_token_ms=1)
    page.goto(cluster.url)
    expect(page.locator("#drafts")).to_have_text("No drafts yet.")
    complete(cluster, 0, "Hi", 400)
    expect(page.locator("#drafts .source.context")).to_have_text(re.compile(r"context\d+%\d+ of \d+"))
    expect(page.locator("#decode .accepted")).to_have_text(re.compile(r"\d+% drafts accepted"))

    page.goto((cluster := serve(prefill=0)).url)
    expect(page.locator("#verdict")).to_have_text("Ready")
    expect(page.locator("#speculation:visible, #inputs:visible, #pictures:visible, #adapter:visible")).to_have_count(0)
    cluster.membership.versions[0].limits.speculation_obstacle = MARKUP
    cluster.membership.versions[0].limits.image_obstacle = MARKUP
    cluster.publish()
    expect(page.locator("#drafts")).to_have_text(MARKUP)
    expect(page.locator("#held")).to_have_text(f"Images are off: {MARKUP}")


PASTE = """([bytes, texts]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", { type: "image/png" }));
    for (const type of texts) clipboardData.setData(type, "cells");
    document.getElementById("prompt").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_a_prompt_takes_pictures_and_an_adapter_and_the_workers_show_both(page, tmp_path):
    save_vision_model(tmp_path / "model", "gemma 3")
    text_config = json.loads((tmp_path / "model/config.json").read_text())["text_config"]
    adapter, png, jpeg = quick_adapter(tmp_path / "a", text_config), saved(quadrants()), saved(quadrants(), "JPEG")

    def sent():
        with page.expect_request("**/v1/**") as request:
            send(page, 3)
        expect(page.locator("#timing p")).to_be_visible()
        return request.value.post_data_json

    with sim_cluster(tmp_path / "model", prefill=0, lora_modules=f"legal={adapter}", max_loras=2) as cluster:
        page.goto(cluster.url)
        with page.expect_file_chooser() as chooser:
            page.click("#attach")
        files = [{"name": MARKUP, "mimeType": "image/png", "buffer": png[:60]}]
        chooser.value.set_files([*files, {"name": "b.jpg", "mimeType": "image/jpeg", "buffer": jpeg}])
        sent()
        expect(page.locator("#timing .bad")).to_contain_text("PNG file is damaged")

        page.locator(".attached").first.click()
        page.evaluate(PASTE, [list(png), ["text/plain", "text/html"]])
        page.evaluate(PASTE, [list(png), []])
        expect(page.locator(".attached img")).to_have_count(2)
        expect(page.locator(".attached img").last).to_have_js_property("naturalWidth", 48)
        page.select_option("#adapter", "legal")
        body = sent()
        urls = [part["image_url"]["url"] for part in body["messages"][0]["content"][:-1]]
        assert (body["model"], urls) == ("legal", [data_url(jpeg, "image/jpeg"), data_url(png)])
        expect(page.locator("#timing b")).to_have_count(5)
        expect(page.locator("#held .adapters")).to_contain_text(re.compile(r"1 of 2 slots.*1 load of .* legal"))
        expect(page.locator("#held .images")).to_contain_text(re.compile(r"tokens2 encodes of .* 0 hits"))
        expect(page.locator(".worker .held")).to_have_text("adapters 1 of 2 · image cache 0%")
        expect(page.locator("#adapter")).to_have_value("legal")
        page.locator(".request:not(.heading) code").first.click()
        expect(page.locator(".record")).to_contain_text("Adapterlegal")
        page.set_viewport_size({"width": 340, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 340

        page.select_option("#api", "completions")
        expect(page.locator("#pictures")).to_be_hidden()
        assert sent()["prompt"] == "Hello"
