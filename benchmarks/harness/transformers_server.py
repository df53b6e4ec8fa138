"""Runs `transformers serve --continuous-batching` from an environment of its own, as a peer to measure."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from kvrelay.benchmarks.harness.peer_server import serve_peer
from kvrelay.benchmarks.harness.server import Server

FULL_LENGTH = {"generation_config": json.dumps({"eos_token_id": -1})}  # It refuses `ignore_eos`.

_BLOCK_TOKENS = 256


def serve_transformers(venv: Path, model: Path, streams: int, tokens: int) -> AbstractContextManager[Server]:
    """Its pool holds twice `streams` of `tokens` each. Left to itself, it takes most of the machine's memory."""
    blocks = 2 * streams * -(-tokens // _BLOCK_TOKENS)
    flags = "--continuous-batching --device cpu --dtype float32 --host 127.0.0.1"
    flags += f" --cb-block-size {_BLOCK_TOKENS} --cb-num-blocks {blocks} --cb-max-batch-tokens 512"
    offline = {f"HF_HUB_{name}": "1" for name in ("OFFLINE", "DISABLE_UPDATE_CHECK", "DISABLE_PROGRESS_BARS")}
    command = [str(venv / "bin" / "transformers"), "serve", str(model), *flags.split()]
    return serve_peer("transformers serve", command, offline, timeout_s=240)
