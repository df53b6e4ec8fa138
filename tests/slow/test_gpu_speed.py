import subprocess
import sys

import pytest


def rehearse(*arguments):
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_speed", "--rehearse", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs NIXL")
@pytest.mark.timeout(600)
def test_the_gpu_benchmark_runs_as_a_rehearsal():
    result = rehearse()
    assert result.returncode == 0, result.stdout + result.stderr
    steps = "prediction: ", "adapters: 4 streams", "transformers: 4 streams"
    for words in ("out, top-p", "on a cached prefix", "a stream of", *steps):
        lines = [line for line in result.stdout.splitlines() if words in line]
        assert lines and all("the floor" in line for line in lines), result.stdout
    assert "ms added before the second token" in result.stdout


def test_more_flags_reach_the_server():
    result = rehearse("--only", "aggregated", "--", "--block-size", "0")
    assert result.returncode == 1 and "--block-size" in result.stderr
