"""The private names of torch and Triton that we use are still there, and only two modules use any.

When a new release fails here, mend the module that the message names, and then raise the cap in pyproject.toml.
"""

import pkgutil
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from kvrelay import benchmarks, workers
from kvrelay.workers.tensors import torch_internals

WORKER, DRY_RUN = "workers/tensors/torch_internals.py", "benchmarks/gpu_dry_run/fake_card/internals.py"
NAMES = {
    WORKER: [
        "torch._scaled_mm",
        "torch.ops.mkldnn._is_mkldnn_bf16_supported",
        "torch.ops.mkldnn._reorder_linear_weight",
        "torch.ops.mkldnn._linear_pointwise.default",
        "torch.ops.aten._scaled_dot_product_cudnn_attention",
        "torch.ops.aten._scaled_dot_product_flash_attention",
        "torch.distributed.ProcessGroupGloo._Options._devices",
        "torch.distributed.ProcessGroupGloo._Options._threads",
        "torch.distributed.ProcessGroupGloo._Options._timeout",
        "torch.distributed.ProcessGroupNCCL.Options._timeout",
    ],
    DRY_RUN: [
        "torch._dynamo",
        "torch._C.DisableTorchFunction",
        "torch._C._dispatch_has_kernel_for_dispatch_key",
        "torch.ops.aten._index_put_impl_",
        "torch.ops.aten._local_scalar_dense.default",
        "torch.ops.aten._to_copy.default",
        "torch.ops.aten._unsafe_view",
        "torch.ops.aten.linear.default._op_dk",
        "torch.ops.aten.linear.default._schema.is_mutable",
        "torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo",
        "triton.runtime.jit.JITFunction._pack_args",
    ],
}
# Not every build has these.
IS_BUILT = {
    "mkldnn": torch.backends.mkldnn.is_available(),
    "NCCL": torch.distributed.is_nccl_available(),
    "triton": sys.platform == "linux",
}


@pytest.mark.parametrize(("name", "user"), [(name, user) for user, names in NAMES.items() for name in names])
def test_a_private_name_has_not_moved(name, user):
    if any(part in name and not is_built for part, is_built in IS_BUILT.items()):
        pytest.skip("this build does not have it")
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        library = name.partition(".")[0]
        pytest.fail(f"{library} {version(library)} has no {name}, which {user} uses.", pytrace=False)


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("_scaled_dot_product_cudnn_attention", ["attn_bias", "compute_log_sumexp", "dropout_p", "is_causal"]),
        ("_scaled_dot_product_flash_attention", ["dropout_p", "is_causal"]),
    ],
)
def test_the_gpus_attention_operators_take_their_arguments_in_the_order_that_we_give_them(operator, options):
    names = [argument.name for argument in getattr(torch.ops.aten, operator).default._schema.arguments]
    expected = ["query", "key", "value", *options]
    assert names[: len(expected)] == expected and "scale" in names, f"{operator} now takes {names}. Mend {WORKER}."


@pytest.mark.skipif(not IS_BUILT["mkldnn"], reason="this build has no oneDNN")
def test_the_packed_matmul_equals_the_plain_one():
    x, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(torch_internals.onednn_matmul(weight, bias, 16)(x), x @ weight.T + bias)


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"\b(?:torch|triton|aten|distributed|tl)(?:\.\w+)*\._[A-Za-z]\w*")
    files = [file for package in (workers, benchmarks) for file in Path(package.__file__).parent.rglob("*.py")]
    others = [file for file in files if not file.as_posix().endswith(tuple(NAMES))]
    assert not [f"{file}: {name}" for file in others for name in private.findall(file.read_text())]
