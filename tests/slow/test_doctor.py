"""`kvrelay doctor` and the link check, on real workers."""

import re

import httpx

from kvrelay.benchmarks.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.server import serve
from tests.clients import Stream, kvrelay, wait_until_idle


def test_with_no_cluster_a_trial_one_measures_nixl():
    report = kvrelay("doctor", "--name", "absent", "--transfer", "nixl").stdout
    assert float(re.search(r"w0 to w1 +nixl, ([\d.]+) GB/s, within a node", report)[1]) > 0
    assert "equal to the reference" in report and "No check failed." in report


def test_a_slow_link_is_announced_and_fails_readiness_when_a_fast_one_is_required(tmp_path):
    flags = "--require-fast-transfer --fast-transfer-gb-per-s 10000 --transfer nixl --disagg always --load-format dummy"
    with serve(str(write_checkpoint(tmp_path, TINY_LLAMA)), *flags.split()) as server:
        assert "WARNING    KV blocks move slowly" in server.log.read_text()
        health = httpx.get(f"{server.url}/health")
        assert health.status_code == 503 and "fallen back to TCP" in health.text
        assert httpx.get(f"{server.url}/live").is_success and Stream(server, max_tokens=3).read().done
        assert "1 check(s) failed." in kvrelay("doctor", "--port", server.url.rpartition(":")[2], status=1).stdout
        wait_until_idle(server)
