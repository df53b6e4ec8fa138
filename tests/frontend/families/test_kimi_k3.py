"""Kimi K3's serving extension."""

import pytest

from kvrelay.core.errors import InvalidRequestError
from tests.support.checkpoints import HI, K3_TOKENS, TIDE, TURNS, Preprocessed, make_checkpoint

OFF = {"thinking": {"type": "disabled"}}
SCHEMA = {"type": "object", "properties": {"b": {"const": None}, "a": {"const": "é"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("k3"), "kimi_k3", specials=K3_TOKENS)


@pytest.fixture(scope="module")
def k3(folder):
    return Preprocessed(folder, kimi_param_policy=True, allow_request_chat_template=True)


def tool(name="get_moon", **more):
    return {"type": "function", "function": {"name": name, **more}}


def declaring(tools, **message):
    return {"messages": [{"role": "system", "tools": tools} | message, *HI]}


def json_schema(**wrapper):
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}


def short(prompt):
    for token, sign in zip(K3_TOKENS, "()|\n", strict=True):
        prompt = prompt.replace(token, sign)
    return prompt


@pytest.mark.parametrize("body", [{}, {"top_p": 1.0}, {"top_p": 0.95}, *({"temperature": t} for t in (0, 0.6, 1))])
def test_the_policy_accepts(k3, body):
    assert k3.preprocess(**body)[1].params.top_p == 0.95


@pytest.mark.parametrize(
    "body",
    [{"top_p": 0.8}, {"presence_penalty": 0.5}, {"frequency_penalty": 0.5}, {"n": 2}]
    + [{"temperature": t} for t in (-0.1, 1.1, 2)],
)
def test_the_policy_refuses(k3, body):
    with pytest.raises(InvalidRequestError) as refusal:
        k3.preprocess(**body)
    assert [refusal.value.param] == list(body)


def test_the_policy_is_off_by_default_and_leaves_other_models_alone(folder, tmp_path):
    params = Preprocessed(folder).preprocess(top_p=0.8, temperature=2, n=2)[1].params
    assert (params.top_p, params.temperature) == (0.8, 2)
    llama = Preprocessed(make_checkpoint(tmp_path, "llama", TURNS), kimi_param_policy=True)
    assert llama.preprocess(top_p=1.0, n=2)[1].params.top_p == 1.0
    assert llama.kwargs(**OFF) == {}
    with pytest.raises(InvalidRequestError, match="inside a message"):
        llama.preprocess(**declaring([tool()]))


@pytest.mark.parametrize(
    ("body", "parses_calls"),
    [
        ({"tools": [TIDE], "tool_choice": "required"}, True),
        (declaring([tool()]) | {"tool_choice": "required"}, True),
        ({"tool_choice": "auto"}, False),
        ({"tools": [TIDE]}, True),
        ({}, False),
        (declaring(None, role="user", content="x"), False),
        (declaring([tool()], content=""), True),
        (declaring([tool(strict=False)]), True),
        *[(declaring([tool(name)]), True) for name in ("a" * 256, "Get_weather-2", "_x")],
    ],
)
def test_tools_that_are_accepted(k3, body, parses_calls):
    assert (k3.preprocess(**body)[1].rules.tool_parser is not None) is parses_calls


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": "required"}, "at least one tool"),
        ({"tool_choice": "required", "tools": []}, "at least one tool"),
        (declaring([tool()]) | {"tool_choice": tool()}, "not in tools"),
        *[(declaring([tool()], role=role), "only a system") for role in ("user", "assistant")],
        (declaring([tool()], content="x"), "no content"),
        (declaring(tool()), "an array"),
        *[
            (declaring([entry]), "each entry")
            for entry in (None, {"function": {"name": "f"}}, tool() | {"type": "bogus"}, {"type": "function"})
        ],
        *[(declaring([tool(name)]), "a name") for name in ("1bad_name", "bad@name", "", "a" * 257, "get_weather\n")],
        (declaring([tool(), tool()]), "twice"),
        ({"messages": declaring([tool()])["messages"] * 2}, "twice"),
        (declaring([tool()]) | {"tools": [tool()]}, "twice"),
        *[
            (json_schema(**wrapper), "json_schema needs")
            for wrapper in (
                {"schema": {}},
                {"name": "", "schema": {}},
                {"name": "n"},
                {"name": "n", "schema": {}, "strict": "yes"},
            )
        ],
        ({"thinking": {"effort": "medium"}}, "low, high or max"),
        ({"chat_template_kwargs": {"thinking_effort": "medium"}}, "low, high or max"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "no name"),
    ],
)
def test_what_is_refused(k3, body, words):
    with pytest.raises(InvalidRequestError, match=words):
        k3.preprocess(**body)


@pytest.mark.parametrize(
    ("body", "kwargs"),
    [
        ({}, {}),
        ({"thinking": {"type": "enabled", "effort": "high"}}, {"thinking": True, "thinking_effort": "high"}),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "max"}, {"thinking": True, "thinking_effort": "low"}),
        *[
            ({"thinking": {"type": "enabled"}, "reasoning_effort": e}, {"thinking": True, "thinking_effort": e})
            for e in ("low", "high", "max")
        ],
        ({"reasoning_effort": "none"}, {"thinking": False}),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "none"}, {"thinking": True}),
        (OFF | {"reasoning_effort": "high"}, {"thinking": False}),
        ({"reasoning_effort": "medium"}, {}),
        ({"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "none"}, {"thinking": True}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False, "thinking": False}),
        ({"tools": [TIDE], "tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tools": [TIDE], "tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tools": [TIDE], "tool_choice": "auto"}, {}),
        (declaring([tool()]) | {"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"response_format": {"type": "json_object"}}, {"response_format": "json_object"}),
        (json_schema(name="n", schema=SCHEMA), {"response_format": "json_schema", "response_schema": SCHEMA}),
    ],
)
def test_derived_kwargs(k3, body, kwargs):
    assert k3.kwargs(**body) == kwargs


def test_a_stream_reports_usage_unless_the_client_chose(k3):
    bodies = [{"stream": True}, {}, {"stream": True, "stream_options": {}}]
    assert [k3.preprocess(**body)[0].options.include_usage for body in bodies] == [True, None, False]


def test_the_channel_opener_is_left_out_of_usage(k3):
    bodies = [{}, {"add_generation_prompt": False}, {"chat_template": TURNS}]
    assert [k3.preprocess(**body)[1].rules.hidden_prompt_tokens for body in bodies] == [3, 0, 0]


def test_a_prompt_far_past_the_context_is_refused_without_being_tokenised_whole(k3):
    with pytest.raises(InvalidRequestError, match="at least 50000"):
        k3.preprocess(messages=[{"role": "user", "content": "1" * 900_000}])


def test_the_smallest_prompt(k3):
    assert k3.prompt(**OFF) == (
        '<|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>'
        '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )


def test_an_explicit_template_beats_the_renderer(k3):
    assert k3.prompt(chat_template=TURNS) == "[user]Hi"


def test_a_marker_that_a_user_types_stays_text(k3):
    controls = {k3.tokenizer.encode(token)[0] for token in K3_TOKENS}
    plain, typed = (
        [i for i in k3.preprocess(messages=[{"role": "user", "content": text}])[1].prompt if i in controls]
        for text in ("Hi", "".join(K3_TOKENS))
    )
    assert plain == typed


def test_a_whole_conversation(k3):
    calls = [
        {"id": "a", "function": {"name": 'we"ird&name', "arguments": '{"s": "x", "n": 2, "o": {"b": 1, "a": null}}'}},
        {"id": "b", "function": {"name": "get_moon", "arguments": '{"a":'}},
    ]
    messages = [
        {"role": "developer", "name": "ops", "content": [{"type": "text", "text": t} for t in "AB"]},
        {"role": "system", "tools": [tool("later", description=None)]},
        {"role": "assistant", "reasoning": "plan", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "full"},
        {"role": "tool", "tool_call_id": "a", "content": "six"},
    ]
    tools = [tool(strict=None, parameters=SCHEMA)]
    prompt = k3.prompt(messages=messages, tools=tools, tool_choice="none", **json_schema(name="n", schema=SCHEMA))
    schema = '{"properties":{"a":{"const":"é"},"b":{"const":null}},"type":"object"}'
    assert short(prompt) == (
        '(message role="system" type="tool-declare"|# Tools\nHere are the available tools, described in JSONSchema.\n\n'
        f'```json\n[{{"function":{{"name":"get_moon","parameters":{schema}}},"type":"function"}}]\n```)message|\n'
        '(message role="system" type="thinking-effort"|`thinking_effort` guides on how much to think in your thinking '
        "channel (not including the response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
        "Now the system is invoked with `thinking_effort=max`.)message|\n"
        '(message role="system" name="ops"|AB)message|\n'
        '(message role="system" type="tool-declare"|## New Tools Available\nThe system dynamically extends the toolset '
        "via lazy-loading.\nYou have access to all existing and extended tools.\nHere are the specs for the extended "
        'tools.\n\n```json\n[{"function":{"name":"later"},"type":"function"}]\n```)message|\n'
        '(message role="assistant"|(think|plan)think|(response|)response|(tools|'
        '(call tool="we&quot;ird&amp;name" index="1"|(argument key="s" type="string"|x)argument|'
        '(argument key="n" type="number"|2)argument|(argument key="o" type="object"|{"b": 1, "a": null})argument|)call|'
        '(call tool="get_moon" index="2"|(json type="object"|{"a":)json|)call|)tools|)message|\n'
        '(message role="tool" tool="we&quot;ird&amp;name" index="1"|six)message|\n'
        '(message role="tool" tool="get_moon" index="2"|full)message|\n'
        '(message role="system" type="tool-choice"|The system is invoked with `tool_choice=none`.\n'
        "You MUST NOT call any tools in the next message.)message|\n"
        '(message role="system" type="response-format"|The system is invoked with `response_format=json_schema`.\n'
        "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting.\n"
        f"The JSON data must match the following schema:\n```json\n{schema}\n```)message|\n"
        '(message role="assistant"|(think|'
    )
