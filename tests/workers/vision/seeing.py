"""Prompts with pictures as transformers' processors write them, and real engines that serve them."""

import hashlib
import io
from functools import cached_property
from typing import NamedTuple

import PIL.Image
import torch
from torch.nn import functional

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.images.layouts import layout_of
from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.execution.extra_inputs import ImageInput
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.startup.images import load_vision
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.vision_models import VISION_FAMILIES, picture, save_vision_model, stock_processor
from tests.workers.models.test_models import CPU, load

BLOCK_SIZE = 4
WIDE, TALL, SQUARE = picture(50, 30), picture(20, 44), picture(26, 26)
SCORED = {"logprobs": 3}
_BY_TOKEN = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}  # With their values for text.


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[wire.Image, ...]
    inputs: dict  # For transformers' model.

    def then(self, tokens, start=None):
        """With more text, which replaces what it has from `start` on."""
        whole = self.tokens[:start] + tokens
        padded = {
            name: functional.pad(self.inputs[name], (0, len(whole) - len(self.tokens)), value=value)
            for name, value in _BY_TOKEN.items()
            if name in self.inputs
        }
        return Prompt(whole, self.images, self.inputs | padded | {"input_ids": torch.tensor([whole])})


class Seeing:
    """A tiny checkpoint, as transformers and as kvrelay load it."""

    def __init__(self, folder, name, **changes):
        self.folder, self.name = folder, name
        self.stock = save_vision_model(folder, name, **changes)
        self.checkpoint = Checkpoint.from_folder(folder)
        self.layout = layout_of(self.checkpoint)
        # Too few for an image, or else for an image and the text before it.
        self.step_tokens = self.layout.most_tokens + 4 if self.layout.is_bidirectional else 11
        self._processor = stock_processor(folder, name)

    @cached_property
    def model(self):
        return load(self.folder)

    @cached_property
    def vision(self):
        return self.load_vision(torch.float32)

    def load_vision(self, dtype):
        return load_vision(ServeConfig(model="tiny"), self.checkpoint, CPU, dtype, self.step_tokens)

    def prompt(self, *parts):
        """From texts and files."""
        files = [part for part in parts if isinstance(part, bytes)]
        text = "".join(VISION_FAMILIES[self.name].shows_image if isinstance(it, bytes) else it for it in parts)
        pictures = [PIL.Image.open(io.BytesIO(file)) for file in files]
        options = {"images": [pictures]} if files else {}
        inputs = dict(self._processor(text=[text], **options, add_special_tokens=False, return_tensors="pt"))
        tokens, images = inputs["input_ids"][0].tolist(), []
        places = [place for place, token in enumerate(tokens) if token == self.layout.token_id]
        for file, opened in zip(files, pictures, strict=True):
            _, grid, count = self.layout.expand(*opened.size)
            images.append(wire.Image(hashlib.sha256(file).digest(), places[0], places[count - 1] + 1, grid, file))
            places = places[count:]
        assert not places
        return Prompt(tokens, tuple(images), inputs)

    def add_to(self, rig, name="decode", *, model=None, dtype=torch.float32, drafts=False, **options):
        model, budget = model or self.model, self.step_tokens
        vision = self.vision if dtype == torch.float32 else self.load_vision(dtype)
        pool = allocate_pool(model.layer_states, 1500, BLOCK_SIZE, dtype, CPU)
        capacity = Capacity(4, budget, 512, budget * drafts)
        runner = Runner(model, pool, capacity, images=ImageInput(vision.format, dtype))
        options |= {"images": ImageCache(1000, vision.cache.whole_tokens), "encode": vision.tower.encode}
        speculation = SpeculationSettings(budget) if drafts else None
        return rig.add(name, runner, step_tokens=budget, seqs=4, speculation=speculation, **options)

    @torch.inference_mode()
    def stock_logprobs(self, prompt):
        self.stock.model.rope_deltas = None  # Qwen keeps the last prompt's.
        return self.stock(**prompt.inputs, use_cache=False).logits[0].log_softmax(-1)

    def check(self, prompt, reply, count, prompt_scores=()):
        """The reply is transformers' greedy one, and the likeliest tokens have its log probabilities."""
        assert len(reply) == count
        ids, scored = [token.id for token in reply], [*prompt_scores, *reply]
        expected = self.stock_logprobs(prompt.then(ids))[-len(scored) - 1 : -1]
        assert expected[-count:].argmax(-1).tolist() == ids
        for token, row in zip(scored, expected, strict=True):
            likeliest, logprobs = zip(*token.top_logprobs, strict=True)
            torch.testing.assert_close(torch.tensor(logprobs), row[list(likeliest)], atol=1e-3, rtol=0)

    def serve(self, rig, prompts, count=6, **options):
        """Runs the named prompts together, and checks each reply."""
        for name, prompt in prompts.items():
            rig.submit(name, prompt.tokens, count, images=prompt.images, **SCORED, **options)
        rig.run()
        assert not rig.errors
        for name, prompt in prompts.items():
            self.check(prompt, rig.sampled[name], count, rig.prompt_scores.get(name, ())[1:])
        rig.assert_idle()

    def mixed_prompts(self):
        return {
            "text": self.prompt("Hi"),
            "one": self.prompt("Look at this: ", WIDE, "What is it?"),
            "several": self.prompt(TALL, SQUARE, "and", TALL, "?"),
        }
