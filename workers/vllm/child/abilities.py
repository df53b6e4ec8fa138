"""Reads what a started vLLM has chosen, and what it can do."""

from typing import Any

import vllm
from vllm import SamplingParams
from vllm.platforms import current_platform

from kvrelay.core.protocol.membership import Limits, SamplingLimits, Speculation
from kvrelay.workers.vllm.messages import Ready

_POOL_SHARE = 0.95
_WHOLE_CONTEXT = ("full_attention", "mla_attention", "sink_full_attention")
# The fields of vLLM's config, by section, that a block's contents depend on. Not every version has all.
_KV_FIELDS = {
    "model_config": """quantization quantization_config hf_overrides model_weights model_impl
        model_class_overrides disable_sliding_window""",
    "cache_config": """cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype
        kv_sharing_fast_prefill sliding_window_cache_dtype swa_bounded_replay""",
    "load_config": "load_format model_loader_extra_config",
    "lora_config": "lora_dtype",
    "attention_config": "backend_per_kind indexer_kv_dtype use_non_causal",
}


def routed_group(scheduler: Any) -> int:
    """The group of layers whose blocks routers follow: one that keeps a whole prompt, if the model has any."""
    kinds = [kind for kind, _ in scheduler.kv_cache_manager.kv_cache_event_metadata]
    return next((index for index, kind in enumerate(kinds) if kind in _WHOLE_CONTEXT), 0)


def describe(scheduler: Any) -> Ready:
    config, manager, index = scheduler.vllm_config, scheduler.kv_cache_manager, routed_group(scheduler)
    limits = Limits(
        _promised_length(config),
        config.model_config.get_vocab_size(),
        manager.coordinator.single_type_managers[index].block_size,
        _sampling_limits(config),
        speculation=_speculation(config),
        takes_adapters=config.lora_config is not None,
    )
    return Ready(
        config.parallel_config.data_parallel_index,
        limits,
        manager.block_pool.get_num_free_blocks(),
        _block_bytes(scheduler.kv_cache_config.kv_cache_groups[index]) * config.parallel_config.world_size,
        scheduler.max_num_running_reqs,
        current_platform.device_type,
    )


def _promised_length(config: Any) -> int:
    """Where vLLM has fitted the context to its pool, a little less, since a later worker's pool may be smaller."""
    model, cache = config.model_config, config.cache_config
    is_measured = not (cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes)
    share = _POOL_SHARE * cache.kv_cache_max_concurrency if model.original_max_model_len == -1 and is_measured else 1
    return int(model.max_model_len * min(1, share))


def _speculation(config: Any) -> Speculation:
    """vLLM's other methods, such as EAGLE and multi-token heads, count as a draft model."""
    if (settings := config.speculative_config) is None:
        return "off"
    return "ngram" if settings.method in ("ngram", "ngram_gpu", "suffix") else "draft"


def _block_bytes(group: Any) -> int:
    """On one device, over the group's layers."""
    if not hasattr(group, "page_size_bytes"):  # Before 0.35, its spec is that of one layer, unless it lists them all.
        spec = group.kv_cache_spec
        return int(spec.page_size_bytes * (1 if hasattr(spec, "kv_cache_specs") else len(group.layer_names)))
    return int(group.page_size_bytes)


def _sampling_limits(config: Any) -> SamplingLimits:
    unsupported = {}
    for name, value in {"min_p": 0.5, "logit_bias": {0: 1.0}}.items():  # Some versions refuse these with speculation.
        try:
            params = SamplingParams(**{name: value})
            params.verify(config.model_config, config.speculative_config, config.structured_outputs_config, None)
        except Exception:
            unsupported[name] = "this vLLM does not take it with speculative decoding"
    # vLLM raises a lower temperature to this one, and refuses the next two limits. Past the last two, its step fails.
    return SamplingLimits(0.01, 2.0, 2.0, 1024, 128, unsupported)


def kv_format(config: Any) -> dict[str, str]:
    """Give it the front's config. A model edits its own as it loads, which on one device is the scheduler's too."""
    model, draft = config.model_config, config.speculative_config
    facts = {
        "vLLM": vllm.__version__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "hybrid KV cache": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "attention backend": config.attention_config.backend,  # The connector refuses a peer that has another.
        "draft model": f"{draft.method} {draft.model}" if draft and draft.draft_model_config is not model else None,
    }
    for section, names in _KV_FIELDS.items():
        facts |= {name: getattr(getattr(config, section), name, None) for name in names.split()}
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Its factors go by the length as the model loads, which is before any fit.
        is_long = model.original_max_model_len == -1 or model.max_model_len > rope["original_max_position_embeddings"]
        facts["long rope factors"] = is_long
    return {name: str(value) for name, value in facts.items()}
