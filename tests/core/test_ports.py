"""One server has the port, from its first check to its end."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import bind, held_port, hold
from tests.support.threads import sim_cluster

HOST = "127.0.0.1"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the port is only checked")
needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")


def free_port():
    """Free on every address, since tests hold it on the wildcards too. Nothing listens."""
    is_dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as probe:
        if is_dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        probe.bind(("", 0))
        return probe.getsockname()[1]


def take(host, port, shared):
    with hold(host, port, shared=shared):
        pass


def assert_taken(host, port):
    for shared in (False, True):
        with pytest.raises(StartupError, match=f"Port {port} on {host} is in use"):
            take(host, port, shared)


@pytest.mark.parametrize("chosen", [True, False])
@pytest.mark.parametrize(
    ("ours", "theirs", "shared"),
    [
        (HOST, HOST, True),
        (HOST, "0.0.0.0", True),
        ("0.0.0.0", HOST, True),
        (HOST, HOST, False),
        (HOST, "localhost", False),
        pytest.param("::", HOST, True, marks=needs_ipv6),
        pytest.param("::", "0.0.0.0", False, marks=needs_ipv6),
        pytest.param("0.0.0.0", "::", False, marks=needs_ipv6),
    ],
)
def test_a_held_port_is_taken_before_the_frontends_start_and_while_they_restart(ours, theirs, shared, chosen):
    with hold(ours, free_port() if chosen else 0, shared=shared) as port:
        for _ in range(2):
            assert_taken(theirs, port)
            with bind(ours, port, shared=shared):
                assert_taken(theirs, port)
    take(theirs, port, shared)


@needs_ipv6
@pytest.mark.parametrize("shared", [True, False])
def test_the_ipv6_wildcard_takes_ipv4_too(shared):
    with hold("::", 0, shared=shared) as port, bind("::", port, shared=shared) as frontend:
        frontend.settimeout(20)
        with socket.create_connection((HOST, port), 20):
            frontend.accept()[0].close()


def test_another_program_cannot_take_a_port_that_is_held_for_several_frontends():
    with hold(HOST, 0, shared=True) as port, pytest.raises(StartupError, match="is in use"):
        bind(HOST, port)


@pytest.mark.parametrize("theirs", [HOST, "0.0.0.0"])
def test_no_program_can_listen_beside_a_single_frontend(smollm, theirs):
    with sim_cluster(smollm.path, prefill=0) as cluster, pytest.raises(StartupError, match="is in use"):
        bind(theirs, cluster.port, shared=True)


@pytest.mark.parametrize("shared", [True, False])
def test_the_holder_gets_no_connection(shared):
    with hold(HOST, free_port(), shared=shared) as port:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        with bind(HOST, port, shared=shared) as frontend:
            frontend.settimeout(20)
            for _ in range(50):
                with socket.create_connection((HOST, port), 20):
                    frontend.accept()[0].close()


@pytest.mark.parametrize("was_shared", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_a_server_starts_right_after_one_whose_connections_linger(was_shared, shared):
    with bind(HOST, port := free_port(), shared=was_shared) as old, socket.create_connection((HOST, port)) as client:
        old.accept()[0].close()  # The side that closes first stays in TIME_WAIT.
        assert client.recv(1) == b""
    with hold(HOST, port, shared=shared), bind(HOST, port, shared=shared):
        assert_taken(HOST, port)


def test_of_servers_that_start_together_no_two_get_the_port():
    together = threading.Barrier(4)

    def start(port, shared):
        with ExitStack() as held:
            together.wait()
            try:
                return held.enter_context(hold(HOST, port, shared=shared))
            except StartupError:
                return None
            finally:
                together.wait()

    with ThreadPoolExecutor(4) as threads:
        rounds = (threads.map(start, [free_port()] * 4, [True, True, False, False]) for _ in range(200))
        assert max(sum(map(bool, ports)) for ports in rounds) == 1


def test_ray_serves_proxy_gets_the_port_for_itself():
    with held_port(ServeConfig(model="m", port=0, ingress="serve", frontends=2)) as config:
        bind(HOST, config.port).close()


@pytest.mark.parametrize("shared", [True, False])
def test_a_server_that_adopts_its_frontends_holds_their_port(shared):
    with bind(HOST, port := free_port(), shared=shared) as frontend, hold(HOST, port, shared=shared, beside_ours=True):
        frontend.close()
        assert_taken(HOST, port)
        bind(HOST, port, shared=shared).close()
