"""Scores and settings that between them take every branch of a fast sampler."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.workers.kernels.reference import Kernels

# Temperature, top-k, top-p and min-p. The rows of a case take them in turn.
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (0.6, 20, 0.95, 0.0),
    (1.0, 0, 0.3, 0.0),
    (2.0, 0, 1e-3, 0.0),
    (1.0, 0, 0.0, 0.0),
    (1.0, 1, 1.0, 0.0),
    (100.0, 3, 1.0, 0.0),
    (1.5, 50, 0.5, 0.0),
    (5.0, 2000, 0.7, 0.0),
    (1.5, 0, 1.0, 0.2),
    (3.0, 40, 0.8, 0.5),
    (1.0, 0, 1.0, 1.0),
    (2e-5, 0, 0.9, 0.0),
    (1e-6, 5, 0.5, 0.1),
]


def _broken(normal: Tensor) -> Tensor:
    normal[0::5, -1] = math.nan
    normal[1::5, 0] = math.inf
    normal[2::5] = -math.inf
    normal[3::5] = math.nan
    return normal


# Each makes the scores from standard normal ones.
SAMPLING_CASES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": lambda normal: normal,
    "peaked, with the likely tokens together": lambda normal: 2 * normal - 2 * torch.arange(normal.shape[1]).log1p(),
    "many ties, far from zero": lambda normal: normal.round() + 100,
    "a grammar's few tokens": lambda normal: normal.masked_fill(normal < normal.topk(7).values[:, -1:], -math.inf),
    "not finite": _broken,
}


def sampling_inputs(
    name: str, device: torch.device, dtype: torch.dtype, rows: int, vocab: int
) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    scores = SAMPLING_CASES[name](torch.randn(rows, vocab, generator=generator))
    settings = torch.tensor(SETTINGS)[torch.arange(rows) % len(SETTINGS)]
    settings[:, 3].log_()
    keys = torch.randint(-(2**31), 2**31, (rows, 2), generator=generator, dtype=torch.int32)
    return scores.to(device, dtype), settings.to(device), keys.to(device)


def run_sampling_case(
    kernels: Kernels, name: str, device: torch.device, dtype: torch.dtype, rows: int = 256, vocab: int = 128_256
) -> None:
    kernels.sample(*sampling_inputs(name, device, dtype, rows, vocab))
