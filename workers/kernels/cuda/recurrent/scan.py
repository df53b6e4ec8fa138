"""Launches the scan of a gated delta net or of Mamba-2."""

import torch
import triton
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import MIN_DOT, Card, dot_side
from kvrelay.workers.kernels.cuda.recurrent.chunked import FACTORS, chunked_scan_kernel, prepare_chunks_kernel
from kvrelay.workers.kernels.cuda.recurrent.decode import decode_scan_kernel
from kvrelay.workers.kernels.cuda.recurrent.heads import ScanShape
from kvrelay.workers.kernels.cuda.recurrent.metadata import recurrent_metadata
from kvrelay.workers.kernels.cuda.recurrent.state import Paging
from kvrelay.workers.kernels.specs import Scan
from kvrelay.workers.tensors.batch import Batch

# Of a head's value, for each program. They are a cache line of a state's row, and one prompt with 32 heads of 128
# makes 128 programs. Not yet timed.
_COLUMNS = 32


def run_scan(
    inputs: Tensor, decay: Tensor, beta: Tensor | None, scan: Scan, pool: Tensor, row: int, batch: Batch, card: Card
) -> Tensor:
    """With no `beta`, it is Mamba's."""
    (tokens, heads), shape, paging = decay.shape, _shape(inputs, decay, beta, scan), Paging.of(pool)
    metadata, out = recurrent_metadata(batch, inputs.itemsize, card), inputs.new_empty(tokens, heads, scan.value_dim)
    gates = decay, beta, scan.rate, scan.bias
    if metadata.decodes.most:
        decode_scan_kernel[metadata.decodes.grid(heads * triton.cdiv(scan.value_dim, _COLUMNS))](
            inputs, *gates, scan.skip, out, pool, batch.block_ids, metadata.decodes.records, row, shape, paging,
            _COLUMNS, num_stages=1, **card.overlap,
        )  # fmt: skip
    if metadata.prompts.most:
        scores = inputs.new_empty(heads, tokens, metadata.chunk)
        solve = torch.empty_like(scores) if shape.is_delta else None
        factors = scores.new_empty((heads, tokens, FACTORS.value), dtype=torch.float32)
        prepare_chunks_kernel[metadata.chunks.grid(heads)](
            inputs, *gates, solve, scores, factors, metadata.chunks.records, tokens, shape, metadata.chunk,
            num_stages=1, **card.overlap,
        )  # fmt: skip
        columns, warps, stages = (MIN_DOT, 8, 1) if inputs.itemsize == 4 else (_COLUMNS, 4, 2)
        chunked_scan_kernel[metadata.prompts.grid(heads * triton.cdiv(scan.value_dim, columns))](
            inputs, solve, scores, factors, scan.skip, out, pool, batch.block_ids, metadata.prompts.records, row,
            tokens, shape, paging, metadata.chunk, columns, num_warps=warps, num_stages=stages, **card.overlap,
        )  # fmt: skip
    return out


def _shape(inputs: Tensor, decay: Tensor, beta: Tensor | None, scan: Scan) -> ScanShape:
    heads, key_dim = decay.shape[1], scan.key_dim
    assert inputs.stride(2) == 1 and all(it is None or heads == 1 or it.stride(1) == 1 for it in (decay, beta))
    members = heads // inputs.shape[1]
    values = members * scan.value_dim
    places = (values + key_dim, values, 0) if beta is None else (0, key_dim, 2 * key_dim)
    return ScanShape(
        beta is not None, heads, members, key_dim, scan.value_dim, dot_side(key_dim), inputs.stride(0),
        inputs.stride(1), *places, decay.stride(0), 0 if beta is None else beta.stride(0), *scan.step_limits,
    )  # fmt: skip
