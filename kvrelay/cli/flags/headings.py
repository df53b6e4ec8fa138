"""The headings in `--help`. A settings model declares its fields by topic, so a heading names only its first field."""

from pydantic import BaseModel

from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.cli.flags.admin_settings import ClusterChoice
from kvrelay.cli.flags.batch_settings import BatchSettings
from kvrelay.cli.flags.chat_settings import ChatSettings
from kvrelay.core.config import ServeConfig

_FIRST_FIELDS: dict[type[BaseModel], dict[str, str | None]] = {
    ServeConfig: {
        "prefill": "Pools",
        "ray_address": "Ray",
        "planner": "Planner and targets",
        "host": "Address and access",
        "enable_log_requests": "Logs",
        "device": "Model",
        "max_model_len": "Memory and batching",
        "speculative_method": "Speculative decoding",
        "lora_modules": "LoRA adapters",
        "limit_mm_per_prompt": "Images",
        "kv_host_gb": "Cache tiers",
        "router": "Routing and KV transfer",
        "strict_requests": "Requests",
        "chat_template": "Templates and parsers",
        "sse_keep_alive_ms": "Streams",
        "engine": "Other engines",
        "max_request_bytes": "Limits and timeouts",
    },
    BenchSettings: {
        "url": "Server",
        "workload": "Workload",
        "concurrency": "Arrivals",
        "ttft_target_ms": "Targets",
        "seed": None,
    },
    BatchSettings: {"url": "Server", "max_concurrency": None},
    ChatSettings: {"url": "Server", "system_prompt": None, "max_tokens": "Sampling"},
    ClusterChoice: {"url": "Which cluster"},
}


def heading_of(settings: type[BaseModel], field: str) -> str | None:
    """None is for the general options."""
    firsts, heading = _FIRST_FIELDS.get(settings, {}), None
    for name in settings.model_fields:
        heading = firsts.get(name, heading)
        if name == field:
            break
    return heading
