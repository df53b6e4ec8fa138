"""Looks into the Python environment that runs vLLM, without importing vLLM, which takes many seconds."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from os.path import exists, expanduser
from pathlib import Path

from kvrelay.core.errors import StartupError

OLDEST = (0, 32)
NEWEST = (0, 36)

_TIMEOUT_S = 20  # It takes a tenth of a second on a local disk.
_MARK = "kvrelay-probe:"  # A wrapper script or a sitecustomize may print too.
_FIX = "Give --vllm-python the interpreter that has vLLM, at a path that every worker's node has."

# Prints the version of each package that can be imported. Some builds are distributions of another name.
_PROBE = f"""
import sys
sys.path[:] = filter(None, sys.path)
import json, platform
from importlib import metadata, util

def version(*names):
    for name in names:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            pass
    return "unknown"

found = dict(python=platform.python_version())
for name in "vllm", "torch", "nixl", "nixl_rocm", "deep_ep":
    spec = util.find_spec(name)
    if spec and spec.origin:
        found[name] = version(name, name + "-cpu", name + "-cu13", name + "-cu12")
print("\\n{_MARK}" + json.dumps(found))
"""


@dataclass(frozen=True, slots=True)
class Environment:
    python: str  # The interpreter's path.
    versions: dict[str, str]  # Of "python", and of the packages that bear on vLLM and are installed.

    @property
    def nixl(self) -> str | None:
        return self.versions.get("nixl") or self.versions.get("nixl_rocm")


def check_vllm(python: str | None, needs_nixl: bool) -> str:
    """Returns the version of that interpreter's vLLM, or raises why a worker cannot run it. None is our own."""
    found = read_environment(python)
    pip = f"{shlex.quote(found.python)} -m pip install"
    install = f"{pip} 'vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}'"
    if (version := found.versions.get("vllm")) is None:
        if (other := _python_of_command()) not in (None, found.python):
            fix = f"The `vllm` command has it: give --vllm-python {other}"
        elif python is None:
            fix = "Install it in an environment of its own, and name that one's interpreter with --vllm-python."
        else:
            fix = f"Name another interpreter with --vllm-python, or run: {install}"
        raise StartupError(f"{found.python} has no vLLM. {fix}")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST <= release <= NEWEST:
        raise StartupError(
            f"{found.python} has vLLM {version}, and kvrelay runs {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}. "
            f"Name another interpreter with --vllm-python, or run: {install}"
        )
    if tuple(map(int, found.versions["python"].split(".")[:2])) < (3, 11):  # It runs a part of kvrelay too.
        raise StartupError(f"{found.python} is Python {found.versions['python']}, and kvrelay needs 3.11 or later.")
    if needs_nixl and not found.nixl:
        raise StartupError(
            f"{found.python} has no NIXL, which vLLM hands KV over with. Serve with --disagg never, or run: {pip} nixl"
        )
    return version


def read_environment(python: str | None) -> Environment:
    path = find_python(python)
    try:
        ended = subprocess.run(
            [path, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"{path} did not list its packages within {_TIMEOUT_S} s. {_FIX}") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be run: {error.strerror}. {_FIX}") from None
    if answer := re.search(f"^{_MARK}(.*)", ended.stdout, re.MULTILINE):
        return Environment(path, json.loads(answer[1]))
    cause = ended.stderr.strip().rpartition("\n")[2][:300] or f"it exited with {ended.returncode}"
    raise StartupError(f"{path} does not run as Python ({cause}). {_FIX}")


def find_python(python: str | None) -> str:
    """The path of `--vllm-python`. Links stay, since a virtual environment is known by its link."""
    if python is None:
        return sys.executable
    name = expanduser(python)  # noqa: PTH111 (Path's drops a leading ./, and raises for an unknown user.)
    if path := shutil.which(name):
        return str(Path(path).absolute())
    if "/" not in name:
        problem = "is not a program on the PATH"
    elif not exists(name):  # noqa: PTH110 (Path's raises if a folder above it is closed to us.)
        problem = "does not exist"
    elif Path(name).is_dir():
        problem = "is a folder. An environment's interpreter is its bin/python"
    else:
        problem = "is not executable"
    raise StartupError(f"--vllm-python {python} {problem}. {_FIX}")


def _python_of_command() -> str | None:
    """The interpreter of the `vllm` on the PATH, as in vLLM's image."""
    with suppress(OSError), Path(shutil.which("vllm") or os.devnull).open(errors="replace") as script:
        if named := re.fullmatch(r"#!(/\S*python[\d.]*)\n", script.readline(500)):
            return named[1]
    return None
