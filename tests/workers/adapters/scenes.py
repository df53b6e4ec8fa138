"""A tiny checkpoint with two adapters that peft wrote, served by real runners and compared with peft."""

import random
import warnings
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch

from kvrelay.core.checkpoints.adapter import check_adapter, read_adapter
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.tensors.kv_cache import PoolLayout, allocate_pool
from tests.support.adapters import peft_adapter, peft_logits, peft_model, pinned
from tests.support.rig import Rig
from tests.workers.models.test_models import CPU, load

SLOTS, RANK = 3, 8
NAMES = ("wide", None, "narrow")  # None is the base model.
PROMPTS = [random.Random(length).choices(range(3, 120), k=length) for length in (41, 9, 22)]
_UNADAPTED = ("lm_head", "kv_b_proj", "router", "vision", "visual", "connector", "projector")


def linear_layers(stock):
    """Every one that should take an adapter, as transformers names them."""
    linears = (name for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear))
    return [name for name in linears if not any(word in name for word in _UNADAPTED)]


class Scene:
    """`wide` has every layer at rank 8. `narrow` has every third, at rank 3 but for its patterns, with rsLoRA."""

    def __init__(self, folder, stock, layers=None):
        self.folder, layers = folder, layers or linear_layers(stock)
        narrow = {
            "use_rslora": True,
            "rank_pattern": {f"^{layers[0]}": 5, r"(o|down)_proj": 1},
            "alpha_pattern": {r"layers\.[13]\..*": 11, "proj": 99},  # The second is no whole part of a name.
        }
        # For some model types, peft takes any `gate_proj` for the routed experts', and will not adapt an `out_proj`.
        with mock.patch.object(stock.config, "model_type", "any"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The following .*_pattern keys did not match")
            self.folders = {
                "wide": peft_adapter(folder / "wide", stock, rank=8, seed=1, target_modules=layers),
                "narrow": peft_adapter(folder / "narrow", stock, rank=3, seed=2, target_modules=layers[::3], **narrow),
            }
            self.peft = peft_model(stock, self.folders)
        self.adapters = {name: pinned(it) for name, it in self.folders.items()} | {None: None}
        for name, it in self.folders.items():
            check_adapter(read_adapter(it, name), Checkpoint.from_folder(folder), ServeConfig(model="tiny"))

    def load(self, dtype=torch.float32, **options):
        return load(self.folder, dtype, lora=(SLOTS, RANK), **options)

    def mixed_logits(self, model, dtype=torch.float32):
        """Three sequences through chunked, mixed and decode steps. Yields (adapter, tokens so far, logits)."""
        slots = {"wide": 2, "narrow": 0, None: NO_ADAPTER}
        for name, folder in self.folders.items():
            model.adapters.load(slots[name], folder, self.adapters[name])
        runner = Runner(model, allocate_pool(model.layer_states, 256, 4, dtype, CPU), Capacity(8, 256, 256))
        sequences = made_up_sequences([41, 15, 20], runner)
        for name, sequence in zip(NAMES, sequences, strict=True):
            sequence.adapter_slot = slots[name]
        runner.forward([it.chunk(0, 2, False) for it in sequences])  # The last layer only stores its KV.
        steps = [
            [(0, 2, 13), (1, 2, 12), (2, 2, 7)],
            [(1, 12, 13), (2, 7, 8), (0, 13, 39)],
            [(0, 39, 40), (1, 13, 14), (2, 8, 9)],
            [(1, 14, 15)],
            [(0, 40, 41)],
        ]
        for step in steps:
            logits = runner.forward([sequences[index].chunk(start, end, True) for index, start, end in step])
            for (index, _, end), row in zip(step, logits, strict=True):
                yield NAMES[index], sequences[index].tokens[:end], row

    def check_logits(self, model, atol=5e-4):
        for name, tokens, logits in self.mixed_logits(model):
            torch.testing.assert_close(logits, peft_logits(self.peft, name, tokens)[-1], atol=atol, rtol=1e-4)
        base = peft_logits(self.peft, None, tokens)
        assert all((peft_logits(self.peft, name, tokens) - base).abs().max() > 20 * atol for name in self.folders)

    def assert_greedy(self, name, prompt, reply, count):
        """One pass shows at every position what peft would have chosen."""
        assert len(reply) == count
        assert peft_logits(self.peft, name, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply

    def add_node(self, rig, role, slots=SLOTS, **options):
        model = self.load()
        blocks = PoolLayout(model.layer_states, 4, torch.float32).blocks_for(150, 16)
        runner = Runner(model, allocate_pool(model.layer_states, blocks, 4, torch.float32, CPU), Capacity(8, 16, 256))
        return rig.add(role, runner, adapter_slots=slots, fill_slot=slot_filler(model), **options)

    def check_hand_offs(self):
        with closing(Rig()) as rig:
            self.add_node(rig, "prefill", transport="tcp")
            decode = self.add_node(rig, "decode", transport="tcp")
            prompt = PROMPTS[0]
            for name in NAMES:
                rig.submit(f"{name}", prompt, 14, via="prefill", adapter=self.adapters[name])
            rig.run()
            assert any(len({chunk.adapter_slot for chunk in step}) == 3 for step in decode.launched)
            for name in NAMES:
                assert rig.reports[f"{name}"].transferred_tokens == len(prompt)
                self.assert_greedy(name, prompt, rig.tokens[f"{name}"], 14)
                next_turn = prompt + rig.tokens[f"{name}"] + [7, 8, 9]
                rig.submit(again := f"{name} again", next_turn, 6, adapter=self.adapters[name])
                rig.run()
                assert rig.reports[again].cached_tokens >= 40
                self.assert_greedy(name, next_turn, rig.tokens[again], 6)
            rig.assert_idle()


def slot_filler(model):
    return lambda slot, adapter: model.adapters.load(slot, Path(adapter.source), adapter)
