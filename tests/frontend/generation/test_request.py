"""From a request's body to the child requests that workers get."""

import json
from dataclasses import replace

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.frontend.api.openai.chat import ChatBody
from kvrelay.frontend.api.openai.completions import CompletionBody
from kvrelay.frontend.families.selection import select_family
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def preprocess(smollm, tokenizer):
    def preprocess(body, **generation_config):
        parsed = (ChatBody if "messages" in body else CompletionBody).parse(json.dumps(body).encode())
        config, checkpoint = ServeConfig(model="m"), replace(smollm, generation_config=generation_config)
        preprocessor = Preprocessor(config, checkpoint, tokenizer, select_family(config, checkpoint, tokenizer))
        return preprocessor.preprocess(parsed.to_request(), Limits(max_model_len=100, vocab_size=49152))

    return preprocess


def test_the_checkpoints_defaults_apply_until_the_request_overrides_them(preprocess):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "eos_token_id": [7, 8]}
    params = preprocess({"prompt": "a", "top_p": 1, "top_k": None, "stop_token_ids": [9]}, **defaults)[0].params
    assert (params.temperature, params.top_k, params.top_p, params.stop_token_ids) == (0.6, 20, 1, {2, 7, 8, 9})
    assert preprocess({"prompt": "a"}, do_sample=False, temperature=0.6)[0].params.temperature == 0
    assert preprocess({"prompt": "a"})[0].params.temperature == 1


def test_defaults_are_given_the_types_that_workers_decode_and_impossible_ones_stop_start_up(preprocess):
    params = preprocess({"prompt": "a"}, top_k=50.0, temperature=True, eos_token_id="</s>")[0].params
    assert wire.decode(wire.encode(wire.Submit(wire.Request("r", [1], params)))).request.params.top_k == 50
    with pytest.raises(StartupError, match="impossible top_p"):
        preprocess({"prompt": "a"}, top_p="0.9")


def test_ignore_eos_keeps_the_requests_own_stop_tokens(preprocess):
    assert preprocess({"prompt": "a", "ignore_eos": True, "stop_token_ids": [9]})[0].params.stop_token_ids == {9}


def test_every_choice_has_its_own_seed(preprocess):
    assert [child.params.seed for child in preprocess({"prompt": "a", "n": 2, "seed": 2**64 - 1})] == [2**64 - 1, 0]
    for body in ({"prompt": "a"}, {"prompt": "a", "seed": -1}):
        assert preprocess(body)[0].params.seed != preprocess(body)[0].params.seed


def test_only_a_chosen_seed_is_marked_as_such(preprocess):
    assert [child.params.is_seeded for child in preprocess({"prompt": "a", "n": 2, "seed": 0})] == [True, True]
    assert not any(preprocess(body)[0].params.is_seeded for body in ({"prompt": "a"}, {"prompt": "a", "seed": -1}))


def test_the_default_limit_gives_way_to_the_context(preprocess):
    assert [child.params.max_tokens for child in preprocess({"prompt": [[1] * 5, [1] * 90]})] == [16, 10]
    assert preprocess({"prompt": [1] * 90, "max_tokens": 10})[0].params.max_tokens == 10
    [child] = preprocess({"messages": HELLO})
    assert child.params.max_tokens == 100 - len(child.prompt)


def test_the_chat_prompt_is_the_templates(preprocess, tokenizer):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": "So", "refusal": None, "annotations": [], "tool_calls": []},
    ]
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\nSo"
    [child] = preprocess(
        {"messages": messages, "continue_final_message": True, "tools": [], "user": "u", "other": None}
    )
    assert child.prompt == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"prompt": [1] * 101}, "prompt", "100 tokens.* has 101"),
        ({"prompt": [1] * 100}, "prompt", "no room"),
        ({"prompt": "word " * 10**6}, "prompt", "at least"),
        ({"prompt": [1] * 90, "max_tokens": 11}, "max_tokens", "100 tokens.*needs 101: 90 .* 11"),
        ({"messages": HELLO, "max_completion_tokens": 99}, "max_completion_tokens", "99"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1, "a"]}, "prompt", "must be a string"),
        ({"prompt": [True]}, "prompt", "must be a string"),
        ({"prompt": [49152]}, "prompt", "49152.*49151"),
        ({"prompt": [-1]}, "prompt", "-1"),
        ({}, "prompt", "required"),
        ({"prompt": "a", "logit_bias": {"70000": 1}}, "logit_bias", "70000"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias.x", "integer"),
        ({"prompt": "a", "stop_token_ids": [10**30]}, "stop_token_ids", "ids run"),
        ({"prompt": "a", "temperature": "1"}, "temperature", "number"),
        ({"prompt": "a", "top_p": 1.1}, "top_p", "less than or equal to 1"),
        ({"prompt": "a", "max_tokens": -2}, "max_tokens", "greater than"),
        ({"prompt": "a", "max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
        ({"prompt": ["a", "b"], "n": 65}, "n", "128"),
        ({"prompt": "a", "best_of": 2}, "best_of", "not supported"),
        ({"prompt": "a", "sim_output": "b"}, "sim_output", "--engine sim"),
        ({"prompt": "a", "response_format": {"type": "structural_tag"}}, "response_format", "not supported"),
        ({"prompt": "a", "response_format": {"type": "json_schema"}}, "response_format", "needs an object"),
        ({"prompt": "a", "response_format": {"type": "regex", "regex": "("}}, "response_format", "regex"),
        ({"prompt": "a", "structured_outputs": {"json": {"type": "vector"}}}, "structured_outputs", "vector"),
        ({"prompt": "a", "structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"messages": HELLO, "tool_choice": "any"}, "tool_choice", "'required'"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["hi"]}, "messages[0]", "object"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "'user'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
            "does not support image input",
        ),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"messages": HELLO, "web_search_options": {}}, "web_search_options", "not supported"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
    ],
)
def test_a_bad_request_is_refused_by_name(preprocess, body, param, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        preprocess(body)
    assert refusal.value.param == param


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 10**5])
def test_a_body_that_is_no_json_object_is_refused(raw):
    with pytest.raises(InvalidRequestError, match="JSON"):
        CompletionBody.parse(raw)
