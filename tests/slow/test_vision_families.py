"""Each family that sees, as a tiny checkpoint, gives transformers' tokens and log probabilities for pictures."""

import json
import random
import subprocess
import sys
import uuid

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.core.protocol import wire
from kvrelay.workers.kernels.reference import Kernels
from tests.support.drafters import Guesser, draft_at_random
from tests.support.rig import Rig
from tests.support.vision_models import VISION_FAMILIES, VOCAB_SIZE, picture
from tests.workers.models.test_models import load
from tests.workers.models.tiny_models import save_random
from tests.workers.parallel.groups import serving
from tests.workers.vision.seeing import BLOCK_SIZE, SCORED, TALL, WIDE, Seeing
from tests.workers.vision.test_seeing import check_hand_offs


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def seeing(request, tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("seeing"), request.param)


def encodes(node):
    return node.engine.status().images.encodes.done


def skip_if_recurrent(seeing):
    if seeing.name.startswith("qwen3.5"):
        pytest.skip("recurrent state cannot be taken back")


@pytest.mark.parametrize("kernels", [None, Kernels()], ids=["compiled", "reference"])
def test_in_small_chunks_and_across_a_hand_off(seeing, kernels):
    check_hand_offs(seeing, model=load(seeing.folder, kernels=kernels))


@pytest.mark.parametrize("overlap", [True, False])
def test_at_every_position_of_prompts_that_share_steps_with_replies(seeing, overlap):
    node = seeing.add_to(rig := Rig(overlap))
    seeing.serve(rig, seeing.mixed_prompts(), 20, score_prompt=True)
    assert any(step[0].num_rows == 1 and any(chunk.images for chunk in step[1:]) for step in node.launched)


def test_from_a_cache_hit_that_ends_after_an_image(seeing):
    node, first = seeing.add_to(rig := Rig()), seeing.prompt("See ", WIDE, "What is it?")
    seeing.serve(rig, {"first": first}, 12)
    seeing.serve(rig, {"next turn": first.then([*rig.tokens["first"], 7, 8, 9])})
    assert rig.reports["next turn"].cached_tokens >= first.images[0].end and encodes(node) == 1
    seeing.serve(rig, {"one more": seeing.prompt("See ", WIDE, "What is it?", TALL, "And this?")})
    assert encodes(node) == 2
    seeing.serve(rig, {"another": seeing.prompt("See ", picture(50, 30, seed=1), "What is it?")})
    assert rig.reports["another"].cached_tokens <= first.images[0].start
    assert rig.sampled["another"][0].top_logprobs != rig.sampled["first"][0].top_logprobs


def test_from_a_cache_hit_that_ends_inside_an_image(seeing):
    skip_if_recurrent(seeing)
    shifted = (seeing.prompt("See " + "." * count, WIDE) for count in range(BLOCK_SIZE))
    # What follows the image shares a block with its last tokens, and so that block is not found again.
    prompt = next(it for it in shifted if it.images[0].end % BLOCK_SIZE == 3)
    (image,) = prompt.images
    seeing.add_to(rig := Rig())
    seeing.serve(rig, {"first": prompt.then([7] * 9, image.end)})
    seeing.serve(rig, {"second": prompt.then([8] * 9, image.end)})
    assert image.start < rig.reports["second"].cached_tokens < image.end


def test_after_a_migration(seeing):
    prompt = seeing.prompt("See ", WIDE, TALL, "?")
    seeing.add_to(rig := Rig(), "first")
    seeing.add_to(rig, "second")
    seeing.serve(rig, {"whole": prompt}, 12, to="first")
    rig.submit("moved", prompt.tokens, 12, to="second", output=rig.tokens["whole"][:5], images=prompt.images, **SCORED)
    rig.run()
    seeing.check(prompt.then(rig.tokens["whole"][:5]), rig.sampled["moved"], 7)


@pytest.mark.parametrize("source", ["context", "prediction", "random"])
def test_with_drafts(seeing, source):
    skip_if_recurrent(seeing)
    prompts = seeing.mixed_prompts()
    seeing.add_to(plain := Rig())
    seeing.serve(plain, prompts, 40)
    if source == "context":  # A random model may never repeat itself, so its prompt does.
        prompts = {name: it.then(plain.tokens[name] * 2) for name, it in prompts.items()}
    node = seeing.add_to(rig := Rig(), drafts=True)
    if source == "random":
        guesser = Guesser(random.Random(0), lambda it: plain.tokens[it.id], VOCAB_SIZE)
        draft_at_random(node.scheduler, guesser, seeing.step_tokens)
    if source == "prediction":
        seeing.serve(rig, {"several": prompts["several"]}, 40, prediction=plain.tokens["several"])
    else:
        seeing.serve(rig, prompts, 40)
    assert any(chunk.drafts and chunk.request.images for step in node.launched for chunk in step)


def test_half_precision_stays_close(seeing):
    prompt, rig = seeing.prompt("See ", WIDE, "What is it, and where?"), Rig()
    seeing.add_to(rig, model=load(seeing.folder, torch.bfloat16), dtype=torch.bfloat16)
    rig.submit("one", prompt.tokens, 1, images=prompt.images, score_prompt=True, logprobs=0)
    rig.run()
    ours = torch.tensor([token.logprob for token in rig.prompt_scores["one"][-20:]])
    theirs = seeing.stock_logprobs(prompt)[torch.arange(-21, -1), prompt.tokens[-20:]]
    assert (ours - theirs).abs().median() < 0.3


def test_as_transformers_saves_it_again(seeing, tmp_path):
    again = Seeing(tmp_path, seeing.name)
    again.stock.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.startswith("model.") for name in load_file(tmp_path / "model.safetensors"))
    again.add_to(rig := Rig())
    again.serve(rig, {"one": again.prompt(WIDE, "?")})


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3-vl moe"])
def test_a_config_as_qwen_published_it(name, tmp_path):
    seeing = Seeing(tmp_path, name)
    config = json.loads((tmp_path / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"], vision["model_type"] = text["rope_scaling"].pop("rope_theta"), config["model_type"]
    del vision["rope_parameters"], config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    seeing.add_to(rig := Rig())
    seeing.serve(rig, {"one": seeing.prompt(WIDE, "?")})


def test_deepstack_that_reaches_the_last_layer(tmp_path):
    """That layer keeps only the rows whose logits are wanted."""
    seeing = Seeing(tmp_path, "qwen3-vl", text={"num_hidden_layers": 2})
    seeing.add_to(rig := Rig())
    seeing.serve(rig, seeing.mixed_prompts(), score_prompt=True)


@pytest.mark.parametrize("name", ["idefics3", "gemma 3", "gemma 4", "gemma 4 moe", "qwen3-vl", "qwen3.5 moe"])
def test_a_hand_off_between_one_rank_and_two(name, tmp_path):
    seeing = Seeing(tmp_path, name)
    flags = {"max_num_batched_tokens": seeing.step_tokens, "max_num_seqs": 4, "kv_blocks": 256, "transfer": "tcp"}
    with serving(tmp_path, 1, 2, **flags) as (one, two):
        for prefill, decode in ((two, one), (one, two)):
            for prompt in seeing.mixed_prompts().values():
                request = wire.Request(salt := uuid.uuid4().hex, prompt.tokens, wire.SamplingParams(6, **SCORED))
                request.images, request.cache_salt = prompt.images, salt
                decode.link.send(wire.encode(wire.Submit(request, wire.Peer("prefill", prefill.worker.loop.address))))
                parts = decode.receive(wire.Outputs).outputs
                while not parts[-1].finish:
                    parts += decode.receive(wire.Outputs).outputs
                assert [it.report for it in parts if it.report][-1].transferred_tokens == len(prompt.tokens)
                seeing.check(prompt, [token for part in parts for token in part.tokens], 6)


def test_a_text_model_imports_none_of_transformers_models(tmp_path):
    save_random(tmp_path, "llama", {})
    script = """
import sys
from pathlib import Path
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.startup.worker import Worker
worker = Worker(ServeConfig(model="tiny", device="cpu"), Checkpoint.from_folder(Path(sys.argv[1])))
worker.check_room(1)
worker.load()
worker.close()
print([name for name in sys.modules if "transformers.modeling_utils" in name or "transformers.image_proc" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "[]"
