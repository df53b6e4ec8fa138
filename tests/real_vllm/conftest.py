"""Whole clusters on real vLLM, with SmolLM2 in float32. Run them with `make test-vllm`."""

import os

import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.real_vllm.scenes import REQUESTS, finish
from tests.support.clients import Stream


@pytest.fixture(scope="session")
def engine_flags():
    python = os.environ.get("VLLM_PYTHON") or pytest.fail("VLLM_PYTHON must name an interpreter that has vLLM.")
    limits = "--dtype float32 --max-model-len 2048 --kv-blocks 64 --enforce-eager"
    return ["--engine", "vllm", "--vllm-python", python, *limits.split()]


@pytest.fixture(scope="session")
def native(smollm):
    """The native engine's reply to each of `REQUESTS`."""
    with serve(str(smollm.path), "--dtype", "float32", "--device", "cpu", "--prefill", "0") as server:
        return {name: finish(Stream(server, **request)) for name, request in REQUESTS.items()}
