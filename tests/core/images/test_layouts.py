"""The layouts against transformers' own processors."""

import json
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import transformers
from PIL import Image

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.images.layouts import layout_of, layout_or_obstacle
from tests.support.vision_models import VISION_FAMILIES, save_processor, stock_processor

EXTREMES = [(1, 1), (1, 2), (3, 1), (3, 3), (200, 1), (1, 200), (201, 1), (7, 1401), (4000, 1), (2, 4000)]
SCREENS = [(640, 480), (512, 512), (1920, 1080), (1170, 2532), (4032, 3024), (2049, 2047), (4096, 4096), (9000, 45)]
TILES = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
QWEN = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
AT_FULL_SIZE = {  # A family, and all of its image processor's settings.
    "SmolVLM-256M": ("idefics3", TILES),
    "SmolVLM2-2.2B": ("smolvlm", {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}}),
    "tiles by default": ("idefics3", {}),
    "tiles that do not divide the side": ("smolvlm", TILES | {"size": {"longest_edge": 1301}}),
    "tiles past the upper bound": ("idefics3", TILES | {"size": {"longest_edge": 5000}}),
    "one tile": ("idefics3", TILES | {"size": {"longest_edge": 512}}),
    "no splitting": ("smolvlm", TILES | {"do_image_splitting": False}),
    "Gemma 4": ("gemma 4", {}),
    "Gemma 4 at its finest": ("gemma 4", {"max_soft_tokens": 1120}),
    "Qwen3-VL": ("qwen3-vl", QWEN),
    "Qwen by default": ("qwen3.5", {}),
    "Qwen with the older bounds": ("qwen3-vl", QWEN | {"min_pixels": 3136, "max_pixels": 50000}),
    "Qwen with null bounds": ("qwen3-vl", QWEN | {"min_pixels": None, "max_pixels": None}),
    "Qwen with close bounds": ("qwen3-vl", QWEN | {"min_pixels": 262144, "max_pixels": 262144}),
}


def sizes(count, longest):
    rng = random.Random(0)
    return [tuple(round(longest ** rng.random()) for _ in "wh") for _ in range(count)]


def checkpoint(folder, name, **config):
    family, ids = VISION_FAMILIES[name], save_processor(folder, name)
    tokens = {key: ids[value] for key, value in family.outer.items() if key.startswith("image_token")}
    settings = {"model_type": family.model_type, "text_config": family.text, "vision_config": family.vision}
    return Checkpoint("tiny", folder, "", settings | tokens | config, None)


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def assert_agrees(layout, processor, size, process):
    try:
        inputs = process(size)
    except ValueError as error:
        assert "aspect ratio" in str(error)
        with pytest.raises(ImageFileError, match=f"{size[0]}x{size[1]} pixels.*200 times"):
            layout.expand(*size)
        return
    expansion = layout.expand(*size)
    assert expansion.text == processor.replace_image_token(inputs, 0), size
    grid = inputs["image_grid_thw"][0][1:] // 2 if "image_grid_thw" in inputs else (0, 0)
    assert expansion.grid == tuple(grid), size
    assert expansion.num_embeddings == expansion.text.count(processor.tokenizer.decode(layout.token_id))
    assert expansion.num_embeddings <= layout.most_tokens


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "gemma 3", "gemma 4", "qwen3-vl"])
def test_a_prompt_gets_the_processors_tokens(tmp_path, name):
    layout, processor = layout_of(checkpoint(tmp_path, name)), stock_processor(tmp_path, name)
    assert layout.placeholder == processor.image_token
    for size in [*EXTREMES[:6], *sizes(12, 150), layout.largest_size]:
        expansion = layout.expand(*size)
        ids = processor(images=[Image.new("RGB", size)], text=f"a{layout.placeholder}b")["input_ids"][0]
        assert list(ids) == processor.tokenizer.encode(f"a{expansion.text}b"), size
        (positions,) = np.nonzero(np.array(ids) == layout.token_id)
        assert len(positions) == expansion.num_embeddings
        assert positions[-1] + 1 - positions[0] <= layout.most_tokens


def blank(size):
    """Pixels that take no memory, nor time."""
    return np.empty((0, *size))


@pytest.mark.parametrize("case", AT_FULL_SIZE)
def test_the_arithmetic_is_the_processors_at_full_size(tmp_path, case):
    name, settings = AT_FULL_SIZE[case]
    model = checkpoint(tmp_path, name)
    own = VISION_FAMILIES[name].processor
    (tmp_path / "processor_config.json").write_text(json.dumps(own | {"image_processor": settings}))
    layout, processor = layout_of(model), stock_processor(tmp_path, name)
    images = processor.image_processor
    options = images._merge_and_standardize_kwargs(**processor._merge_kwargs()["images_kwargs"])
    options |= {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": None}

    def process(size):
        batch = [blank(size[::-1])]
        return images._preprocess([batch] if "max_image_size" in options else batch, **options)

    with (
        mock.patch.object(
            transformers.PilBackend, "resize", lambda _, image, size, **__: blank((size.height, size.width))
        ),
        mock.patch("transformers.models.gemma4.image_processing_pil_gemma4.resize", lambda _, size, **__: blank(size)),
    ):
        for size in [*EXTREMES, *SCREENS, *sizes(300, 20000)]:
            assert_agrees(layout, processor, size, process)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_each_family_has_its_positions_its_mask_and_its_configs_default_token(tmp_path, name):
    model = checkpoint(tmp_path, name)
    bare = {key: value for key, value in model.config.items() if not key.startswith("image_token")}
    layout = layout_of(replace(model, config=bare))
    assert layout.token_id == transformers.AutoConfig.for_model(bare["model_type"]).image_token_id
    assert layout.marker == VISION_FAMILIES[name].shows_image
    assert layout.has_planar_positions == name.startswith("qwen")
    assert layout.is_bidirectional == (name in ("gemma 3", "gemma 4 moe"))


@pytest.mark.parametrize("name", ["idefics3", "gemma 3"])
def test_the_files_that_transformers_saves_give_the_same_layout(tmp_path, name):
    model = checkpoint(tmp_path, name)
    stock_processor(tmp_path, name).save_pretrained(tmp_path / "saved")
    (tmp_path / "saved/preprocessor_config.json").write_text('{"do_resize": false}')  # Left from an earlier save.
    assert layout_of(replace(model, path=tmp_path / "saved")) == layout_of(model) is not None


def test_the_tokenizer_may_name_other_tokens(tmp_path):
    model = checkpoint(tmp_path, "gemma 3")
    names = {"boi_token": {"content": "<a>"}, "extra_special_tokens": {"image_token": "<b>"}, "eoi_token": "<c>"}
    edit(tmp_path / "tokenizer_config.json", lambda _: names)
    assert layout_of(model).expand(1, 1).text == f"\n\n<a>{'<b>' * 16}<c>\n\n"


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gemma 3", "do_pan_and_scan", True),
        ("idefics3", "do_resize", False),
        ("idefics3", "size", {"height": 32, "width": 32}),
        ("qwen3-vl", "do_resize", False),
        ("qwen3-vl", "size", 224),
        ("qwen3-vl", "patch_size", 0),
        ("qwen3-vl", "merge_size", "2"),
        ("qwen3-vl", "image_processor_type", "CustomImageProcessor"),
    ],
)
def test_a_setting_that_is_not_reproduced_means_no_layout(tmp_path, name, setting, value):
    model = checkpoint(tmp_path, name)
    edit(tmp_path / "preprocessor_config.json", lambda it: it | {setting: value})
    assert layout_of(model) is None
    assert f"preprocessor_config.json sets `{setting}` to {value!r}" in layout_or_obstacle(model)


def test_other_obstacles_are_named(tmp_path):
    model = checkpoint(tmp_path, "qwen3.5")
    assert layout_or_obstacle(replace(model, config={"model_type": "llama"})) == ""
    assert "`llava`" in layout_or_obstacle(replace(model, config=model.config | {"model_type": "llava"}))
    (tmp_path / "preprocessor_config.json").write_text("{")
    assert "Cannot read" in layout_or_obstacle(model)
    (tmp_path / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in layout_or_obstacle(model)
