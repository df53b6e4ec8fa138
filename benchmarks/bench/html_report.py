"""One HTML page that compares runs. It has no script and fetches nothing."""

import math
from collections.abc import Sequence

import jinja2

from kvrelay.benchmarks.bench import tables
from kvrelay.benchmarks.bench.plots import Points, colour, plot
from kvrelay.benchmarks.bench.runs import Run
from kvrelay.benchmarks.records.results import RequestResult, percentile

_MAX_DOTS = 2000
_TIME_SLICES = 40

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kvrelay bench: {{ runs | map(attribute="label") | join(", ") }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1100px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { margin: 1.6em 0 .5em; font-size: 1.2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .9em; border-bottom: 1px solid #e3e3e3; text-align: right; max-width: 22em;
         vertical-align: top }
th:first-child, th.run { text-align: left }
tbody th { font-weight: normal }
.differs { background: #fff6dd }
.name { display: inline-flex; align-items: baseline; max-width: 100% }
.name > :last-child { min-width: 0 }
.key { flex: none; width: .8em; height: .8em; border-radius: 50%; margin-right: .4em }
.remark { background: #fff6dd; border-left: 4px solid #e69f00; padding: .4em .8em; margin: .4em 0 }
.legend { display: flex; flex-wrap: wrap; gap: .2em 1.4em }
figure { display: inline-block; width: 520px; max-width: 100%; margin: .6em 1em .6em 0 }
figcaption { font-weight: 600 }
</style>
{% macro name(i) %}
<span class="name"><span class="key" style="background: {{ colour(i) }}"></span><span>{{ runs[i].label }}</span></span>
{%- endmacro %}
{% macro by_run(rows, mark) %}
<table>
<thead><tr><th></th>{% for run in runs %}<th>{{ name(loop.index0) }}</th>{% endfor %}</tr></thead>
<tbody>
{% for title, cells in rows.items() %}
<tr{% if mark and cells | unique(true) | list | length > 1 %} class="differs"{% endif %}><th>{{ title }}</th>
{% for cell in cells %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table>
{% endmacro %}
<h1>kvrelay bench</h1>
{% for run in runs %}{% set i = loop.index0 %}{% for remark in tables.remarks(run) %}
<p class="remark"><b>{{ name(i) }}:</b> {{ remark }}</p>
{% endfor %}{% endfor %}
<h2>Totals</h2>
{{ by_run(totals, false) }}
<h2>Latency, ms</h2>
<table>
<thead><tr><th></th><th></th>{% for each in tables.STATISTICS %}<th>{{ each }}</th>{% endfor %}</tr></thead>
<tbody>
{% for field, title in tables.LATENCIES.items() %}{% for run in runs %}
<tr><th>{{ title if loop.first else "" }}</th><th class="run">{{ name(loop.index0) }}</th>
{% for cell in tables.latencies(run, field) %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}{% endfor %}
</tbody>
</table>
<h2>Plots</h2>
<p class="legend">{% for run in runs %}{{ name(loop.index0) }}{% endfor %}</p>
{% for title, svg in plots.items() %}<figure><figcaption>{{ title }}</figcaption>{{ svg }}</figure>{% endfor %}
<h2>Settings</h2>
{{ by_run(settings, true) }}
</html>
"""


def render_report(runs: Sequence[Run]) -> str:
    runs = tables.with_distinct_labels(runs)
    completed = [[request for request in run.requests if request.error is None] for run in runs]
    plots = {
        title: plot([_cumulative(requests, field) for requests in completed], "ms", "% of requests at or below")
        for field, title in tables.LATENCIES.items()
    }
    plots["Time to first token, over the run"] = plot(
        [_first_tokens(requests) for requests in completed], "scheduled at, s", "ms", dots=True
    )
    plots["Output, over the run"] = plot([_output_rate(requests) for requests in completed], "s", "tokens/s")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_PAGE).render(
        runs=runs,
        tables=tables,
        colour=colour,
        plots=plots,
        totals=_rows(tables.totals(runs)),
        settings=_rows([_settings(run) for run in runs]),
    )


def _rows(columns: list[dict[str, str]]) -> dict[str, list[str]]:
    return {title: [each.get(title, "") for each in columns] for column in columns for title in column}


def _settings(run: Run) -> dict[str, str]:
    flags = {"--" + name.replace("_", "-"): str(value) for name, value in run.settings.items() if name != "label"}
    return {"Started": run.started, "Model": run.model} | flags


def _cumulative(requests: list[RequestResult], field: str) -> Points:
    ordered = sorted(value for request in requests if (value := getattr(request, field)) is not None)
    return [(percentile(ordered, step / 200), step / 2) for step in range(201)] if ordered else []


def _first_tokens(requests: list[RequestResult]) -> Points:
    points = [(request.scheduled_ms / 1000, request.ttft_ms) for request in requests if request.ttft_ms is not None]
    return points[:: math.ceil(len(points) / _MAX_DOTS) or 1]


def _output_rate(requests: list[RequestResult]) -> Points:
    """A reply's tokens are spread evenly from its first to its last."""
    slice_ms = max((request.end_ms for request in requests), default=0) / _TIME_SLICES
    if slice_ms <= 0:
        return []
    tokens = [0.0] * _TIME_SLICES
    for request in requests:
        if request.first_token_ms is not None and request.last_token_ms is not None:
            start = request.first_token_ms / slice_ms
            end = max(request.last_token_ms / slice_ms, start + 1e-6)
            for index in range(max(0, int(start)), min(math.ceil(end), _TIME_SLICES)):
                overlap = min(end, index + 1) - max(start, index)
                tokens[index] += (request.output_tokens or 0) * overlap / (end - start)
    return [((index + 0.5) * slice_ms / 1000, count * 1000 / slice_ms) for index, count in enumerate(tokens)]
