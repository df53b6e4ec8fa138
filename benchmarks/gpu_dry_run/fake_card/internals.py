"""The private names of torch and Triton that only the fake card needs. pyproject.toml caps both versions."""

from functools import cache
from typing import Any

import torch
import torch._dynamo  # torch's shape rules would import it at their first use, while `torch.cuda` is patched.
from torch.utils._python_dispatch import TorchDispatchMode

TO_COPY, READ_SCALAR = torch.ops.aten._to_copy.default, torch.ops.aten._local_scalar_dense.default
UNSAFE_VIEW, INDEX_PUT_IMPL = torch.ops.aten._unsafe_view, torch.ops.aten._index_put_impl_
without_function_modes = torch._C.DisableTorchFunction
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and Dynamo's wrapper would slow every operator.


def allocates(func: Any) -> bool:
    return not func._schema.is_mutable and func.overloadpacket is not UNSAFE_VIEW


@cache
def is_composite(func: Any) -> bool:
    """Under `inference_mode`, operators such as `linear` and `reshape` arrive before torch has decomposed them."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE))


def decompose(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ decomposition, as a GPU would. `func.decompose` prefers those that are written for tracing."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def pack_arguments(kernel: Any, *arguments: Any) -> Any:
    """A Triton launch's parsed options, followed by what `ASTSource` takes."""
    return kernel._pack_args(*arguments)
