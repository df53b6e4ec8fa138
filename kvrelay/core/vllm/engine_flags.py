"""The flags of vLLM's engine, 0.32 to 0.36: those that `--engine vllm` passes on, and those that it cannot.

The tables hold long names without their dashes, as shell patterns.
"""

from fnmatch import fnmatchcase
from typing import Literal

SHORT = {
    "ac": "attention-config", "asc": "api-server-count", "cc": "compilation-config", "dc": "diffusion-config",
    "dcp": "decode-context-parallel-size", "dp": "data-parallel-size", "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend", "dpe": "data-parallel-external-lb", "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local", "dpm": "data-parallel-multi-port-external-lb", "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port", "dpr": "data-parallel-start-rank", "ep": "enable-expert-parallel", "n": "nnodes",
    "pcp": "prefill-context-parallel-size", "pp": "pipeline-parallel-size", "q": "quantization", "r": "node-rank",
    "sc": "speculative-config", "tp": "tensor-parallel-size",
    **dict.fromkeys(["O", "O0", "O1", "O2", "O3"], "optimization-level"),
}  # fmt: skip

Arity = Literal["switch", "list", "value"]

_PASSED: dict[Arity, str] = {
    "switch": """
        aggregate-engine-logging allow-deprecated-quantization cudagraph-metrics dcp-q-replicate disable-cascade-attn
        disable-chunked-mm-input disable-custom-all-reduce disable-hybrid-kv-cache-manager disable-log-stats
        disable-nccl-for-dp-synchronization disable-sliding-window enable-batch-sharded-sampling enable-chunked-prefill
        enable-cumem-allocator enable-dbo enable-ep-weight-filter enable-eplb enable-expert-parallel
        enable-extensible-kv-cache enable-flashinfer-autotune enable-hc-sp enable-layerwise-nvtx-tracing
        enable-logging-iteration-details enable-mamba-* enable-mfu-metrics enable-prefill-hold enable-shm-tensor-arena
        enforce-eager fail-on-environ-validation fully-sharded-loras interleave-mm-strings jit-monitor-verbose
        kv-sharing-fast-prefill language-model-only long-prefill-token-threshold-adaptive mm-device-do-normalize
        monokernel numa-bind mm-*-every-wrap release-weight-page-cache scheduler-reserve-full-isl
        shuffle-safetensors-files skip-mm-profiling specialize-active-lora swa-bounded-replay use-fp64-gumbel
        use-replayssm use-tqdm-on-load""",
    "list": """
        cpu-offload-params cudagraph-capture-sizes ignore-patterns kv-cache-dtype-skip-layers logits-processors
        masked-token-ids numa-bind-cpus numa-bind-nodes offload-params""",
    "value": """
        *-backend *-config *-context-parallel-size *-interleave-size *-timeout-seconds async-scheduling-depth
        cache-aware-* cpu-offload-gb data-parallel-size dbo-* dp-sync-interval encoder-cache-size
        expert-placement-strategy hf-overrides ir-op-priority jit-monitor-mode kv-cache-dtype kv-cache-memory-bytes
        kv-offloading-size limit-mm-per-prompt log-config-file log-level long-prefill-token-threshold lora-dtype mamba-*
        max-async-kv-loads-per-step max-cpu-loras max-cudagraph-capture-size max-num-active-seqs
        max-num-inflight-kv-loads max-num-scheduled-tokens max-parallel-loading-workers mm-* model-class-overrides
        model-impl offload-* optimization-level performance-mode pipeline-parallel-size pp-microbatch-min-tokens
        prefill-hold-* prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo
        prefix-match-unit pt-load-map-location quantization replayssm-buffer-len safetensors-* seed spec-* ubatch-size
        video-pruning-* watermark worker-cls worker-extension-cls""",
}

# By the reason. A flag that kvrelay has too is not listed.
CONFLICTS = {
    "kvrelay places and starts vLLM's processes. See --ray-address, and --data-parallel-size among vLLM's flags": """
        distributed-executor-backend nnodes node-rank master-* headless* ray-workers-* data-parallel-address
        data-parallel-backend data-parallel-*-lb data-parallel-*-port data-parallel-*rank data-parallel-size-local""",
    "Workers keep their size, and kvrelay replaces one that fails. See `kvrelay scale`": """
        *elastic-ep* *fault-tolerance*""",
    "kvrelay sets up the KV connector and the KV events. See --disagg": "kv-transfer-config kv-events-config",
    "kvrelay sets vLLM's scheduler, and its order of priority": "scheduler-cls scheduling-policy",
    "Prefixes are always cached. A request's cache_salt keeps it from sharing any": "no-enable-prefix-caching",
    "kvrelay applies the grammars, with llguidance": "structured-outputs-config guided-decoding-*",
    "kvrelay parses the output. See --reasoning-parser and --tool-call-parser": """
        reasoning-config *-parser-plugin enable-auto-tool-choice""",
    "kvrelay tokenizes, and reads Hugging Face's formats. See --tokenizer": """
        tokenizer-mode *skip-tokenizer-init config-format renderer-*""",
    "kvrelay fetches the model's files. See --revision, and set HF_TOKEN and HF_HUB_CACHE": """
        *-revision hf-config-path hf-token download-dir""",
    "Defaults come from the model's generation_config.json": "generation-config override-generation-config",
    "A request may ask for up to 20, which are the model's own": "max-logprobs logprobs-mode",
    "kvrelay streams each token": "stream-interval",
    "Use --max-queued-requests": "max-num-queued-*",
    "Set CUDA_VISIBLE_DEVICES": "device-ids",
    "Give its keys in kvrelay's own --config": "config",
    "kvrelay turns LoRA on. See --lora-modules and --max-loras": "*enable-lora",
    "An adapter is applied whole, to the language model, where a request names it": """
        lora-target-modules default-mm-loras enable-*-lora* max-lora-cls-labels""",
    "kvrelay fetches and reads the images. See --allowed-media-domains": "*media*",
    "kvrelay only generates text, from text and images": """
        runner convert pooler-config diffusion-config io-processor-plugin *-embeds mm-encoder-only ec-*""",
    "kvrelay has its own metrics, and its own --otlp-traces-endpoint": """
        otlp-* collect-detailed-traces kv-cache-metrics* show-hidden-metrics-* custom-histogram-* per-request-*""",
    "kvrelay's API has no route or field that would use it": """
        *sleep* enable-nccl-comm-suspend checkpoint-prepare-* weight-transfer-config profiler-config
        aux-output-config enable-return-routed-experts return-sampling-mask enable-trace-replay""",
}
# Flags in `CONFLICTS`, with the values that ask for what happens anyway.
_AGREEING = "runner=auto runner=generate convert=auto convert=none logprobs-mode=raw_logprobs stream-interval=1"

_SERVER_ONLY = """
    allow-credentials allowed-headers allowed-methods anthropic-* chat-template-content-format cohere-*
    default-chat-template-kwargs disable-*access-log* disable-fastapi-docs dp-supervisor-* enable-flash-late-interaction
    enable-force-include-usage enable-log-deltas enable-log-outputs enable-offline-docs enable-per-request-metrics
    enable-prompt-token* enable-request-id-headers enable-scale-out enable-server-load-tracking enable-ssl-refresh
    enable-tokenizer-info-endpoint endpoint-plugin-* exclude-tools-* fingerprint-* grpc* h11-* help log-error-stack
    max-log-len max-tokenize-tokens middleware mm-tensor-refs-config reasoning-effort-map response-role
    return-tokens-as-token-ids root-path sse-keep-alive-interval ssl-* tokens-only tool-server tool-strict-level
    trust-request-mm-kwargs uds uvicorn-log-level"""


def long_name(word: str) -> str:
    """Of a flag in any of vLLM's spellings, such as `-dp`, `--a_b=1` and `--a-b.key`."""
    name = word.lstrip("-").partition("=")[0].partition(".")[0].removesuffix("+").replace("_", "-")
    return SHORT.get(name, name)


def arity(name: str) -> Arity | None:
    """What follows a flag that is passed on. None for any other flag."""
    switch = name.removeprefix("no-")
    if conflict(switch) or is_server_only(switch):
        return None
    kind = next((kind for kind, patterns in _PASSED.items() if matches(switch, patterns)), None)
    return kind if switch == name or kind == "switch" else None


def conflict(name: str, value: str | None = None) -> str | None:
    """Why a flag of the engine cannot be passed on."""
    if f"{name}={value}" in _AGREEING.split():
        return None
    return next((why for why, patterns in CONFLICTS.items() if matches(name, patterns)), None)


def is_server_only(name: str) -> bool:
    return matches(name.removeprefix("no-"), _SERVER_ONLY)


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
