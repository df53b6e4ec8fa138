"""Gives Triton's interpreter the floats that a card has: bfloat16 arithmetic, and correct rounding to it and to FP8."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_AS_INTEGERS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def _widened(handle):
    if (kinds := _AS_INTEGERS.get(handle.dtype.scalar)) is None:
        return handle
    return TensorHandle(torch.from_numpy(handle.data.copy()).view(kinds[0]).float().numpy(), tl.float32)


def _rounded(values, dtype):
    floats, integers = _AS_INTEGERS[dtype]
    return TensorHandle(torch.from_numpy(values.astype(np.float32)).to(floats).view(integers).numpy(), dtype)


def add_floats(monkeypatch):
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def convert(self, source, dtype, *_):
        source = _widened(source)
        return _rounded(source.data, dtype.scalar) if dtype.scalar in _AS_INTEGERS else cast(self, source, dtype)

    def operate(self, left, right, operation):
        result = binary(self, _widened(left), _widened(right), operation)
        return _rounded(result.data, tl.bfloat16) if left.dtype.scalar == tl.bfloat16 else result

    for name, function in {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "binary_op": operate,
        "create_dot": lambda self, left, right, *rest: dot(self, _widened(left), _widened(right), *rest),
        "get_bf16": lambda _, value: _rounded(np.array([value]), tl.bfloat16),
    }.items():
        monkeypatch.setattr(InterpreterBuilder, name, function, raising=False)
