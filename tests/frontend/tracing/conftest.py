import logging
import os
from contextlib import ExitStack

import httpx
import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.otlp import otlp_receiver
from tests.support.threads import sim_cluster

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(autouse=True)
def quick_batches(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("traced") / "model")


@pytest.fixture
def log():
    """The lines that a frontend would write. `caplog` also has those of loggers that pass nothing on."""
    lines, handler = [], logging.Handler(logging.INFO)
    handler.emit = lambda record: lines.append((record.levelname, record.getMessage()))
    logging.getLogger().addHandler(handler)
    yield lines
    logging.getLogger().removeHandler(handler)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def traced(folder, stack):
    """Starts a cluster and its `receiver`. In `endpoint`, {} is the receiver's address."""

    def start(endpoint="http://{}", protocol="http", tls=None, **flags):
        receiver = stack.enter_context(otlp_receiver(protocol, tls))
        flags |= {"otlp_traces_endpoint": endpoint and endpoint.format(f"127.0.0.1:{receiver.port}")}
        cluster = stack.enter_context(sim_cluster(folder, served_model_name="tiny", chat_template=TEMPLATE, **flags))
        http = stack.enter_context(httpx.Client(base_url=cluster.url, timeout=60, verify=False))

        def ask(request_id, path="/v1/completions", headers=(), **body):
            body = ({"prompt": "Hi", "max_tokens": 4} if path == "/v1/completions" else {}) | body
            return http.post(path, json=body, headers=[("x-request-id", request_id), *headers])

        cluster.receiver, cluster.http, cluster.ask = receiver, http, ask
        return cluster

    return start
