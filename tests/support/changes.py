"""Changing a running cluster's settings, under load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import yaml

from tests.support.clients import kvrelay, wait_for

SCRIPT = " ".join(map(str, range(30)))
SCRIPTED = {"prompt": "Count.", "sim_output": SCRIPT, "max_tokens": 1000}


@dataclass
class Reply:
    prompt: str
    model: str
    text: str
    report: dict

    @property
    def workers(self):
        return {self.report["decode_worker"], self.report["prefill_worker"]} - {None}


class Replies(list):
    def wait_for_more(self, count=4, seconds=180):
        """Returns that many, of which the later ones began after this call."""
        wanted = len(self) + count
        wait_for(
            lambda: len(self) >= wanted or any(client.done() and client.result() for client in self.clients), seconds
        )
        return self[wanted - count : wanted]


@contextmanager
def steady_load(url, bodies=(SCRIPTED,) * 4, key=None):
    """One client for each body, on a connection that is kept alive, with no retry. Every request must end well."""
    replies, stop = Replies(), threading.Event()

    def keep_asking(body):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(base_url=url, headers=headers, timeout=240, verify=False, trust_env=False) as client:
            while not stop.is_set():
                answer = client.post("/v1/completions", json=body | {"stream": True})
                assert answer.status_code == 200 and answer.text.endswith("data: [DONE]\n\n"), answer.text
                chunks = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
                assert not any("error" in chunk for chunk in chunks), answer.text
                (model,) = {chunk["model"] for chunk in chunks}
                text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
                assert text == body.get("sim_output", text)
                replies.append(Reply(body["prompt"], model, text, chunks[-1]["kvrelay"]))

    with ThreadPoolExecutor(len(bodies)) as threads:
        replies.clients = [threads.submit(keep_asking, body) for body in bodies]
        try:
            yield replies
        finally:
            stop.set()
        for client in replies.clients:
            client.result()


def write_config(folder, settings):
    (file := folder / "change.yaml").write_text(yaml.safe_dump(settings))
    return str(file)


def applier(folder, *where):
    """`kvrelay apply`, as a function of the settings. It returns all that the command printed."""

    def apply(settings, *flags, status=0):
        file = ("--config", write_config(folder, settings)) if settings is not None else ()
        done = kvrelay("apply", *file, *where, *flags, status=status)
        return done.stdout + done.stderr

    return apply


def view(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.get(f"{url}/cluster", headers=headers, timeout=60, verify=False, trust_env=False).json()


def processes(cluster, kind="workers"):
    return {(it["node"], it["pid"]) for it in cluster[kind]}
