"""The C kernels as they are built for processors with narrower vectors than this one's."""

import os
import platform
import subprocess
import sys

import pytest


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_their_tests_pass(flag):
    files = [f"tests/workers/kernels/test_{name}.py" for name in ("compiled", "cpu_packed", "cpu_layer_state")]
    command = [sys.executable, "-m", "pytest", "-q", *files]
    result = subprocess.run(command, env=os.environ | {"CC": f"cc {flag}"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
