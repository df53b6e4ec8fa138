"""`kvrelay doctor` and the link check, on real workers."""

import re
import subprocess
from pathlib import Path

import httpx
import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import command, needs_namespaces
from tests.deploy.support.rdma_cards import write_cards
from tests.support.clients import Stream, kvrelay, wait_until_idle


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


@needs_namespaces
@pytest.mark.skipif(Path("/sys/class/infiniband").exists(), reason="libibverbs would ask the kernel for its cards")
def test_the_cards_that_nixls_own_verbs_do_not_list_are_named(tmp_path):
    write_cards(tmp_path, mlx5_0="mlx5_core", bnxt_re0="bnxt_en")
    with_the_cards = """
        mkdir dev && mount --rbind /dev dev && mount -t tmpfs none /dev && ln -s "$PWD"/dev/* "$PWD/infiniband" /dev
        SYSFS_PATH=$PWD/sys COLUMNS=300 exec "$@"
    """
    doctor = [command("kvrelay"), "doctor", "--name", "absent", "--transfer", "nixl"]
    run = ["unshare", "--mount", "bash", "-ec", with_the_cards, "bash", *doctor]
    report = subprocess.check_output(run, cwd=tmp_path, text=True)
    assert re.findall(r"note +(w\d) +NIXL has no driver for the RDMA card\(s\) (.*?)\. ", report) == [
        ("w0", "bnxt_re0 (bnxt_en)"),
        ("w1", "bnxt_re0 (bnxt_en)"),
    ]
