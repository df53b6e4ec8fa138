import pytest

from kvrelay.cli.batch import job, server_watch
from tests.cli.batch.jobs import AnsweringServer, Files


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def server():
    with AnsweringServer() as server:
        yield server


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(job, "_BACKOFF_S", (0.001,) * len(job._BACKOFF_S))
    monkeypatch.setattr(server_watch, "_PROBE_EVERY_S", 0.01)
