import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and NIXL")
def test_the_gpu_check_runs_as_a_rehearsal():
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_check", "--rehearse", "--only", "graphs", "hand-off"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No GPU is checked" in result.stdout and "GB/s" in result.stdout
