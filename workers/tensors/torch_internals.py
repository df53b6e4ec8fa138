"""The private names of torch that a worker uses, where no public name does the same.

torch may move them in any release, so pyproject.toml caps its version. Each is looked up only when it is used, because
not every build of torch has oneDNN or NCCL.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_matmul(weight: Tensor, bias: Tensor | None, typical_rows: int) -> Callable[[Tensor], Tensor]:
    """`functional.linear` on a copy of the weight in oneDNN's packed layout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")


def cudnn_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal, on tensors of [tokens, heads, dim]. The public choice of a back end holds for the whole process."""
    inputs = (part[None].transpose(1, 2) for part in (query, keys, values))
    out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, False, 0.0, True, scale=scale)[0]
    return out[0].transpose(0, 1)


def flash_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Likewise. Unlike `scaled_dot_product_attention`, this operator aligns the causal mask with the last key."""
    inputs = (part[None].transpose(1, 2) for part in (query, keys, values))
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, 0.0, True, scale=scale)[0]
    return out[0].transpose(0, 1)


def fp8_matmul(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` from FP8 to bfloat16. The scales are float32, [rows, 1] and [1, outputs]."""
    return torch._scaled_mm(x, weight.T, x_scales, scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def gloo_backend(store: Any, rank: int, size: int, timeout: timedelta, host: str) -> Any:
    """It listens only on `host`, and has one thread."""
    backend: Any = distributed.ProcessGroupGloo
    options = backend._Options()
    options._devices, options._timeout, options._threads = [backend.create_device(hostname=host)], timeout, 1
    return backend(store, rank, size, options)


def nccl_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    backend: Any = distributed.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    return backend(store, rank, size, options)
