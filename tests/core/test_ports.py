"""One server has the port, from its first check to its end."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import bind, held_port, hold

HOST = "127.0.0.1"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the port is only checked")


def free_port():
    with bind(HOST, 0) as listener:
        return listener.getsockname()[1]


def assert_taken(host, port):
    for take in (hold, bind):
        with pytest.raises(StartupError, match=f"Port {port} on {host} is in use"):
            take(host, port)


@pytest.mark.parametrize("chosen", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), [(HOST, HOST), (HOST, "0.0.0.0"), ("0.0.0.0", HOST)])
def test_a_held_port_is_taken_before_the_frontends_start_and_while_they_restart(ours, theirs, chosen):
    with hold(ours, free_port() if chosen else 0) as holder:
        port = holder.getsockname()[1]
        for _ in range(2):
            assert_taken(theirs, port)
            with bind(ours, port, shared=True):
                assert_taken(theirs, port)
    hold(theirs, port).close()


def test_the_holder_gets_no_connection():
    with hold(HOST, port := free_port()):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        with bind(HOST, port, shared=True) as frontend:
            frontend.settimeout(20)
            for _ in range(50):
                with socket.create_connection((HOST, port), 20):
                    frontend.accept()[0].close()


@pytest.mark.parametrize("shared", [True, False])
def test_a_server_starts_right_after_one_whose_connections_linger(shared):
    with bind(HOST, port := free_port(), shared=shared) as old, socket.create_connection((HOST, port)) as client:
        old.accept()[0].close()  # The side that closes first stays in TIME_WAIT.
        assert client.recv(1) == b""
    with hold(HOST, port), bind(HOST, port, shared=True):
        assert_taken(HOST, port)


def test_of_servers_that_start_together_no_two_get_the_port():
    together = threading.Barrier(4)

    def start(port):
        together.wait()
        with suppress(StartupError):
            return hold(HOST, port)

    with ThreadPoolExecutor(4) as threads:
        winners = []
        for _ in range(200):
            holders = list(filter(None, threads.map(start, [free_port()] * 4)))
            winners.append(len(holders))
            for holder in holders:
                holder.close()
    assert max(winners) == 1


def test_ray_serves_proxy_gets_the_port_for_itself():
    with held_port(ServeConfig(model="m", port=0, ingress="serve")) as config:
        bind(HOST, config.port).close()


def test_a_server_that_adopts_its_frontends_holds_their_port():
    with bind(HOST, port := free_port(), shared=True):
        holder = hold(HOST, port, beside_ours=True)
    with holder:
        assert_taken(HOST, port)
        bind(HOST, port, shared=True).close()
