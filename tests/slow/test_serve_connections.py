"""The Serve that kvrelay starts takes more connections than Serve's default allows."""

import socket
from contextlib import ExitStack

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.process.open_files import raise_open_file_limit
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


def test_health_is_answered_past_4096_connections(smollm):
    assert raise_open_file_limit() >= 16384, "Raise the hard limit on open files."
    with ray_nodes() as nodes, ExitStack() as stack:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        flags = f"--ray-address {ADDRESS} --engine sim --prefill 0 --ingress serve --no-api-key"
        url = httpx.URL(stack.enter_context(serve(smollm.name, *flags.split())).url)
        for _ in range(4500):
            stack.enter_context(socket.create_connection((url.host, url.port), timeout=20))
        assert httpx.get(url.join("/health"), timeout=20).is_success
