import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx

from kvrelay.core.protocol.membership import Member, Membership
from kvrelay.frontend.http import connection_limit
from kvrelay.frontend.http.connection_limit import ConnectionLimit
from tests.support.capped import status
from tests.support.checkpoints import TURNS, make_checkpoint
from tests.support.clients import wait_for, workers
from tests.support.threads import sim_cluster


class Connection:
    is_shed = False

    def shed(self):
        self.is_shed = True


def filled(monkeypatch):
    """With connections that are all being served. The one that was refused is left out."""
    monkeypatch.setattr(connection_limit, "raise_open_file_limit", lambda: 5000)
    limit, served = ConnectionLimit(), []
    while True:
        limit.add(connection := Connection())
        if connection.is_shed:
            return limit, served
        limit.note_busy(connection)
        served.append(connection)


def starting(count):
    return [Member(f"new{index}", "decode", "starting", "127.0.0.1", 0, "sim", "") for index in range(count)]


def shed(connections):
    return [index for index, connection in enumerate(connections) if connection.is_shed]


def test_the_longest_idle_goes_first_then_the_unread_and_never_one_that_is_served(monkeypatch):
    limit, served = filled(monkeypatch)
    limit.note_unread(served[1]), limit.note_idle(served[3]), limit.note_idle(served[2])
    for expected in ([3], [2, 3], [1, 2, 3], [1, 2, 3]):
        limit.add(new := Connection())
        limit.note_busy(new)
        assert shed(served) == expected
    assert new.is_shed


def test_the_reserve_grows_with_the_workers(monkeypatch):
    limit, served = filled(monkeypatch)
    for connection in served[100:]:
        limit.note_idle(connection)
    membership = Membership(starting(200))
    assert limit.reserve_for(membership)
    assert shed(served) == list(range(100, 1100))
    assert not limit.reserve_for(membership)


def test_a_full_frontend_sheds_connections_and_then_takes_in_new_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(connection_limit, "raise_open_file_limit", lambda: 200)
    monkeypatch.setattr(connection_limit, "psutil", SimpleNamespace(Process=lambda: SimpleNamespace(num_fds=int)))
    with sim_cluster(make_checkpoint(tmp_path, None, TURNS), prefill=0) as server, ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(50)]
        assert httpx.get(f"{server.url}/health", verify=False).status_code == 200
        server.membership.workers += starting(6)
        server.publish()
        assert {status(connection) for connection in idle[:18]} == {503}
        wait_for(lambda: len(workers(server)) == 7)
