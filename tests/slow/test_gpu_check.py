import importlib.util
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and NIXL")
@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("graphs", "of one-token steps"),
        ("hand-off", "GB/s"),
        ("experts products mixture-graphs ranks", "on two ranks"),
        ("tiers", "came back bit for bit"),
        ("speculation", "ok     speculation: draft"),
        ("adapter-graphs adapters", "ok     adapters: an adapter equals merged weights"),
        ("image-graphs images", "ok     images: Gemma 3"),
        ("family-graphs", "ok     family-graphs: Mamba-2"),
        ("kernels layer-state sampler overlap", "the same with overlap on and off"),
    ],
)
def test_the_gpu_check_runs_as_a_rehearsal(steps, words):
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_check", "--rehearse", "--only", *steps.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No GPU is checked" in result.stdout and words in result.stdout


def test_the_vllm_step_is_skipped_without_vllm_and_an_interpreter_that_lacks_it_is_refused(tmp_path):
    if importlib.util.find_spec("vllm"):
        pytest.skip("this interpreter has vLLM")
    command = [sys.executable, "-m", "kvrelay.benchmarks.gpu_check", "--only", "vllm"]
    skipped = subprocess.run(command, capture_output=True, text=True)
    assert skipped.returncode == 0 and skipped.stdout.startswith(f"skip   vllm: {sys.executable} has no vLLM")
    refused = subprocess.run([*command, "--vllm-python", tmp_path / "python"], capture_output=True, text=True)
    assert refused.returncode == 1 and "does not exist" in refused.stderr
