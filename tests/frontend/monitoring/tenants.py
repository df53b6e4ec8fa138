"""The tenants of the `shared` fixture, and requests in their names."""

from contextlib import contextmanager

import httpx

from tests.frontend.monitoring.scrapes import through
from tests.support.held_steps import held_after

TENANTS = """\
version: 1
tenants:
  ops: {keys: [ops-key], admin: true}
  coding: {keys: [coding-key], weight: 3, priority: interactive}
  evals: {keys: [evals-key], priority: batch}
"""
TRIAL = "  trial: {keys: [trial-key], requests-per-minute: 1}\n"


def key(tenant):
    return {"x-api-key": f"{tenant}-key"}


def ask(cluster, tenant, frontend=0, id=None, **body):
    headers = key(tenant) | ({"x-request-id": id} if id else {})
    return through(cluster, frontend, "/v1/completions", {"prompt": "x" * 40, "max_tokens": 5} | body, **headers)


def ask_until_limited(cluster, frontend=0):
    """As the tenant of `TRIAL`. Returns all the replies, of which only the last is a 429."""
    replies = [ask(cluster, "trial", frontend)]
    while replies[-1].status_code == 200 and len(replies) < 10:
        replies.append(ask(cluster, "trial", frontend))
    assert replies[-1].status_code == 429
    return replies


@contextmanager
def stalled_stream(cluster, tenant, tokens):
    """A reply that has had that many tokens. Its client leaves at the end of the block."""
    body = {"prompt": "x" * 40, "max_tokens": 9000, "stream": True}
    url = f"{cluster.url}/v1/completions"
    with held_after(tokens), httpx.stream("POST", url, json=body, headers=key(tenant), verify=False) as response:
        yield response
