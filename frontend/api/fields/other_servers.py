"""Request fields that OpenAI, Anthropic, vLLM or SGLang document. An API here that lacks one treats it as listed.

A field that would change the reply is never ignored, since its sender would take the reply for what it asked for.
"""

from typing import Any

_NEVER = (
    "audio", "background_options", "chat_template", "compaction", "conversation",
    "custom_logit_processor", "guided_whitespace_pattern", "input_ids", "instructions",
    "logprob_token_ids", "lora_path",
    "max_completion_tokens", "max_new_tokens", "max_output_tokens", "max_tokens", "min_new_tokens", "moderation",
    "output_config", "output_format", "previous_input_messages", "previous_response_id", "prompt_embeds",
    "prompt_logprobs", "reasoning", "repetition_detection", "resumption", "sampling_params", "session_params",
    "stop_regex", "structural_tag", "system", "task", "text", "thinking_budget", "thread", "truncate_prompt_tokens",
    "watermark", "web_search_options",
)  # fmt: skip
_UNLESS_FALSE = (
    "background", "continue_final_message", "echo", "enable_response_messages", "logprobs", "use_beam_search",
    "watermarking", "return_cached_tokens_details", "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask", "return_hidden_states", "return_input_ids_in_sglext", "return_meta_info",
    "return_output_ids_in_sglext", "return_prompt_text", "return_prompt_token_ids", "return_routed_experts",
    "return_sampling_mask", "return_spec_tokens_details", "return_token_ids", "return_tokens_as_token_ids",
)  # fmt: skip
_UNLESS_EMPTY = ("bad_words", "documents", "functions", "logits_processors", "stop", "stop_sequences", "tools")
_UNLESS_TRUE = (
    "add_generation_prompt", "include_reasoning", "parallel_tool_calls", "separate_reasoning", "stream_reasoning",
)  # fmt: skip

# Refused, except with these values, which ask for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEVER, ()),
    **dict.fromkeys(_UNLESS_FALSE, (False,)),
    **dict.fromkeys(_UNLESS_EMPTY, ([],)),
    **dict.fromkeys(_UNLESS_TRUE, (True,)),
    **dict.fromkeys(("best_of", "length_penalty", "n"), (1,)),
    **dict.fromkeys(("custom_params", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
    **dict.fromkeys(("extra_key", "suffix"), ("",)),
    "modalities": (["text"],),
    "thinking_token_budget": (-1,),
    "top_logprobs": (0,),
}

# They have no bearing on the reply, or only together with something that is refused.
HINTS = frozenset({
    # Who is asking, and how urgently.
    "user", "metadata", "client_metadata", "safety_identifier", "service_tier", "priority", "request_id", "rid",
    "session_id", "custom_labels", "store", "verbosity", "personality",
    # Caches and speed.
    "cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction",
    "context_management", "stream_interval", "stream_options", "guided_decoding_backend",
    # Other servers' routing.
    "bootstrap_host", "bootstrap_port", "bootstrap_room", "data_parallel_rank", "routed_dp_rank",
    "disagg_prefill_dp_rank", "disagg_local_prefill",
    # Media.
    "media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs", "images_config", "video_config",
    "min_dynamic_patch", "max_dynamic_patch", "use_audio_in_video", "doc_split_options",
    # Details of what is refused, or of routes that are not here.
    "truncation_side", "routed_experts_prompt_start", "routed_experts_start_len", "sampling_logprobs_mode",
    "return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64", "return_token_offsets",
    "spaces_between_special_tokens",
})  # fmt: skip
