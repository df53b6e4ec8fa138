"""The dry run catches each fault that is put into the real CUDA path."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")


def run(*arguments):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-m", *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("none", None, ""),
        ("positions on the host", "devices", "rotation_kernel is given a tensor on the host"),
        ("a check for NaN", "wait", "math.isnan(logits[0, 0])"),
        ("a tile that is no power of two", "compile", "power of 2"),
        ("too many stages", "fit", "bytes of shared memory, of 101,376"),
        ("too few warps", "spill", "attend_kernel"),
        ("a tile that depends on the rows", "late compile", "activation_kernel"),
        ("half a warm-up", "memory", "'a prompt of 8,192' peaks at"),
        ("torch's own capture", "memory", "cache is emptied after the warm-up"),
        ("no reserve for graphs", "memory", "more than was left"),
        ("a new buffer after the capture", "graph", "freed after its capture"),
        ("a cache that finds nothing", "cache", "computes 500 cached tokens again"),
        ("an unfused sampler", "sampler", "7 launches"),
        ("a tier that is not pinned", "tier", "memory that is not pinned"),
        ("a copy across two ranges", "tier", "memory that is not pinned"),
        ("a blocking copy", "tier", "A blocking copy"),
        ("the model's stream", "tier", "runs on the model's stream"),
        ("one stream for both ways", "tier", "share a stream"),
        ("a kernel", "tier", "launches a kernel"),
        ("scratch memory", "tier", "allocates memory on the card"),
        ("no wait for the bytes", "tier", "before its bytes have arrived"),
        ("a wait for the whole card", "tier", "torch.cuda.synchronize()"),
        ("steps queued behind a copy", "tier", "The model's stream waits"),
        ("no inference mode", "error", "inference tensor"),
        ("copies on the caller's thread", "wait", "ended.synchronize()"),
        ("copies that are awaited", "tier", "waits for a copy to end"),
        ("the whole node's share", "tier", "the limit leaves a rank"),
        ("no tier", "tier", "no host tier"),
        ("a tier that keeps nothing", "cache", "the host tier should have"),
        ("a draft model", None, ""),
        ("no graph for drafts", "graph", "launches kernels one by one"),
        ("no graph for the draft model", "graph", "launches kernels one by one"),
        ("slack on the host", "wait", "inputs.rejected.tolist()"),
        ("drafts that are always read", "wait", "ended.synchronize()"),
        ("drafts read after the pass", "wait", "runner._now().synchronize()"),
        ("adapters", None, ""),
        ("a load on the model's stream", "stream", "adapters works on the model's stream"),
        ("a load that is not awaited", "stream", "before the card has done it"),
        ("a load that waits for the card", "stream", "waits for the whole card"),
        ("a load with scratch memory", "memory", "load allocates memory"),
        ("no graph for adapters", "graph", "with adapters, or after an image, launches"),
        ("images", None, ""),
        ("no image in the warm-up", "late compile", "attend_kernel"),
        ("no warm-up for the tower", "memory", "is kept for them"),
        ("pixels on the host", "devices", "on the GPU and on the host"),
        ("embeddings that are not recorded", "stream", "may reuse embeddings"),
    ],
)
def test_a_fault_is_caught_and_nothing_else_is_blamed(fault, kind, words):
    faults = json.loads(run("tests.slow.dry_run_faults", fault))
    assert {found for found, _ in faults} == {kind} - {None}, faults
    assert words in " ".join(text for _, text in faults)


@pytest.mark.timeout(1800)
def test_the_kernels_other_shapes_compile_and_fit_on_every_architecture():
    every = ["80", "89", "90", "100", "120"]
    output = run("kvrelay.benchmarks.gpu_dry_run", "--arch", "90", "--model", "Llama-3.1-8B", "--cases", *every)
    assert output.count("other shapes") == 5 and "decode, 256 rows, top-p" in output
