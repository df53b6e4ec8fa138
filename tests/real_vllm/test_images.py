"""SmolVLM against transformers, on two prefill workers and a decode worker. The test that kills comes last."""

import io
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx
import psutil
import pytest
import torch
import transformers
from PIL import ExifTags, Image

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints import hub
from tests.slow.test_images import DESCRIBE, HARBOUR, READ, SMOLVLM, STATION, cached_tokens, chat, post, sign
from tests.support.clients import wait_until_idle

pytestmark = pytest.mark.timeout(1500)

BLOCK_SIZE = 32


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """With a processor that cuts a sign into three tiles."""
    hub.fetch_weights(checkpoint := hub.fetch_checkpoint(*SMOLVLM))
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in checkpoint.path.iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def stock_reply(smolvlm):
    """transformers' prompt length and greedy tokens."""
    processor = transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)

    @cache
    def reply(*parts, count):
        content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [Image.open(io.BytesIO(it)) for it in parts if isinstance(it, bytes)]
        inputs = processor(text=text, images=images, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        return length, model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, length:].tolist()

    return reply


@pytest.fixture(scope="module")
def server(smolvlm, engine_flags):
    flags = f"--prefill 2 --disagg always --block-size {BLOCK_SIZE} --kv-blocks 192 --max-num-batched-tokens 256"
    flags += " --max-num-seqs 16 --skip-mm-profiling"
    with serve(str(smolvlm), *engine_flags, *flags.split(), timeout_s=900) as server:
        yield server


def outcome(reply):
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["token_ids"]


def test_two_signs_of_one_size_share_no_kv_and_each_is_routed_to_its_own(server, stock_reply):
    with ThreadPoolExecutor(2) as clients:
        firsts = list(clients.map(lambda file: post(server, chat(file, READ, count=8)), [HARBOUR, STATION]))
    assert len({it["kvrelay"]["prefill_worker"] for it in firsts}) == 2 and outcome(firsts[0]) != outcome(firsts[1])
    for file, first in zip([HARBOUR, STATION], firsts, strict=True):
        length, _ = expected = stock_reply(file, READ, count=8)
        assert (outcome(first), cached_tokens(first), first["kvrelay"]["transferred_tokens"]) == (expected, 0, length)
        again = post(server, chat(file, READ, count=8))
        assert (outcome(again), cached_tokens(again)) == (expected, (length - 1) // BLOCK_SIZE * BLOCK_SIZE)


def test_a_second_picture_is_cut_by_a_step_and_a_rotation_tag_is_obeyed(server, stock_reply):
    exif, sideways = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(io.BytesIO(STATION)).transpose(Image.Transpose.ROTATE_90).save(sideways, "PNG", exif=exif)
    reply = post(server, chat(HARBOUR, "and", sideways.getvalue(), READ, count=8, salt=uuid.uuid4().hex))
    assert outcome(reply) == stock_reply(HARBOUR, "and", STATION, READ, count=8)


def test_requests_that_are_cancelled_while_their_pictures_are_read_leave_nothing(server, stock_reply):
    pids = [it["pid"] for it in wait_until_idle(server)]
    for round_ in range(3):
        body = chat(*(sign(f"{round_} {it}", "navy") for it in range(8)), READ, count=1) | {"stream": True}
        with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=600) as response:
            assert response.is_success
    assert outcome(post(server, chat(HARBOUR, READ, count=8))) == stock_reply(HARBOUR, READ, count=8)
    assert [it["pid"] for it in wait_until_idle(server)] == pids


def test_a_stream_with_a_picture_outlives_its_worker(server, stock_reply):
    body, chunks = chat(HARBOUR, DESCRIBE, count=32) | {"stream": True}, []
    victim = psutil.Process(next(it["pid"] for it in wait_until_idle(server) if it["role"] == "decode"))
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=600) as response:
        for line in (it for it in response.iter_lines() if it.startswith("data: {")):
            chunks.append(json.loads(line[6:]))
            if len(chunks) == 4:
                victim.kill()
    tokens = [token for chunk in chunks for choice in chunk["choices"] for token in choice.get("token_ids") or ()]
    assert (tokens, chunks[-1]["kvrelay"]["migrations"]) == (stock_reply(HARBOUR, DESCRIBE, count=32)[1], 1)
