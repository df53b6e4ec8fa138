"""Runs any attention-only causal model through transformers, with our paged attention in place of its own."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.models.architectures import FOREIGN, unhandled
from kvrelay.workers.models.formats.files import describe_missing
from kvrelay.workers.models.generic_probe import AttentionCall, NotPageableError, probe_attention
from kvrelay.workers.models.refusals import unhandled_field
from kvrelay.workers.models.unread import check_all_read
from kvrelay.workers.tensors.batch import Batch, lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, KVPool, LayerState, PoolLayout, allocate_blocks

_PAGED = "kvrelay_paged"

# Not a keyword argument of the forward pass, since not every model hands those on to its attention.
_current: ContextVar[tuple[Kernels, Batch, KVPool, Iterator[tuple[int, AttentionCall]]]] = ContextVar("step")


def _paged_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim]. The probe has already seen the other arguments."""
    kernels, step, whole_pool, calls = _current.get()
    index, call = next(calls)
    pool, layer, batch = whole_pool.of_layer(index, step)
    # Layers may differ in shape. Narrower heads are padded with zeros, and fewer heads are repeated.
    parts = [part[0].transpose(0, 1) for part in (query, key, value)]
    if (repeats := pool.shape[1] // call.kv_heads) > 1:
        parts[1:] = [part.repeat_interleave(repeats, dim=1) for part in parts[1:]]
    parts = [functional.pad(p, (0, pool.shape[5] - p.shape[2])) if p.shape[2] < pool.shape[5] else p for p in parts]
    qkv = torch.cat(parts, dim=1).to(value.dtype if pool.dtype == FP8 else pool.dtype)
    stored = kernels.rope_store(qkv, pool, layer, batch, None, None)
    out = kernels.attend(stored, pool, layer, batch, call.spec)
    return out[None, :, :, : value.shape[3]].to(value.dtype).contiguous(), None


AttentionInterface.register(_PAGED, _paged_attention)


class GenericModel:
    capturable = False  # transformers' code may wait for the device, as its expert routing does.
    adapters: AdapterBank | None = None

    def __init__(self, module: Any, kernels: Kernels) -> None:
        self.kernels = kernels
        self._module = module
        self._calls = probe_attention(module)
        kv_heads, dim = max(c.kv_heads for c in self._calls), max(c.dim for c in self._calls)
        self.layer_states: list[LayerState] = [AttentionState(kv_heads, dim, it.spec.window) for it in self._calls]
        self.vocab_size: int = module.config.get_text_config().vocab_size
        self._selects_rows = "logits_to_keep" in inspect.signature(module.forward).parameters
        module.set_attn_implementation(_PAGED)

    def tune(self, pool: KVPool, max_step_tokens: int, max_model_len: int) -> None:
        if call := next((call for call in self._calls if call.spec.is_plain), None):
            self.kernels.tune(pool.views[0], call.heads, call.spec, max_step_tokens, max_model_len)

    def forward(self, batch: Batch, pool: KVPool) -> Tensor:
        rows = batch.logit_rows.long()
        previous = _current.set((self.kernels, batch, pool, enumerate(self._calls)))
        try:
            logits: Tensor = self._module(
                input_ids=batch.token_ids.long()[None],
                position_ids=batch.positions.long()[None],
                use_cache=False,
                **({"logits_to_keep": rows} if self._selects_rows else {}),
            ).logits[0, :, : self.vocab_size]
        finally:
            _current.reset(previous)
        return logits if self._selects_rows else logits.index_select(0, rows)


class GenericLoader:
    def __init__(self, checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._checkpoint = checkpoint
        self._config = config
        self._options = {"trust_remote_code": trust_remote_code, "attn_implementation": "eager"}
        with self._refusing():
            if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
                raise NotPageableError("transformers has no causal language model of that type")
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(config, **self._options)
        self.num_parameters: int = outline.num_parameters()
        if not (trust_remote_code and "auto_map" in checkpoint.config):
            _check_fields_are_read(checkpoint, outline)

    def load(self, device: torch.device, dtype: torch.dtype, kernels: Kernels, *, dummy: bool) -> GenericModel:
        with self._refusing():
            module = (self._random(device, dtype) if dummy else self._stored(dtype)).to(device).eval()
            if device.type == "cpu" and not dummy:
                _leave_the_files(module)
            generator = torch.Generator().manual_seed(0)
            tokens = torch.randint(module.config.get_text_config().vocab_size, (2, 10), generator=generator)
            run = partial(module, input_ids=tokens.to(device), use_cache=False)
            stock = run().logits
            # Exact, since the comparison below can miss a weak dependence on the row's index.
            spread = 2 * torch.arange(10, device=device).expand(2, -1)
            moved = run(position_ids=spread, attention_mask=torch.ones_like(spread)).logits
            model = GenericModel(module, kernels)
            if torch.equal(stock, moved):
                raise NotPageableError("it ignores position_ids, so it cannot tell where a token of a batch stands")
            _check_against_stock(model, tokens.tolist(), stock[..., : model.vocab_size], dtype)
        return model

    def _random(self, device: torch.device, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(self._config, dtype=dtype, **self._options)

    def _stored(self, dtype: torch.dtype) -> Any:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self._checkpoint.path,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            generation_config=transformers.GenerationConfig(),  # The checkpoint's own is the frontend's concern.
            **self._options,
        )
        module, report = loaded
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise NotPageableError(describe_missing(min(report["missing_keys"]), report["unexpected_keys"]))
        check_all_read(self._checkpoint, self._config.get_text_config(), report["unexpected_keys"])
        return module

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        name = f"{self._checkpoint.name} ({self._config.model_type})"
        try:
            yield
        except NotPageableError as error:
            raise UnsupportedModelError(name, str(error)) from error
        except (UnsupportedModelError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # Hundreds of models, each with its own ways to fail.
            detail = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise UnsupportedModelError(name, f"it does not run with paged attention ({detail})") from error


def _check_fields_are_read(checkpoint: Checkpoint, outline: Any) -> None:
    config = checkpoint.text_config
    if given := {name: values for name, values in FOREIGN.items() if unhandled(config, {name: values})}:
        kinds = {type(part) for part in outline.modules()} | {type(outline.config.get_text_config())}
        code = "".join(inspect.getsource(sys.modules[name]) for name in {kind.__module__ for kind in kinds})
        if setting := unhandled(config, {name: values for name, values in given.items() if name not in code}):
            raise unhandled_field(checkpoint, setting)


def _leave_the_files(module: torch.nn.Module) -> None:
    """A weight that needed no conversion is a view of its mapped file, and would change with that file."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()


def _check_against_stock(model: GenericModel, prompts: list[list[int]], stock: Tensor, dtype: torch.dtype) -> None:
    """Runs the prompts packed together and mostly token by token, as serving will.

    That shows any state outside attention, and any position that is not taken from `position_ids`.
    """
    layout = PoolLayout(model.layer_states, 16, dtype)
    pool = KVPool(layout, allocate_blocks(layout, len(prompts) * len(layout.shapes), stock.device))
    errors = []
    for start, end in [(0, 4), *((end - 1, end) for end in range(5, len(prompts[0]) + 1))]:
        batch, *later_groups = (
            lay_out([(start, end, [first + index]) for index in range(len(prompts))], 16, stock.device)
            for first in range(0, len(pool), len(prompts))
        )
        batch.later_groups = later_groups
        batch.token_ids.copy_(torch.tensor([token for prompt in prompts for token in prompt[start:end]]))
        logits = model.forward(batch, pool), stock[:, end - 1]
        paged, expected = (part.float().clamp(min=-1e4) for part in logits)  # Some models ban ids with -inf.
        errors.append((paged - expected).std(-1) / expected.std(-1))
    # The median, because in 16 bits one rounding can send a token to another expert.
    if not torch.cat(errors).median() < (1e-3 if dtype == torch.float32 else 0.1):
        raise NotPageableError(
            "with paged attention its logits differ from its own, so it depends on something besides its KV"
        )
