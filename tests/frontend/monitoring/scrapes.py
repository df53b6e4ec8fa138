"""Reaching one chosen frontend of a `sim_cluster`, and reading its metrics."""

import shutil
import subprocess

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def through(cluster, index, path, body=None, **headers):
    """On the shared port, the kernel would choose the frontend."""

    async def send():
        transport = httpx.ASGITransport(cluster.frontends[index].replica.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as http:
            return await (http.get(path) if body is None else http.post(path, json=body))

    return cluster.on_loop(send())


def complete(cluster, index=0, prompt="x" * 40, max_tokens=5, **body):
    return through(cluster, index, "/v1/completions", {"prompt": prompt, "max_tokens": max_tokens} | body)


def each_verdict(cluster):
    """Takes a cluster through every verdict, and yields each while it holds."""
    membership = cluster.membership
    yield "ready"
    for verdict, changes in {
        "degraded": [(membership.workers[-1], "state", "starting"), (membership.workers[-1], "restarts", 1)],
        "unfit": [(membership, "unfit", "Fast transfer is required.")],
        "no_worker": [(worker, "state", "lost") for worker in membership.workers],
        "loading": [(membership.versions[0], "limits", None)],
        "draining": [(membership, "closing", True)],
    }.items():
        for change in changes:
            setattr(*change)
        cluster.publish()
        yield verdict


class Scrape:
    def __init__(self, cluster, index=0, **headers):
        self.text = through(cluster, index, "/metrics", **headers).raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))

    def samples(self, *kinds):
        """By name and labels."""
        chosen = [it for family in self.families if not kinds or family.type in kinds for it in family.samples]
        series = {(it.name, frozenset(it.labels.items())): it.value for it in chosen}
        assert len(series) == len(chosen), "a series is there twice"
        return series

    @property
    def counters(self):
        return self.samples("counter", "histogram")

    def __call__(self, name, **labels):
        """The sum of the series that have those labels, or None."""
        wanted = f"kvrelay_{name}"
        values = [value for (it, has), value in self.samples().items() if it == wanted and has >= {*labels.items()}]
        return sum(values) if values else None
