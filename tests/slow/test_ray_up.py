"""The commands of the `ray up` page, with `hosts.yaml` and over SSH. The hosts borrow our packages."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from tests.deploy.support.nodes import command, needs_namespaces
from tests.deploy.support.ssh_hosts import HOME, SHARED, Hosts, needs_sshd
from tests.support.paths import ROOT

FILE = "deploy/ray/hosts.yaml"

pytestmark = [needs_namespaces, needs_sshd, pytest.mark.timeout(1800)]


def lend_dependencies(home):
    venv = home / "kvrelay/venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("pip", "ray", "serve"):
        script = Path(shutil.copy(command(name), venv / "bin"))
        script.write_text(f"#!{HOME}/kvrelay/venv/bin/python\n" + script.read_text().partition("\n")[2])


def build_wheel(checkout, version):
    project = checkout / "pyproject.toml"
    lines = project.read_text().splitlines(keepends=True)
    project.write_text("".join(f'version = "{version}"\n' if it.startswith("version =") else it for it in lines))
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", "dist", "."], cwd=checkout, check=True
    )


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(5)


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        small = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000", "RAY_enable_worker_prestart": "0"}
        ucx = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
        yield Hosts(stack, tmp_path, PYTHON=sys.executable, PIP_NO_INDEX="1", HF_HUB_OFFLINE="1", **small, **ucx)


def test_every_host_joins_serves_and_takes_a_new_version(hosts, tmp_path):
    own, head, *workers = map(hosts.add, range(1, 5))
    for address in (head, *workers):
        lend_dependencies(hosts.home(address))
    checkout = hosts.home(own) / "checkout"
    for name in subprocess.check_output(["git", "-C", ROOT, "ls-files"], text=True).splitlines():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
    text = (checkout / FILE).read_text().replace("HEAD_ADDRESS", head)
    (checkout / FILE).write_text(text.replace("WORKER_ADDRESS_1", workers[0]).replace("WORKER_ADDRESS_2", workers[1]))
    serve = yaml.safe_load((checkout / "deploy/ray/serve.yaml").read_text())
    args = serve["applications"][0]["args"]
    write_checkpoint(tmp_path / "model", TINY_LLAMA)
    args |= {"model": f"{SHARED}/model", "device": "cpu", "load-format": "dummy", "disagg": "always", "kv-blocks": 256}
    for role, address in zip(("prefill", "decode"), workers, strict=True):
        args |= {role: 1, f"{role}-tensor-parallel-size": 1, f"{role}-resources": {f"node:{address}": 0.01}}
    (checkout / "deploy/ray/serve.yaml").write_text(yaml.safe_dump(serve))
    for address in (own, head, *workers):
        hosts.boot(address)
    hosts.run(own, "mkdir -p .config/kvrelay; echo KVRELAY_API_KEY=sesame > .config/kvrelay/secrets.env")

    def ray(arguments):
        return hosts.run(own, f"cd checkout; ray {arguments}")

    def nodes():
        ray(f"exec {FILE} 'ray list nodes --format=json --filter=state=ALIVE > nodes.json'")
        return {node["node_ip"] for node in json.loads((hosts.home(head) / "nodes.json").read_text())}

    def versions():
        infos = (hosts.home(it).glob("kvrelay/venv/lib/*/site-packages/kvrelay-*") for it in (head, *workers))
        return [info.stem.removeprefix("kvrelay-") for found in infos for info in found]

    def runs_ray(address):
        return re.search("raylet|ray::|haproxy", hosts.run(address, "cat /proc/*/comm", check=False))

    def complete():
        body = json.dumps({"prompt": "a b c " * 20, "max_tokens": 4})
        curl = f"curl -s {head}:8000/v1/completions -H 'Authorization: Bearer sesame' --json '{body}'"
        reply = hosts.run(own, curl, check=False)
        return '"choices"' in reply and json.loads(reply)["kvrelay"]["transferred_tokens"]

    build_wheel(checkout, "1.0")
    assert "Usage stats collection is disabled" in ray(f"up -y {FILE}")
    until(lambda: nodes() == {head, *workers})
    assert versions() == ["1.0"] * 3
    until(lambda: "3 local.cluster.node" in ray(f"exec {FILE} 'ray status'"))

    build_wheel(checkout, "1.1")
    ray(f"up -y {FILE}")
    ray(f"exec {FILE} 'serve deploy ~/kvrelay/ray/serve.yaml'")  # Before the other hosts are back.
    until(complete)
    assert versions() == ["1.1"] * 3
    assert "RUNNING" in ray(f"exec {FILE} 'serve status'")
    assert "between nodes" in ray(f"exec {FILE} 'COLUMNS=200 kvrelay doctor --ray-address auto'")

    (checkout / "deploy/ray/serve.yaml").write_text(edited := f"{yaml.safe_dump(serve)}# Edited.")
    ray(f"rsync-up {FILE} deploy/ray/serve.yaml '~/kvrelay/ray/'")
    assert (hosts.home(head) / "kvrelay/ray/serve.yaml").read_text() == edited

    hosts.switch_off(workers[1])
    until(lambda: workers[1] not in nodes())
    hosts.boot(workers[1])
    until(lambda: workers[1] in nodes())
    until(complete)

    ray(f"down -y {FILE}")
    until(lambda: not any(map(runs_ray, (head, *workers))))
