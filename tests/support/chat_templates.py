"""Small templates with the habits of public ones."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.checkpoints import SHARED_TEMPLATES, Preprocessed, make_checkpoint, needs_templates
from tests.support.family_templates import FAMILIES

# Writes tools as TypeScript, and turns as Harmony.
HARMONY = """
{%- macro typed(s) -%}
  {%- if s.type == 'array' -%}
    {%- set inner = typed(s['items']) if s['items'] is mapping else 'any' -%}
    {{ inner if inner | length < 30 else 'any' }}[]
  {%- elif s.type == 'string' and s.enum %}{{ s.enum | join('|') }}
  {%- elif s.type == 'object' and s.properties -%}
    { {%- for name, p in s.properties.items() %}{{ name }}{{ '?' if name not in (s.required or []) }}: {{ typed(p) }};
    {%- endfor %}}
  {%- else %}{{ s.type if s.type is string else 'any' }}{% endif -%}
{%- endmacro -%}
{%- for t in tools or [] %}{{ '// ' + t.function.description + '\\n' + t.function.name }}(
  {%- for name, p in ((t.function.parameters or {}).properties or {}).items() -%}
    {{ '/* ' + p.description + ' */' if p.description }}{{ name }}
    {{- '?' if name not in (t.function.parameters.required or []) }}: {{ typed(p) }}
    {%- if p.default is defined %}{{ '=' + (p.default if p.enum else p.default | tojson) }}{% endif %};
  {%- endfor %})
{%- endfor -%}
{%- for m in messages -%}
  {%- if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- elif '<|channel|>' in m.content ~ m.thinking %}{{ raise_exception('A message has a channel.') }}
  {%- elif not m.tool_calls %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- elif m.content and m.thinking %}{{ raise_exception('Text or thinking, and not both.') }}
  {%- else -%}
    {%- set answers = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list %}
    {%- if (m.content or m.thinking) and not answers -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
    {%- endif -%}
    {%- set call = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ call.name }}<|message|>{{ call.arguments | tojson }}<|call|>
  {%- endif -%}
{%- endfor -%}
<|start|>assistant"""

# Takes some parameters' names for keywords, writes values with a recursive macro, and puts text after the calls.
DECLARING = """
{%- macro value(v) -%}
  {%- if v is mapping %}{ {%- for k, each in v | dictsort %}{{ k }}:{{ value(each) }},{% endfor %}}
  {%- elif v is sequence and v is not string %}[{% for each in v %}{{ value(each) }},{% endfor %}]
  {%- else %}{{ v }}{% endif -%}
{%- endmacro -%}
{%- macro members(properties) -%}
  {%- set keywords = ['description', 'type', 'properties', 'required', 'nullable'] -%}
  {%- for name, p in properties | dictsort if name not in keywords -%}
    {{ name }}:{ {{- p.type }}{{ ',' ~ p.description if p.description }}{{ ',nullable' if p.nullable }}
    {%- if p.type == 'string' and p.enum %},{{ value(p.enum) }}
    {%- elif p.type == 'array' and p['items'] is mapping %},{{ value(p['items']) }}
    {%- elif p.type == 'object' %},{{ members(p.get('properties', p)) }}{{ value(p.required or []) }}{% endif -%}
    }
  {%- endfor -%}
{%- endmacro -%}
{%- for t in tools or [] %}{% set parameters = t.function.parameters or {} -%}
  <tool>{{ t.function.name }}:{{ t.function.description }}:{{ members(parameters.properties or {}) }}
  {{- value(parameters.required or []) }}</tool>
{%- endfor -%}
{%- for m in messages -%}
  [{{ m.role }}]{{ '<thought>' + m.reasoning + '</thought>' if m.reasoning }}
  {%- for c in m.tool_calls %}<call>{{ c.function.name }}{{ value(c.function.arguments) }}</call>{% endfor -%}
  {{ m.content }}
{%- endfor %}"""

# Needs every description, type and field. A call has no marker, and text or reasoning beside it is dropped.
DEMANDING = """
{%- for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}
  {%- for name, p in t.function.parameters.properties.items() %}{{ ' ' + name + ' ' + p.type + ' ' + p.description }}
  {%- endfor -%}
{%- endfor -%}
{%- for m in messages -%}
  [{{ m.role }}]{% for c in m.tool_calls %}{{ c.function | tojson }}{% else %}{{ m.content }}{% endfor -%}
{%- endfor %}"""

# Reads reasoning only as a part of the content, and refuses a call to a tool with no name.
CHUNKED = """{{ tools | tojson }}
{%- for m in messages %}[{{ m.role }}]
  {%- if m.content is string %}{{ m.content }}{% else -%}
    {% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor -%}
  {%- endif -%}
  {%- for c in m.tool_calls %}[CALL]{{ c.function.name or raise_exception('No name.') }}
    {{- c.function.arguments | tojson }}
  {%- endfor -%}
{%- endfor %}"""

# Has no field for reasoning, and opens each of the assistant's turns with an empty block.
EMPTY_THINKING = """{{ tools | tojson }}
{%- for m in messages %}[{{ m.role }}]{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}
  {%- for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor -%}
{%- endfor %}"""

OWN = {
    "harmony": ("gpt_oss", HARMONY),
    "harmony-with-no-extension": (None, HARMONY),
    "declaring": (None, DECLARING),
    "demanding": (None, DEMANDING),
    "chunked": (None, CHUNKED),
    "empty-thinking": (None, EMPTY_THINKING),
}
PUBLIC = [path.stem for path in sorted(SHARED_TEMPLATES.glob("*.jinja"))]
_FOLDER = TemporaryDirectory()


def source_of(name):
    """A family's small template, or a public one. It skips the test if that is absent."""
    if name in FAMILIES:
        return FAMILIES[name].source
    if not SHARED_TEMPLATES.is_dir():
        pytest.skip("the public templates are absent")
    return (SHARED_TEMPLATES / f"{name}.jinja").read_text()


@cache
def preprocessor(name):
    """For one of these templates, a family's small one, or a public one."""
    folder = Path(_FOLDER.name) / name
    if name in OWN:
        return Preprocessed(make_checkpoint(folder, *OWN[name]), tool_call_parser="hermes")
    return Preprocessed(make_checkpoint(folder, "gpt_oss" if "gpt-oss" in name else None, source_of(name)))


every_template = pytest.mark.parametrize("name", [*OWN, *FAMILIES, *PUBLIC])


def own_and_public(own, public):
    return pytest.mark.parametrize("name", [own, pytest.param(public, marks=needs_templates)])
