"""Pictures through real clusters, across a hand-off: SmolVLM in float32, and tiny models of other families."""

import base64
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
from PIL import Image, ImageDraw

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints import hub
from tests.deploy.support.timed_faults import Brake
from tests.support.clients import wait_for, wait_until_idle
from tests.support.vision_models import VISION_FAMILIES, stock_processor
from tests.workers.vision.seeing import TALL, WIDE, Seeing

pytestmark = pytest.mark.timeout(900)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
FLAGS = "--dtype float32 --device cpu --disagg always --prefill 1 --decode 1 --frontends 1 --kv-blocks 256"
READ, DESCRIBE = "What does it say?", "Describe the picture in detail."


def sign(text, colour):
    """Four times as wide as high, which takes the fewest tiles."""
    image, file = Image.new("RGB", (512, 128), colour), io.BytesIO()
    ImageDraw.Draw(image).text((30, 15), text, "white", font_size=80)
    image.save(file, "PNG")
    return file.getvalue()


HARBOUR, STATION = sign("HARBOUR", "navy"), sign("STATION", "darkred")


def chat(*parts, count, salt=""):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(part).decode()}"}}

    body = {"messages": [{"role": "user", "content": list(map(content, parts))}], "max_tokens": count}
    return body | {"temperature": 0, "return_token_ids": True} | ({"cache_salt": salt} if salt else {})


def post(server, body):
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=600)
    assert reply.is_success, reply.text
    return reply.json()


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def encodes(server, expected):
    """Waits until the prefill worker and the decode worker have encoded so many."""
    wait_for(lambda: [it["images"]["encodes"]["done"] for it in wait_until_idle(server)] == expected)


@pytest.fixture(scope="module")
def smolvlm():
    hub.fetch_weights(checkpoint := hub.fetch_checkpoint(*SMOLVLM))
    return checkpoint


@pytest.fixture(scope="module")
def stock_reply(smolvlm):
    """transformers' prompt length, greedy tokens and text."""
    processor = transformers.AutoProcessor.from_pretrained(smolvlm.path, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm.path, dtype=torch.float32)

    @cache
    def reply(file, question, count):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, length:].tolist()
        return length, tokens, processor.decode(tokens, skip_special_tokens=True)

    return reply


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def server(smolvlm, brake):
    with serve(SMOLVLM[0], "--revision", SMOLVLM[1], *FLAGS.split(), env=brake.env) as server:
        yield server


def test_smolvlm_reads_two_signs_of_one_size_and_the_same_one_again_from_the_cache(server, stock_reply):
    def ask(file):
        reply, (length, tokens, text) = post(server, chat(file, READ, count=12)), stock_reply(file, READ, 12)
        (choice,) = reply["choices"]
        assert (reply["usage"]["prompt_tokens"], choice["token_ids"]) == (length, tokens)
        assert choice["message"]["content"].strip() == text.strip()
        return reply, text.lower()

    (first, harbour), (second, station) = ask(HARBOUR), ask(STATION)
    assert "harbour" in harbour and "station" in station
    for reply in (first, second):
        assert (cached_tokens(reply), reply["kvrelay"]["transferred_tokens"]) == (0, first["usage"]["prompt_tokens"])
    encodes(server, [2, 0])

    again, _ = ask(HARBOUR)
    assert cached_tokens(again) > again["usage"]["prompt_tokens"] - 17
    post(server, chat(HARBOUR, "And in which colour?", count=1))
    encodes(server, [2, 0])


def test_a_stream_with_a_picture_migrates_when_its_worker_is_killed(server, stock_reply, brake):
    length, tokens, text = stock_reply(HARBOUR, DESCRIBE, 24)
    body = chat(HARBOUR, DESCRIBE, count=24, salt=uuid.uuid4().hex) | {"stream": True}
    victim, chunks = psutil.Process(wait_until_idle(server)[1]["pid"]), []

    def read():
        with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=600) as response:
            for line in response.iter_lines():
                chunks.extend([json.loads(line[6:])] if line.startswith("data: {") else [])

    with ThreadPoolExecutor(1) as reader, brake.apply(length + 4):
        reading = reader.submit(read)
        wait_for(lambda: len(chunks) > 3, 600)
        victim.kill()
        brake.release()
        reading.result()
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [token for choice in choices for token in choice.get("token_ids") or ()] == tokens
    assert "".join(choice["delta"].get("content") or "" for choice in choices).strip() == text.strip()
    assert chunks[-1]["kvrelay"]["migrations"] == 1


@pytest.mark.parametrize("name", ["gemma 3", "gemma 4 moe", "qwen3-vl", "qwen3.5"])
def test_another_family_gives_transformers_prompt_length_and_tokens(name, tmp_path):
    seeing, parts = Seeing(tmp_path, name), ["See ", WIDE, " and ", TALL, "What are they?"]
    content = [{"type": "image"} if isinstance(it, bytes) else {"type": "text", "text": it} for it in parts]
    messages = [{"role": "user", "content": content}]
    text = stock_processor(tmp_path, name).apply_chat_template(messages, add_generation_prompt=True)
    before, between, after = text.split(VISION_FAMILIES[name].shows_image)
    prompt = seeing.prompt(before, WIDE, between, TALL, after)
    with serve(str(tmp_path), *FLAGS.split(), "--transfer", "tcp", "--reasoning-parser", "none") as server:
        reply = post(server, chat(*parts, count=12) | {"ignore_eos": True})
    assert reply["usage"]["prompt_tokens"] == reply["kvrelay"]["transferred_tokens"] == len(prompt.tokens)
    tokens = reply["choices"][0]["token_ids"]
    assert seeing.stock_logprobs(prompt.then(tokens))[-13:-1].argmax(-1).tolist() == tokens
