"""Real workers with real memory, files and transports, beside transformers."""

import pytest

from kvrelay.core.checkpoints.digests import digest_bytes
from kvrelay.core.errors import StartupError
from kvrelay.workers.offload import host_memory
from kvrelay.workers.startup import interface
from tests.workers.models.test_families import PROMPTS, assert_greedy
from tests.workers.models.tiny_families import save_family
from tests.workers.parallel.groups import Group, serving

PROMPT = PROMPTS[0]


def spoil_the_device(group):
    group.wait_for_copies()
    group.on_loop(lambda engine: engine.pool.release(engine.pool.allocate(engine.pool.num_free)))
    for seed in range(3):  # So that every rank's blocks hold something else.
        group.ask([5 + seed] * 44, 1)
    group.wait_for_copies()


@pytest.mark.parametrize(("name", "ranks"), [("gpt-oss", 1), ("deepseek v3", 1), ("gpt-oss", 2), ("nemotron 3", 2)])
def test_each_kind_of_layer_state_comes_back_from_the_host_from_a_peer_and_from_disk(name, ranks, tmp_path):
    stock = save_family(model := tmp_path / "model", name)
    flags = {"transfer": "tcp", "kv_disk_dir": str(tmp_path / "cache")}

    def source_of(group, **options):
        reply, found = group.ask(PROMPT, 8, **options)
        assert_greedy(stock, PROMPT, reply, 8)
        return {source: tokens for source, tokens in found.items() if tokens}

    with serving(model, ranks, 3 - ranks, kv_host_blocks=1000, **flags) as (holder, other):
        assert source_of(holder) == {} == source_of(holder, salt="salted")
        spoil_the_device(holder)
        assert source_of(holder) == {"host": 40}
        spoil_the_device(holder)
        assert source_of(other, donor=holder) == {"peer": 40}
    with serving(model, ranks, **flags) as (restarted,):
        assert source_of(restarted) == {"disk": 40} == source_of(restarted, salt="salted")
        assert source_of(restarted, salt="another") == {}
        spoil_the_device(restarted)
        for file in tmp_path.glob(f"cache/*/*/store-*/*-{ranks - 1}/*"):
            file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
        assert source_of(restarted) == {}


def test_files_of_other_weights_settings_or_code_are_not_used(tmp_path, monkeypatch):
    save_family(model := tmp_path / "model", "glm-4.5")

    def from_disk(digest="weights", **flags):
        with Group(model, 1, kv_disk_dir=str(tmp_path / "cache"), **{"transfer": "tcp"} | flags) as group:
            found = group.serve(digest).ask(PROMPT, 2)[1]
            group.wait_for_copies()
            return found["disk"]

    others = [from_disk("new weights"), from_disk(dtype="bfloat16"), from_disk(kv_cache_dtype="fp8")]
    assert (from_disk(), others, from_disk(max_num_seqs=3, transfer="auto", disagg="never")) == (0, [0, 0, 0], 40)
    monkeypatch.setattr(interface, "digest_bytes", lambda source: digest_bytes(source.replace(b"cos", b"sin")))
    assert from_disk() == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"kv_host_gb": 10_000}, "Too little memory.*--kv-host-gb"),
        ({"kv_host_gb": 1e-9}, "--kv-host-gb 1e-09 is less than one KV block"),
        ({"kv_disk_gb": 1e-9}, "--kv-disk-gb 1e-09 is too little"),
    ],
)
def test_a_tier_that_cannot_be_had_is_refused_by_name(tmp_path, flags, words):
    save_family(tmp_path, "glm-4.5")
    with Group(tmp_path, 1, kv_disk_dir=str(tmp_path), **flags) as group, pytest.raises(StartupError, match=words):
        group.serve()


@pytest.mark.parametrize("size", ["kv_host_gb", "kv_host_blocks"])
def test_a_size_of_zero_turns_the_host_tier_off(tmp_path, size):
    save_family(tmp_path, "glm-4.5")
    with Group(tmp_path, 1, **{size: 0}) as group:
        group.serve()
        assert group.worker.rank.copier is None


def test_the_default_tiers_of_a_nodes_gpus_stay_within_its_limit_and_a_restart_gets_the_same(monkeypatch):
    monkeypatch.setattr(host_memory, "total_ram", lambda: 1000)
    monkeypatch.setattr(host_memory, "free_ram", lambda: free)
    free = 950
    assert (host_memory.default_bytes(500, 1 / 8), host_memory.default_bytes(10, 1 / 8)) == (50, 40)
    free -= 7 * 50
    assert host_memory.default_bytes(500, 1 / 8) == 50
    free = 100
    assert 8 * host_memory.default_bytes(500, 1 / 8) < free
