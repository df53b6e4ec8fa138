import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs NIXL")
@pytest.mark.timeout(600)
def test_the_gpu_benchmark_runs_as_a_rehearsal():
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_speed", "--rehearse"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("% of the floor") == 4 and "ms added before the second token" in result.stdout
