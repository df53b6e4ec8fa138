import json
import subprocess
import sys

import pytest
from transformers import PreTrainedTokenizerFast

from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.frontend.output.events import Delta
from kvrelay.frontend.output.reply import ReplyParser
from tests.support.chat_templates import source_of
from tests.support.checkpoints import HI, TIDE, TURNS, Preprocessed, make_checkpoint
from tests.support.family_templates import FAMILIES

NAMED = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "U"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
ARGUMENTS = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"


@pytest.fixture
def model(tmp_path):
    def model(template=TURNS, files=None, **flags):
        return Preprocessed(
            make_checkpoint(tmp_path, None, template, files=files), **{"tool_call_parser": "hermes"} | flags
        )

    return model


def calling(**function):
    return [{"role": "assistant", "tool_calls": [{"id": "123456789", "function": {"name": "f", **function}}]}]


@pytest.mark.parametrize(
    ("explicit", "processor", "own", "tools", "expected"),
    [
        (None, {"chat_template": None}, "T", [], "T"),
        (None, {"chat_template": "P"}, "T", [], "P"),
        (None, {"chat_template": NAMED}, "T", [], "D"),
        (None, {"chat_template": None}, "T", [TIDE], "T"),
        (None, {"chat_template": "P"}, "T", [TIDE], "T"),
        (None, None, NAMED, [TIDE], "U"),
        (None, None, NAMED, [], "D"),
        ("{{ 'E' }}", {"chat_template": "P"}, "T", [], "E"),
        ("tool_use", None, NAMED, [], "U"),
    ],
)
def test_the_resolution_order(model, explicit, processor, own, tools, expected):
    files = {"chat_template.json": processor} if processor else {}
    assert model(own, files, chat_template=explicit).prompt(tools=tools) == expected


def test_the_jinja_file_beats_the_configs_entry_and_the_flag_may_name_a_file(model, tmp_path):
    assert model("T", {"chat_template.jinja": "J"}).prompt() == "J"
    assert model(files={"mine.txt": "\ufeffF"}, chat_template=str(tmp_path / "mine.txt")).prompt() == "F"


@pytest.mark.parametrize("options", [{"template": None}, {"chat_template": "none"}])
def test_with_no_template_chat_is_a_400(model, options):
    preprocessed = model(**options)
    assert preprocessed.family.summary["template"] is None
    with pytest.raises(InvalidRequestError, match="no chat template"):
        preprocessed.preprocess()


@pytest.mark.parametrize(("flag", "words"), [("absent.jinja", "absent.jinja is not"), ("{% if %}", "not valid Jinja")])
def test_a_bad_template_flag_stops_start_up(model, flag, words):
    with pytest.raises(StartupError, match=words):
        model(chat_template=flag)


def test_a_requests_own_template_needs_permission(model):
    with pytest.raises(InvalidRequestError, match="--allow-request-chat-template"):
        model().preprocess(chat_template="R")
    assert model(allow_request_chat_template=True).prompt(chat_template="R") == "R"
    for broken in ("{% break %}", '{{ "\\ud800" }}'):
        with pytest.raises(InvalidRequestError):
            model(allow_request_chat_template=True).preprocess(chat_template=broken)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_templates_exception_is_a_400_and_it_runs_in_a_sandbox(model, template, words):
    with pytest.raises(InvalidRequestError, match=words):
        model(template).preprocess()


def test_the_environment_is_transformers(model):
    template = (
        "  {% for i in [1, 2] %}\n{% generation %}{{ bos_token }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ {'b': '<é>', 'a': 1} | tojson }}{{ strftime_now('%%') }}"
    )
    assert model(template).prompt() == '<s>{"b": "<é>", "a": 1}%'


def test_content_is_given_in_the_shape_that_the_template_reads(model):
    only_parts = "{% for m in messages %}{% for p in m.content %}({{ p.text }}){% endfor %}{% endfor %}"
    assert [model(only_parts).prompt(messages=messages) for messages in (PARTS, HI)] == ["(a)(b)", "(Hi)"]
    first_part = "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"
    assert [model(template).prompt(messages=PARTS) for template in (TURNS, first_part)] == ["[user]a\nb", "a\nb"]


def test_developer_becomes_system_unless_the_template_knows_it(model):
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    assert model(TURNS).prompt(messages=messages) == "[system]a\n\nb"
    dropping = "{% for m in messages if m.role != 'developer' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert model(dropping).prompt(messages=messages) == "[system]a\n\nb"
    assert model(TURNS + "{% if x == 'developer' %}{% endif %}").prompt(messages=messages) == "[system]a[developer]b"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ({"arguments": '{"a": 1}'}, '{"a": 1}'),
        ({"arguments": {"a": 1}}, '{"a": 1}'),
        *[(function, "{}") for function in ({}, {"arguments": ""}, {"arguments": None}, {"arguments": "null"})],
    ],
)
def test_arguments_in_history_are_decoded(model, function, expected):
    assert model(ARGUMENTS).prompt(messages=calling(**function)) == expected


def test_a_template_that_knows_no_calls_gets_them_as_the_model_wrote_them(model):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert model(TURNS).prompt(messages=calling(arguments='{"a":1}')) == f"[assistant]{call}"


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([{"role": "assistant", "tool_calls": ["x"]}], "messages[0].tool_calls[0]"),
    ],
)
def test_a_bad_call_in_history_is_named(model, messages, param):
    with pytest.raises(InvalidRequestError) as refusal:
        model(ARGUMENTS).preprocess(messages=messages)
    assert refusal.value.param == param


def test_a_kwarg_that_nothing_reads_is_refused_or_warned_of_once(model, caplog):
    template = "{# commented #}{{ 'quoted' }}{% macro m() %}{{ in_macro }}{% endmacro %}{{ m() }}"
    fine = {"in_macro": "!", "enable_thinking": True, "force_nonempty_content": True, "bos_token": "b"}
    assert model(template).prompt(chat_template_kwargs=fine) == "quoted!"
    with pytest.raises(InvalidRequestError, match=r"never reads: commented, quoted\."):
        model(template).preprocess(chat_template_kwargs={"quoted": 1, "commented": 1})
    lenient = model(template, allow_unused_chat_template_kwargs=True)
    assert [lenient.prompt(chat_template_kwargs={"quoted": 1}) for _ in range(2)] == ["quoted"] * 2
    assert caplog.text.count("'quoted'") == 1
    with pytest.raises(InvalidRequestError, match="may not set messages"):
        lenient.preprocess(chat_template_kwargs={"messages": []})


def test_a_model_with_no_tool_format_is_taught_one(model):
    preprocessed = model(tool_call_parser=None)
    assert preprocessed.family.summary["tools"].startswith("hermes (none is known")
    system, turns = preprocessed.prompt(messages=conversation('{"days": 2}'), tools=[TIDE]).split("[user]", 1)
    assert system.startswith("[system]Be brief.\n\n# Tools") and json.dumps(TIDE["function"]) in system
    assert system.endswith('{"name": "tool_name", "arguments": {"argument_name": "value"}}\n</tool_call>')
    assert '{"days": 2}}\n</tool_call>[user]<tool_response>\nsix\n</tool_response>[assistant]' in turns
    for choice in ("none", "required"):
        assert preprocessed.prompt(tools=[TIDE], tool_choice=choice) == preprocessed.prompt(tools=[TIDE])
    assert preprocessed.preprocess(tools=[TIDE], tool_choice="required")[1].params.grammar
    assert preprocessed.preprocess(tools=[TIDE], tool_choice="none")[1].rules.tool_parser is None


TOKENIZER_CODE = """
from transformers import PreTrainedTokenizer

class LetterTokenizer(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(i): i for i in range(128)} | self.added_tokens_encoder
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token) if len(token) == 1 else None
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def test_a_tokenizer_in_python_loads_only_when_trusted_and_without_torch(tmp_path):
    settings = {
        "auto_map": {"AutoTokenizer": ["letters.LetterTokenizer", None]},
        "eos_token": "</s>",
        "chat_template": TURNS + "{{ eos_token }}",
    }
    make_checkpoint(tmp_path, files={"tokenizer_config.json": settings, "letters.py": TOKENIZER_CODE})
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Preprocessed(tmp_path)
    preprocessed = Preprocessed(tmp_path, trust_remote_code=True)
    assert preprocessed.prompt() == "[user]Hi</s>" and preprocessed.preprocess()[1].prompt[-3:] == [
        ord("H"),
        ord("i"),
        128,
    ]
    assert preprocessed.tokenizer.encode_plain(["a</s>"]) == [list(b"a</s>")]
    script = "import sys, pathlib, kvrelay.core.tokenizer as t; t.Tokenizer(pathlib.Path(sys.argv[1]), True); "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", tmp_path], check=True)


# Each template's model_type, reasoning parser and tool format.
KNOWN = {
    "GLM-4.6": ("glm4_moe", "glm45", "glm45"),
    "GLM-4.7-Flash": ("glm4_moe_lite", "glm45", "glm47"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("nemotron_h", "nemotron_3", "qwen3_coder"),
    "Qwen-Qwen3-0.6B": ("qwen3", "qwen3", "hermes"),
    "Qwen3-Coder": ("qwen3_moe", None, "qwen3_coder"),
    "Qwen3.5-4B": ("qwen3_5", "qwen3", "qwen3_coder"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("qwen2", "deepseek-r1", "deepseekv3"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v3", "deepseek-v3", "deepseekv31"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "deepseek-v3", "deepseekv32"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4", "gemma4"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama", None, "llama3"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral3", "mistral", "mistral"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None, "mistral"),
    "moonshotai-Kimi-K2": ("kimi_k2", None, "kimi_k2"),
    "openai-gpt-oss-120b": ("gpt_oss", "gpt-oss", "gpt-oss"),
    "stepfun-ai-Step-3.5-Flash": ("step3p5", "step3p5", "qwen3_coder"),
} | {name: family[:3] for name, family in FAMILIES.items()}
WITHOUT_TOOLS = [
    "like-deepseek-r1",
    "like-deepseek-v3.1",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
]


def load(name, tmp_path, model_type):
    return Preprocessed(make_checkpoint(tmp_path / name, model_type, source_of(name)))


def conversation(arguments):
    call = {"id": "123456789", "type": "function", "function": {"name": "get_tide", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When is <high> tide, señor?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "123456789", "content": "six"},
        {"role": "assistant", "content": "At six."},
        {"role": "user", "content": "Thanks."},
    ]


@pytest.mark.parametrize("name", KNOWN)
def test_a_familys_template_gets_the_right_parsers_and_renders_as_in_transformers(name, tmp_path):
    model_type, reasoning, tools = KNOWN[name]
    preprocessed = load(name, tmp_path, model_type)
    assert (
        preprocessed.family.reasoning and preprocessed.family.reasoning.name,
        preprocessed.family.tool_format.name,
    ) == (
        reasoning,
        tools,
    )

    stock, arguments = PreTrainedTokenizerFast.from_pretrained(tmp_path / name), {"port": "Brest", "days": 2}
    for kwargs in ({}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}):
        if kwargs.get("thinking") is False and "gpt-oss" in name:
            continue  # It has no off state.
        for sent, given, more in [
            (HI, HI, {}),
            (conversation(json.dumps(arguments)), conversation(arguments), {"tools": [TIDE]}),
        ]:
            if more and name in WITHOUT_TOOLS:
                more = {}
            expected = stock.apply_chat_template(given, tokenize=False, add_generation_prompt=True, **more, **kwargs)
            assert preprocessed.prompt(messages=sent, chat_template_kwargs=kwargs, **more) == expected
    prefixed = [*HI, {"role": "assistant", "content": "Well, "}]
    expected = stock.apply_chat_template(prefixed, tokenize=False, continue_final_message=True)
    assert preprocessed.prompt(messages=prefixed, continue_final_message=True) == expected


@pytest.mark.parametrize("name", KNOWN)
def test_a_familys_template_takes_what_clients_send_and_its_markers_suffice_to_split_a_reply(name, tmp_path):
    preprocessed, messages = load(name, tmp_path, None), conversation('{"port": "Brest", "days": 2}')
    expected = preprocessed.prompt(messages=messages, tools=[TIDE])
    assert "Brest" in expected
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}] if m["content"] else None} for m in messages]
    prompt = preprocessed.prompt(messages=[as_parts[0] | {"role": "developer"}, *as_parts[1:]], tools=[TIDE])
    assert all(text in prompt for text in ("Be brief.", "señor", "Brest", "six", "Thanks."))
    assert "'text'" not in prompt and prompt.count("None") == expected.count("None")

    # With no model_type to go by, the template's own markers choose a parser that reads its replies.
    inferred = preprocessed.family.reasoning
    assert (inferred is None) == (KNOWN[name][1] is None)
    if inferred and inferred.start == "<think>":
        parser = ReplyParser(preprocessed.preprocess(thinking=True)[1].rules)
        delta = Delta(0, parser.push("<think>plan</think>done") + parser.finish(by_itself=True), [])
        assert (delta.reasoning, delta.text) == ("plan", "done")


@pytest.mark.parametrize("template", ["like-gpt-oss", "openai-gpt-oss-120b"])
def test_gpt_oss_history_keeps_parallel_calls_and_their_reasoning(template, tmp_path):
    calls = [{"id": name, "function": {"name": name}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"{name} result"} for name in ("second", "first")]
    messages = [*HI, {"role": "assistant", "reasoning_content": "my plan", "tool_calls": calls}, *results]
    tools = [{"type": "function", "function": {"name": "first"}}]
    prompt = load(template, tmp_path, "gpt_oss").prompt(messages=messages, tools=tools)
    marks = ["my plan", "to=functions.first", "first result", "to=functions.second", "second result"]
    assert sorted(marks, key=prompt.index) == marks


@pytest.mark.parametrize(
    "name",
    [
        *("like-deepseek-v3.1", "like-gemma-4", "like-ministral-3"),
        *("deepseek-ai-DeepSeek-V3.1", "google-gemma-4-31B-it", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_with_thinking_on_a_direct_answer_to_a_tools_result_is_content(name, tmp_path):
    body = {"messages": conversation("{}")[:4], "tools": [TIDE], "thinking": True}
    parser = ReplyParser(load(name, tmp_path, KNOWN[name][0]).preprocess(**body)[1].rules)
    assert Delta(0, parser.push("At six.") + parser.finish(by_itself=True), []).text == "At six."


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_tools_that_a_template_never_shows_are_described_with_the_familys_own_call(name, tmp_path):
    prompt = load(name, tmp_path, KNOWN[name][0]).prompt(tools=[TIDE])
    assert "High water." in prompt and "<｜tool▁calls▁begin｜>" in prompt and "<tool_call>" not in prompt
