"""Starts each system with KV routing, 2 prefill and 2 decode workers that only pretend, and blocks of 16 tokens."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import psutil

from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.ports import bind

MODEL_NAME = "model"

_POOL_BLOCKS = 2**15  # In each worker.
_MAX_RUNNING = 1024
_START_TIMEOUT_S = 240
_PROXY_SETTLING_S = 3  # HAProxy takes up a new frontend by starting a new process.
_NO_DELAY = 1_000_000
_QUIET = "warn"  # By default Dynamo logs several lines for each request, and kvrelay none. Two of them remain.
_MOCKER_STEP_MS = 6.0  # What its timing model gives for a decode step while the pool is nearly empty.


@dataclass(frozen=True, slots=True)
class System:
    name: str
    url: str
    processes: list[psutil.Process]  # Those that a token passes through, after its worker.
    key: str | None = None


@contextmanager
def kvrelay(
    model: Path,
    token_ms: int,
    ingress: str = "direct",
    more: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    key: str | None = None,
) -> Iterator[System]:
    """`more` are further flags."""
    flags = (
        f"--served-model-name {MODEL_NAME} --engine sim --prefill 2 --decode 2 --router kv --disagg always "
        f"--block-size 16 --kv-blocks {_POOL_BLOCKS} --max-num-seqs {_MAX_RUNNING} --sim-token-ms {token_ms} "
        f"--sim-prefill-tokens-per-s {_NO_DELAY * 1000} --ingress {ingress}"
    )
    with serve(str(model), *flags.split(), *more, env=env) as server:
        [frontend] = fetch(server.url, "../cluster", key=key)["frontends"]
        processes = [psutil.Process(frontend["pid"])]
        if ingress == "serve":
            time.sleep(_PROXY_SETTLING_S)
            processes += [it for it in server.processes() if "haproxy" in " ".join(it.cmdline()[:1]).lower()]
        yield System("kvrelay on Serve" if ingress == "serve" else "kvrelay", server.url, processes, key)


@contextmanager
def with_tenants(model: Path, token_ms: int) -> Iterator[System]:
    """With the access log, and a tenant that has all three limits and reaches none."""
    limits = f"requests-per-minute: {10**9}, tokens-per-minute: {10**12}, max-concurrent: {10**6}"
    with tempfile.NamedTemporaryFile("w") as file:
        print(f"version: 1\ntenants:\n  team: {{keys: [team], admin: true, {limits}}}", file=file, flush=True)
        with kvrelay(model, token_ms, more=["--tenants-file", file.name, "--access-log"], key="team") as system:
            yield replace(system, name="with tenants")


@contextmanager
def dynamo(python: str, model: Path, token_ms: int) -> Iterator[System]:
    """`python` is an interpreter that has ai-dynamo."""
    with bind("127.0.0.1", 0, shared=False) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as store, tempfile.NamedTemporaryFile() as log, ExitStack() as stack:

        def start(module: str, flags: str, *more: str) -> subprocess.Popen[bytes]:
            command = [python, "-m", module, "--discovery-backend", "file", *flags.split(), *more]
            return stack.enter_context(_running(command, {"DYN_FILE_KV": store, "DYN_LOG": _QUIET}, log))

        frontend = start("dynamo.frontend", f"--http-host 127.0.0.1 --http-port {port} --router-mode kv")
        processes = [frontend]
        for role in ("prefill", "decode"):
            speedup = _MOCKER_STEP_MS / token_ms if token_ms and role == "decode" else _NO_DELAY
            flags = (
                f"--model-name {MODEL_NAME} --num-workers 2 --disaggregation-mode {role} --speedup-ratio {speedup} "
                f"--block-size 16 --num-gpu-blocks-override {_POOL_BLOCKS} --max-num-seqs {_MAX_RUNNING}"
            )
            processes.append(start("dynamo.mocker", flags, "--model-path", str(model)))
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
        try:
            while not _is_whole(url):
                if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                    raise RuntimeError("Dynamo did not become ready.")
                time.sleep(0.5)
            yield System("Dynamo", url, [psutil.Process(frontend.pid)])
        except Exception as error:
            error.add_note(f"Dynamo's log:\n{Path(log.name).read_text()[-4000:]}")
            raise


def _is_whole(url: str) -> bool:
    """Whether it has found all four workers, and answers."""
    body = {"model": MODEL_NAME, "prompt": "Hello", "max_tokens": 2}
    with suppress(ReplyError):
        instances = fetch(url, "../health", timeout_s=5).get("instances", [])
        workers = [instance for instance in instances if instance["endpoint"] == "generate"]
        return len(workers) == 4 and bool(fetch(url, "completions", body, timeout_s=5))
    return False


@contextmanager
def _running(command: list[str], env: dict[str, str], log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log, cwd=env["DYN_FILE_KV"]) as process:
        try:
            yield process
        finally:
            process.kill()
