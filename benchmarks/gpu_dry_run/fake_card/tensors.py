"""CUDA tensors with shapes and no data, on any build of torch.

They are `meta` tensors that say that they are on `cuda:0`. Unlike under torch's `FakeTensorMode`, the host's tensors
stay real, so code that fills pinned buffers through NumPy runs as it is. Whatever is read from the card is zeros.
"""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from kvrelay.benchmarks.gpu_dry_run.fake_card import internals
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger

aten = torch.ops.aten
_CUDA, _META = torch.device("cuda", 0), torch.device("meta")
_LAUNCH_NOTHING = {
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, internals.UNSAFE_VIEW,
}  # fmt: skip
_TAKE_INDEX_LISTS = {aten.index, aten.index_put, aten.index_put_, internals.INDEX_PUT_IMPL}
_INDEX_THEIR_FIRST = _TAKE_INDEX_LISTS | {
    aten.embedding, aten.gather, aten.index_select, aten.index_add_, aten.index_copy_, aten.index_fill_,
    aten.scatter_, aten.scatter_add_,
}  # fmt: skip

_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_recorded: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class StoppedError(Exception):
    """The ledger has the fault, and the code cannot go on without data."""


def is_pinned(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _pinned


def record_stream(tensor: Tensor, stream: object) -> None:
    _recorded.add(tensor.untyped_storage())


def is_recorded(tensor: object) -> bool:
    """Whether `record_stream` has been called on it."""
    return isinstance(tensor, Tensor) and tensor.untyped_storage() in _recorded


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class CudaAsMeta(TorchFunctionMode):
    """The Python side: device names, pinned memory, and the copies that torch makes before any operator runs."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        tensor: Any = Tensor
        self._stand_ins: dict[Any, Any] = {
            tensor.device.__get__: lambda x: _CUDA if x.is_meta else x.device,
            tensor.is_cuda.__get__: lambda x: x.is_meta,
            tensor.to: lambda x, *args, **kwargs: x.to(*map(_renamed, args), **kwargs),
            tensor.cuda: lambda x, device=None, non_blocking=False: x.to(_META, non_blocking=non_blocking),
            tensor.pin_memory: lambda x: x if is_pinned(x) else _pin(x.clone()),
            tensor.is_pinned: is_pinned,
            tensor.tolist: lambda x: x.cpu().tolist(),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _renamed(value) for name, value in kwargs.items()} if kwargs else {}
        if stand_in := self._stand_ins.get(func):
            return stand_in(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin(func(*args, **kwargs))
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            device = kwargs.get("device", args[0].device if func is Tensor.new_tensor else None)
            if device == _META and not isinstance(args[-1], Tensor):
                self._ledger.wait("Making a tensor from the host's values")
        elif func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(isinstance(index, list | range | np.ndarray) for index in indices):
                self._ledger.wait("An index from the host")
        return func(*args, **kwargs)


class FakeOperators(internals.DispatchMode):
    """The operators' side: it works out each result's shape, and tells the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger = ledger
        # torch works most shapes out in Python, slowly, and every layer repeats the first one's.
        self._results: dict[Hashable, tuple[Any, ...] | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([*args, *kwargs.values()]))
        on_card = any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == _META
        if not on_card and func.overloadpacket is not aten.to:
            if func is aten.zero_.default and self._ledger.host.is_hollow(args[0]):
                self._ledger.host.taken_bytes += args[0].nbytes
                return args[0]
            return func(*args, **kwargs)
        if internals.is_composite(func):
            with self:
                return internals.decompose(func, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func is internals.TO_COPY and (device := kwargs.get("device") or args[0].device) != args[0].device:
            non_blocking = kwargs.get("non_blocking", False)
            layout = kwargs.get("memory_format") or torch.preserve_format
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=device, memory_format=layout)
            return self._copy(_pin(target) if non_blocking and target.is_cpu else target, args[0], non_blocking)
        if func is aten.copy_.default and args[0].is_meta != args[1].is_meta:
            return self._copy(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            self._ledger.wait("Reading a value")
            return torch.zeros((), dtype=args[0].dtype if func is internals.READ_SCALAR else torch.bool).item()
        self._check(func, args, inputs)
        result = self._result(func, args, kwargs)
        outputs = [tensor for tensor in tensors_in([result]) if tensor.is_meta]
        for tensor in outputs:
            self._ledger.memory.allocation_of(tensor)
        if func.overloadpacket not in _LAUNCH_NOTHING and any(tensor.numel() for tensor in outputs):
            operands = {id(tensor): tensor for tensor in inputs + outputs if tensor.is_meta}
            indexed = [operands.pop(id(args[0]))] if func.overloadpacket in _INDEX_THEIR_FIRST else []
            self._ledger.launch(operands.values(), indexed)
        return result

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        on_card, on_host = (target, source) if target.is_meta else (source, target)
        host = self._ledger.host
        if not (non_blocking and (is_pinned(on_host) or host.is_registered(on_host))):
            self._ledger.wait("A copy with memory that is not pinned" if non_blocking else "A blocking copy")
        source.expand_as(target)  # Raises unless the shapes agree.
        self._ledger.launch([on_card], copy=True)
        return target if target.is_meta or host.is_hollow(target) else target.zero_()

    def _check(self, func: Any, args: Any, inputs: list[Tensor]) -> None:
        if func.overloadpacket in _LAUNCH_NOTHING:
            return
        on_host = [tensor for tensor in inputs if tensor.dim() and not tensor.is_meta]
        sized_by_data = torch.Tag.dynamic_output_shape in func.tags
        if func.overloadpacket in _TAKE_INDEX_LISTS and args[0].is_meta:
            indices = list(tensors_in(args[1]))
            sized_by_data = any(index.dtype == torch.bool for index in indices)
            if any(not index.is_meta for index in indices):  # torch copies these itself.
                self._ledger.wait("An index from the host")
                on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        if on_host:
            self._ledger.fault_here("devices", f"{func} has tensors on the GPU and on the host")
            raise StoppedError
        if sized_by_data:
            self._ledger.fault_here("wait", f"{func} waits for the GPU, to learn its result's size")
            raise StoppedError

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        key = func, _signature(args), _signature(list(kwargs.items()))
        if key in self._results:
            if (known := self._results[key]) is None:
                return args[0]
            return torch.empty_strided(known[0], known[1], dtype=known[2], device=_META)
        result = func(*args, **kwargs)
        if args and result is args[0] and torch.Tag.inplace_view not in func.tags:
            self._results[key] = None
        elif isinstance(result, Tensor) and result.is_meta and internals.allocates(func):
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def _pin(tensor: Tensor) -> Tensor:
    _pinned.add(tensor.untyped_storage())
    return tensor


def _renamed(value: Any) -> Any:
    is_cuda = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return _META if is_cuda else value


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return None if isinstance(value, Generator) else (type(value), value)
