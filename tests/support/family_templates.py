"""A small template for each family that has a public one, so that the family is tested where those are absent.

Each has the family's markers, its way of writing a call, and the habits that kvrelay must work around.
"""

from typing import NamedTuple


class Family(NamedTuple):
    model_type: str
    reasoning: str | None  # The parsers that it should be given.
    tool_format: str
    source: str


TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
# These two spell a schema out. The first prints every keyword, and the second only a few, to any depth.
KEYWORDS = (
    "{% for t in tools or [] %}{% set schema = t.function.parameters or {} %}"
    "{{ t.function.name }}: {{ t.function.description }}{% for k, v in schema.items() %} {{ k }}={{ v | tojson }}"
    "{% endfor %}{% endfor %}"
)
UNIONS = (
    "{% macro typed(s) %}{% if s.oneOf and s.oneOf is sequence %}{% for b in s.oneOf %}|{{ typed(b) }}{% endfor %}"
    "{% elif s.type == 'array' and s['items'] is mapping %}{{ typed(s['items']) }}[]"
    "{% elif s.properties is mapping %}{{ s.type }}({% for k, p in s.properties.items() %}{{ k }}"
    "{{ '?' if k not in (s.required or []) }}: {{ typed(p) }} {{ p.description }};{% endfor %})"
    "{% else %}{{ s.type }}{{ s.enum | tojson if s.enum }}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    "{{ typed(t.function.parameters or {}) }}{% endfor %}"
)
TEXT = "{{ (m.content or '') | trim }}"
THINK = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}" + TEXT
JSON = "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
ONE_CALL = "{{ raise_exception('One call a turn.') if m.tool_calls | length > 1 }}"
SHORT_ID = "{{ raise_exception('An id has nine characters.') if c.id | length != 9 }}"


def _template(call, *, head=TOOLS, text=TEXT, start="", end="", opening=""):
    """`call` writes the function `f`. `start` and `end` go around a turn's calls, and `opening` ends the prompt."""
    return (
        head + "{% for m in messages %}[{{ m.role }}]" + text
        + "{% if m.tool_calls %}" + start + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% endfor %}" + end + "{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"
    )  # fmt: skip


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def _glm(gap):
    argument = "<arg_key>{{ k }}</arg_key>" + gap + "<arg_value>" + VALUE + "</arg_value>" + gap
    call = "<tool_call>{{ f.name }}" + gap + _each(argument) + "</tool_call>"
    return _template(call, head="[gMASK]{{ tools | tojson if tools }}", text=THINK, opening=OFF_SWITCH)


def _coder(**parts):
    argument = "<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n"
    return _template("<tool_call>\n<function={{ f.name }}>\n" + _each(argument) + "</function>\n</tool_call>", **parts)


def _deepseek(body, opening):
    """It never shows the tools."""
    return _template(
        "<｜tool▁call▁begin｜>" + body + "<｜tool▁call▁end｜>",
        head="{# <｜Assistant｜> #}",
        text="{{ '<｜tool▁outputs▁begin｜>' if m.role == 'tool' }}" + TEXT,
        start="<｜tool▁calls▁begin｜>",
        end="<｜tool▁calls▁end｜>",
        opening=opening,
    )


OFF_SWITCH = "{{ '<think></think>' if enable_thinking is false }}"
OPENS_UNLESS_OFF = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
OPENS_FOR_THE_USER = (
    "{% if messages[-1].role == 'user' %}{{ '<think>' if thinking is defined and thinking else '</think>' }}{% endif %}"
)
_DSML = _template(
    '<｜DSML｜invoke name="{{ f.name }}">\n'
    + _each('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + VALUE + "</｜DSML｜parameter>")
    + "</｜DSML｜invoke>",
    head="{# <｜Assistant｜> #}" + TOOLS,
    text=THINK,
    start="<｜DSML｜function_calls>",
    end="</｜DSML｜function_calls>",
    opening=OPENS_FOR_THE_USER,
)
# Puts the text after the calls, and repeats a call's name in its result.
_GEMMA = _template(
    "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
    head="{% macro value(v) %}{% if v is mapping %}{{ '{' }}{% for k, each in v.items() %}{{ k }}:{{ value(each) }}"
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is string %}<|\"|>{{ v }}<|\"|>"
    "{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}" + TOOLS + "{{ '<|think|>' if enable_thinking }}",
    text="{{ '<|channel>thought\\n' + m.reasoning + '<channel|>' if m.reasoning }}"
    "{% for c in messages[:loop.index] | map(attribute='tool_calls') | select | sum(start=[]) %}"
    "{% if c.id == m.tool_call_id %}response:{{ c.function.name }} {% endif %}{% endfor %}"
    "{% if not m.tool_calls %}" + TEXT + "{% endif %}",
    end=TEXT,
)
_HARMONY = _template(
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON + "<|call|>",
    head=UNIONS,
    text="{{ '<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}"
    "{% if not m.tool_calls %}<|start|><|message|>" + TEXT + "<|end|>{% endif %}",
    start=ONE_CALL,
)
_LLAMA = _template(
    '<|end_header_id|>{"name": "{{ f.name }}", "parameters": ' + JSON + "}",
    head="{# <|start_header_id|>ipython #}" + TOOLS,
    text="{% if not m.tool_calls %}" + TEXT + "{% endif %}",
    start=ONE_CALL,
)
# Needs roles to alternate, drops the text beside calls, and puts the system prompt into a final user's turn.
_MISTRAL = _template(
    SHORT_ID + '{"name": "{{ f.name }}", "arguments": ' + JSON + ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}',
    text="{% set before = (loop.previtem or {}).role or 'system' %}"
    "{{ raise_exception('Roles alternate.') if m.role == 'assistant' and before not in ('user', 'tool') }}"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content ~ ' ' }}"
    "{% endif %}{% if m.role != 'system' and not m.tool_calls %}" + TEXT + "{% endif %}",
    start="[TOOL_CALLS][",
    end="]",
)
# Refuses an empty turn, a result with no call, and a user's turn straight after a result.
_MINISTRAL = _template(
    "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON,
    text="{% set before = loop.previtem or {} %}"
    "{% if m.role == 'assistant' and not (m.content or m.tool_calls) or [before.role, m.role] == ['tool', 'user']"
    " or m.role == 'tool' and not (before.tool_calls or before.role == 'tool') %}{{ raise_exception('No.') }}"
    "{% elif m.content is string %}{{ m.content }}{% else %}{% for p in m.content or [] %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
)
_KIMI = _template(
    "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
    + JSON
    + "<|tool_call_end|>",
    start="<|tool_calls_section_begin|>",
    end="<|tool_calls_section_end|>",
)
_HERMES_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + JSON + "}\n</tool_call>"
_R1 = _deepseek("function<｜tool▁sep｜>{{ f.name }}\n```json\n" + JSON + "\n```", "<think>{# </think> #}")
_V31 = _deepseek("{{ f.name }}<｜tool▁sep｜>" + JSON, OPENS_FOR_THE_USER)
_NEMOTRON = _coder(head="{# truncate_history_thinking #}" + KEYWORDS, text=THINK, opening=OPENS_UNLESS_OFF)
_STEP = _coder(head="{# <im_patch> #}" + TOOLS, text=THINK, opening="<think>")

FAMILIES = {
    "like-glm-4.6": Family("glm4_moe", "glm45", "glm45", _glm("\n")),
    "like-glm-4.7": Family("glm4_moe_lite", "glm45", "glm47", _glm("")),
    "like-nemotron-3": Family("nemotron_h", "nemotron_3", "qwen3_coder", _NEMOTRON),
    "like-qwen3": Family("qwen3", "qwen3", "hermes", _template(_HERMES_CALL, text=THINK, opening=OFF_SWITCH)),
    "like-qwen3-coder": Family("qwen3_moe", None, "qwen3_coder", _coder(head=KEYWORDS)),
    "like-qwen3.5": Family("qwen3_5", "qwen3", "qwen3_coder", _coder(text=THINK, opening=OPENS_UNLESS_OFF)),
    "like-deepseek-r1": Family("qwen2", "deepseek-r1", "deepseekv3", _R1),
    "like-deepseek-v3.1": Family("deepseek_v3", "deepseek-v3", "deepseekv31", _V31),
    "like-deepseek-v3.2": Family("deepseek_v32", "deepseek-v3", "deepseekv32", _DSML),
    "like-gemma-4": Family("gemma4", "gemma4", "gemma4", _GEMMA),
    "like-llama-3": Family("llama", None, "llama3", _LLAMA),
    "like-ministral-3": Family("mistral3", "mistral", "mistral", _MINISTRAL),
    "like-mistral-nemo": Family("mistral", None, "mistral", _MISTRAL),
    "like-kimi-k2": Family("kimi_k2", None, "kimi_k2", _KIMI),
    "like-gpt-oss": Family("gpt_oss", "gpt-oss", "gpt-oss", _HARMONY),
    "like-step-3.5": Family("step3p5", "step3p5", "qwen3_coder", _STEP),
}
