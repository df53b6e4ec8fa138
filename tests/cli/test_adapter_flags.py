"""The settings of adapters and images, as people type them."""

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_checks import check_adapters, check_images
from kvrelay.core.errors import StartupError
from tests.cli.test_vllm_flags import apply, serve  # noqa: F401

# ruff: noqa: F811

TWO = {"a": "/x", "b": "org/y@v2"}


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("m --lora-modules a=/x,b=org/y@v2", ""),
        ("m --lora-modules a=/x --lora_modules=b=org/y@v2", ""),
        ("--lora-modules a=/x b=org/y@v2 m", ""),
        ("m --lora-modules 'a=/x b=org/y@v2'", ""),
        ("""m --lora-modules '{"name": "a", "path": "/x", "base_model_name": "m"}' b=org/y@v2""", ""),
        ("""m --lora-modules '{"a": "/x", "b": "org/y@v2"}'""", ""),
        ("m", "lora-modules: {a: /x, b: org/y@v2}"),
        ("m", "lora_modules: [a=/x, {name: b, path: org/y@v2}]"),
    ],
)
def test_each_way_to_name_adapters_comes_to_the_same(serve, line, file):
    config = serve(line, file).config
    assert (config.model, config.lora_modules, config.lora_slots) == ("m", TWO, 8)


def test_a_path_may_have_blanks_commas_and_equals_signs():
    paths = {"a": "/my runs/lr=1e-4", "org/b": "/out/1,2"}
    assert ServeConfig(model="m", lora_modules="a=/my runs/lr=1e-4, org/b=/out/1,2,").lora_modules == paths


@pytest.mark.parametrize(
    ("line", "file", "most"),
    [
        ("--limit-mm-per-prompt image=4,video=0", "", 4),
        ("""--limit-mm-per-prompt '{"image": {"count": 4}, "audio": 0}'""", "", 4),
        ("--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video=0", "", 4),
        ("--limit-mm-per-prompt.video 0", "", 32),
        ("--language-model-only", "", 0),
        ("--language-model-only --engine vllm", "", 0),
        ("", "limit-mm-per-prompt: {image: 4}", 4),
        ("", "language-model-only: true", 0),
    ],
)
def test_each_way_to_limit_images_comes_to_the_same(serve, line, file, most):
    config = serve(f"{line} m", file).config
    assert (config.model, config.max_images, config.vllm_args) == ("m", most, None)


def test_domains_are_a_list(serve):
    for line, file in [
        ("--allowed-media-domains A.example '*.b.example' m", ""),
        ("m --allowed-media-domains a.example,*.b.example", ""),
        ("m", "allowed-media-domains: [a.example, '*.b.example']"),
    ]:
        assert serve(line, file).config.media_domains == ["a.example", "*.b.example"]


@pytest.mark.parametrize(
    ("line", "file", "words"),
    [
        ("--lora-modules /x", "", "NAME=PATH"),
        ("--lora-modules =/x", "", "printable"),
        ("--lora-modules 'a\x1bb=/x'", "", "printable"),
        ("--lora-modules a=", "", "needs a folder"),
        ("--lora-modules a=/x a=/y", "", "'a' twice"),
        ("--lora-modules {name:a}", "", "single quotes"),
        ("""--lora-modules '{"name": "a"}'""", "", "NAME=PATH"),
        ("", "lora-modules: {a: /x, a: /y}", "'a' twice"),
        ("", "lora-modules: {a: }", "NAME=PATH"),
        ("--limit-mm-per-prompt 4", "", "image=4"),
        ("--limit-mm-per-prompt image=-1", "", "greater than or equal to 0"),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 5, "height": 5}}'""", "", "remove height and width"),
        ("""--limit-mm-per-prompt '{"image": 1, "image": 2}'""", "", "'image' twice"),
        ("--limit-mm-per-prompt video=1", "", "takes no video"),
        ("--allowed-media-domains https://a.example/", "", "is not a host"),
    ],
)
def test_a_bad_value_is_named(serve, line, file, words):
    result = serve(f"m {line}", file)
    assert result.config is None and words in result.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lora_modules": "m=/x"}, "'m' is a name of the base model"),
        ({"lora_modules": "b=/x", "model_aliases": "b"}, "'b' is a name of the base model"),
        ({"max_lora_rank": 64}, "--max-lora-rank has no effect"),
        ({"limit_mm_per_prompt": "image=0", "max_image_pixels": 9}, "--max-image-pixels has no effect"),
    ],
)
def test_settings_that_contradict_are_refused(settings, words):
    config = ServeConfig(model="m", **settings)
    with pytest.raises(StartupError, match=words):
        for check in check_adapters, check_images:
            check(config, settings)


def test_a_change_replaces_the_whole_list_or_keeps_it(apply):
    running = ServeConfig(model="m", lora_modules=TWO, limit_mm_per_prompt="image=2", allowed_media_domains="a.example")
    assert apply(running, "decode: 1").model_dump() == running.model_dump()
    assert apply(running, "lora-modules: {c: /z}").lora_modules == {"c": "/z"}
    for empty in "{}", "[]", "null":
        changed = apply(running, f"lora-modules: {empty}\nallowed-media-domains: []")
        assert not changed.lora_modules and not changed.media_domains
