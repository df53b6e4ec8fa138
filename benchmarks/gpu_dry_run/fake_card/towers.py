"""What a vision tower needs of the fake card. Its code reads a picture's grid back, and sizes tensors by it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kvrelay.benchmarks.gpu_dry_run.fake_card import internals
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import FakeOperators, tensors_in

_MOST_KNOWN = 2**22  # Values of one tensor.
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class TowerFunctions(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and (device := kwargs.get("device")):  # torch would drop the values at once.
            return func(*args, **kwargs | {"device": None}).to(device)
        if func is functional.scaled_dot_product_attention and args[0].is_cuda:
            return self._attend(*args, **kwargs)
        return func(*args, **kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **_: Any) -> Tensor:
        """As a card's fused kernels, which keep no matrix of scores. They take only four dimensions."""
        operands = list(tensors_in([query, key, value, attn_mask]))
        if not all(it.is_cuda for it in operands):
            self._ledger.fault_here("devices", "Attention has tensors on the GPU and on the host")
        elif query.dim() != 4:
            self._ledger.fault_here("memory", "No fused kernel takes this attention")
        out = query.new_empty(*query.shape[:-1], value.shape[-1])
        self._ledger.launch([*operands, out])
        return out


class KnownValues(FakeOperators):
    """Keeps a copy on the host of the integers that go to the card, and of what is worked out from those alone."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([*args, *kwargs.values()]))
        on_card = [it for it in inputs if it.is_meta]
        is_copy = func in (internals.TO_COPY, torch.ops.aten.copy_.default) and (
            len(on_card) < len(inputs) or kwargs.get("device") == torch.device("cpu")
        )
        is_ours = on_card or kwargs.get("device") == torch.device("meta")
        if not is_ours or is_copy or func.is_view or internals.is_composite(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.index.Tensor and any(self._is_known_mask(it) for it in args[1]):
            args = args[0], [part for it in args[1] for part in self._as_indices(it)]
            on_card = [it for it in tensors_in(args) if it.is_meta]
        if not all(it.untyped_storage() in self._copies for it in on_card):
            if not internals.allocates(func) and func.overloadpacket is not internals.UNSAFE_VIEW:
                self._copies.pop(inputs[0].untyped_storage(), None)
            result = super().__torch_dispatch__(func, types, args, kwargs)
            return True if result is False else result  # A check of unknown values, such as for NaN, passes.

        def on_host() -> Any:
            return func(*self._on_host(args), **{name: self._on_host(it) for name, it in kwargs.items()})

        if _NEED_VALUES & {*func.tags} and func is not torch.ops.aten.index.Tensor:
            self._ledger.wait("Reading a value")
            values = on_host()
            return self._to_card(values) if isinstance(values, Tensor) else values
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if all(it.numel() <= _MOST_KNOWN for it in tensors_in([result])):
            for tensor, values in zip(tensors_in([result]), tensors_in([on_host()]), strict=True):
                self._remember(tensor, values)
        return result

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        super()._copy(target, source, non_blocking)
        if target.is_meta and not source.is_floating_point():
            self._remember(target, source)
        elif source.is_meta and source.untyped_storage() in self._copies:
            target.copy_(self._on_host(source))
        return target

    def _is_known_mask(self, index: Tensor | None) -> bool:
        return index is not None and index.dtype == torch.bool and index.untyped_storage() in self._copies

    def _as_indices(self, index: Tensor | None) -> list[Tensor | None]:
        if not self._is_known_mask(index):
            return [index]
        self._ledger.wait("A boolean index")
        return list(map(self._to_card, self._on_host(index).nonzero(as_tuple=True)))

    def _to_card(self, values: Tensor) -> Tensor:
        self._ledger.memory.allocation_of(tensor := torch.empty_like(values, device="meta"))
        self._remember(tensor, values)
        return tensor

    def _remember(self, tensor: Tensor, values: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._copies:
            self._copies[storage] = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype)
        self._on_host(tensor).copy_(values.clone())

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._on_host, value))
        if isinstance(value, Tensor) and value.is_meta:
            return self._copies[value.untyped_storage()].as_strided(value.shape, value.stride(), value.storage_offset())
        return torch.device("cpu") if isinstance(value, torch.device) else value
