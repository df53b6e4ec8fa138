"""The flags of `vllm serve` that are not ours too. Each has another name here, is not needed, or is refused.

With `--engine vllm`, those that `engine_flags` passes on do not come here.
The tables hold names without their dashes, as shell patterns.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from kvrelay.core.errors import StartupError
from kvrelay.core.vllm.engine_flags import arity, conflict, is_server_only, long_name, matches

RENAMED = {
    "tp": "tensor-parallel-size",
    "q": "quantization",
    "api-server-count": "frontends",
    "asc": "frontends",
    "device-memory-utilization": "gpu-memory-utilization",
    "num-gpu-blocks-override": "kv-blocks",
    "shutdown-timeout": "drain-timeout-s",
    "trust-request-chat-template": "allow-request-chat-template",
}

# By the reason. One that takes a value is listed with the values that change nothing.
_UNNEEDED = {
    "that is always on": """
        enable-auto-tool-choice enable-reasoning enable-prefix-caching enable-chunked-prefill
        enable-prompt-tokens-details enable-request-id-headers enable-per-request-metrics""",
    "that is what kvrelay does": """
        pipeline-parallel-size=1 pp=1 data-parallel-size=1 dp=1 nnodes=1 node-rank=0 seed=0 cpu-offload-gb=0
        generation-config=auto tokenizer-mode=auto tokenizer-mode=hf config-format=auto
        config-format=hf chat-template-content-format=auto model-impl=auto runner=auto runner=generate task=auto
        task=generate convert=auto convert=none scheduling-policy=fcfs response-role=assistant max-logprobs=20
        logprobs-mode=raw_logprobs stream-interval=1 disable-log-requests""",
    "kvrelay writes no access log and no periodic statistics": """
        disable-log-stats disable-uvicorn-access-log disable-access-log-for-endpoints=*
        uvicorn-log-level=* max-log-len=* use-tqdm-on-load aggregate-engine-logging""",
    "kvrelay has no /docs page": "disable-fastapi-docs",
    "kvrelay chooses its own kernels and CUDA graphs": """
        enforce-eager compilation-config=* cc=* optimization-level=* O=* O[0-3] performance-mode=*
        cudagraph-capture-sizes=* cuda-graph-sizes=* max-cudagraph-capture-size=* max-seq-len-to-capture=*
        attention-backend=* moe-backend=* linear-backend=* enable-flashinfer-autotune disable-cascade-attn
        disable-custom-all-reduce""",
    "kvrelay runs its own processes on Ray": """
        distributed-executor-backend=* worker-use-ray disable-frontend-multiprocessing max-parallel-loading-workers=*
        safetensors-load-strategy=*""",
    "kvrelay has its own scheduler and cache": """
        swap-space=* num-scheduler-steps=* long-prefill-token-threshold=* prefix-caching-hash-algo=*
        disable-hybrid-kv-cache-manager""",
    "kvrelay cuts every expert across a worker's devices": "enable-expert-parallel ep",
    "llguidance enforces every grammar": "guided-decoding-backend=*",
    "adapters are on with --lora-modules or --max-loras": "enable-lora",
    "kvrelay has its own slots and kernels for adapters": """
        max-cpu-loras=* lora-dtype=auto fully-sharded-loras specialize-active-lora""",
    "kvrelay runs the vision tower in its own way. See --image-cache-tokens": """
        skip-mm-profiling mm-processor-cache-gb=* mm-encoder-tp-mode=* mm-processor-cache-type=*
        disable-mm-preprocessor-cache""",
}
_ALWAYS_ON = "enable-auto-tool-choice enable-prefix-caching enable-chunked-prefill"

_NOTHING_LIKE_IT = "kvrelay has nothing like it"
_REFUSED = {
    "Prefixes are always cached. A request's cache_salt keeps it from sharing any": "no-enable-prefix-caching",
    "Prompts are always cut to --max-num-batched-tokens": "no-enable-chunked-prefill",
    "Use --tool-call-parser none": "no-enable-auto-tool-choice",
    "Use --prefill and --decode for more workers": "data-parallel-* dp dp[a-z] dp-* headless*",
    "A worker is split only by --tensor-parallel-size": """
        pipeline-parallel-size pp *-context-parallel-size dcp pcp dcp-* cp-kv-*""",
    "For several machines, use --ray-address": "nnodes n node-rank r master-addr master-port",
    "kvrelay moves KV blocks itself. See --transfer and --disagg": "kv-transfer-config kv-events-config",
    "Use --kv-blocks": "kv-cache-memory-bytes",
    "Use --max-queued-requests": "max-num-queued-*",
    "Use --default-thinking, or chat_template_kwargs in a request": "default-chat-template-kwargs",
    "Use --sse-keep-alive-ms": "sse-keep-alive-interval",
    "Use --revision, or a folder as --tokenizer": "tokenizer-revision code-revision",
    "See --log-format and --enable-log-requests": "log-level logging-config log-config-file *-log-* log-error-stack",
    "Give a seed in each request": "seed",
    "A request may ask for up to 20, which are the model's own": "max-logprobs logprobs-mode",
    "Set HF_TOKEN": "hf-token",
    "Set HF_HUB_CACHE": "download-dir",
    "Set CUDA_VISIBLE_DEVICES": "device-ids",
    "Edit config.json in a copy of the model's folder": """
        hf-overrides hf-config-path rope-scaling rope-theta disable-sliding-window""",
    "Defaults come from the model's generation_config.json": "generation-config override-generation-config",
    "llguidance enforces every grammar, and --reasoning-parser is a flag of its own": "structured-outputs-config",
    "Only Hugging Face's formats are read": "tokenizer-mode config-format skip-tokenizer-init",
    "Leave that to a reverse proxy": "ssl-* enable-ssl-refresh root-path uds middleware",
    "CORS has one setting, --allowed-origins": "allow-credentials allowed-methods allowed-headers",
    "A parser of your own is installed as a plug-in": "tool-parser-plugin reasoning-parser-plugin",
    "Use --quantization, which has no settings": "quantization-* *-quantization",
    "An FP8 pool holds every layer, with the checkpoint's scales or 1": "kv-cache-dtype-* calculate-kv-scales",
    "An adapter is applied whole, to the language model. See --lora-modules, --max-loras and --max-lora-rank": "*lora*",
    "No URL reads a local file. Send the image as a data URL": "allowed-local-media-path",
    "Edit the processor's config in a copy of the model's folder": "mm-processor-kwargs",
    "Use --image-cache-tokens": "encoder-cache-size",
    "Use --speculative-method, --speculative-model and --num-speculative-tokens": "*speculative* sc spec-*",
    "kvrelay keeps weights and KV blocks on the device": "*offload* *sleep*",
    "kvrelay only generates text, from text and images": """
        runner task convert pooler-config mm-* *-mm-* *media* video-* *encoder* ec-* *-embeds diffusion-config dc""",
    _NOTHING_LIKE_IT: """
        enable-* disable-* *-config ac *-backend *-cls *-plugin* *mamba* *replayssm* all2all-* dbo-* elastic-* expert-*
        *distributed-timeout-* numa-* safetensors-* *-safetensors-* scheduler-* scheduling-policy prefill-hold-*
        prefill-schedule-interval cache-aware-* kv-cache-* kv-sharing-* prefix-* swa-* *-metrics* *-traces* jit-*
        grpc* cohere-* fingerprint-* tool-server tool-strict-level chat-template-content-format response-role
        return-* exclude-tools-* reasoning-effort-map anthropic-* tokens-only max-tokenize-tokens logits-processors
        model-impl model-class-overrides masked-token-ids ignore-patterns stream-interval watermark monokernel
        max-num-scheduled-tokens max-num-active-seqs *-kv-loads* async-scheduling-depth long-prefill-* pp-* ubatch-size
        use-fp64-gumbel checkpoint-prepare-* renderer-* release-weight-* pt-load-* ray-workers-* ir-op-* fail-on-*
        custom-histogram-buckets""",
}


def translated(name: str, value: str | None) -> tuple[str, str] | None:
    """Our flag and its value, for a flag of vLLM's that says the same in another form, with any engine."""
    if name == "language-model-only" and value is None:
        return "limit-mm-per-prompt", "image=0"
    flag, _, medium = name.partition(".")
    return (flag, f"{medium}={value}") if flag == "limit-mm-per-prompt" and medium else None


def takes_value(name: str) -> bool:
    """Whether a flag in `_UNNEEDED` is followed by a value."""
    return any(entry.startswith(f"{name}=") for names in _UNNEEDED.values() for entry in names.split())


def is_theirs(name: str, our_fields: Iterable[str]) -> bool:
    """Whether a name is vLLM's, whatever the engine and the value."""
    switch = name.removeprefix("no-")
    if get_close_matches(switch.replace("-", "_"), our_fields, cutoff=0.93):  # One of ours, misspelt.
        return False
    is_listed = takes_value(switch) or _find(_UNNEEDED, switch) or _find(_REFUSED, switch)
    return bool(is_listed or arity(long_name(name)) or conflict(long_name(name)) or is_server_only(name))


def judge(name: str, value: str | None, subject: str, *, runs_vllm: bool) -> str:
    """Returns the note for a flag of vLLM's that is not needed. Raises if it is refused.

    `value` is None for a switch, and `subject` is what the user wrote.
    """
    switch = name.removeprefix("no-")
    reason = _find(_UNNEEDED, name if value is None else f"{name}={value}")
    if switch != name and switch not in _ALWAYS_ON.split() and (_find(_UNNEEDED, switch) or _find(_REFUSED, switch)):
        reason = "kvrelay has no such switch"
    if reason:
        return f"vLLM's {subject} is not needed, and has no effect: {reason}."
    advice = (runs_vllm and conflict(long_name(name))) or _find(_REFUSED, name) or _NOTHING_LIKE_IT
    if arity(long_name(name)):
        advice = f"{advice}. With --engine vllm, the flag is passed on to vLLM"
    raise StartupError(f"vLLM's {subject} is refused, since kvrelay would not do as it asks. {advice}.")


def _find(table: dict[str, str], spelling: str) -> str | None:
    return next((why for why, names in table.items() if matches(spelling, names)), None)
