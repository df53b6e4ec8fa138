import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kvrelay.frontend.parsing.tools import Tool
from tests.frontend.families.tool_examples import FORMATS, INTEGER, MOON, STRING, TOOLS, object_of, parse_any_way
from tests.support.chat_templates import source_of
from tests.support.family_templates import FAMILIES

CHOICES = {
    "GLM-4.6": "glm45",
    "GLM-4.7-Flash": "glm47",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_coder",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5-4B": "qwen3_coder",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseekv3",
    "deepseek-ai-DeepSeek-V3.1": "deepseekv31",
    "deepseek-ai-DeepSeek-V3.2": "deepseekv32",
    "google-gemma-4-31B-it": "gemma4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "moonshotai-Kimi-K2": "kimi_k2",
    "openai-gpt-oss-120b": "gpt-oss",
    "stepfun-ai-Step-3.5-Flash": "qwen3_coder",
} | {name: family.tool_format for name, family in FAMILIES.items()}
ONE_CALL_A_TURN = {"llama3", "gpt-oss"}
PLAN = Tool(
    "plan_trip",
    object_of(
        port=STRING,
        code=STRING,
        days=INTEGER,
        night={"type": "boolean"},
        note={"type": ["string", "null"]},
        stops={"type": "array", "items": {"type": "object"}},
    ),
)
ARGUMENTS = {
    "port": 'Brest, "rade"\n<b>é</b> \\ {x}',
    "code": "29",
    "days": 2,
    "night": False,
    "note": None,
    "stops": [{"at": 1.5, "name": "l'île", "open": True}, {}],
}


def best_formats(source):
    matching = [f for f in FORMATS.values() if f.template_markers and all(m in source for m in f.template_markers)]
    most = max((len(f.template_markers) for f in matching), default=0)
    return [f.name for f in matching if len(f.template_markers) == most]


@pytest.mark.parametrize("template", CHOICES)
def test_a_template_selects_exactly_its_format(template):
    assert best_formats(source_of(template)) == [CHOICES[template]]


def test_chatml_selects_a_format_only_if_it_has_tools():
    chatml = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    assert best_formats(chatml) == []
    assert best_formats("<tools>{{ tools }}</tools> Call one in <tool_call></tool_call>." + chatml) == ["hermes"]


def test_no_model_type_has_two_formats():
    model_types = [model_type for f in FORMATS.values() for model_type in f.model_types]
    assert len(model_types) == len(set(model_types))
    assert "smollm3" in FORMATS["hermes"].model_types


@pytest.mark.parametrize("template", CHOICES)
def test_calls_that_a_template_renders_parse_back(template):
    name, tools = CHOICES[template], [PLAN, *TOOLS]
    calls = [(PLAN.name, ARGUMENTS)] + ([] if name in ONE_CALL_A_TURN else [MOON])
    history = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for n, (tool, arguments) in enumerate(calls)
    ]
    [prompt], _ = render_jinja_template(
        conversations=[
            [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": history}]
        ],
        tools=[
            {"type": "function", "function": {"name": t.name, "description": "", "parameters": t.parameters}}
            for t in TOOLS
        ],
        chat_template=source_of(template),
        bos_token="",
        eos_token="",
    )
    turn = prompt.partition("QUESTION")[2].rpartition("<|end_header_id|>")[2]
    reply = parse_any_way(name, turn, tools)
    assert reply.calls == calls
    assert "tool_call" not in reply.content and "Brest" not in reply.content
