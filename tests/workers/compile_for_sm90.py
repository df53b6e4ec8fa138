"""Compiles, with no GPU, exactly the kernel variants that the launchers ask for. Prints the kernels' names."""

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kvrelay.workers.kernels.cases import CASES, run_case
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.mixture_cases import MixtureCase, run_mixture_case

SHARED_MEMORY = 227 * 1024


class AbsentH100:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *args, warmup, **kwargs):
    kernel = launch(self, *args, warmup=True, **kwargs)
    assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
    compiled.add(kernel.name)


compiled = set()
driver.set_active(AbsentH100())
launch, JITFunction.run = JITFunction.run, compile_only
for case in CASES.values():
    run_case(TritonKernels(Card(132, (9, 0))), case, torch.device("cpu"), torch.bfloat16)
run_case(TritonKernels(Card(132, (9, 0))), CASES["odd sizes"], torch.device("cpu"), torch.float32)
# Both heights of tile, and deep enough for every stage of the pipeline.
run_mixture_case(
    TritonKernels(Card(132, (9, 0))), MixtureCase(5, 2, 512, 384, (1, 80)), torch.device("cpu"), torch.bfloat16
)
print(*sorted(compiled))
