"""Runs `transformers serve --continuous-batching` from an environment of its own, as a peer to measure."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.server import Server

FULL_LENGTH = {"generation_config": json.dumps({"eos_token_id": -1})}  # It refuses `ignore_eos`.

_BLOCK_TOKENS = 256
_TIMEOUT_S = 240


@contextmanager
def serve_transformers(venv: Path, model: Path, streams: int, tokens: int) -> Iterator[Server]:
    """Its pool holds twice `streams` of `tokens` each. Left to itself, it takes most of the machine's memory."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    blocks = 2 * streams * -(-tokens // _BLOCK_TOKENS)
    flags = f"--continuous-batching --device cpu --dtype float32 --host 127.0.0.1 --port {port}"
    flags += f" --cb-block-size {_BLOCK_TOKENS} --cb-num-blocks {blocks} --cb-max-batch-tokens 512"
    offline = {f"HF_HUB_{name}": "1" for name in ("OFFLINE", "DISABLE_UPDATE_CHECK", "DISABLE_PROGRESS_BARS")}
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        url, log, started = f"http://127.0.0.1:{port}", Path(output.name), time.monotonic()
        command = [str(venv / "bin" / "transformers"), "serve", str(model), *flags.split()]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | offline, process_group=0)
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() - started > _TIMEOUT_S:
                    raise RuntimeError("transformers serve did not become ready.")
                time.sleep(0.1)
            yield Server(url, process, log, time.monotonic() - started)
        except Exception as error:
            error.add_note(f"The log of transformers serve:\n{log.read_text()[-4000:]}")
            raise
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(ReplyError):
        fetch(url, "../health", timeout_s=5)
        return True
    return False
