"""Steady clients of the chart's Services, which follow the pods' readiness as slowly as Kubernetes does."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

SCRIPT = " ".join(map(str, range(60)))
_PROPAGATION_S = 2  # From a change of a pod's state until the last kube-proxy knows.


class Traffic:
    """Each request has a new connection to a random endpoint. The replies are the simulated engine's."""

    def __init__(self, pods):
        self._pods = pods
        self._misses = {}  # For each pod that is ready, its failed probes in a row.
        self._leaves_at = {}
        self.stopping = threading.Event()
        self.served = Counter()  # Completions, by pod.
        self.failures = []
        self._replies = []  # When each request was sent, and the workers that served it.

    def workers_since(self, moment):
        return {worker for sent_at, workers in [*self._replies] if sent_at >= moment for worker in workers}

    def endpoints(self, service):
        groups = self._pods.release.selected(self._pods.release.specs("Service")[service]["selector"])
        now = time.monotonic()
        return [pod for pod, end in self._leaves_at.copy().items() if pod.group in groups and now < end]

    def probe(self):
        for pod in [*self._pods.all]:
            if pod.group not in ("head", "frontend"):
                continue
            if not pod.is_deleted and pod.passes("readiness"):
                self._misses[pod], self._leaves_at[pod] = 0, float("inf")
            elif pod in self._misses:
                self._misses[pod] += 1
                if pod.is_deleted or self._misses[pod] >= pod.container["readinessProbe"]["failureThreshold"]:
                    del self._misses[pod]
                    self._leaves_at[pod] = time.monotonic() + _PROPAGATION_S

    def keep_probing(self):
        while not self.stopping.wait(self._pods.release.container("frontend")["readinessProbe"]["periodSeconds"]):
            self.probe()

    def keep_asking(self, service, ask):
        headers = {"Authorization": f"Bearer {self._pods.api_key()}", "Connection": "close"}
        with httpx.Client(headers=headers, timeout=120, trust_env=False) as client:
            while not self.stopping.wait(0.2):
                pod, sent_at = None, time.monotonic()
                try:
                    pod = random.choice(self.endpoints(service))
                    self._replies.append((sent_at, ask(client, f"http://{pod.address}:8000")))
                    self.served[pod] += service == "llm"
                except (httpx.HTTPError, AssertionError, IndexError) as error:
                    self.failures.append(f"{time.strftime('%X')} {service} at {pod and pod.address}: {error!r}")

    def wait_for_more(self, count=10):
        goal = self.served.total() + count
        self._pods.wait(lambda: self.failures or self.served.total() >= goal)


@contextmanager
def steady_traffic(pods, streams=3, services=("llm", "llm-status")):
    """Fails at the end if any request did."""
    traffic = Traffic(pods)
    pods.wait(lambda: traffic.probe() or all(map(traffic.endpoints, services)))
    asks = {"llm": [_complete] * streams, "llm-status": [_scrape]}
    with ThreadPoolExecutor(streams + 2) as threads:
        jobs = [threads.submit(traffic.keep_asking, service, ask) for service in services for ask in asks[service]]
        jobs.append(threads.submit(traffic.keep_probing))
        try:
            traffic.wait_for_more()
            yield traffic
            traffic.wait_for_more()
        finally:
            traffic.stopping.set()
    for job in jobs:
        job.result()
    assert not traffic.failures, "\n".join([f"{len(traffic.failures)} failed:", *traffic.failures[:20]])


def _complete(client, url):
    body = {"prompt": f"{random.random()} " * 8, "sim_output": SCRIPT, "max_tokens": 1000, "stream": True}
    answer = client.post(f"{url}/v1/completions", json=body)
    assert answer.is_success, answer.text
    events = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
    text = "".join(choice["text"] for event in events for choice in event.get("choices", ()))
    assert text == SCRIPT and answer.text.endswith("[DONE]\n\n"), answer.text[-300:]
    (report,) = [event["kvrelay"] for event in events if event.get("kvrelay")]
    return {report["prefill_worker"], report["decode_worker"]} - {None}


def _scrape(client, url):
    answer = client.get(f"{url}/metrics")
    assert "kvrelay_ready" in answer.text, answer.text[:300]
    return set()
