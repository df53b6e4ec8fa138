"""SmolLM2 in float32, in real processes: a prompt gives the same tokens from every tier, and after a hand-over."""

import os
import random
import shutil

import httpx
import psutil

from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.timed_faults import Brake
from tests.support.clients import Stream, survivors, wait_for, wait_for_restart, wait_until_idle, workers

BLOCKS, BLOCK = 12, 16
FLAGS = "--dtype", "float32", "--device", "cpu"


def text(seed, length=BLOCKS * BLOCK + 5):
    return random.Random(seed).choices(range(3, 120), k=length)


def complete(server, prompt, max_tokens=8):
    """The reply's tokens, and the sources that had some of its prompt."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).raise_for_status().json()
    wait_until_idle(server)
    return reply["choices"][0]["token_ids"], {name: it for name, it in reply["kvrelay"]["cached_from"].items() if it}


def files_in(folder):
    return sorted(folder.glob("*/v1/store-*/*/*"))


def test_a_prompt_gives_the_same_tokens_from_the_host_a_peer_the_disk_and_damaged_files(smollm, stock_greedy, tmp_path):
    flags = *FLAGS, "--prefill", "0", "--kv-blocks", str(BLOCKS + 1), "--kv-disk-dir", str(tmp_path)
    first, second, whole = text(1), text(2), BLOCKS * BLOCK
    with serve(str(smollm.path), *flags, "--decode", "2", "--router", "round-robin", "--kv-host-gb", "0.1") as server:
        expected, found = complete(server, first)
        assert not found and expected[:6] == stock_greedy(first, 6)
        assert complete(server, first) == (expected, {"peer": whole})
        assert [complete(server, second)[1] for _ in range(2)] == [{}, {"peer": whole}]
        assert complete(server, first) == (expected, {"host": whole})
        wait_for(lambda: len(files_in(tmp_path)) == 4 * BLOCKS)
    with serve(str(smollm.path), *flags) as server:
        assert complete(server, first) == (expected, {"disk": whole})
        psutil.Process((old := workers(server)[0])["pid"]).kill()
        wait_for_restart(server, old)
        assert complete(server, second)[1] == {"disk": whole}
        for index, file in enumerate(files := files_in(tmp_path)):
            if index % 3 == 0:
                os.truncate(file, 1000)
            elif index % 3 == 1:
                shutil.copy(files[(index + 1) % len(files)], file)
            else:
                file.write_bytes(file.read_bytes()[:5000] + bytes(4096) + file.read_bytes()[9096:])
        assert complete(server, first) == (expected, {})


def test_files_of_a_folders_earlier_weights_are_not_used(smollm, tmp_path):
    def run():
        with serve(str(model), *FLAGS, "--prefill", "0", "--kv-disk-dir", str(tmp_path / "cache")) as server:
            count, found = len(files_in(tmp_path / "cache")), complete(server, text(1))[1]
            wait_for(lambda: len(files_in(tmp_path / "cache")) == count + BLOCKS * (not found))
            return found

    shutil.copytree(smollm.path, model := tmp_path / "model")
    assert run() == {}
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\0\0")
    assert run() == {}


def test_chat_computes_no_reply_twice_and_a_draining_workers_streams_take_their_kv_along(smollm, tmp_path):
    brake, count, length = Brake(tmp_path), 16, 100
    with serve(str(smollm.path), *FLAGS, "--disagg", "always", "--kv-blocks", "512", env=brake.env) as server:
        reply, _ = complete(server, prompt := text(0, 4 * BLOCK), 3 * BLOCK + 1)
        assert complete(server, [*prompt, *reply, 5, 6])[1] == {"device": 4 * BLOCK, "peer": 3 * BLOCK}

        def start(salt):
            body = {"max_tokens": length, "seed": 3, "ignore_eos": True, "cache_salt": salt}
            return [Stream(server, prompt=text(seed, 70), **body) for seed in range(count)]

        undisturbed = [stream.read().text for stream in start("undisturbed")]
        heir, old = wait_until_idle(server)
        with brake.apply(70 + length - 10):
            streams = [stream.read(30) for stream in start("drained")]
            (process := psutil.Process(old["pid"])).terminate()
            wait_for(lambda: not survivors([process]), 60)
        assert [stream.read().text for stream in streams] == undisturbed
        assert {stream.chunks[-1]["kvrelay"]["decode_worker"] for stream in streams} == {heir["id"]}
        pulls = (now := workers(server)[0])["cache"]["pulls"]
        assert (pulls["done"], pulls["failed"]) == (1 + count, 0)
        # The prompts, as the prefill worker, and then what follows the last whole block of 30 tokens or more.
        assert now["computed_tokens"] - heir["computed_tokens"] <= count * (70 + (70 + length - 1 - 6 * BLOCK))
