"""`setup.sh` and the image's install step, run by a real pip on stand-in wheels. test_install.py has the real ones."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kvrelay.core.vllm.environment import check_vllm
from tests.support.paths import ROOT

DEPLOY = ROOT / "deploy"


def write_wheel(folder, name, version, *requires, text=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: traces"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"says = {text or version!r}")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {it}" for it in requires]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")


class Node:
    """Its default index has torch for CUDA 13, and `other_index` has only torch, for CUDA 12."""

    def __init__(self, home):
        self.folder = home / "kvrelay"
        self.folder.mkdir()
        (self.folder / "constraints.txt").write_text("torch==2.13.0\n")
        for name in ("nixl", "cuda12", "cuda13", "extra"):
            write_wheel(home / "default", name, "1")
        write_wheel(home / "default", "torch", "2.13.0", "cuda13")
        for version in ("2.13.0+cu126", "2.14.0+cu126"):
            write_wheel(home / "other/torch", "torch", version, "cuda12")
        links = (f'<a href="{it.name}">{it.name}</a>' for it in (home / "other/torch").iterdir())
        (home / "other/torch/index.html").write_text("".join(list(links)))
        self.other_index = (home / "other").as_uri()
        self._env = {
            "HOME": str(home),
            "PATH": f"{self.folder}/venv/bin:{Path(sys.executable).parent}:/usr/bin:/bin",  # As node.env leaves it.
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": (home / "empty").as_uri(),
            "PIP_FIND_LINKS": str(home / "default"),
        }

    def check_out(self, version):
        project = f'[project]\nversion = "{version}"\ndependencies = ["torch", "nixl"]\n'
        (self.folder / "pyproject.toml").write_text(project + 'optional-dependencies.traces = ["extra"]\n')

    def run(self, *command, status=0, **variables):
        ended = subprocess.run(command, cwd=self.folder, env=self._env | variables, capture_output=True, text=True)
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended.stderr if status else ended.stdout.strip()

    def set_up(self, **options):
        return self.run("bash", DEPLOY / "ray/setup.sh", **options)

    def says(self, module):
        return self.run("venv/bin/python", "-c", f"import {module}; print({module}.says)")

    def cuda_packages(self):
        return re.findall(r"cuda\d+", self.run("venv/bin/pip", "freeze"))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_the_checkouts_version_is_installed_whatever_other_wheels_were_sent(node):
    dist = node.folder / "dist"
    write_wheel(dist, "kvrelay", "0.1.0")
    node.set_up()  # With a cluster file that mounts no pyproject.toml.
    assert node.says("kvrelay") == "0.1.0"
    write_wheel(dist, "kvrelay", "0.2.0")
    assert "~/kvrelay/pyproject.toml" in node.set_up(status=1)

    node.check_out("0.2.0")
    node.set_up()
    assert node.says("kvrelay") == "0.2.0"

    write_wheel(dist, "kvrelay", "0.2.0", 'extra; extra == "traces"', text="rebuilt")
    node.set_up()
    assert (node.says("kvrelay"), node.says("extra")) == ("rebuilt", "1")

    node.check_out("0.1.0")
    node.set_up()
    assert node.says("kvrelay") == "0.1.0"

    node.check_out("0.3.0")
    assert "no kvrelay-0.3.0 wheel" in node.set_up(status=1)
    assert "Python 3.11 or 3.12" in node.set_up(status=1, PYTHON="false")


def test_a_node_changes_to_another_build_of_torch_and_back(node):
    write_wheel(node.folder / "dist", "kvrelay", "0.1.0", "torch")
    for index, torch, cuda in [("", "2.13.0", "cuda13"), (node.other_index, "2.13.0+cu126", "cuda12")] * 2:
        node.set_up(TORCH_INDEX_URL=index)
        assert (node.says("torch"), node.cuda_packages()) == (torch, [cuda])
    (node.folder / "venv/kept").touch()
    node.set_up(TORCH_INDEX_URL=node.other_index)
    assert (node.folder / "venv/kept").exists()


def test_vllm_gets_an_environment_of_its_own_which_a_new_version_replaces(node):
    write_wheel(node.folder / "dist", "kvrelay", "0.1.0", "torch")
    index = node.folder.parent / "default"
    write_wheel(index, "torch", "2.15.0")
    write_wheel(index, "vllm", "0.32.0", "torch==2.15.0", "cuda12")
    write_wheel(index, "vllm", "0.33.0", "torch==2.15.0")
    node.set_up()
    assert not (node.folder / "vllm").exists()
    for version in "0.32.0", "0.33.0":
        node.set_up(VLLM=version)
        assert check_vllm(str(node.folder / "vllm/bin/python"), needs_nixl=True) == version
    assert node.run("vllm/bin/pip", "freeze").split() == ["nixl==1", "torch==2.15.0", "vllm==0.33.0"]
    assert node.says("torch") == "2.13.0"


@pytest.mark.parametrize("target", [0, 1], ids=["vllm", "default"])
@pytest.mark.parametrize(("chosen", "torch", "cuda"), [(False, "2.13.0", "cuda13"), (True, "2.13.0+cu126", "cuda12")])
def test_the_image_takes_torch_from_the_given_index(node, target, chosen, torch, cuda):
    dockerfile = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    step = re.findall(r"^ARG TORCH_INDEX_URL=$.*?^RUN cd /opt/kvrelay +&&(.*?)$", dockerfile, re.M | re.S)[target]
    node.check_out("0.1.0")
    node.run(sys.executable, "-m", "venv", "venv")
    node.run("sh", "-c", step, TORCH_INDEX_URL=node.other_index if chosen else "")
    assert (node.says("torch"), node.cuda_packages()) == (torch, [cuda])
    assert node.says("extra") == "1"  # For traces.


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
@pytest.mark.parametrize(
    ("cuda", "said"), [("12.6", "/nixl_cu12/"), ("13.0", "/nixl_cu13/"), ("11.8", "nixl-cu11 is not")]
)
def test_nixl_loads_the_build_for_torchs_cuda_or_fails(tmp_path, cuda, said):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("class Tensor: ...")
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    command = [sys.executable, "-c", "import nixl; print(nixl._bindings.__file__)"]
    assert (
        said
        in subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    )
