"""Each generation setting of a checkpoint is a default, is honoured, or is named."""

import json

import pytest
from transformers import GenerationConfig as StockConfig

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.generation_config import GenerationConfig
from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.screening import fault_in
from kvrelay.core.protocol.token_masks import allows

EOS = frozenset({2})


def parse(**settings):
    return GenerationConfig.parse(settings, EOS, "the file")


def params_of(settings, max_tokens=50, **requested):
    """As a worker receives them."""
    params = parse(**settings).sampling_params(requested, max_tokens, EOS, prompt_tokens=10, vocab_size=12)
    message = wire.decode(wire.encode(wire.Submit(wire.Request("r", [1], params))))
    assert fault_in(message, Limits(100, 12), 16) is None
    return message.request.params


def checkpoint_of(folder, config, generation=None):
    for name, content in (("config.json", config), ("generation_config.json", generation)):
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return Checkpoint.from_folder(folder, "m")


@pytest.mark.parametrize(
    ("settings", "name", "default", "own"),
    [
        ({}, "temperature", 1, 0.5),
        ({"do_sample": False, "temperature": 0.6}, "temperature", 0, 0.5),
        ({"top_k": 5.0}, "top_k", 5, 0),
        ({"presence_penalty": 1.5}, "presence_penalty", 1.5, 0.0),
        ({"min_new_tokens": 7, "min_length": 30}, "min_tokens", 7, 0),
        ({"min_length": 30}, "min_tokens", 20, 3),
        ({"min_length": 5}, "min_tokens", 0, 3),
        ({"min_tokens": 500}, "min_tokens", 50, 3),
        ({"sequence_bias": [[[3], -2.0], [[4, 5], 1.0], [[99], 1.0]]}, "logit_bias", {3: -2}, {4: 1.0}),
        ({"sequence_bias": [[[3], float("-inf")]]}, "logit_bias", {3: -1e30}, {}),
        ({"logit_bias": {"3": 5}}, "logit_bias", {3: 5}, {}),
    ],
)
def test_a_default_gives_way_to_the_request(settings, name, default, own):
    assert getattr(params_of(settings), name) == default
    assert getattr(params_of(settings, **{name: own}), name) == own


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, None),
        ({"max_new_tokens": 7, "max_length": 100, "max_tokens": 9}, 7),
        ({"max_tokens": 9}, 9),
        ({"max_length": 100}, 90),
        ({"max_length": 8}, None),
        ({"max_length": 20}, None),
    ],
)
def test_the_default_limit_for_a_prompt_of_ten_tokens(settings, limit):
    assert parse(**settings).max_tokens(10) == limit


def test_stops_choices_and_the_seed():
    parsed = parse(stop_strings="END", stop_token_ids=[5], num_return_sequences=3, seed=0)
    assert (parsed.stop, parsed.stop_token_ids, parsed.n, parsed.seed) == (("END",), (5,), 3, 0)
    assert parse(stop=["a", "", "b"], seed=-1) == GenerationConfig(stop=("a", "b"))


def test_masks_hold_the_allowed_tokens_that_are_not_suppressed():
    def tokens(settings, **requested):
        params = params_of(settings, **requested)
        masks = params.first_token_mask, params.token_mask
        return [{token for token in range(16) if allows(mask, token)} if mask else None for mask in masks]

    every = set(range(12))
    assert tokens({"suppress_tokens": []}) == [None, None]
    assert tokens({"suppress_tokens": [3, -1, 99], "bad_words_ids": [[4], [2], [5, 6]]}) == [None, every - {3, 4}]
    assert tokens({"begin_suppress_tokens": [2]}) == [every - {2}, None]
    assert tokens({"suppress_tokens": [3], "begin_suppress_tokens": [4]}, allowed_token_ids=[3, 4, 5]) == [{5}, {4, 5}]


@pytest.mark.parametrize("requested", [{"allowed_token_ids": [3]}, {"allowed_token_ids": [2], "min_tokens": 1}])
def test_a_request_that_leaves_no_token_is_refused(requested):
    with pytest.raises(InvalidRequestError, match="No token is left"):
        params_of({"suppress_tokens": [3]}, **requested)


@pytest.mark.parametrize(
    "settings",
    [{"top_p": "0.9"}, {"temperature": float("nan")}, {"max_new_tokens": -2}, {"suppress_tokens": ["a"]}, {"n": 0}],
)
def test_an_impossible_value_is_named(settings):
    with pytest.raises(StartupError, match=f"the file has an impossible {next(iter(settings))}"):
        parse(**settings)


def test_a_limit_of_minus_one_is_none():
    assert parse(max_tokens=-1).max_tokens(5) is None


def test_what_has_no_effect_is_named(tmp_path):
    settings = {"num_beams": 4, "forced_bos_token_id": 0, "bad_words_ids": [[4, 5]], "chat_format": "chatml"}
    assert checkpoint_of(tmp_path, {}, settings | {"top_k": 4, "_from_model_config": True}).warnings() == [
        "These settings in generation_config.json of m have no effect: num_beams, forced_bos_token_id, chat_format, "
        "the entries of bad_words_ids that have several tokens."
    ]


def test_transformers_own_defaults_are_not_named():
    assert parse(**StockConfig().to_dict() | StockConfig._get_default_generation_params()).ignored == ()


def test_config_json_counts_only_where_there_is_no_generation_config(tmp_path):
    text = {"top_k": 3, "top_p": 0.5, "eos_token_id": 4}
    config = {"top_k": 7, "top_p": None, "seed": 42, "hidden_size": 8, "num_beams": 2, "text_config": text}
    old = checkpoint_of(tmp_path, config)
    assert old.generation == GenerationConfig({"top_k": 7, "top_p": 0.5}, ignored=("num_beams",))
    new = checkpoint_of(tmp_path, config, {})
    assert (new.generation, new.stop_token_ids) == (GenerationConfig(), {4})
    assert checkpoint_of(tmp_path, config, {"eos_token_id": [5, 6]}).stop_token_ids == {5, 6}
