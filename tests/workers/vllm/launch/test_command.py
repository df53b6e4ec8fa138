"""Nothing is started here, so the other nodes' addresses are only words."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import variable_name
from kvrelay.core.vllm.arguments import flags_in, is_flag
from kvrelay.workers.vllm.launch.command import Launch, command, environment
from kvrelay.workers.vllm.launch.images import image_obstacle
from kvrelay.workers.vllm.messages import ADDRESS_VARIABLE, KEY_VARIABLE
from tests.support.vision_models import save_vision_model
from tests.workers.vllm.setups import HOST, make_setup

CHECKPOINT = Checkpoint("m", Path("/models/m"), "", {}, None)
HEAD, OTHER = "192.0.2.1", "192.0.2.2"
ALONE = Launch(0, 1, [""], 1, "tcp://127.0.0.1:5", b"k" * 32, "model-1", HOST, (7001, 7002))
FIRST = replace(ALONE, num_nodes=2, head=HEAD)
SECOND = replace(FIRST, node_rank=1)


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/usr/bin"})


def flags(launch=ALONE, checkpoint=CHECKPOINT, **settings):
    words = command(make_setup(checkpoint, **settings), launch)
    words = words[next(index for index, word in enumerate(words) if word.startswith("--")) :]
    found = flags_in(words)
    assert len(found) == sum(map(is_flag, words)), f"a flag is given twice: {words}"
    return {name: " ".join(values) for name, values in found.items()}


def variables(launch=ALONE, host=HOST, **settings):
    return environment(make_setup(CHECKPOINT, host=host, **settings), launch, host)


def test_one_device_needs_no_group_and_no_path_of_its_machine():
    words = command(make_setup(CHECKPOINT), ALONE)
    assert words[:5] == [sys.executable, "-m", "kvrelay.workers.vllm.child", "--model", "model-1"]
    assert "/models/m" not in str(words)
    assert not flags().keys() & {"nnodes", "master-addr", "distributed-executor-backend", "tokenizer"}


@pytest.mark.parametrize(("rank", "taken"), [(None, "16"), (1, "1"), (2, "8"), (24, "32"), (257, "320"), (512, "512")])
def test_lora_is_on_only_with_slots_and_has_the_next_rank_that_vllm_takes(rank, taken):
    given = flags(max_loras=3, max_lora_rank=rank)
    assert (given["enable-lora"], given["max-loras"], given["max-lora-rank"]) == ("", "3", taken)
    assert not any("lora" in name for name in flags())


def test_the_vision_tower_is_loaded_for_images_alone_and_only_if_they_can_be_served(tmp_path):
    save_vision_model(tmp_path, "idefics3")
    seeing = Checkpoint.from_folder(tmp_path)
    given = flags(checkpoint=seeing, limit_mm_per_prompt="image=2")
    assert json.loads(given["limit-mm-per-prompt"]) == {"video": 0, "audio": 0} and "language-model-only" not in given
    assert "language-model-only" in flags() and image_obstacle(make_setup(CHECKPOINT)) == ""
    for words, settings in {
        "image=0": {"limit_mm_per_prompt": "image=0"},
        "--language-model-only": {"decode_vllm_args": "--language-model-only"},
        "--mm-processor-kwargs": {"vllm_args": "--mm-processor-kwargs.max_pixels 9"},
    }.items():
        setup = make_setup(seeing, **settings)
        assert words in image_obstacle(setup) and "--language-model-only" in command(setup, ALONE)


@pytest.mark.parametrize(("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_the_connector_follows_the_role_and_the_device(role, kv_role):
    on_cpu, on_gpu = (json.loads(flags(role=role, gpu=gpu)["kv-transfer-config"]) for gpu in ("", "0"))
    assert on_cpu["kv_role"] == on_gpu["kv_role"] == kv_role
    assert on_cpu["kv_buffer_device"] == "cpu" and "kv_buffer_device" not in on_gpu
    assert "kv-transfer-config" not in flags(role=role, disagg="never")


@pytest.mark.parametrize(
    ("settings", "given"),
    [
        ({}, None),
        ({"speculative_method": "off"}, None),
        ({"speculative_method": "ngram"}, {"method": "ngram", "num_speculative_tokens": 4}),
        (
            {"speculative_model": "org/small", "num_speculative_tokens": 99},
            {"method": "draft_model", "model": "draft", "num_speculative_tokens": 31},
        ),
        ({"vllm_args": """-sc '{"method": "mtp"}'"""}, {"method": "mtp"}),
    ],
)
def test_speculation_is_said_in_vllms_words(settings, given):
    assert json.loads(flags(**settings).get("speculative-config", "null")) == given


def test_kv_events_get_no_socket():
    assert json.loads(flags()["kv-events-config"]) == {"enable_kv_cache_events": True, "publisher": "null"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_nodes_differ_only_in_their_rank_and_in_who_has_the_front(ranks):
    settings = {"tensor_parallel_size": 2, "vllm_args": f"--data-parallel-size {ranks}", "gpu": "0"}
    first, second = flags(FIRST, **settings), flags(SECOND, **settings)
    assert (first.pop("node-rank"), second.pop("node-rank")) == ("0", "1")
    assert first.pop("model") == "model-1" and second.pop("headless") == "" and first == second
    assert [first[name] for name in ("nnodes", "master-addr", "master-port")] == ["2", HEAD, "7001"]
    meeting = first.get("data-parallel-address"), first.get("data-parallel-rpc-port")
    assert meeting == ((HEAD, "7002") if ranks > 1 else (None, None))
    assert first["distributed-executor-backend"] == "mp"


def test_workers_that_share_a_gpu_share_its_memory():
    assert flags(gpu="0", gpu_share=0.5, gpu_memory_utilization=0.8)["gpu-memory-utilization"] == "0.4"


def test_workers_that_share_a_cpu_share_its_cores_and_leave_one_to_each_scheduler():
    threads = [variables(replace(ALONE, sharers=count), cores=8)["OMP_NUM_THREADS"] for count in (1, 3, 20)]
    assert threads == ["7", "1", "1"]


def test_the_users_flags_replace_our_defaults():
    assert flags()["dtype"] == "float32" and flags(dtype="bfloat16")["dtype"] == "bfloat16"
    assert flags(vllm_args="--kv_cache_memory_bytes=1G")["kv-cache-memory-bytes"] == "1G"
    settings = {"gpu": "0", "gpu_share": 0.5, "decode_vllm_args": "--gpu-memory-utilization 0.7"}
    assert flags(**settings)["gpu-memory-utilization"] == "0.7"
    assert flags(role="prefill", **settings)["gpu-memory-utilization"] != "0.7"


def test_the_users_text_stays_one_word():
    assert command(make_setup(CHECKPOINT, vllm_args="""--hf-overrides '{"a": "$(b); c"}'"""), ALONE)[-1] == (
        '{"a": "$(b); c"}'
    )


def test_the_users_variables_replace_our_defaults_but_not_what_the_adapter_relies_on():
    theirs = {"UCX_NET_DEVICES": "mlx5_0:1", "VLLM_CPU_OMP_THREADS_BIND": "0-3", "NCCL_DEBUG": "INFO"}
    os.environ.update(theirs, VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES="1", OMP_NUM_THREADS="1")  # The last is Ray's.
    given = variables(cores=4)
    assert given.items() >= theirs.items()
    assert (given["VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES"], given["OMP_NUM_THREADS"]) == ("0", "3")


def test_the_child_gets_its_own_key_and_no_secret_of_ours():
    os.environ.update({variable_name("api_key"): "hush", "RAY_AUTH_TOKEN": "hush", KEY_VARIABLE: "hush"})
    given, words = variables(), command(make_setup(CHECKPOINT), ALONE)
    assert (given[ADDRESS_VARIABLE], given[KEY_VARIABLE]) == (ALONE.adapter_address, ALONE.key.hex())
    assert "hush" not in str(given) and ALONE.key.hex() not in str(words)  # Any user can read a command.


def test_vllm_listens_on_the_nodes_address_only_for_what_must_leave_the_node(monkeypatch):
    interfaces = {name: [SimpleNamespace(address=host)] for name, host in (("lo", HOST), ("eth1", OTHER))}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    names = "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "VLLM_NIXL_SIDE_CHANNEL_HOST", "UCX_NET_DEVICES"
    assert list(map(variables().get, names)) == [HOST, "lo", HOST, "lo"]
    assert list(map(variables(host=OTHER).get, names)) == [HOST, "lo", OTHER, None]
    assert list(map(variables(SECOND, host=OTHER).get, names)) == [OTHER, "eth1", OTHER, None]


def test_the_workers_gpus_come_first_and_the_nodes_others_stay_visible():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    assert variables(replace(ALONE, gpus=["3", "1"]), gpu="3")["CUDA_VISIBLE_DEVICES"] == "3,1,0,2"
    assert variables()["CUDA_VISIBLE_DEVICES"] == ""
