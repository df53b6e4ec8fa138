"""Talking to a running server."""

import json
import subprocess
import sys
import time
from itertools import islice

import httpx
import openai

from kvrelay.core.process.liveness import is_alive


def client(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def kvrelay(*arguments, status=0):
    """Runs a command, which must end with that status and with no traceback."""
    done = subprocess.run([sys.executable, "-m", "kvrelay", *arguments], capture_output=True, text=True, timeout=280)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def _cluster(server, headers, timeout_s):
    # Tests poll this, and loading the certificates would cost each call tens of milliseconds.
    return httpx.get(f"{server.url}/cluster", headers=headers, timeout=timeout_s, verify=False).json()


def workers(server, **headers):
    return _cluster(server, headers, 60)["workers"]


def member(server, name, **headers):
    """Its entry in /cluster, or nothing while no frontend answers."""
    try:
        cluster = _cluster(server, headers, 2)
    except httpx.TransportError:
        return {}
    return [entry for entry in cluster["workers"] + cluster["frontends"] if entry["id"] == name][-1]


def wait_for_restart(server, old, seconds=120, **headers):
    """Returns the entry of the member's next process."""

    def successor():
        new = member(server, old["id"], **headers)
        return new and new["state"] == "ready" and new["pid"] != old["pid"] and new

    return wait_for(successor, seconds)


def survivors(processes):
    return list(filter(is_alive, processes))


class Stream:
    """A streamed completion whose headers have come. Closing it is a client's disconnect."""

    def __init__(self, server, **body):
        self._client = httpx.Client(timeout=120, verify=False)
        request = self._client.build_request(
            "POST", f"{server.url}/v1/completions", json={"prompt": "Hi", "stream": True} | body
        )
        self.response = self._client.send(request, stream=True)
        self._events = (line[6:] for line in self.response.iter_lines() if line.startswith("data: "))
        self.chunks = []
        self.done = False

    def read(self, count=None):
        """That many chunks, or the rest."""
        for event in islice(self._events, count):
            if event == "[DONE]":
                self.done = True
            else:
                self.chunks.append(json.loads(event))
        if count is None:
            self.close()
        return self

    @property
    def text(self):
        return "".join(choice["text"] for chunk in self.chunks for choice in chunk.get("choices", ()))

    def close(self):
        self.response.close()
        self._client.close()


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def wait_until_idle(server, **headers):
    def idle():
        states = [worker for worker in workers(server, **headers) if worker["state"] == "ready"]
        return not any(w["running"] or w["waiting"] or w["kv_blocks"]["pinned"] for w in states) and states

    return wait_for(idle)
