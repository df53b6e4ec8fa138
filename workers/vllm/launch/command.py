"""The command and the environment of vLLM on one of a worker's nodes."""

import json
import os
from pathlib import Path
from typing import Any

import psutil

from kvrelay.core.config import ServeConfig
from kvrelay.core.ports import interface_of, is_loopback
from kvrelay.core.protocol.wire import Tagged
from kvrelay.core.vllm.arguments import data_parallel_size, flags_in
from kvrelay.core.vllm.environment import find_python
from kvrelay.core.vllm_settings import engine_arguments
from kvrelay.workers.engine.step import MOST_DRAFTS
from kvrelay.workers.startup.interface import WorkerSetup
from kvrelay.workers.vllm.launch.images import image_obstacle
from kvrelay.workers.vllm.messages import ADDRESS_VARIABLE, KEY_VARIABLE

TOKENIZER_LINK = "tokenizer"
DRAFT_LINK = "draft"
_DEFAULT_DRAFTS = 4  # vLLM needs a length, and keeps to it at every step.
_CPU_CONNECTOR = {"kv_buffer_device": "cpu", "kv_connector_module_path": "kvrelay.workers.vllm.child.quiet_connector"}
_MOST_CPU_KV_BYTES = 4 * 2**30
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others.
# It would set memory aside for these. The frontends limit the images, and their number may change while it runs.
_ONLY_IMAGES = ["--limit-mm-per-prompt", json.dumps({"video": 0, "audio": 0})]


class Launch(Tagged):
    """One of vLLM's nodes. The driver rank sends it to the first rank of each."""

    node_rank: int
    num_nodes: int
    gpus: list[str]  # As that machine numbers them.
    sharers: int  # The most ranks, of any worker, on one of this worker's devices.
    adapter_address: str
    key: bytes
    model_link: str  # vLLM's connector compares the model's path, so every node has the same relative one.
    head: str  # The first node's address, and two free ports there.
    ports: tuple[int, int]


def command(setup: WorkerSetup, launch: Launch) -> list[str]:
    """Its paths are relative to a folder with the links `launch.model_link`, `TOKENIZER_LINK` and `DRAFT_LINK`."""
    config = setup.config
    settings = engine_arguments(config, setup.role)
    ours: dict[str, Any] = {
        "tokenizer": TOKENIZER_LINK if config.tokenizer else None,
        "scheduler-cls": "kvrelay.workers.vllm.child.scheduler.create",
        "scheduling-policy": "priority",  # Which goes by a request's age, and so keeps its place after a migration.
        "generation-config": "vllm",
        "kv-events-config": json.dumps({"enable_kv_cache_events": True, "publisher": "null"}),
        "kv-transfer-config": json.dumps(_connector(setup)) if config.may_hand_off else None,
        "speculative-config": json.dumps(_speculation(config)) if config.speculation != "off" else None,
        "distributed-executor-backend": "mp" if setup.shard.size > 1 else None,
    }
    defaults = _gpu_defaults(setup) if setup.gpu else _cpu_defaults()
    given = flags_in(settings)
    ours |= {name: value for name, value in defaults.items() if name not in given}
    if launch.num_nodes > 1:
        ours |= {"nnodes": launch.num_nodes, "node-rank": launch.node_rank}
        ours |= {"master-addr": launch.head, "master-port": launch.ports[0]}
        if data_parallel_size(settings) > 1:
            ours |= {"data-parallel-address": launch.head, "data-parallel-rpc-port": launch.ports[1]}
    words = [word for name, value in ours.items() if value is not None for word in (f"--{name}", str(value))]
    words += _ONLY_IMAGES if image_obstacle(setup) is None else ["--language-model-only"]
    words += [*_lora_flags(config), "--enable-prefix-caching", "--disable-log-stats", *settings]
    python = find_python(config.vllm_python)
    if launch.node_rank:
        return [python, "-m", "vllm.entrypoints.cli.main", "serve", launch.model_link, "--headless", *words]
    return [python, "-m", "kvrelay.workers.vllm.child", "--model", launch.model_link, *words]


def environment(setup: WorkerSetup, launch: Launch, host: str) -> dict[str, str]:
    """`host` is this node's address."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KVRELAY_", "RAY_"))}
    inherited.pop("OMP_NUM_THREADS", None)  # Ray's, which is 1.
    own_host = host if launch.num_nodes > 1 else "127.0.0.1"
    defaults = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(24 * 3600),
        "VLLM_MAX_STOP_TOKEN_IDS": "2048",  # More than a frontend lets through.
    }
    # gloo would use the address of the machine's name, which is often a loopback one that other nodes cannot reach.
    if interface := interface_of(own_host):
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if is_loopback(host):
        defaults["UCX_NET_DEVICES"] = "lo"  # UCX otherwise listens on every interface.
    if setup.gpu:
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"  # As for our own transport.
    else:  # Each worker would otherwise bind its threads to the same cores.
        threads = cpu_threads(setup.num_cores, launch.sharers)
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    # vLLM takes the first GPUs. The others stay visible, or its connector could not read their memory directly.
    visible = [*launch.gpus, *os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")] if setup.gpu else []
    fixed = {
        ADDRESS_VARIABLE: launch.adapter_address,
        KEY_VARIABLE: launch.key.hex(),
        # vLLM compiles kernels with tools from its own environment.
        "PATH": os.pathsep.join([str(Path(find_python(setup.config.vllm_python)).parent), *os.get_exec_path()]),
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(filter(None, visible))),
        "VLLM_HOST_IP": own_host,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
        "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "NO_COLOR": "1",
        "PYTHONUNBUFFERED": "1",
    }
    return defaults | inherited | fixed


def cpu_threads(num_cores: int, sharers: int) -> int:
    """One core is left to vLLM's scheduler, which spins while it waits for a step."""
    return max(1, num_cores // sharers - 1)


def _connector(setup: WorkerSetup) -> dict[str, str]:
    return {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if setup.role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "fail",  # The adapter then computes all of the prompt, in other blocks.
    } | ({} if setup.gpu else _CPU_CONNECTOR)


def _lora_flags(config: ServeConfig) -> list[str]:
    if not config.lora_slots:
        return []
    rank = next(it for it in _LORA_RANKS if it >= config.lora_rank)
    return ["--enable-lora", "--max-loras", str(config.lora_slots), "--max-lora-rank", str(rank)]


def _speculation(config: ServeConfig) -> dict[str, Any]:
    length = {"num_speculative_tokens": min(config.num_speculative_tokens or _DEFAULT_DRAFTS, MOST_DRAFTS)}
    if config.speculation == "draft":
        return {"method": "draft_model", "model": DRAFT_LINK} | length
    return {"method": "ngram"} | length


def _gpu_defaults(setup: WorkerSetup) -> dict[str, Any]:
    return {"gpu-memory-utilization": round(setup.config.gpu_memory_utilization * setup.gpu_share, 4)}


def _cpu_defaults() -> dict[str, Any]:
    """vLLM would take nine tenths of the machine's memory. The size must not depend on what is free at a restart."""
    share = psutil.virtual_memory().total // 8
    return {"dtype": "float32", "kv-cache-memory-bytes": min(_MOST_CPU_KV_BYTES, share)}
