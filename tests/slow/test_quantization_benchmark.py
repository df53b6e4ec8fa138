"""The quantisation benchmark, for what a busy machine does not change."""

import re
import subprocess
import sys


def test_a_quantised_model_takes_under_30_percent_of_the_memory_and_keeps_its_perplexity(smollm):
    short = ["--rounds", "1", "--output-tokens", "4", "--perplexity-tokens", "1024"]
    command = [sys.executable, "-m", "kvrelay.benchmarks.quantization", str(smollm.path), *short]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name, allowed in ("int8", 2), ("fp8", 10):
        [(memory, change)] = re.findall(rf"{name} .* MiB \((\S+)%\).*\((\S+)%\)", result.stdout)
        assert 24 < float(memory) < 30 and abs(float(change)) < allowed, result.stdout
