from kvrelay.core import wire
from kvrelay.frontend import connection_limit
from kvrelay.frontend.connection_limit import ConnectionLimit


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
    workers = [wire.Member(f"w{index}", "decode", "starting", "127.0.0.1", 0, "sim", "") for index in range(200)]
    assert limit.reserve_for(wire.Membership(workers))
    assert shed(served) == list(range(100, 1100))
    assert not limit.reserve_for(wire.Membership(workers))
