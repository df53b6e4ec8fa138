"""Packed matmuls, adapters and experts at published shapes, for a card and for the dry run."""

from dataclasses import replace

import torch

from kvrelay.workers.kernels.cases import matmul, moe
from kvrelay.workers.kernels.cases.lora import REAL_LORA_CASES, run_lora_case
from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, MatmulCase, run_matmul_case
from kvrelay.workers.kernels.cases.moe import ACTIVATIONS, MOE_CASES, ROUTING_CASES
from kvrelay.workers.kernels.reference import Kernels

_ROWS = 1, 16, 17, 64, 65, 512, 513, 2000  # Each tier's first and last.
FORMATS = {
    "FP8 by row": matmul.FP8_BY_ROW,
    "FP8 blocks": matmul.FP8_BLOCKS,
    "MXFP8": matmul.MXFP8,
    "MXFP4": matmul.MXFP4,
    "NVFP4": matmul.NVFP4,
    "INT8": matmul.INT8,
    "INT4": matmul.INT4,
    "INT4 with zeros": matmul.AWQ,
}
REAL_MATMULS = {name: MatmulCase(form, 1536, 4096, form.group < 32, _ROWS) for name, form in FORMATS.items()}
REAL_EXPERTS = {
    name: replace(MOE_CASES[name], experts=4, per_token=2, hidden=hidden, inner=inner, rows=(1, 8, 100, 600))
    for name, hidden, inner in (
        ("MXFP4, clamped", 2880, 2880),
        ("NVFP4, no gate", 2688, 1856),
        ("FP8 blocks", 2048, 768),
        ("FP8 by row", 2048, 768),
    )
}


def launch_products(kernels: Kernels, device: torch.device) -> None:
    """For the dry run: each format, tier, router and activation, at published shapes."""
    for case in (*REAL_MATMULS.values(), MATMUL_CASES["INT4 in odd groups"]):
        run_matmul_case(kernels, case, device, torch.bfloat16)
    for lora in REAL_LORA_CASES.values():
        run_lora_case(kernels, lora, device, torch.bfloat16)
    for experts in (*REAL_EXPERTS.values(), replace(MOE_CASES["GELU and biases"], rows=(1,))):
        moe.run_moe_case(kernels, experts, device, torch.bfloat16)
    for routing in ROUTING_CASES.values():
        moe.run_routing_case(kernels, routing, device, torch.float32)
    for activation in ACTIVATIONS:
        moe.run_activation_case(kernels, activation, device, torch.bfloat16)
