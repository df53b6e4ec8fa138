"""`status`, `scale` and `doctor` mean the same cluster by the same flags."""

import pytest

from kvrelay.cli.commands import find_cluster
from kvrelay.cli.flags.admin_settings import ClusterChoice
from kvrelay.core.errors import StartupError
from kvrelay.deploy.runtime.local_ray import Access
from tests.cli.scripted import kvrelay


@pytest.fixture
def running(monkeypatch):
    """Declares this user's clusters, as (name, host, port)."""

    def declare(*clusters):
        found = [Access(name, port, 0, f"ray-of-{port}", "token", host) for name, host, port in clusters]
        monkeypatch.setattr(find_cluster, "find_private_rays", lambda: found)

    return declare


@pytest.mark.parametrize(
    ("flags", "url"),
    [
        ({}, "http://127.0.0.1:8000"),
        ({"name": "b"}, "http://[::1]:3"),
        ({"port": 3}, "http://[::1]:3"),
        ({"port": 2}, "http://127.0.0.1:2"),
        ({"url": "localhost:3"}, "http://localhost:3/v1"),
        ({"url": "http://127.0.0.1:2/"}, "http://127.0.0.1:2/v1"),
    ],
)
def test_the_same_flags_give_a_clusters_api_and_its_ray(running, flags, url):
    running(("kvrelay", "::", 2), ("b", "::1", 3), ("kvrelay", "127.0.0.1", 8000))
    assert find_cluster.find_url(choice := ClusterChoice(**flags)) == url
    assert find_cluster._own_cluster(choice).address == f"ray-of-{url.removesuffix('/v1').rpartition(':')[2]}"


def test_another_machines_url_is_not_taken_for_a_cluster_here(running):
    running(("kvrelay", "0.0.0.0", 8000))
    with find_cluster.find_controller(choice := ClusterChoice(url="llm.example:8000")) as controller:
        assert controller is None
    with pytest.raises(StartupError, match=r"No cluster at http://llm\.example:8000.*--ray-address"):
        raise find_cluster.not_found(choice)


def test_status_finds_the_only_cluster_on_any_port(running, cluster):
    running(("mine", "127.0.0.1", cluster.port))
    assert kvrelay("status").exit_code == 0
    running()
    assert kvrelay("status", "--port", cluster.port, env={"KVRELAY_RAY_ADDRESS": "no address"}).exit_code == 0


@pytest.mark.parametrize("command", [["status"], ["scale", "--decode", 2]], ids=lambda it: it[0])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "Several clusters run on this machine. Choose one with --port: 1, 2."),
        (["--name", "other"], "No cluster named 'other' runs on this machine"),
        (["--port", 1, "--url", "localhost:2"], "Give only one of --url, --port and --ray-address"),
        (["--ray-address", "ray://a:1"], "should be auto, or"),
    ],
)
def test_both_refuse_in_the_same_words(running, command, flags, words):
    running(("kvrelay", "127.0.0.1", 1), ("kvrelay", "127.0.0.1", 2))
    result = kvrelay(*command, *flags)
    assert result.exit_code == 1 and words in result.stderr
