"""The settings of `kvrelay serve`. Each field is a flag, a variable and a key of the config file."""

import shlex
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from kvrelay.core import config_values as values
from kvrelay.core.config_values import as_list, comma_separated
from kvrelay.core.engines import ENGINES, EngineAbilities
from kvrelay.core.protocol.membership import Role, Speculation
from kvrelay.core.vllm.arguments import count_tensor_groups, normalized

ENV_PREFIX = "KVRELAY_"

_Amount = Annotated[float, Field(ge=1e-4)]  # The least that Ray counts.
PLANNER_FIELDS = ["ttft_target_ms", "itl_target_ms", "min_prefill", "min_decode", "min_devices", "max_devices"]
KEY_FIELDS = ["api_key", "api_key_file", "tenants_file"]
VLLM_ARGS_FIELDS = ["vllm_args", "prefill_vllm_args", "decode_vllm_args"]
VLLM_FIELDS = ["vllm_python", *VLLM_ARGS_FIELDS]
FORMAT_FIELDS = ["quantization", "kv_cache_dtype"]  # With --engine vllm these are vLLM's flags, and take its values.
SPECULATION_FIELDS = ["speculative_method", "speculative_model", "num_speculative_tokens"]
TIER_FIELDS = ["kv_host_gb", "kv_host_blocks", "kv_disk_dir", "kv_disk_gb"]
IMAGE_FIELDS = ["max_image_pixels", "image_cache_tokens", "allowed_media_domains"]
MAX_LORA_RANK = 512
_DISK_GB = 10
_LORA_SLOTS = 8
_LORA_RANK = 16
_MAX_IMAGES = 32
_PAIR_FIELDS = ["prefill_resources", "decode_resources", "prefill_labels", "decode_labels", "frontend_labels"]
# These take a list, so a repeated flag adds to them.
LIST_FIELDS = [
    "api_key", "served_model_name", "model_aliases", "allowed_hosts", "allowed_origins", "lora_modules",
    "limit_mm_per_prompt", "allowed_media_domains", *_PAIR_FIELDS,
]  # fmt: skip

_OneOrSeveral = Annotated[str | list[str] | None, BeforeValidator(values.one_or_several)]


class ServeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str = Field(min_length=1, description="A model hub name, or a folder.")

    prefill: int = Field(default=1, ge=0, description="Prefill workers. 0 serves aggregated.")
    decode: int = Field(default=1, ge=1, description="Decode workers.")
    frontends: int = Field(default=1, ge=1, description="Frontend processes, which share the port.")

    tensor_parallel_size: int = Field(default=1, ge=1, le=64, description="Devices in each worker.")
    prefill_tensor_parallel_size: int | None = Field(
        default=None, ge=1, le=64, description="Devices in each prefill worker, if not --tensor-parallel-size."
    )
    decode_tensor_parallel_size: int | None = Field(
        default=None, ge=1, le=64, description="Devices in each decode worker, if not --tensor-parallel-size."
    )

    ray_address: str | None = Field(
        default=None, min_length=1, description="An existing Ray cluster: HOST:PORT, or auto. Default: a private one."
    )
    ingress: Literal["direct", "serve"] | None = Field(
        default=None, description="What hosts the frontends. Default: serve with --ray-address, else direct."
    )
    name: str = Field(
        default="kvrelay", pattern="^[a-z0-9][a-z0-9-]{0,62}$", description="The cluster's name within Ray."
    )
    prefill_resources: dict[str, _Amount] = Field(
        default={}, description="Ray resources for each device of a prefill worker: NAME=AMOUNT,..."
    )
    decode_resources: dict[str, _Amount] = Field(default={}, description="Likewise, for decode workers.")
    prefill_labels: dict[str, str] = Field(
        default={}, description="The Ray labels of the nodes that may hold prefill workers: KEY=VALUE,..."
    )
    decode_labels: dict[str, str] = Field(default={}, description="Likewise, for decode workers.")
    frontend_labels: dict[str, str] = Field(default={}, description="Likewise, for frontends.")
    placement_timeout_s: float = Field(
        default=0, ge=0, description="How long to wait for nodes that are missing, as an autoscaler may add them."
    )

    planner: bool = Field(default=False, description="Resize the pools to meet the two latency targets.")
    ttft_target_ms: float = Field(default=2000, gt=0, description="The target for the time to first token.")
    itl_target_ms: float = Field(default=50, gt=0, description="The target for a request's mean inter-token latency.")
    min_prefill: int = Field(default=0, ge=0, description="The fewest prefill workers that the planner leaves.")
    min_decode: int = Field(default=1, ge=1, description="The fewest decode workers that the planner leaves.")
    min_devices: int | None = Field(
        default=None, ge=1, description="The fewest devices that the planner uses. Default: those at the start."
    )
    max_devices: int | None = Field(
        default=None, ge=1, description="The most devices that the planner uses. Default: those at the start."
    )

    host: str = Field(default="127.0.0.1", min_length=1, description="The address that the API listens on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The API's port. 0 picks a free one.")
    api_key: _OneOrSeveral = Field(
        default=None, repr=False, description="The key that clients must send. With several, any of them will do."
    )
    api_key_file: str | None = Field(
        default=None,
        min_length=1,
        description="A file of further keys, one a line or a JSON list. Each frontend reads it again when it changes.",
    )
    tenants_file: str | None = Field(
        default=None,
        min_length=1,
        description="A YAML file of tenants: keys, classes, weights and limits. It is read again when it changes.",
    )
    no_api_key: bool = Field(default=False, description="Serve with no key where kvrelay would otherwise make one.")
    allowed_hosts: str | None = Field(
        default=None, description="Further Host values for a server on loopback with no key, with commas between them."
    )
    allowed_origins: str | None = Field(
        default=None, description="Web origins that may call the API (CORS), with commas between them, or *."
    )
    enable_log_requests: bool = Field(default=False, description="Log each request's body, prompt included.")
    access_log: bool = Field(default=False, description="Log one line for each request, with no prompt.")
    otlp_traces_endpoint: str | None = Field(
        default=None,
        min_length=1,
        repr=False,
        description="An OpenTelemetry collector, for a trace of each request: http://HOST:4318 or grpc://HOST:4317.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="json: one object a line.")

    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Of activations, plain weights and KV. auto: bfloat16 on CUDA, float32 on CPU."
    )
    quantization: Literal["fp8", "int8"] | None = Field(
        default=None, description="Quantise plain weights as they load. Default: as the checkpoint has them."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="fp8: attention's KV takes one byte a value. auto: as --dtype."
    )
    served_model_name: _OneOrSeveral = Field(
        default=None, description="The model's name in the API, if not MODEL. Further ones are aliases."
    )
    model_aliases: str | None = Field(
        default=None, description="Further names for the model, with commas between them. In one, * is any text."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit on the hub.")
    tokenizer: str | None = Field(default=None, description="The tokenizer's hub name or folder, if not MODEL.")
    trust_remote_code: bool = Field(default=False, description="Run model code that the checkpoint ships.")
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="dummy: random weights from config.json alone."
    )

    max_model_len: int | None = Field(
        default=None, ge=2, description="Most tokens in a request. Default: what the model and the pool allow."
    )
    block_size: int = Field(default=16, ge=1, le=1024, description="Tokens in a KV block.")
    kv_blocks: int | None = Field(
        default=None, ge=1, description="KV blocks in each worker. Default: from the free memory."
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="How full the KV pools may make each GPU."
    )
    max_num_seqs: int | None = Field(
        default=None, ge=1, description="Most requests in a step. Default: 256 on CUDA, 64 on CPU."
    )
    max_num_batched_tokens: int | None = Field(
        default=None, ge=1, description="Most tokens in a step. Default: 8192 on CUDA, 512 on CPU."
    )
    async_scheduling: bool = Field(default=True, description="Schedule and launch the next step while one runs.")

    speculative_method: Literal["auto", Speculation] = Field(
        default="auto",
        description="Where drafts come from. auto: draft with --speculative-model, else ngram (off for sim and vllm).",
    )
    speculative_model: str | None = Field(
        default=None, min_length=1, description="A small model with the same tokenizer: a hub name, or a folder."
    )
    num_speculative_tokens: int | None = Field(
        default=None, ge=1, description="The most draft tokens for a request in a step. Default: chosen at each step."
    )

    lora_modules: dict[str, str] = Field(
        default={}, description="LoRA adapters, each a folder or a hub name: NAME=PATH,... A request's model names one."
    )
    max_loras: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description=f"Adapters on each worker's device at once. Default: {_LORA_SLOTS}, if any is named.",
    )
    max_lora_rank: int | None = Field(
        default=None,
        ge=1,
        le=MAX_LORA_RANK,
        description=f"The highest rank that an adapter may have. Default: that of those named, at least {_LORA_RANK}.",
    )

    limit_mm_per_prompt: dict[Literal["image"], Annotated[int, Field(ge=0, le=1024)]] = Field(
        default={}, description=f"The most images in a request: image=N. 0 serves text alone. Default: {_MAX_IMAGES}."
    )
    max_image_pixels: int = Field(default=2**26, ge=1, description="The most pixels in one image, as it is sent.")
    image_cache_tokens: int = Field(
        default=16384, ge=1, description="The image tokens whose embeddings each worker keeps."
    )
    allowed_media_domains: str | None = Field(
        default=None, description="Where image URLs may lead: HOST, HOST:PORT or *.DOMAIN. Default: none is fetched."
    )

    kv_host_gb: float | None = Field(
        default=None,
        ge=0,
        le=1e6,
        description="Each worker's KV cache in host memory. Default: from the free memory on CUDA, 0 on CPU.",
    )
    kv_host_blocks: int | None = Field(
        default=None, ge=0, le=10**9, description="The same, in blocks as --kv-blocks counts them."
    )
    kv_disk_dir: str | None = Field(
        default=None,
        min_length=1,
        description="A folder on each node, for a KV cache that outlives restarts. Its files give prompts away.",
    )
    kv_disk_gb: float | None = Field(
        default=None, gt=0, le=1e9, description=f"The most that each worker keeps there. Default: {_DISK_GB}."
    )

    router: Literal["kv", "least-loaded", "round-robin", "random"] = Field(
        default="kv", description="How workers are chosen. kv: by cached prefixes and predicted time."
    )
    disagg: Literal["auto", "always", "never"] = Field(
        default="auto", description="Whether prompts go to the prefill pool. auto: when that is predicted to pay."
    )
    transfer: Literal["auto", "nixl", "tcp"] = Field(
        default="auto", description="How KV blocks move. auto: nixl where it works, else tcp."
    )
    require_fast_transfer: bool = Field(
        default=False, description="Fail readiness while KV blocks move over TCP, or at its speed."
    )
    fast_transfer_gb_per_s: float = Field(
        default=2.5, gt=0, description="A link between GPUs that is slower than this is taken for TCP."
    )

    strict_requests: bool = Field(
        default=False, description="Refuse a request's unknown fields, and do not ignore them."
    )
    clamp_max_tokens: bool = Field(
        default=False, description="Cut a token limit to the room in the context, and do not refuse it."
    )
    allow_control_tokens: bool = Field(
        default=False, description="Special tokens' text in users' and tools' content becomes those tokens."
    )
    chat_template: str | None = Field(
        default=None, min_length=1, description="A Jinja file, Jinja text, a named template, or none."
    )
    allow_request_chat_template: bool = Field(default=False, description="Let a request bring its own template.")
    allow_unused_chat_template_kwargs: bool = Field(
        default=False, description="Warn about a kwarg that nothing reads, and do not refuse it."
    )
    reasoning_parser: str | None = Field(default=None, description="A name, or none. Default: from the checkpoint.")
    tool_call_parser: str | None = Field(default=None, description="A name, or none. Default: from the checkpoint.")
    serving_extension: str | None = Field(default=None, description="A name, or none. Default: from the checkpoint.")
    default_thinking: Literal["model", "enabled", "disabled"] = Field(
        default="model", description="Reasoning for requests that do not say."
    )
    kimi_param_policy: bool = Field(
        default=False, description="Hold Kimi K3 requests to its publisher's sampling rules."
    )
    sse_keep_alive_ms: int = Field(default=15000, ge=0, description="Silence before a keep-alive. 0 sends none.")
    sse_keep_alive_scope: Literal["all", "held"] = Field(
        default="all", description="Which streams get keep-alives. held: only those that may hold all output back."
    )

    engine: Literal["torch", "sim", "vllm"] = Field(
        default="torch", description="vllm: each worker runs vLLM. sim: a timing model in place of the network."
    )
    vllm_python: str | None = Field(
        default=None, min_length=1, description="The interpreter that has vLLM. Default: the one that has kvrelay."
    )
    vllm_args: str | None = Field(default=None, description="Further arguments for vLLM, as a shell would split them.")
    prefill_vllm_args: str | None = Field(default=None, description="Those for prefill workers, after --vllm-args.")
    decode_vllm_args: str | None = Field(default=None, description="Likewise, for decode workers.")
    sim_token_ms: float = Field(default=10, ge=0, description="The simulated time of a decode step. 0: no delay.")
    sim_prefill_tokens_per_s: float = Field(default=40000, gt=0, description="The simulated prefill rate.")

    max_request_bytes: int = Field(default=32 * 2**20, ge=1, description="The largest request body.")
    max_queued_requests: int = Field(
        default=1024, ge=1, description="Requests of one frontend that may wait for a first token. More get a 429."
    )
    worker_timeout_s: float = Field(
        default=10, ge=1, description="Silence after which a worker or a hand-off is given up."
    )
    step_timeout_s: float = Field(default=300, gt=0, description="A worker whose step takes longer is restarted.")
    migration_timeout_s: float = Field(
        default=60, ge=0, description="How long a request with no worker left waits for one that is starting."
    )
    drain_timeout_s: float = Field(default=30, ge=0, description="How long requests may run after Ctrl-C.")

    _check_endpoint = field_validator("otlp_traces_endpoint")(values.traces_endpoint)
    _make_absolute = field_validator("api_key_file", "tenants_file", "kv_disk_dir")(values.absolute_path)
    _join_origins = field_validator("allowed_origins", mode="before")(values.origins)
    _join_hosts = field_validator("allowed_hosts", mode="before")(values.hosts)
    _join_aliases = field_validator("model_aliases", mode="before")(values.names)
    _join_domains = field_validator("allowed_media_domains", mode="before")(values.media_domains)
    _read_adapters = field_validator("lora_modules", mode="before")(values.adapter_sources)
    _read_image_limit = field_validator("limit_mm_per_prompt", mode="before")(values.image_limit)
    _split_pairs = field_validator(*_PAIR_FIELDS, mode="before")(values.pairs)
    _check_vllm_args = field_validator(*VLLM_ARGS_FIELDS, mode="before")(normalized)
    _count_tokens = field_validator("max_model_len", "max_num_batched_tokens", mode="before")(values.token_count)
    _check_quantization = field_validator("quantization", mode="before")(values.quantization)
    _read_off = field_validator("speculative_method", mode="before")(values.false_as_off)
    _respell = field_validator("dtype", "kv_cache_dtype", "load_format", mode="before")(values.in_our_spelling)

    @property
    def abilities(self) -> EngineAbilities:
        return ENGINES[self.engine]

    @property
    def speculation(self) -> Speculation:
        """What `auto` comes to with this engine. A worker turns it off for a model that cannot be rolled back."""
        if self.speculative_method != "auto":
            return self.speculative_method
        return "draft" if self.speculative_model else "ngram" if self.abilities.is_native else "off"

    @property
    def lora_slots(self) -> int:
        """On each worker. 0: it takes no adapter."""
        return self.max_loras or (_LORA_SLOTS if self.lora_modules else 0)

    @property
    def lora_rank(self) -> int:
        """That the slots have room for. In a worker's config, it covers every adapter that is named."""
        return self.max_lora_rank or _LORA_RANK

    @property
    def max_images(self) -> int:
        return self.limit_mm_per_prompt.get("image", _MAX_IMAGES)

    @property
    def media_domains(self) -> list[str]:
        return comma_separated(self.allowed_media_domains)

    @property
    def leaves_block_size(self) -> bool:
        """vLLM's attention backends need sizes of their own, so our default is not imposed on it."""
        return self.engine == "vllm" and "block_size" not in self.model_fields_set

    @property
    def has_api_key(self) -> bool:
        return bool(self.api_key or self.api_key_file or self.tenants_file)

    @property
    def api_keys(self) -> list[str]:
        """Without those in `api_key_file` and `tenants_file`, which only frontends read."""
        return as_list(self.api_key)

    @property
    def model_name(self) -> str:
        return as_list(self.served_model_name or self.model)[0]

    @property
    def model_names(self) -> list[str]:
        """Every name that a request may give, `model_name` first. In one, `*` stands for any text."""
        names = [*as_list(self.served_model_name or self.model), *comma_separated(self.model_aliases)]
        return list(dict.fromkeys(names))

    @property
    def may_hand_off(self) -> bool:
        """True even with no prefill worker, since a resize may add one."""
        return self.disagg != "never"

    @property
    def disk_bytes(self) -> int:
        """The bound of each worker's disk tier. 0: it has none."""
        return max(1, int((self.kv_disk_gb or _DISK_GB) * 1e9)) if self.kv_disk_dir else 0

    @property
    def uses_serve(self) -> bool:
        return self.ingress == "serve" or (self.ingress is None and self.ray_address is not None)

    @property
    def device_bounds(self) -> tuple[int, int]:
        """The fewest and the most devices that the planner may use."""
        at_start = self.count_devices(self.prefill, self.decode)
        return self.min_devices or at_start, self.max_devices or at_start

    def devices_of(self, role: Role) -> int:
        """The number of devices in one worker of that role."""
        return self.tensor_size_of(role) * count_tensor_groups(self.vllm_args_of(role))

    def vllm_args_of(self, role: Role) -> list[str]:
        own = self.prefill_vllm_args if role == "prefill" else self.decode_vllm_args
        return [word for text in (self.vllm_args, own) if text for word in shlex.split(text)]

    def tensor_size_of(self, role: Role) -> int:
        own = self.prefill_tensor_parallel_size if role == "prefill" else self.decode_tensor_parallel_size
        return own or self.tensor_parallel_size

    def count_devices(self, prefill: int, decode: int) -> int:
        return prefill * self.devices_of("prefill") + decode * self.devices_of("decode")


def flag_name(field: str) -> str:
    return "MODEL" if field == "model" else "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return ENV_PREFIX + field.upper()
