"""One real cluster on the simulated engine, which loses each kind of process in turn. tests/slow has the rest."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.deploy.runtime.health import POLL_S, Silence
from tests.deploy.support.timed_faults import freeze
from tests.support.clients import Stream, member, survivors, wait_for, wait_for_restart, wait_until_idle

SCRIPT = " ".join(map(str, range(60)))


def test_every_kind_of_process_comes_back_and_sigkill_leaves_nothing(tiny_model):
    flags = ["--engine", "sim", "--disagg", "always", "--worker-timeout-s", "4", "--sim-token-ms", "5"]
    with serve(tiny_model, *flags) as server:

        def start_stream():
            return Stream(server, sim_output=SCRIPT, max_tokens=1000).read(1)

        # With the controller gone, streams go on and migrate. Its successor finds the worker dead.
        prefill, decode, frontend = (member(server, name) for name in ("w0", "w1", "f0"))
        stream = start_stream()
        server.controller().kill()
        os.kill(decode["pid"], signal.SIGKILL)
        assert stream.read().text == SCRIPT and stream.done
        again = wait_for_restart(server, decode)
        assert (again["restarts"], again["kv_blocks"]["total"]) == (1, decode["kv_blocks"]["total"])
        assert [member(server, name)["pid"] for name in ("w0", "f0")] == [prefill["pid"], frontend["pid"]]

        # A frozen worker and a frozen frontend are killed, and the port is served again.
        orphan = Stream(server, max_tokens=100_000).read(2)
        frozen = [psutil.Process(entry["pid"]) for entry in (prefill, frontend)]
        for process in frozen:
            process.suspend()
        with pytest.raises(httpx.TransportError):
            orphan.read()
        assert [wait_for_restart(server, entry)["restarts"] for entry in (frontend, prefill)] == [1, 1]
        assert not survivors(frozen)
        wait_for(lambda: len(wait_until_idle(server)) == 2)  # The new frontend may not have heard from w1 yet.
        assert start_stream().read().chunks[-1]["kvrelay"]["prefill_worker"] == "w0"
        assert member(server, "w1")["pid"] == again["pid"]

        processes = server.processes()
        scratch = Path(next(p.cmdline()[-1] for p in survivors(processes) if "kvrelay-sweeper" in p.cmdline()))
        # The system wakes a stopped process whose parent dies, with a hang-up. One that is still stopping is missed.
        freeze(psutil.Process(again["pid"]))
        server.process.kill()
        try:
            wait_for(lambda: not survivors(processes) and not scratch.exists())
        finally:
            for process in survivors(processes):
                with suppress(psutil.Error):
                    process.kill()
        assert "Traceback" not in server.log.read_text()


def test_a_listeners_own_stall_is_not_silence():
    now = [0.0]
    silence = Silence(10, lambda: now[0])

    def after(seconds):
        now[0] += seconds
        return silence.is_too_long()

    assert not after(3600)
    silence.end()
    assert [after(POLL_S) for _ in range(int(10 / POLL_S) + 1)][-2:] == [False, True]
