"""Kernels for `test_fake_gpu`, whose settings can make them faulty. They compile even under TRITON_INTERPRET."""

import triton.language as tl
from triton.runtime import JITFunction


@JITFunction
def fill(x_ptr, count, TILE: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, TILE), 1, tl.arange(0, TILE) < count)


@JITFunction
def sine(x_ptr):
    tl.store(x_ptr, tl.sin(tl.load(x_ptr).to(tl.float32)))


@JITFunction
def matmul(x_ptr, depth, TILE: tl.constexpr):
    ptrs = x_ptr + tl.arange(0, TILE)[:, None] * depth + tl.arange(0, TILE)[None, :]
    total = tl.full((TILE, TILE), 0, tl.float32)
    for start in range(0, depth, TILE):
        total = tl.dot(tl.load(ptrs + start), tl.load(ptrs + TILE * depth + start), total)
    tl.store(ptrs, total)
