import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from kvrelay.benchmarks.bench.runs import encode_run, read_run
from kvrelay.benchmarks.records.results import summarize
from tests.cli.scripted import kvrelay
from tests.support.browsers import chromium

VERSION_1 = Path(__file__).with_name("run_v1.json")  # Users have such files. Never change it.
VERSION_2 = VERSION_1.with_name("run_v2.json")  # Nor this.


def variant(path, **changes):
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes), encoding="utf-16")
    return path


def test_a_version_1_file_opens_and_its_fields_keep_their_meaning(tmp_path):
    run = read_run(VERSION_1)
    assert (run.label, run.summary.completed, run.targets.ttft_ms) == ("two turns", 4, 200)
    assert summarize(run.requests, run.targets) == run.summary
    (again := tmp_path / "again.json").write_bytes(encode_run(run))
    assert read_run(again) == run


def test_a_version_2_file_has_its_hits_by_source_beside_an_older_run_that_has_none(tmp_path):
    run = read_run(VERSION_2)
    assert summarize(run.requests, run.targets) == run.summary
    assert all(sum(request.cached_from.values()) == request.cached_tokens for request in run.requests)
    result = kvrelay("bench", "compare", VERSION_1, VERSION_2, "--html", page := tmp_path / "report.html")
    rows = [line.split()[2:] for line in result.stdout.splitlines() if "Cached, from" in line]
    shares = {source: f"{ratio:.1%}" for source, ratio in run.summary.cached_ratio_by_source.items()}
    assert rows == [[source, "-", shares[source]] for source in ("device", "host", "peer")]
    assert f"<th>Cached, from host</th>\n<td>-</td><td>{shares['host']}</td>" in page.read_text()
    assert "Cached, from" not in kvrelay("bench", "compare", VERSION_1, VERSION_1).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3, "summary": []}, "is in version 3 of the format, and this kvrelay reads only up to version 2"),
        ({"format": None}, "is not a run that `kvrelay bench` saved"),
        ({"requests": [{"scheduled_ms": "soon"}]}, "is damaged: .*scheduled_ms"),
        ({"label": float("nan")}, "is not valid JSON"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, changes, message):
    result = kvrelay("bench", "compare", VERSION_1, variant(tmp_path / "bad.json", **changes))
    assert result.exit_code == 1 and re.search(f"bad.json {message}", result.stderr)


def test_the_report_plots_every_run_fetches_nothing_and_keeps_labels_as_text(tmp_path):
    hostile = "</title><script>\x1b[2J[red]{{ 7 * 7 }}"
    failed = [{"scheduled_ms": 0, "end_ms": 1, "error": hostile}]
    odd = variant(
        tmp_path / "odd.json", label=hostile, model=hostile, settings={hostile: hostile}, warnings=[], requests=failed
    )
    result = kvrelay("bench", "compare", VERSION_1, VERSION_1, odd, "--html", page := tmp_path / "report.html")
    assert "two turns #2" in result.stdout and "\\x1b[2J[red]" in result.stdout and "\x1b" not in result.output

    elements, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert hostile in texts and f" 1 failed: {hostile}" in texts
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in elements)
    curves = [attributes["stroke"] for tag, attributes in elements if tag == "path" and "stroke-width" in attributes]
    assert len(curves) == 2 * [tag for tag, _ in elements].count("svg") == 12 and len(set(curves)) == 2


SPILLING = """() => [...document.querySelectorAll("th, td, .name, .remark, svg text")].filter((element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const text = range.getBoundingClientRect(), box = (element.closest("svg") ?? element).getBoundingClientRect();
    return text.width > 0 && (text.left < box.left - 1 || text.right > box.right + 1);
}).map((element) => element.textContent)"""


def test_long_labels_and_large_figures_stay_in_their_places(tmp_path):
    slow = [
        {name: 3000 * value if name.endswith("_ms") else value for name, value in request.items()}
        for request in json.loads(VERSION_1.read_text())["requests"]
    ]
    words = variant(tmp_path / "words.json", label="two prefill and six decode workers, " * 4, requests=slow)
    word = variant(tmp_path / "word.json", label="no_space_" * 20, settings={"x" * 99: "y" * 99}, warnings=["Odd."])
    kvrelay("bench", "compare", words, word, "--html", report := tmp_path / "report.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(report.as_uri())
        for width in (1200, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(SPILLING) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
