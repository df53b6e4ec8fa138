"""A wheel and a git URL, each installed into a new environment outside the checkout. They install the last commit."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path)  # Gigabytes.


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def check_that_it_serves(venv, model):
    """Also checks what is not Python, and so is easily left out of a wheel."""
    (package,) = venv.glob("lib/*/site-packages/kvrelay")
    assert (package / "workers/kernels/cpu/c/kernels.c").is_file()
    assert not {"frontend", "workers", "deploy", "tests"} & {path.name for path in package.parent.iterdir()}
    run(venv / "bin/python", "-c", "from kvrelay.deploy.serve_app import build")
    command = [venv / "bin/kvrelay", "serve", model.path, "--port", "0", "--disagg", "always"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            for line in server.stdout:
                print(line, end="")
                if ready := re.search(r"is ready at (\S+) ", line):
                    break
            else:
                pytest.fail("It did not start.")
            with httpx.Client(base_url=ready[1], timeout=120) as client:
                body = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
                reply = client.post("/v1/completions", json=body).raise_for_status().json()
                assert "Paris" in reply["choices"][0]["text"]
                assert reply["kvrelay"]["transferred_tokens"]
                page = client.get("/").raise_for_status()
                assert page.headers["content-type"].startswith("text/html")
                assert "<script" in page.text
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()
    assert server.returncode == 0


def test_what_the_image_is_given_builds_a_wheel_with_every_file(folder):
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    given = [f":(glob){rule[1:]}" if "*" in rule else rule[1:] for rule in rules if rule.startswith("!")]
    run("git", "-C", ROOT, "archive", "-o", folder / "context.tar", "HEAD", *given)
    run("tar", "-xf", "context.tar", "--one-top-level")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./context")
    code = [link.name for link in (ROOT / "kvrelay").iterdir() if link.is_symlink()]
    listing = ["git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", *code]
    files = subprocess.check_output(listing, text=True).split()
    wanted = {f"kvrelay/{file}" for file in files if not re.match("deploy/(helm/|ray/|Dockerfile)", file)}
    assert {"kvrelay/workers/kernels/cpu/c/kernels.c", "kvrelay/frontend/monitoring/page/index.html"} < wanted
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        assert wanted - set(wheel.namelist()) == set()


def test_a_wheel_installs_and_serves(folder, smollm):
    """By the script that `ray up` runs on each node."""
    run("git", "clone", "-q", ROOT, "source")
    node = folder / "home/kvrelay"
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", node / "dist", "./source")
    shutil.copy("source/constraints.txt", node)
    shutil.copy("source/pyproject.toml", node)
    shutil.copytree("source/deploy/ray", node / "ray")
    shutil.rmtree("source")
    pip_settings = {"XDG_CONFIG_HOME": Path.home() / ".config", "XDG_CACHE_HOME": Path.home() / ".cache"}
    run("bash", node / "ray/setup.sh", env=pip_settings | os.environ | {"HOME": node.parent, "PYTHON": sys.executable})
    assert "node.env" in (node.parent / ".bashrc").read_text()
    check_that_it_serves(node / "venv", smollm)


def test_a_git_url_installs_and_serves(folder, smollm):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}")
    check_that_it_serves(folder / "venv", smollm)
