"""Talking to a running server."""

import time

import httpx
import openai


def client(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def workers(server, **headers):
    return httpx.get(f"{server.url}/cluster", headers=headers).json()["workers"]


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
