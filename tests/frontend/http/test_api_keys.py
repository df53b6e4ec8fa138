"""--api-key-file: what it may hold, and what happens when it changes."""

import os

import pytest
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.frontend.api.errors import encode_error
from kvrelay.frontend.http.api_keys import ApiKeys
from kvrelay.frontend.http.middleware import Middleware

CANDIDATES = ["", "sk-a", "sk-b", "sk-c", "#sk-c", "sk é"]
BAD = [
    (b"", "holds no key"),
    (b"\xef\xbb\xbf \r\n", "holds no key"),
    (b"[]", "holds no key"),
    (b"#sk-c\n", "only comments"),
    (b'["sk-c", " "]', "is empty"),
    (b'["sk-c", "sk', "not a JSON list"),
    (b"[sk-c, sk-b]", "not a JSON list"),
    (b'["sk-c", 1]', "not a JSON list"),
    (b'{"keys":["sk-c"]}', "line 1 should be one key"),
    (b'"sk-c"', "line 1 should be one key"),
    (b"\nsk-b\nsk-c # Ann's", "line 3 should be one key"),
    (b"sk-c\xe9", "not UTF-8 or UTF-16"),
    pytest.param(b"sk-c\n" * 2**18, "larger than 1 MiB", id="large"),
]


class Watched:
    def __init__(self, file, **settings):
        self.now = 0
        self.keys = ApiKeys(ServeConfig(model="m", api_key_file=str(file), **settings), lambda: self.now)

    def accepted(self, after_s=1):
        self.now += after_s
        return [key for key in CANDIDATES if self.keys.owner(key.encode())]


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "keys").write_text("sk-a")
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("sk-a", ["sk-a"]),
        ("\r\n sk-a \t\r\n\r\n#sk-c\rsk-b\xa0\n", ["sk-a", "sk-b"]),
        ('\r\n[\r\n  "sk-a",\r\n  "#sk-c", "sk é"\r\n]\r\n', ["sk-a", "#sk-c", "sk é"]),
    ],
)
def test_a_file_is_read_as_people_save_it(file, text, keys, encoding):
    file.write_bytes(text.encode(encoding))
    assert Watched(file).accepted() == keys


@pytest.mark.parametrize(("content", "words"), BAD)
def test_bad_content_stops_a_start_and_later_changes_nothing(file, content, words, caplog):
    watched = Watched(file)
    file.write_bytes(content)
    with pytest.raises(StartupError, match=f"--api-key-file {file}: .*{words}") as refusal:
        Watched(file, api_key="sk-b")
    assert watched.accepted() == watched.accepted() == ["sk-a"]
    assert caplog.messages == [f"{refusal.value} Its earlier keys stay in use."]
    assert "sk-" not in caplog.text.replace(str(file), "")


@pytest.mark.parametrize(
    ("make", "words"), [(str, "No such file"), (os.mkdir, "not a regular file"), (os.mkfifo, "not a regular file")]
)
def test_a_path_that_is_no_file_stops_a_start(tmp_path, make, words):
    make(tmp_path / "keys")
    with pytest.raises(StartupError, match=words):
        Watched(tmp_path / "keys")


def test_a_change_counts_after_a_second_even_with_the_same_size_and_time(file):
    watched, before = Watched(file, api_key="sk-c"), file.stat()
    file.write_text("sk-b")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    watched.now = 0.5
    assert watched.keys.owner(b"sk-a")
    assert watched.accepted(after_s=0.5) == ["sk-b", "sk-c"]


def test_a_new_key_counts_at_once_and_wrong_ones_do_not_read_the_file_each_time(file):
    watched = Watched(file)
    file.write_text("sk-a\nsk-b")
    assert watched.accepted(after_s=0.001) == ["sk-a"]
    assert watched.accepted(after_s=0.03) == ["sk-a", "sk-b"]


def test_it_follows_the_link_that_the_kubelet_moves(tmp_path):
    def publish(key):
        (tmp_path / f"..{key}").mkdir()
        (tmp_path / f"..{key}/keys").write_text(key)
        (tmp_path / "..data_tmp").symlink_to(f"..{key}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("sk-a")
    (tmp_path / "keys").symlink_to("..data/keys")
    watched = Watched(tmp_path / "keys")
    publish("sk-b")
    assert watched.accepted() == ["sk-b"]


def test_each_absence_is_logged_once_and_so_is_the_return(file, caplog):
    watched = Watched(file)
    for _ in range(2):
        away = file.rename(file.with_suffix(".old"))
        assert watched.accepted() == watched.accepted() == ["sk-a"]
        away.rename(file)
        assert watched.accepted() == watched.accepted() == ["sk-a"]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"] * 2


def test_a_file_alone_closes_the_api_and_lifts_the_rule_on_host_names(file):
    app = Middleware(ServeConfig(model="m", api_key_file=str(file)), [Route("/", Response())], [], id, encode_error)
    http = TestClient(app, base_url="http://llm.example")
    offers = [{}, {"x-api-key": "sk-b"}, {"x-api-key": "sk-a"}, {"authorization": "Bearer sk-a"}]
    assert [http.get("/", headers=it).status_code for it in offers] == [401, 401, 200, 200]
