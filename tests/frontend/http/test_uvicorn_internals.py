"""uvicorn's undocumented classes still have what our subclasses override, read and set. No socket is opened."""

import inspect
import re
from pkgutil import resolve_name

import pytest
import uvicorn

PROTOCOL = "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol"
CYCLE = "uvicorn.protocols.http.httptools_impl:RequestResponseCycle"
FLOW = "uvicorn.protocols.http.flow_control:FlowControl"

USED = {
    PROTOCOL: """
        connection_made connection_lost data_received pause_writing resume_writing timeout_keep_alive_handler
        on_message_begin on_headers_complete on_body on_message_complete on_response_complete
        _unset_keepalive_if_required timeout_keep_alive timeout_keep_alive_task
        cycle expect_100_continue flow headers loop parser pipeline scope transport url
    """,
    CYCLE: """
        send body chunked_encoding disconnected expected_content_length keep_alive message_event more_body
        response_complete response_started scope waiting_for_100_continue
    """,
    FLOW: "resume_reading write_paused",
    "uvicorn:Server": "startup force_exit server_state should_exit started",
    "uvicorn.server:ServerState": "connections",
}


def own_names(kind):
    """What the class itself defines or assigns. Setting or overriding a name that has gone would fail silently."""
    return {*vars(kind), *re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(kind))}


@pytest.mark.parametrize("owner", USED)
def test_uvicorn_has_the_names(owner):
    try:
        moved = [f"{owner}.{name}" for name in sorted(set(USED[owner].split()) - own_names(resolve_name(owner)))]
    except (ImportError, AttributeError):
        moved = [owner]
    assert not moved, f"uvicorn {uvicorn.__version__} no longer has {moved}. Adapt frontend/http/uvicorn_internals.py."


@pytest.mark.parametrize(
    ("ours", "base"), [("BoundedHttp", PROTOCOL), ("ClosingCycle", CYCLE), ("Server", "uvicorn:Server")]
)
def test_our_subclasses_override_only_the_listed_names(ours, base):
    ours = resolve_name(f"kvrelay.frontend.http.uvicorn_internals:{ours}")
    shared = {name for name in own_names(ours) & own_names(resolve_name(base)) if not name.startswith("__")}
    assert not (unlisted := shared - set(USED[base].split())), f"{base} has {sorted(unlisted)} too."
