"""Workers of several ranks, in real processes. tests/slow/test_parallel.py has the other sizes and models."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.models.refusals import check_parallel
from kvrelay.workers.startup.worker import Worker
from tests.workers.models.tiny_models import EXPERTS, save_random
from tests.workers.parallel.groups import Group, assert_same, serving

PROMPTS = [list(range(3, 40)), [299], list(range(300, 140, -20))]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A dense layer and an MoE, with biases. Four ranks cannot split its vocabulary or its MLPs evenly."""
    folder = write_checkpoint(tmp_path_factory.mktemp("mixed"), {"vocab_size": 301})
    sizes = {"vocab_size": 301, "num_hidden_layers": 2, "intermediate_size": 30, "moe_intermediate_size": 18}
    save_random(folder, "qwen3_moe", EXPERTS | sizes | {"mlp_only_layers": [0], "attention_bias": True})
    return folder


@pytest.fixture(scope="module")
def by_size(mixed):
    with serving(mixed, 1, 2, 4) as groups:
        yield dict(zip((1, 2, 4), groups, strict=True))


@pytest.fixture
def dummy(tmp_path):
    return write_checkpoint(tmp_path, TINY_LLAMA)


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (2, 1), (4, 2), (2, 4)])
def test_a_hand_off_between_unequal_groups_gives_the_single_ranks_tokens(by_size, prefill, decode):
    expected = by_size[1].generate(PROMPTS, 6, logprobs=0)
    assert_same(by_size[decode].generate(PROMPTS, 6, by_size[prefill], logprobs=0), expected)


def test_sampling_grammars_and_prompt_scores_are_those_of_a_single_rank(by_size):
    params = {"temperature": 0.9, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
    for more in ({}, {"grammar": "start: /[a-f]{20}/"}):
        assert_same(*(by_size[size].generate(PROMPTS, 5, **params | more) for size in (2, 1)))
    scored = (by_size[size].outputs(PROMPTS[:1], 1, score_prompt=True, logprobs=1)[0][0] for size in (2, 1))
    ours, theirs = ([output.prompt_scores] for output in scored)
    assert len(ours[0]) == len(PROMPTS[0]) - 1
    assert_same(ours, theirs)


def test_two_ranks_give_the_same_tokens_with_one_step_at_a_time(mixed, by_size):
    with serving(mixed, 2, async_scheduling=False) as (in_turn,):
        for params in ({}, {"temperature": 0.9, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.5}):
            assert_same(*(group.generate(PROMPTS, 8, logprobs=0, **params) for group in (in_turn, by_size[2])))


def test_a_rank_listens_only_on_its_host(by_size):
    connections = psutil.Process(by_size[4].processes[0].pid).net_connections()
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}


def test_dummy_weights_are_the_same_model_at_any_size_and_closing_ends_every_rank(dummy):
    with serving(dummy, 1, 2, load_format="dummy", transfer="tcp") as (one, two):
        assert_same(two.generate(PROMPTS, 3, one, logprobs=0), one.generate(PROMPTS, 3, logprobs=0))
        two.close()
        assert two.exit_codes() == [0]


@pytest.mark.parametrize(("fault", "busy"), [(signal.SIGKILL, True), (signal.SIGSTOP, False)])
def test_a_lost_rank_ends_the_loop_and_the_other_ranks(dummy, fault, busy, monkeypatch):
    monkeypatch.setattr("kvrelay.workers.parallel.driver.CAUSE_WAIT_S", 60)  # The cause ends this wait.
    timeout_s = 1 if fault == signal.SIGSTOP else 600  # A death needs none, and it would also drop a slow client.
    with serving(dummy, 4, load_format="dummy", disagg="never", worker_timeout_s=timeout_s) as (group,):
        if busy:
            group.submit([5], 250)
            group.receive(wire.Outputs)
        os.kill(group.processes.pop(1).pid if fault == signal.SIGKILL else group.processes[1].pid, fault)
        with pytest.raises(GroupBrokenError, match=r"Rank \d of 4"):
            group.running.result(60)
        if fault == signal.SIGSTOP:
            os.kill(group.processes[1].pid, signal.SIGCONT)
        assert set(group.exit_codes()) == {1}


def test_the_step_behind_one_that_fails_on_the_first_rank_does_not_run(dummy, monkeypatch):
    with serving(dummy, 2, load_format="dummy", disagg="never") as (group,):
        batches, model = [], group.worker.runner.model

        def fail(batch, pool):
            batches.append(batch)
            raise ArithmeticError("the device broke")

        monkeypatch.setattr(model, "forward", fail)
        group.submit([5, 6], 9)
        with pytest.raises(ArithmeticError):
            group.running.result(60)
        group.worker.rank.submit(lambda: None).result(60)
        assert len(batches) == 1
        group.processes[0].kill()  # It is stuck in the failed step, so closing would wait for the timeout.


def test_the_smallest_ranks_pool_is_the_groups(dummy):
    with Group(dummy, 2, followers={"kv_blocks": 9}, load_format="dummy") as group:
        group.worker.load()
        assert group.worker.size_pool(1) == (9, Limits(36, 512, 4, speculation="ngram", takes_predictions=True))


def test_a_followers_refusal_comes_out_of_the_drivers_start_up(dummy):
    with Group(dummy, 2, followers={"load_format": "auto"}, load_format="dummy") as group:
        with pytest.raises(StartupError, match=r"Rank 1 of 2 failed: .*safetensors cannot be read"):
            group.serve()
        assert group.exit_codes() == [1]


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({}, {"tensor_parallel_size": 3}, "--tensor-parallel-size 3: its 4 attention heads.* are 1, 2, 4"),
        ({}, {"decode_tensor_parallel_size": 8}, "--decode-tensor-parallel-size 8"),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, {"tensor_parallel_size": 6}, "are 1, 2, 4, 12"),
        (
            {"model_type": "nemotron_h", "n_groups": 2},
            {"tensor_parallel_size": 4},
            "2 groups of recurrent.* are 1, 2\\.",
        ),
        ({"model_type": "gemma2"}, {"prefill_tensor_parallel_size": 2}, "only size that works is 1"),
        ({"hidden_act": "gelu"}, {"tensor_parallel_size": 2}, "only size that works is 1"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(tmp_path, changes, flags, words):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    checkpoint = Checkpoint.from_folder(tmp_path)
    with pytest.raises(StartupError, match=words):
        check_parallel(checkpoint, ServeConfig(model="tiny", **flags))
    check_parallel(checkpoint, ServeConfig(model="tiny"))
    check_parallel(checkpoint, ServeConfig(model="tiny", engine="sim", **flags))


@pytest.mark.parametrize(
    ("changes", "size", "words"),
    [({"num_key_value_heads": None}, 3, "are 1, 2, 4"), ({"is_causal": False}, 2, "only size that works is 1")],
)
def test_the_worker_refuses_what_config_json_does_not_show(tmp_path, changes, size, words):
    checkpoint = Checkpoint.from_folder(write_checkpoint(tmp_path, TINY_LLAMA | changes))
    with pytest.raises(StartupError, match=words):
        Worker(ServeConfig(model="tiny"), checkpoint, size=size)


def test_sizes_are_checked_without_torch():
    code = "import sys, kvrelay.workers.models.refusals; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
