"""Workers of several ranks: each pair of sizes on each kind of model, their memory, and slow or lost ranks."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol import wire
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.tensors.shard import Shard
from tests.workers.models.tiny_models import EXPERTS, save_random
from tests.workers.parallel import groups
from tests.workers.parallel.groups import FLAGS, PROCESSES, Group, assert_same, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NIXL and /proc")

PROMPTS = [list(range(3, 60)), [119], list(range(100, 20, -5))]
MODELS = {
    "dense": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "dense, one KV head": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True, "vocab_size": 123}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "num_key_value_heads": 4}),
    "mixtral, two KV heads": ("mixtral", {"sliding_window": 9, "intermediate_size": 50}),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("dense"), *MODELS["dense"])
    return folder


@pytest.mark.parametrize(("name", "transfer"), [*((name, "nixl") for name in MODELS), ("mixtral, two KV heads", "tcp")])
def test_every_pair_of_sizes_gives_the_single_ranks_tokens(name, transfer, tmp_path):
    save_random(tmp_path, *MODELS[name], save_original_format=transfer == "nixl")
    with serving(tmp_path, 1, 2, 2, 4, transfer=transfer) as (one, two, other_two, four):
        expected = one.generate(PROMPTS, 12, logprobs=0)
        for prefill, decode in [(other_two, two), (one, two), (two, one), (four, two), (two, four), (one, four)]:
            assert_same(decode.generate(PROMPTS, 12, prefill, logprobs=0), expected)


def test_smollm_on_three_ranks_hands_off_to_one(smollm, prompts, stock_greedy):
    with serving(smollm, 3, 1, transfer="nixl", block_size=16, max_num_batched_tokens=32) as (three, one):
        expected = [stock_greedy(prompt, 8, eos_token_id=None) for prompt in prompts]
        for tokens in (one.generate(prompts, 8), one.generate(prompts, 8, three), three.generate(prompts, 8, one)):
            assert [[token.id for token in reply] for reply in tokens] == expected


def memory_of(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_ranks_peak_memory_while_loading_is_about_its_shard(model_type, tmp_path):
    """The peak includes a cost that does not grow with the model: libraries, the kernels' self-check, one tensor."""
    sizes = {"vocab_size": 16000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    save_random(tmp_path, model_type, sizes | experts | {"num_attention_heads": 16, "num_key_value_heads": 4})
    whole = (tmp_path / "model.safetensors").stat().st_size
    with Group(tmp_path, 4) as group:
        group.worker.check_room(4)
        before = memory_of(pid := group.processes[0].pid, "VmRSS")
        group.worker.load()
        peak = memory_of(pid, "VmHWM") - before
    print(f"{model_type}: {whole / 2**20:.0f} MiB of weights, and a rank of four peaked at {peak / 2**20:.0f} MiB")
    assert whole / 4 < peak < 1.5 * whole / 4


def test_a_slow_rank_is_not_lost_and_its_blocks_are_offered_only_once_written(dense):
    """The first chunk samples nothing, so no collective follows the last layer's store to hold the leader back."""
    with (
        serving(dense, 1, worker_timeout_s=3) as (one,),
        Group(dense, 2, prepare=groups.store_late, worker_timeout_s=3) as slow,
    ):
        prompt = PROMPTS[0][:20]
        assert_same(one.generate([prompt], 3, slow.serve(), logprobs=0), one.generate([prompt], 3, logprobs=0))


def test_a_rank_that_freezes_in_a_step_ends_the_loop_after_right_tokens_only(dense):
    with serving(dense, 1, 2, worker_timeout_s=1) as (one, two):
        (expected,) = one.generate([[5]], 250)
        two.submit([5], 250)
        outputs = two.receive(wire.Outputs).outputs
        os.kill(two.processes[0].pid, signal.SIGSTOP)
        with pytest.raises(GroupBrokenError, match="Rank 1 of 2 has died, or was silent for 1 s"):
            two.running.result(60)
        while two.link.poll(0):
            outputs += getattr(wire.decode(two.link.recv()), "outputs", [])
    tokens = [token for output in outputs for token in output.tokens]
    assert tokens == expected[: len(tokens)]


def test_a_rank_whose_step_fails_ends_the_loop_with_the_reason(dense):
    with Group(dense, 2, prepare=groups.fail_in_attention) as group:
        group.serve().submit([5], 3)
        with pytest.raises(GroupBrokenError, match="Rank 1 of 2 failed: ArithmeticError: the device broke"):
            group.running.result(60)
        assert group.exit_codes() == [1]


def test_a_rank_that_dies_while_starting_fails_the_stage(dense):
    with Group(dense, 2) as group:
        group.worker.check_room(1)
        group.processes[0].kill()
        with pytest.raises(StartupError, match="Rank 1 of 2 has died"):
            group.worker.load()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_follower_gives_up_on_a_lost_leader(dense, fault):
    settings = ServeConfig(**FLAGS, worker_timeout_s=1), Checkpoint.from_folder(dense)
    ours, theirs = PROCESSES.Pipe()
    (driver := PROCESSES.Process(target=groups.lead, args=(*settings, theirs), daemon=True)).start()
    arguments = *settings, Shard(1, 2), ours.recv()
    (follower := PROCESSES.Process(target=groups.follow, args=arguments, daemon=True)).start()
    try:
        assert ours.recv() == "loaded"
        os.kill(driver.pid, fault)
        follower.join(60)
        assert follower.exitcode == 1
    finally:
        driver.kill()
        follower.kill()
