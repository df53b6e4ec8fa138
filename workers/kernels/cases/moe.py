"""MoE shapes that between them take every branch of a fast path."""

from dataclasses import dataclass

import torch

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Experts, Routing


@dataclass(frozen=True, slots=True)
class MoECase:
    experts: int
    per_token: int
    hidden: int
    inner: int
    rows: tuple[int, ...]
    favoured: int = 0  # So many of the last experts are always chosen.
    normalised: bool = True


MOE_CASES = {
    "odd experts": MoECase(experts=5, per_token=3, hidden=136, inner=70, rows=(1, 20, 40), normalised=False),
    "crowded and idle experts": MoECase(experts=4, per_token=2, hidden=32, inner=16, rows=(17, 1030), favoured=2),
}


def run_moe_case(kernels: Kernels, case: MoECase, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    gate_up, down = randn(case.experts, 2 * case.inner, case.hidden), randn(case.experts, case.hidden, case.inner)
    experts = Experts(gate_up * case.hidden**-0.5, down * case.inner**-0.5)
    for rows in case.rows:
        scores = randn(rows, case.experts).float()
        scores[:, case.experts - case.favoured :] += 20
        chosen, shares = kernels.route(scores.to(dtype), Routing(case.per_token, case.normalised))
        kernels.mix_experts(randn(rows, case.hidden), experts, chosen, shares)
