"""The contract that every transport keeps, against a peer in another process."""

import errno
import itertools
import multiprocessing
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from kvrelay.core.errors import StartupError
from kvrelay.kvtransfer.handoff import BlockPart, Read
from kvrelay.kvtransfer.open_transport import open_transport
from tests.support.clients import wait_for

SHAPE = (32, 2, 4, 2, 16, 64)
NAMES = ["nixl", "tcp"] if sys.platform == "linux" else ["tcp"]

# The peer's code, as text, because a spawned process cannot import this file.
PEER = f"""
import time, torch
from kvrelay.kvtransfer.open_transport import open_transport
pool = torch.randn({SHAPE}, generator=torch.Generator().manual_seed(0)).bfloat16()
transport = open_transport(name, pool, "127.0.0.1", b"secret", 10)
pipe.send(transport.endpoint)
time.sleep(300)
"""
REMOTE = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()


class Link:
    def __init__(self, name):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.peer = context.Process(target=exec, args=(PEER, {"name": name, "pipe": theirs}), daemon=True)
        self.peer.start()
        self.pool = torch.zeros(40, *SHAPE[1:], dtype=torch.bfloat16)
        self.transport = open_transport(name, self.pool, "127.0.0.1", b"secret", 10)
        assert ours.poll(60)
        self.endpoint = ours.recv()

    def start(self, remote, local, endpoint=None, part=None):
        ended = queue.Queue()
        self.transport.read(Read(0, endpoint or self.endpoint, remote, local, part), ended.put)
        return ended

    def read(self, *args):
        return self.start(*args).get(timeout=20)

    def connections(self):
        """Ours to the peer."""
        theirs = {connection.laddr for connection in psutil.Process(self.peer.pid).net_connections()}
        return [connection for connection in psutil.Process().net_connections() if connection.raddr in theirs]

    def close(self):
        self.peer.kill()
        self.peer.join()
        self.transport.close()


def held():
    """Our sockets, and our mappings of shared memory. No count would do: those of earlier tests go at any time."""
    areas = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    found = {(addresses, inode) for addresses, access, _, _, inode, *_ in areas if "s" in access}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if (name := str(descriptor.readlink())).startswith("socket:"):
                found.add(name)
    return found


@pytest.fixture(scope="module", params=NAMES)
def shared_link(request):
    link = Link(request.param)
    yield link
    link.close()


@pytest.fixture
def link(shared_link):
    shared_link.pool.zero_()
    return shared_link


def test_scattered_blocks_arrive_and_no_others_change(link):
    remote, local = [31, 4, 5, 6, 0, 17], [2, 10, 11, 12, 39, 0]
    assert link.read(remote, local) is None
    expected = torch.zeros_like(link.pool)
    expected[local] = REMOTE[remote]
    assert torch.equal(link.pool, expected)


def test_many_open_reads_each_end_once(link):
    reads = [link.start([block], [31 - block]) for block in range(32)]
    assert [ended.get(timeout=20) for ended in reads] == [None] * 32
    assert torch.equal(link.pool[:32], REMOTE.flip(0))
    assert all(ended.empty() for ended in reads)


@pytest.mark.parametrize(("remote", "local"), [([32], [0]), ([-1], [0]), ([0], [40])])
def test_a_block_outside_a_pool_fails_that_read_alone(link, remote, local):
    assert "outside the pool" in link.read(remote, local)
    assert link.read([1], [1]) is None


@pytest.mark.parametrize("part", [(1, 0, REMOTE[0].nbytes), (0, REMOTE[0].nbytes, 2), (-2, 0, 2), (0, 0, 0)])
def test_a_run_of_bytes_outside_a_block_fails_the_read(link, part):
    assert "outside the block" in link.read([0], [0], None, BlockPart(*part))
    assert not link.pool.any()


def test_a_malformed_endpoint_fails_the_read(link):
    assert link.read([0], [0], b"nonsense")
    assert not link.pool.any()


def test_blocks_of_another_size_are_refused(link):
    link.transport.forget(link.endpoint)  # Both endpoints name one NIXL agent, which the refusal disconnects.
    endpoint = msgspec.msgpack.encode(msgspec.msgpack.decode(link.endpoint) | {"block_bytes": 64})
    assert "another size" in link.read([0], [0], endpoint)


def test_a_forgotten_peer_is_let_go_after_its_open_reads_and_a_later_read_reconnects(link):
    transport = link.transport
    transport.forget(b"never seen")
    assert link.read([9], [9]) is None
    agent_name = transport._peers[link.endpoint].name if transport.name == "nixl" else None

    def nixl_knows():
        nixl, agent = transport._agent._nixl, transport._agent._agent
        return agent.checkRemoteMD(agent_name, nixl.nixlXferDList(nixl.DRAM_SEG)) == nixl.NIXL_SUCCESS

    assert nixl_knows() if agent_name else link.connections()
    reads = [link.start([block], [block]) for block in range(4)]
    transport.forget(link.endpoint)
    assert [ended.get(timeout=20) for ended in reads] == [None] * 4
    if agent_name:  # UCX keeps the socket for as long as the peer lives, so NIXL itself is asked.
        for _ in range(2):  # Each takes a turn of the transport's thread, so the disconnection is over after two.
            assert link.read([0], [0], b"nonsense")
        assert not nixl_knows()
    else:
        wait_for(lambda: not link.connections())
    assert link.read([5], [5]) is None
    assert torch.equal(link.pool[[0, 1, 2, 3, 5]], REMOTE[[0, 1, 2, 3, 5]])


def test_a_connection_that_breaks_while_its_peer_lives_is_made_again(link):
    if link.transport.name == "nixl":
        pytest.skip("it has no connection on one machine; tests/slow/test_nixl_failures.py gives it one")
    assert link.read([0], [0]) is None
    for connection in link.connections():
        with socket.socket(fileno=os.dup(connection.fd)) as ours:
            ours.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: link.read([1], [1]))
    assert link.read([2], [2]) is None and torch.equal(link.pool[2], REMOTE[2])


def test_an_idle_transport_spins_no_core_and_has_no_port_that_lacks_the_secret(link):
    assert link.read([0], [0]) is None
    peer = psutil.Process(link.peer.pid)
    before = sum(peer.cpu_times()[:2])
    time.sleep(1)
    assert sum(peer.cpu_times()[:2]) - before < 0.3
    addresses = {connection.laddr.ip for connection in peer.net_connections()}
    assert addresses == ({"127.0.0.1"} if link.transport.name == "tcp" else set())
    assert not [area for area in peer.memory_maps() if area.path.startswith("/SYSV")]  # The group could attach it.


@pytest.mark.parametrize("name", NAMES)
def test_nothing_lands_after_a_read_from_a_frozen_peer_has_ended_and_a_dead_peer_is_an_error(name):
    link = Link(name)
    try:
        alone = held()
        assert link.read([0], [0]) is None
        assert held() - alone
        os.kill(link.peer.pid, signal.SIGSTOP)
        os.waitpid(link.peer.pid, os.WUNTRACED)
        for connection in link.transport._connections.values() if name == "tcp" else ():
            connection.settimeout(0.1)  # Only for this read, so that a slow peer fails no other.
        frozen, thaw_at = link.start([1, 2], [1, 2]), time.monotonic() + 1.5  # Returns although the peer cannot answer.
        wait_for(lambda: not frozen.empty() or (name == "nixl" and time.monotonic() > thaw_at))
        os.kill(link.peer.pid, signal.SIGCONT)
        assert frozen.get(timeout=20) or torch.equal(link.pool[1:3], REMOTE[1:3])
        link.pool.zero_()
        assert link.read([3], [3]) is None
        assert not link.pool[:3].any()

        link.peer.kill()
        link.peer.join()
        assert link.read([4], [4])
        assert link.read([4], [4])
        link.transport.forget(link.endpoint)
        wait_for(lambda: held() <= alone)
    finally:
        link.close()


def test_tcp_serves_nothing_without_the_secret():
    server = open_transport("tcp", REMOTE, "127.0.0.1", b"secret", 5)
    pool, ended = torch.zeros_like(REMOTE), queue.Queue()
    client = open_transport("tcp", pool, "127.0.0.1", b"another", 5)
    client.read(Read(0, server.endpoint, [0], [0]), ended.put)
    assert ended.get(timeout=20) and not pool.any()
    client.close()
    server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", msgspec.msgpack.decode(server.endpoint)["port"]))


def test_tcp_accepts_again_after_running_out_of_file_descriptors(monkeypatch):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def fail_once(listener):
        if errors and threading.current_thread().name == "tcp-accept":
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", fail_once)
    server = open_transport("tcp", REMOTE, "127.0.0.1", b"secret", 5)
    wait_for(lambda: not errors)
    pool, ended = torch.zeros_like(REMOTE), queue.Queue()
    client = open_transport("tcp", pool, "127.0.0.1", b"secret", 5)
    client.read(Read(0, server.endpoint, [0], [0]), ended.put)
    assert ended.get(timeout=20) is None and torch.equal(pool[0], REMOTE[0])
    client.close()
    server.close()


def test_tcp_reads_from_a_silent_peer_wait_for_one_timeout_between_them():
    client, ended = open_transport("tcp", torch.zeros_like(REMOTE), "127.0.0.1", b"secret", 0.1), queue.Queue()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = msgspec.msgpack.encode(msgspec.msgpack.decode(client.endpoint) | {"port": silent.getsockname()[1]})
        all_queued = threading.Event()  # Until then, a read that needs no connection holds the peer's thread.
        client.read(Read(8, endpoint, [-1], [0]), lambda _: all_queued.wait(20))
        for block in range(8):
            client.read(Read(block, endpoint, [block], [block]), ended.put)
        all_queued.set()
        assert all(ended.get(timeout=20) for _ in range(8))
        client.close()
        silent.accept()[0].close()
        assert not select.select([silent], [], [], 0)[0], "each read made a connection, and waited on it"


def test_without_nixl_auto_says_that_it_chose_tcp_and_naming_nixl_is_an_error(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nixl", None)
    transport = open_transport("auto", REMOTE, "127.0.0.1", b"secret", 5)
    transport.close()
    assert transport.name == "tcp" and "NIXL cannot be used" in caplog.text
    with pytest.raises(StartupError, match="--transfer nixl cannot be used"):
        open_transport("nixl", REMOTE, "127.0.0.1", b"secret", 5)


@pytest.mark.skipif("nixl" not in NAMES, reason="NIXL exists only for Linux")
def test_an_open_read_is_polled_again_even_if_the_pause_is_over_before_the_wait_begins(monkeypatch):
    """A thread that loses its core meets that. Some queues then wait for the next job, however long that takes."""
    monkeypatch.setattr("kvrelay.kvtransfer.nixl_transport._POLL_S", (1e-9, 1e-9))
    source, target = torch.randn(4, 64), torch.zeros(4, 64)
    theirs, ours = (open_transport("nixl", pool, "127.0.0.1", b"secret", 10) for pool in (source, target))
    too_early, is_running = itertools.cycle([True, False]), ours._agent.is_running
    monkeypatch.setattr(ours._agent, "is_running", lambda handle: next(too_early) or is_running(handle))
    try:
        for _ in range(20_000):
            ours.read(Read(0, theirs.endpoint, [1, 2], [3, 0]), (ended := queue.Queue()).put)
            assert ended.get(timeout=20) is None
    finally:
        ours.close()
        theirs.close()
    assert torch.equal(target[[3, 0]], source[1:3]) and not target[1:3].any() and ended.empty()
