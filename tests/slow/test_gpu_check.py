import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and NIXL")
@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("graphs hand-off", "GB/s"),
        ("experts mixture-graphs ranks", "on two ranks"),
        ("kernels sampler overlap", "the same with overlap on and off"),
    ],
)
def test_the_gpu_check_runs_as_a_rehearsal(steps, words):
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_check", "--rehearse", "--only", *steps.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No GPU is checked" in result.stdout and words in result.stdout
