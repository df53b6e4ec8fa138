"""Every URL that is fetched here, or that must not be, leads to a server or a file of the test's own."""

import asyncio
import gzip
import socket
import ssl
import subprocess
import time
from unittest.mock import Mock

import pytest
from yarl import URL

from kvrelay.core.errors import OverloadedError
from kvrelay.core.images import fetch
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.media_domains import Domain
from tests.support.pictures import image_host

FILE = b"a picture's bytes"


@pytest.fixture
def host():
    with image_host({"/a.png": FILE}) as server:
        yield server


@pytest.fixture
def private():
    """A server that is not allowed."""
    with image_host({"/a.png": FILE}) as server:
        yield server
    assert server.requests == []


def get(url, *hosts, max_bytes=1000):
    return asyncio.run(fetch.fetch_image(url, [host.domain for host in hosts], max_bytes))


def refusal(url, *hosts, **options):
    with pytest.raises(ImageFileError) as caught:
        get(url, *hosts, **options)
    return str(caught.value)


def redirect(location, status=302, **headers):
    return status, {"Location": location, **headers}, b""


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        (
            "Img.Example",
            ["http://img.example/a", "https://IMG.example:443/"],
            ["http://img.example:443", "http://img.example:81", "http://a.img.example", "http://img.example.test"],
        ),
        ("img.example:81", ["http://img.example:81", "https://img.example:81"], ["http://img.example"]),
        ("img.example:80", ["http://img.example"], ["https://img.example"]),
        (
            "*.img.example",
            ["https://a.img.example", "https://a.b.img.example"],
            ["https://img.example", "https://aimg.example", "https://.img.example", "https://a.test%2f.img.example"],
        ),
        ("bücher.example", ["https://xn--bcher-kva.example", "https://BÜCHER.example"], ["https://bucher.example"]),
        ("[2001:db8::1]:81", ["http://[2001:db8::1]:81"], ["http://[2001:db8::2]:81"]),
    ],
)
def test_what_an_entry_allows(entry, allowed, refused):
    assert [url for url in allowed + refused if Domain.parse(entry).allows(URL(url))] == allowed


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "*.", "*.com", "*.0.1", "a.*.example", "*a.example", "https://a.example", "a.example/"),
        *("u@a.example", "a.example:x", "a.example:99999", "a b", ".example", "::1", "[x]"),
    ],
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(ValueError, match="like") as caught:
        Domain.parse(entry)
    assert repr(entry) in str(caught.value)


def test_an_allowed_url_is_fetched(host):
    assert get(f"{host.url}/a.png", host) == get(f" HTTP://{host.domain}/a.png#top\n", host) == FILE
    assert get(f"HTTP://{host.domain}/a.png#top", host) == FILE


def test_a_signed_url_is_sent_as_it_is_and_a_typed_one_is_escaped(host):
    signed = "/a%2Fb%7e/../c.png?Credential=a%2Fb%3D&Signature=x%2By%3a&size[]=1|2"
    host.routes |= {signed: b"signed", "/caf%C3%A9%20menu.png": b"typed", "/go": redirect(signed)}
    assert get(host.url + signed, host) == get(f" {host.url}{signed}\n", host) == b"signed"
    assert get(f"{host.url}/café menu.png", host) == b"typed"
    host.routes["/go"] = redirect(host.url + signed)
    assert get(f"{host.url}/go", host) == b"signed"


def test_by_default_nothing_is_fetched_and_the_error_says_how_to_allow_it(private):
    assert f"--allowed-media-domains {private.domain}." in refusal(f"{private.url}/a.png")


def test_another_port_is_another_host(host, private):
    message = refusal(f"{private.url}/a.png?token=secret", host)
    assert f"{private.domain}, which is not among this server's --allowed-media-domains" in message
    assert "secret" not in message


@pytest.mark.parametrize(
    "form",
    [
        "http://{host}@{private}/a.png",
        "http://{private}\\@{host}/a.png",
        "http://{private}#@{host}/a.png",
        "http://{private}?{host}/a.png",
        "http://{private}/{host}/a.png",
        "http://user:password@{host}/a.png",
        "http://@{host}/a.png",
        "ftp://{host}/a.png",
        "ws://{host}/a.png",
        "http:///{private}/a.png",
        "http://{host}x/a.png",
        "http://[{host}/a.png",
        "http://{host}/" + "a" * 9000,
    ],
    ids=lambda form: form[:40],
)
def test_a_url_that_only_looks_allowed_is_refused_also_in_a_redirect(host, private, form):
    url = form.format(host=host.domain, private=private.domain)
    refusal(url, host)
    assert host.requests == []
    host.routes["/go"] = redirect(url)
    refusal(f"{host.url}/go", host)
    assert [path for path, _ in host.requests if path == "/a.png"] == []


def test_no_url_reads_a_file(host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(FILE)
    for url in (file.as_uri(), str(file), f"file://{host.domain}{file}", ""):
        assert "No file on the server is read" in refusal(url, host) == refusal(url)
    host.routes["/go"] = redirect(file.as_uri())
    assert "redirects to must begin with http://" in refusal(f"{host.url}/go", host)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_redirects_are_followed_among_allowed_hosts_with_no_cookies(host, status):
    routes = {"/go": redirect("on", status, **{"Set-Cookie": "a=b"}), "/on": redirect(f"{host.url}/a.png", status)}
    with image_host(routes) as first:
        assert get(f"{first.url}/go", first, host) == FILE
    assert [headers["Cookie"] for _, headers in first.requests + host.requests] == [None] * 3


@pytest.mark.parametrize("scheme", ["http:", ""])
def test_a_redirect_to_another_host_is_not_followed(host, private, scheme):
    host.routes |= {"/go": redirect("/on"), "/on": redirect(f"{scheme}//{private.domain}/a.png")}
    assert f"redirects to {private.domain}, which is not" in refusal(f"{host.url}/go", host)


def test_a_loop_of_redirects_ends(host):
    host.routes["/go"] = redirect("/go")
    assert "more than 5 times" in refusal(f"{host.url}/go", host)
    assert len(host.requests) == 6


def test_proxy_variables_and_netrc_are_not_read(host, private, tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret")
    for name, value in {"http_proxy": private.url, "no_proxy": "", "NO_PROXY": "", "NETRC": str(netrc)}.items():
        monkeypatch.setenv(name, value)
    assert get(f"{host.url}/a.png", host) == FILE
    assert host.requests[0][1]["Authorization"] is None


def endless(piece, pause_s):
    def answer(handler):
        handler.send(200, {"Content-Length": None}, b"")
        while True:
            handler.wfile.write(piece)
            time.sleep(pause_s)

    return answer


@pytest.mark.parametrize(
    "answer",
    [
        bytes(1001),
        (200, {"Content-Length": 10**12}, b""),
        endless(bytes(600), 0),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(500_000))),
    ],
    ids=["long", "said to be long", "endless", "long once unpacked"],
)
def test_the_size_is_bounded(host, answer):
    host.routes["/big"] = answer
    assert "larger than 1,000 bytes" in refusal(f"{host.url}/big", host)


def test_a_file_of_the_largest_size_is_taken_also_in_gzip(host):
    host.routes |= {"/a": bytes(1000), "/b": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(1000)))}
    assert get(f"{host.url}/a", host) == get(f"{host.url}/b", host) == bytes(1000)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_caller_counts_the_bytes_and_may_stop_the_fetch(host, pack):
    file, counts = bytes(range(256)) * 1024, []
    host.routes["/a"] = 200, {"Content-Encoding": None if pack is bytes else "gzip"}, pack(file)
    assert asyncio.run(fetch.fetch_image(f"{host.url}/a", [host.domain], 10**6, counts.append)) == file
    assert sum(counts) == len(file) and max(counts) <= 2**16
    with pytest.raises(OverloadedError):
        asyncio.run(fetch.fetch_image(f"{host.url}/a", [host.domain], 10**6, Mock(side_effect=OverloadedError(""))))


def test_the_time_is_bounded_however_steadily_bytes_come(host, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_S", 0.1)
    host.routes["/slow"] = endless(b"x", 0.01)
    assert "within 0.1 s" in refusal(f"{host.url}/slow", host)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((403, {}, b"secret"), "HTTP 403"),
        ((302, {}, b""), "HTTP 302"),
        ((200, {"Content-Length": 100}, b"secret"), "cut short"),
        ((200, {"Content-Encoding": "gzip"}, b"secret"), "gzip"),
        (lambda handler: handler.wfile.write(b"secret\r\n"), "not HTTP"),
    ],
)
def test_a_bad_answer_is_named_and_not_quoted(host, answer, cause):
    host.routes["/secret"] = answer
    message = refusal(f"{host.url}/secret", host)
    assert cause in message and "secret" not in message


def test_a_host_that_is_down_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        domain = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ImageFileError, match=f"{domain}: it accepts no connection"):
            asyncio.run(fetch.fetch_image(f"http://{domain}/a.png", [domain], 1000))


def test_a_certificate_is_checked(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out crt"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    with image_host({"/a.png": FILE}, tls) as host:
        assert "TLS certificate" in refusal(f"{host.url}/a.png", host)
