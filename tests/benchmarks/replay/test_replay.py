import json
import random
from pathlib import Path

import msgspec
import pytest
import torch
from typer.testing import CliRunner

from kvrelay.benchmarks.disaggregation import Mix
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.records.traces import TraceRequest
from kvrelay.benchmarks.replay.profile import read_profile
from kvrelay.benchmarks.replay.run import replay
from kvrelay.benchmarks.replay.sweep import evaluate
from kvrelay.benchmarks.replay.timing import Hardware, Rates, Tiers
from kvrelay.cli.app import app
from kvrelay.cli.commands.replay import run_profile
from kvrelay.core.config import ServeConfig

RATES = Rates(8, 40_000)
PROFILE_V1 = Path(__file__).with_name("profile_v1.json")


def config(**flags):
    return ServeConfig(**{"model": "m", "prefill": 0, "block_size": 256} | flags)


def conversations(users=24, turns=4):
    rng, trace = random.Random(0), []
    for user in range(users):
        for turn in range(1, turns + 1):
            ids = tuple(range(user * 100, user * 100 + 4 * turn))
            trace.append(TraceRequest(turn * 3000 + rng.uniform(0, 2000), 512 * len(ids), rng.randint(1, 90), ids))
    return sorted(trace, key=lambda request: request.timestamp_ms)


def command(tmp_path, lines, *flags):
    trace = tmp_path / "trace.jsonl"
    keys = "timestamp", "input_length", "output_length"
    trace.write_text("\n".join(json.dumps(dict(zip(keys, line, strict=True))) for line in lines))
    return CliRunner().invoke(app, ["replay", str(trace), *flags])


def test_a_lone_request_takes_what_the_rates_say(tmp_path):
    result = command(tmp_path, [(1.7e12, 4000, 101), (1.8e12, 4000, 101)], "--prefill", "0", "--json")
    figures = json.loads(result.stdout)
    assert (figures["completed"], figures["cached_token_ratio"], figures["simulated"]) == (2, 0, True)
    assert (figures["ttft_mean_ms"], figures["ttft_p99_ms"]) == pytest.approx((100, 100), abs=1)
    assert figures["itl_mean_ms"] == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize("flags", [{"decode": 3}, {"prefill": 1, "decode": 2, "frontends": 2}])
def test_fast_forwarding_changes_no_result(flags):
    plain, fast = (replay(conversations(8), config(**flags), RATES, fast_forward=on).results for on in (False, True))
    assert len(plain) == 32
    for ours, theirs in zip(plain, fast, strict=True):
        ours, theirs = msgspec.to_builtins(ours), msgspec.to_builtins(theirs)
        assert ours.pop("cached_from") == theirs.pop("cached_from") and ours == pytest.approx(theirs)


def test_a_pool_that_runs_dry_preempts_and_still_completes():
    replayed = replay([TraceRequest(0, 300, 900, ())] * 6, config(kv_blocks=40, block_size=64), RATES)
    assert replayed.preemptions > 0 and [result.output_tokens for result in replayed.results] == [900] * 6


def test_the_kv_router_finds_every_reusable_token_and_the_baselines_need_a_fast_link_for_that():
    def summary(router, link_s):
        hardware = Hardware(RATES, tiers=Tiers(link_s=link_s))
        return evaluate(conversations(), hardware, Targets(), config(decode=4, frontends=2, router=router)).summary

    block_s = 256 / RATES.prefill_tokens_per_s
    kv = summary("kv", 4 * block_s)
    assert kv.cached_token_ratio == pytest.approx(0.6, abs=0.02)
    for router in ("least-loaded", "round-robin", "random"):
        slow, fast = summary(router, 4 * block_s), summary(router, block_s / 4)
        assert slow.cached_token_ratio < 0.45 and fast.cached_token_ratio == pytest.approx(0.6, abs=0.02)
        assert slow.ttft_ms.mean > fast.ttft_ms.mean > kv.ttft_ms.mean


def test_auto_beats_both_fixed_choices_when_the_prefill_pool_is_just_too_small():
    mix = Mix(4000, 100, 33, Targets(500, 20))
    auto, always, aggregated = (
        evaluate(mix.trace(200, seed=0), RATES, mix.targets, config(**flags)).summary.goodput_per_s
        for flags in ({"prefill": 3}, {"prefill": 3, "disagg": "always"}, {"decode": 4})
    )
    assert auto > max(always, aggregated)


@pytest.mark.parametrize("flags", [("--sweep", "2"), ("--sweep", "--decode", "1")])
def test_a_sweep_ranks_every_split_by_goodput(tmp_path, flags):
    lines = [(at * 150, 4000, 40) for at in range(12)]
    figures = json.loads(command(tmp_path, lines, *flags, "--itl-target-ms", "11", "--json").stdout)
    assert [(split["prefill"], split["decode"]) for split in figures["splits"]] == [(1, 1), (0, 2)]
    assert figures["goodput_per_s"] == figures["splits"][0]["goodput_per_s"] > figures["splits"][1]["goodput_per_s"]


def test_requests_that_the_cluster_would_refuse_are_counted_with_their_cause(tmp_path):
    lines = [(0, 99, 2), (0, 9, 2), (0, 9, 2)]
    result = command(tmp_path, lines, "--max-model-len", "100", "--max-queued-requests", "1")
    assert result.exit_code == 0 and "33.3%" in result.stdout and "Simulated" in result.stdout
    assert "1 request(s) failed: Longer than the 100" in result.stderr and "failed: Too many" in result.stderr


@pytest.mark.parametrize(
    ("line", "flags", "words"),
    [
        ((0, "many", 1), (), "line 2"),
        ((0, 1, 1), ("--router", "best"), "--router"),
        ((0, 1, 1), ("--kv-blocks", "1", "--max-model-len", "99"), "does not fit"),
        ((0, 1, 1), ("--sweep", "4", "--decode", "2"), "--decode does not apply"),
        ((0, 1, 1), ("--profile", str(PROFILE_V1), "--sim-token-ms", "1"), "--sim-token-ms"),
        ((0, 1, 1), ("--sim-token-ms", "0", "--sim-prefill-tokens-per-s", "9"), "does not apply"),
        ((0, 1, 1), ("--profile", __file__), "not valid JSON"),
        ((0, 1, 1), ("--max-devices", "4"), "--max-devices has no effect without --planner"),
        ((0, 1, 1), ("--planner", "--min-devices", "3"), "not between --min-devices 3"),
        ((0, 1, 1), ("--planner", "--sweep", "4", "--min-decode", "5"), "--min-decode 5"),
        ((0, 1, 1), ("--sweep", "3", "--tensor-parallel-size", "4"), "less than the 4 devices"),
        ((0, 1, 1), ("--prefill-profile", str(PROFILE_V1)), "needs --profile"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(tmp_path, line, flags, words):
    result = command(tmp_path, [(0, 1, 1), line], *flags)
    assert result.exit_code == 1 and words in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("setting", "is_refused"),
    [("speculative-method: auto", False), ("speculative-method: ngram", True), ("speculative-model: small", True)],
)
def test_a_config_file_that_asks_for_speculation_is_refused_by_name(tmp_path, setting, is_refused):
    (file := tmp_path / "serve.yaml").write_text(setting)
    result = command(tmp_path, [(0, 1, 1)], "--config", str(file))
    assert (result.exit_code, f"cannot predict `{setting.partition(':')[0]}`" in result.stderr) == (is_refused,) * 2


def test_a_version_1_profile_gives_the_times_of_its_curves():
    profile = read_profile(PROFILE_V1)
    [result] = replay([TraceRequest(0, 384, 3, ())], config(max_num_batched_tokens=256), profile).results
    # 256 tokens, then 128 that attend to those, then two decode steps.
    assert result.ttft_ms == pytest.approx(500 + 300 + 256 * 128 * 0.001, abs=1)
    assert result.itl_ms == pytest.approx(50 + 384.5 * 0.01)


def test_a_slow_link_in_the_profile_turns_auto_away_from_the_prefill_pool():
    trace, fast = [TraceRequest(at * 4000, 1000, 2, ()) for at in range(10)], read_profile(PROFILE_V1)
    slow = msgspec.structs.replace(fast, transfer_s=0.003)
    remote = [replay(trace, config(prefill=1), profile).remote_prefills for profile in (fast, slow)]
    assert remote[0] == 10 and remote[1] <= 5


def test_a_profiles_recurrent_state_fills_the_pool_and_resumes_only_where_it_was_saved(tmp_path):
    lines = [
        {"timestamp": 9000 * at, "input_length": 1024, "output_length": 2, "hash_ids": [0, 1 + at]} for at in range(4)
    ]
    (trace := tmp_path / "shared.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def figures(profile, *flags):
        arguments = ["replay", str(trace), "--profile", str(PROFILE_V1.with_name(profile)), "--prefill", "0", "--json"]
        return json.loads(CliRunner().invoke(app, [*arguments, *flags]).stdout)

    assert [figures(f"profile_v{it}.json")["cached_token_ratio"] for it in (1, 2)] == [3 / 8, 2 / 8]
    # As for serve, so many blocks' tokens always fit, and a window leaves room for more.
    assert [figures(f"profile_v{it}.json", "--kv-blocks", "60")["completed"] for it in (1, 2)] == [0, 4]
    assert figures("profile_v2.json", "--kv-blocks", "50")["completed"] == 0


def test_a_real_workers_profile_can_be_replayed(tmp_path):
    model, saved = str(write_checkpoint(tmp_path / "model", TINY_LLAMA)), str(tmp_path / "profile.json")
    flags = ["--load-format", "dummy", "--device", "cpu", "--kv-blocks", "24", "--max-num-seqs", "3"]
    assert CliRunner().invoke(app, ["profile", model, *flags, "--transfer", "tcp", "--save", saved]).exit_code == 0
    profile = read_profile(Path(saved))
    assert ([size for size, _ in profile.decode_s], profile.pool_tokens) == ([1, 2, 3], 384) and profile.transfer_s > 0
    heads, dim = TINY_LLAMA["num_key_value_heads"], TINY_LLAMA["hidden_size"] // TINY_LLAMA["num_attention_heads"]
    assert (
        profile.token_bytes
        == TINY_LLAMA["num_hidden_layers"] * 2 * heads * dim * getattr(torch, profile.dtype).itemsize
    )
    figures = json.loads(command(tmp_path, [(0, 64, 2), (0, 400, 2)], "--profile", saved, "--json").stdout)
    assert figures["completed"] == 1
    assert figures["ttft_mean_ms"] == pytest.approx(dict(profile.prefill_s)[64] * 1000, abs=2)


def test_profiling_allocates_no_host_tier(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.workers.offload.host_memory.HostMemory", None)
    model = str(write_checkpoint(tmp_path / "model", TINY_LLAMA))
    flags = {"load_format": "dummy", "device": "cpu", "transfer": "tcp", "kv_blocks": 8, "max_num_seqs": 1}
    # A GPU has a host tier by default. A CPU must be asked for one.
    run_profile(ServeConfig(model=model, kv_host_gb=0.01, **flags), saved := tmp_path / "profile.json")
    assert read_profile(saved).pool_tokens == 128


def test_a_sweep_counts_devices_and_not_workers(tmp_path):
    flags = "--sweep", "8", "--prefill-tensor-parallel-size", "4", "--decode-tensor-parallel-size", "2", "--json"
    result = command(tmp_path, [(0, 400, 4)], *flags)
    splits = json.loads(result.stdout)["splits"]
    assert sorted((it["prefill"], it["decode"], it["devices"]) for it in splits) == [(0, 4, 8), (1, 2, 8)]
    assert "were timed alike" in result.stderr


def test_a_prefill_profile_times_only_the_prefill_workers(tmp_path):
    slow, content = tmp_path / "slow.json", json.loads(PROFILE_V1.read_text())
    slow.write_text(json.dumps(content | {"prefill_s": [[1, 7.0], [4096, 7.0]], "decode_s": [[1, 7.0]]}))
    flags = "--profile", str(PROFILE_V1), "--prefill-profile", str(slow), "--prefill-tensor-parallel-size", "2"
    figures = json.loads(command(tmp_path, [(0, 64, 50)], *flags, "--disagg", "always", "--json").stdout)
    assert figures["ttft_mean_ms"] == pytest.approx(7000, abs=5) and figures["itl_mean_ms"] < 60


def test_a_replay_with_the_planner_lists_its_changes(tmp_path):
    lines = [(at * 150, 8000, 2) for at in range(150)]
    flags = "--planner", "--decode", "2", "--disagg", "always", "--block-size", "256"
    assert "The planner had 1:2 at first, 2:1 at " in command(tmp_path, lines, *flags).stdout
    [change] = json.loads(command(tmp_path, lines, *flags, "--json").stdout)["changes"]
    assert (change["prefill"], change["decode"]) == (2, 1)
