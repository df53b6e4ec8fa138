"""NIXL on one machine, with and without its port, against peers that die in the middle of a read."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from kvrelay.kvtransfer.handoff import BlockPart
from tests.kvtransfer.test_transports import REMOTE, Link
from tests.support.clients import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is only for Linux")

BLOCKS = list(range(32))


@pytest.fixture(autouse=True)
def no_ucx_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        monkeypatch.delenv(name)
    yield
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        del os.environ[name]


def listening(pid):
    return {it.laddr.ip for it in psutil.Process(pid).net_connections() if it.status == psutil.CONN_LISTEN}


def freeze(pid):
    psutil.Process(pid).suspend()
    wait_for(lambda: all(psutil.Process(it.id).status() == "stopped" for it in psutil.Process(pid).threads()))


def test_a_peer_that_is_killed_in_the_middle_of_reads_spoils_no_read_from_the_next():
    first = Link("nixl")
    try:
        for delay_s in (0, 0.001, 0.003, 0.01):
            victim = Link("nixl")
            assert not listening(victim.peer.pid)
            assert first.read(BLOCKS, BLOCKS, victim.endpoint) is None
            reads = [first.start(BLOCKS, BLOCKS, victim.endpoint) for _ in range(300)]
            time.sleep(delay_s)
            victim.close()
            assert [ended.get(timeout=20) for ended in reads][-1]
            first.pool.zero_()
            assert first.read(BLOCKS, BLOCKS) is None and first.pool[:32].equal(REMOTE)
    finally:
        first.close()


def test_a_first_read_from_a_frozen_peer_ends_when_that_is_killed():
    link, victim = Link("nixl"), Link("nixl")
    try:
        freeze(victim.peer.pid)
        reads = [link.start([block], [block], victim.endpoint) for block in (0, 1)]
        assert link.read([2], [2]) is None and all(ended.empty() for ended in reads)
        victim.peer.kill()
        assert all(ended.get(timeout=20) for ended in reads)
        link.pool.zero_()
        assert link.read([3], [3], victim.endpoint)
        assert link.read([4], [4]) is None and link.pool[4].equal(REMOTE[4]) and not link.pool[:2].any()
    finally:
        link.close()
        victim.close()


def test_with_no_port_even_the_smallest_read_needs_nothing_from_the_peer():
    link = Link("nixl")
    try:
        assert link.read([0], [0]) is None  # The first waits for the peer's greeting.
        freeze(link.peer.pid)
        for size in (2, 64, 4096, REMOTE[0].nbytes):
            assert link.read([1, 3], [1, 3], None, BlockPart(0, 0, size)) is None
        assert link.pool[3].equal(REMOTE[3])
    finally:
        link.close()


def test_where_processes_may_not_read_each_other_ucx_keeps_its_port_on_loopback():
    code = """
import psutil, torch
from kvrelay.kvtransfer import local_ucx, nixl_transport
local_ucx._can_read_peers_memory = lambda: False
transport = nixl_transport.NixlTransport(torch.zeros(2, 64), "127.0.0.1")
print(*{it.laddr.ip for it in psutil.Process().net_connections()})
transport.close()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["127.0.0.1"]


def test_over_ucxs_tcp_a_connection_that_breaks_while_its_peer_lives_is_made_again(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "all")
    link = Link("nixl")
    try:
        assert link.read([0], [0]) is None and listening(link.peer.pid) == {"127.0.0.1"}
        theirs = {connection.laddr for connection in psutil.Process(link.peer.pid).net_connections()}
        for connection in psutil.Process().net_connections():
            if connection.raddr in theirs:
                with socket.socket(fileno=os.dup(connection.fd)) as ours:
                    ours.shutdown(socket.SHUT_RDWR)
        wait_for(lambda: link.read([1], [1]))
        assert link.read([2], [2]) is None and link.pool[2].equal(REMOTE[2])
    finally:
        link.close()
