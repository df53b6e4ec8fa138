"""Each format's way of writing calls, and a driver for the parsers."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from kvrelay.frontend.families.registry import load_registry
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.tools import CallStart, Text, Tool

FORMATS = load_registry().tool_formats | {"json": PLAIN_JSON}


def object_of(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [Tool("get_tide", object_of(port=STRING, days=INTEGER)), Tool("get_moon", object_of(zone=STRING))]
TIDE = ("get_tide", {"port": "Brest", "days": 2})
MOON = ("get_moon", {"zone": "UTC"})

_TIDE, _MOON = '{"port": "Brest", "days": 2}', '{"zone": "UTC"}'
M3 = "]<]minimax[>["


@dataclass(frozen=True)
class Example:
    format: str
    start: str
    tide: str
    between: str
    moon: str
    end: str

    @property
    def one(self):
        return self.start + self.tide + self.end

    @property
    def two(self):
        return self.start + self.tide + self.between + self.moon + self.end


def _json(name, start, call, between, end):
    tide = call.replace("NAME", "get_tide").replace("BODY", _TIDE).replace("#", "0")
    moon = call.replace("NAME", "get_moon").replace("BODY", _MOON).replace("#", "1")
    return Example(name, start, tide, between, moon, end)


def _dsml(name, block, space=""):
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    return Example(
        name,
        f"\n\n{start}{block}>\n",
        f'{start}invoke name="get_tide">\n{start}parameter name="port" string="true">Brest{end}parameter>\n'
        f'{start}parameter name="days" string="false">2{end}parameter>\n{end}invoke>',
        "\n",
        f'{start}invoke name="get_moon">\n{start}parameter name="zone" string="true">UTC{end}parameter>\n{end}invoke>',
        f"\n{end}{block}>",
    )


def _glm(name, newline):
    tide = "<tool_call>get_tide|<arg_key>port</arg_key>|<arg_value>Brest</arg_value>|<arg_key>days</arg_key>|"
    tide += "<arg_value>2</arg_value>|</tool_call>"
    moon = "<tool_call>get_moon|<arg_key>zone</arg_key>|<arg_value>UTC</arg_value>|</tool_call>"
    return Example(name, "", tide.replace("|", newline), newline, moon.replace("|", newline), "")


_ENVELOPE = '{"name": "NAME", "arguments": BODY}'
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_K3 = "<|open|>tools<|sep|>", "<|close|>tools<|sep|><|close|>message<|sep|>"

# What each format's constraint admits, and the parser reads.
USUAL = [
    _json("hermes", "", f"<tool_call>\n{_ENVELOPE}\n</tool_call>", "\n", ""),
    Example(
        "qwen3_coder",
        "",
        "<tool_call>\n<function=get_tide>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        "\n",
        "<tool_call>\n<function=get_moon>\n<parameter=zone>\nUTC\n</parameter>\n</function>\n</tool_call>",
        "",
    ),
    _json("llama3", "", '{"name": "NAME", "parameters": BODY}', ";", ""),
    _json("llama3", "<|python_tag|>", '{"name": "NAME", "parameters": BODY}', ";", ""),
    Example("pythonic", "[", 'get_tide(port="Brest", days=2)', ", ", 'get_moon(zone="UTC")', "]"),
    _json("mistral", "[TOOL_CALLS][", _ENVELOPE, ", ", "]"),
    _json("mistral", "", "[TOOL_CALLS]NAME[ARGS]BODY", "", ""),
    _json("mistral", "", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4#[ARGS]BODY", "", ""),
    _json(
        "deepseekv3",
        _DEEPSEEK[0],
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nBODY\n```<｜tool▁call▁end｜>",
        "\n",
        _DEEPSEEK[1],
    ),
    _json(
        "deepseekv31", _DEEPSEEK[0], "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>BODY<｜tool▁call▁end｜>", "", _DEEPSEEK[1]
    ),
    _dsml("deepseekv32", "function_calls"),
    _dsml("deepseekv4", "tool_calls"),
    _dsml("deepseekv41", "calls", " "),
    _json(
        "kimi_k2",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:#<|tool_call_argument_begin|>BODY<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    _json(
        "kimi_k3",
        _K3[0],
        '<|open|>call tool="NAME" index="1"<|sep|><|open|>json type="object"<|sep|>BODY<|close|>json<|sep|>'
        "<|close|>call<|sep|>",
        "",
        _K3[1],
    ),
    _glm("glm45", "\n"),
    _glm("glm47", ""),
    Example(
        "minimax-m2",
        "<minimax:tool_call>\n",
        '<invoke name="get_tide">\n<parameter name="port">Brest</parameter>\n<parameter name="days">2</parameter>\n'
        "</invoke>",
        "\n",
        '<invoke name="get_moon">\n<parameter name="zone">UTC</parameter>\n</invoke>',
        "\n</minimax:tool_call>",
    ),
    Example(
        "minimax-m3",
        f"{M3}<tool_call>\n",
        f'{M3}<invoke name="get_tide">{M3}<port>Brest{M3}</port>{M3}<days>2{M3}</days>{M3}</invoke>',
        "\n",
        f'{M3}<invoke name="get_moon">{M3}<zone>UTC{M3}</zone>{M3}</invoke>',
        f"\n{M3}</tool_call>",
    ),
    Example(
        "gemma4",
        "",
        '<|tool_call>call:get_tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>',
        "",
        '<|tool_call>call:get_moon{zone:<|"|>UTC<|"|>}<tool_call|>',
        "",
    ),
    _json("json", "[", _ENVELOPE, ", ", "]"),
]
HARMONY = _json(
    "gpt-oss",
    "",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>BODY<|call|>",
    "<|start|>assistant",
    "",
)
EXAMPLES = [
    *USUAL,
    HARMONY,
    _json(
        "gpt-oss", "", "<|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>BODY<|call|>", "", ""
    ),
    _json("gpt-oss", "", "<|start|>assistant<|channel|>commentary to=functions.NAME<|message|>BODY", "", ""),
    _json("hermes", "", f"<tool_call>{_ENVELOPE}", "</tool_call>", ""),
    _json("mistral", "[TOOL_CALLS] [", '{"name": "NAME", "arguments": BODY, "id": "a1b2c3d4#"}', ", ", "]"),
    Example(
        "pythonic",
        "<|python_start|>[",
        "get_tide(port='Brest', days=2)",
        ",\n",
        "get_moon(zone='UTC')",
        "]<|python_end|>",
    ),
    _json(
        "deepseekv32",
        "<｜DSML｜function_calls>\n",
        '<｜DSML｜invoke name="NAME">\nBODY\n</｜DSML｜invoke>',
        "\n",
        "\n</｜DSML｜function_calls>",
    ),
    _json(
        "kimi_k2",
        "<|tool_calls_section_begin|>\n",
        "<|tool_call_begin|> NAME:# <|tool_call_argument_begin|> BODY <|tool_call_end|>",
        "\n",
        "\n<|tool_calls_section_end|>",
    ),
    Example(
        "kimi_k3",
        _K3[0],
        '<|open|>call tool="get_tide" index="1"<|sep|><|open|>argument key="port" type="string"<|sep|>Brest'
        '<|close|>argument<|sep|><|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
        "<|close|>call<|sep|>",
        "",
        '<|open|>call tool="get_moon" index="2"<|sep|><|open|>argument key="zone" type="string"<|sep|>UTC'
        "<|close|>argument<|sep|><|close|>call<|sep|>",
        _K3[1],
    ),
]


def first_example(name):
    return next(example for example in EXAMPLES if example.format == name)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@dataclass
class Reply:
    content: str = ""
    raw_calls: list = field(default_factory=list)

    @property
    def calls(self):
        return [(name, json.loads(arguments, parse_constant=_refuse)) for name, arguments in self.raw_calls]

    @staticmethod
    def of(events):
        content, calls = [], []
        for event in events:
            if isinstance(event, CallStart):
                calls.append((event.name, []))
            else:
                assert event.text
                (content if isinstance(event, Text) else calls[-1][1]).append(event.text)
        return Reply("".join(content), [(name, "".join(pieces)) for name, pieces in calls])


def parse(name, output, tools=TOOLS, cuts=()):
    parser = FORMATS[name].parser(tools)
    events = [event for start, end in pairwise([0, *cuts, len(output)]) for event in parser.push(output[start:end])]
    return Reply.of(events + parser.finish())


def parse_any_way(name, output, tools=TOOLS):
    """Also checks that a character at a time gives the same."""
    reply = parse(name, output, tools)
    assert parse(name, output, tools, range(1, len(output))) == reply
    return reply
