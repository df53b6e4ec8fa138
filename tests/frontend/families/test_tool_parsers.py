import cProfile
import json
import random
import re

import pytest

from kvrelay.benchmarks import parsers as benchmark
from kvrelay.frontend.families.registry import find
from kvrelay.frontend.parsing.tools import Tool
from tests.frontend.families.tool_examples import (
    EXAMPLES,
    FORMATS,
    INTEGER,
    M3,
    MOON,
    STRING,
    TIDE,
    TOOLS,
    Reply,
    first_example,
    object_of,
    parse,
    parse_any_way,
)

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.format)
every_format = pytest.mark.parametrize("name", FORMATS)
typed_by_schema = pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47", "minimax-m2", "minimax-m3"])


def needs_a_declared_name(example):
    return example.one[0] in "[{" and example.format != "mistral"


def test_every_format_has_examples_and_its_aliases():
    assert {example.format for example in EXAMPLES} == set(FORMATS)
    aliases = {"qwen25": "hermes", "qwen": "hermes", "glm": "glm45", "MiniMax_M2": "minimax-m2"}
    assert {alias: find(FORMATS, alias).name for alias in aliases} == aliases


@every_example
def test_single_and_parallel_calls_leave_no_content(example):
    for output, calls in ((example.one, [TIDE]), (example.two, [TIDE, MOON])):
        reply = parse_any_way(example.format, f"\n{output}\n")
        assert (reply.content, reply.calls) == ("", calls)


@every_example
def test_text_around_calls_is_content(example):
    output = f"Let me look.\n\n{example.two}\nDone."
    reply = parse_any_way(example.format, output)
    if example.format == "json" or example.one.startswith("{"):
        assert reply == Reply(output)
    else:
        assert (reply.content.split(), reply.calls) == (["Let", "me", "look.", "Done."], [TIDE, MOON])
        assert parse(example.format, f"Let me look.\n\n{example.one}").content == "Let me look."


@every_example
def test_a_string_argument_streams(example):
    parser = FORMATS[example.format].parser(TOOLS)
    [(name, arguments)] = Reply.of(parser.push(example.one.partition("Brest")[0] + "Bre")).raw_calls
    assert name == "get_tide" and arguments.endswith('"port": "Bre')


@every_example
def test_any_cutting_of_valid_truncated_or_mutated_output_equals_the_whole(example):
    rng = random.Random(example.two)
    junk = [*FORMATS[example.format].markers, *"\"'\\{}[](),:<>=\n 1é", "null", "\\u12", "\\ud83d"]
    for _ in range(60):
        output = rng.choice(["", "Hi. ", " \n"]) + example.two
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(output) + 1)
            output = output[:at] + rng.choice(["", rng.choice(junk)]) + output[at + rng.choice([0, 0, 1, 9]) :]
        if rng.random() < 0.3:
            output = output[: rng.randrange(len(output) + 1)]
        whole = parse(example.format, output)
        for density in (1, 0.1):
            cuts = [at for at in range(len(output)) if rng.random() < density]
            assert parse(example.format, output, cuts=cuts) == whole, output


@every_example
def test_output_that_is_cut_off_is_not_dropped(example):
    complete = parse(example.format, example.one).raw_calls[0][1]
    for end in range(len(example.one)):
        output = example.one[:end]
        reply = parse(example.format, output)
        if not reply.raw_calls:
            assert reply.content == output.removeprefix("<|python_start|>")
        else:
            [(name, arguments)] = reply.raw_calls
            assert name == "get_tide"
            assert ("Bre" in output) == ("Bre" in arguments)
            assert arguments == complete or not arguments.endswith("}")


@every_example
def test_an_undeclared_tool_needs_a_marker(example):
    reply = parse_any_way(example.format, example.one, [Tool("get_tides")])
    if needs_a_declared_name(example):
        assert reply == Reply(example.one)
    else:
        assert [(name, arguments["port"]) for name, arguments in reply.calls] == [("get_tide", "Brest")]


@every_example
def test_markers_inside_a_string_do_not_end_the_call(example):
    markers = FORMATS[example.format].markers
    text = "".join(f"{marker} x " for marker in (*markers, f"{M3}</port>", "<|close|>argument<|sep|>", "```", "})]"))
    is_quoted = re.search("[\"']Brest", example.one)
    reply = parse_any_way(example.format, example.two.replace("Brest", json.dumps(text)[1:-1] if is_quoted else text))
    assert (reply.content, reply.calls) == ("", [("get_tide", {"port": text, "days": 2}), MOON])


@every_format
@pytest.mark.parametrize("text", ["  Plain text.\n", "a < b, [1] and {x}", '{"name": "Ada"}', "[get_moon]", "[", " "])
def test_ordinary_text_is_unchanged(name, text):
    assert parse_any_way(name, text) == Reply(text)


@every_format
@pytest.mark.parametrize("text", ["Hello", '{"answer', '{"name": "A', "[1", "see [x", "a <b"])
def test_ordinary_text_is_not_held_back(name, text):
    assert Reply.of(FORMATS[name].parser(TOOLS).push(text)).content == text


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", '<tool_call>{"name": "now"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
        ("pythonic", "[now()]"),
        ("glm47", "<tool_call>now</tool_call>"),
        ("gemma4", "<|tool_call>call:now{}<tool_call|><|tool_response>"),
        ("deepseekv31", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁sep｜><｜tool▁call▁end｜>"),
        ("minimax-m3", f'{M3}<tool_call>{M3}<invoke name="now">{M3}</invoke>{M3}</tool_call>'),
        ("gpt-oss", " to=functions.now<|channel|>commentary<|message|><|call|>"),
    ],
)
def test_a_call_without_arguments_gives_an_empty_object(name, output):
    assert parse_any_way(name, output, [Tool("now")]) == Reply("", [("now", "{}")])


NULLABLE = {"type": ["string", "null"]}


@typed_by_schema
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "null", "null"),
        (STRING, "2", "2"),
        (STRING, "", ""),
        (STRING, '\n "a"\\n\n', '\n "a"\\n\n'),
        (NULLABLE, "null", None),
        (NULLABLE, "None", None),
        (NULLABLE, "none", "none"),
        (NULLABLE, "null and void", "null and void"),
        (INTEGER, " -3 ", -3),
        (INTEGER, "NULL", None),
        (INTEGER, "two", "two"),
        (INTEGER, "2.5", "2.5"),
        ({"type": "number"}, "2.5e3", 2500),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "-Infinity", "-Infinity"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "maybe", "maybe"),
        ({"type": "array"}, "[1, 'a', (None,)]", [1, "a", [None]]),
        ({"type": "object"}, '{"a": 1', '{"a": 1'),
        ({"type": "object"}, '{"a": "1', '{"a": "1'),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/count"}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "2", 2),
        ({"$ref": "#/$defs/loop"}, "x", "x"),
        ({}, "true", True),
        ({"type": 5, "enum": "x", "anyOf": {}}, "x", "x"),
        (None, "2", "2"),
    ],
)
def test_the_schema_types_a_raw_value(name, schema, text, value):
    definitions = {"count": INTEGER, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}
    tool = Tool("get_tide", object_of(days=INTEGER, port=schema) | {"$defs": definitions})
    reply = parse_any_way(name, first_example(name).one.replace("Brest", text), [tool])
    assert json.dumps(reply.calls[0][1]["port"]).removesuffix(".0") == json.dumps(value)
    assert (reply.content, reply.calls[0][1]["days"]) == ("", 2)


def test_a_whole_call_inside_a_json_value_is_data():
    inner = first_example("glm47").one
    output = inner.replace("Brest", json.dumps([inner]))
    tool = Tool("get_tide", object_of(port={"type": "array"}, days=INTEGER))
    assert parse_any_way("glm47", output, [tool]).calls == [("get_tide", {"port": [inner], "days": 2})]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"a": NaN, "b": -Infinity}', {"a": "NaN", "b": "-Infinity"}),
        ('{"a": "one\ntwo", "b": [1,],}', {"a": "one\ntwo", "b": [1]}),
        ("{'a': True, 'b': 'it\\'s'}", {"a": True, "b": "it's"}),
        (r'{"a": "\d \u00e9 \ud83d\ude00 \/ C:\users"}', {"a": "\\d é 😀 / C:\\users"}),
        (r'"{\"a\": 1}"', {"a": 1}),
    ],
)
def test_near_json_is_repaired(written, arguments):
    for body in (f'"name": "f", "arguments": {written}', f'"parameters": {written}, "name": "f"'):
        assert parse_any_way("hermes", f"<tool_call>{{{body}}}</tool_call>").calls == [("f", arguments)]


def test_what_cannot_be_parsed_is_content_and_the_next_call_is_found():
    example = first_example("deepseekv31")
    reply = parse_any_way("deepseekv31", example.two.replace("2}", "two days}"))
    assert reply.raw_calls == [("get_tide", '{"port": "Brest", "days": '), ("get_moon", '{"zone": "UTC"}')]
    assert reply.content == "two days}<｜tool▁call▁end｜>"


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45"])
def test_prose_about_a_marker_is_content(name):
    text = "Write <tool_call> and then the name."
    assert parse_any_way(name, text) == Reply(text)


def test_python_literals_are_read_and_expressions_are_not():
    reply = parse_any_way("pythonic", "[get_moon(a=(1, .5, 0x10, 1_000), b={'k': None, 1: '\\x41'}, c='''x'y''',)]")
    assert reply.calls == [("get_moon", {"a": [1, 0.5, 16, 1000], "b": {"k": None, "1": "A"}, "c": "x'y"})]
    reply = parse_any_way("pythonic", "[get_moon(zone=input())]")
    assert reply == Reply("input())]", [("get_moon", '{"zone": ')])
    code = "[get_moon(zone) for zone in zones]"
    assert parse_any_way("pythonic", code) == Reply(code)


def test_kimi_k2_guesses_the_tool_from_the_keys():
    output = re.sub(r"functions\.\w+:", "", first_example("kimi_k2").two)
    assert parse_any_way("kimi_k2", output).calls == [TIDE, MOON]
    unknown = re.sub(r"functions\.\w+:", "", first_example("kimi_k2").one)
    assert parse_any_way("kimi_k2", unknown, [Tool("a"), Tool("b")]) == Reply(unknown)


def test_kimi_k3_unescapes_attributes_and_types_values_by_them():
    tool = Tool('we"ird&name&quot;', benchmark.TOOL.parameters)
    head = '<|open|>tools<|sep|><|open|>call tool="we&quot;ird&amp;name&amp;quot;" index="1"<|sep|>'
    body = "".join(
        f"<|open|>argument {attributes}<|sep|>{text}<|close|>argument<|sep|>"
        for attributes, text in [('key="a"', "1"), ('type="array" key="b"', "[1]"), ('key="c" type="object"', "{x")]
    )
    reply = parse_any_way("kimi_k3", head + body + "<|close|>call<|sep|><|close|>tools<|sep|>", [tool])
    assert reply.calls == [(tool.name, {"a": "1", "b": [1], "c": "{x"})]


def test_kimi_k3_makes_no_call_without_a_tool_attribute():
    reply = parse_any_way("kimi_k3", first_example("kimi_k3").two.replace(' tool="get_tide"', ""))
    assert reply.calls == [MOON]
    assert parse_any_way("kimi_k3", "Six.<|close|>message<|sep|>") == Reply("Six.")


def test_minimax_m3_nests_elements_and_restores_required_nulls():
    stop = object_of(at=INTEGER, note=NULLABLE)
    schema = object_of(stops={"type": "array", "items": stop}, tags={"type": "array"}, box=object_of(item=STRING))
    body = "<stops><item><at>1</at></item><item><at>2</at><note>x</note></item></stops><tags></tags>"
    body += "<box><item>3</item></box><extra><item>4</item></extra>"
    output = f'<tool_call><invoke name="f">{body}</invoke></tool_call>'.replace("<", M3 + "<")
    stops = [{"at": 1, "note": None}, {"at": 2, "note": "x"}]
    expected = {"stops": stops, "tags": [], "box": {"item": "3"}, "extra": ["4"]}
    assert parse_any_way("minimax-m3", output, [Tool("f", schema)]).calls == [("f", expected)]


def test_harmony_passes_other_messages_through():
    thought = "<|channel|>analysis<|message|>Need the tide.<|end|>"
    reply = parse_any_way("gpt-oss", thought + "<|start|>assistant" + first_example("gpt-oss").one)
    assert (reply.content, reply.calls) == (thought, [TIDE])
    answer = thought + "<|start|>assistant<|channel|>final<|message|>High water is at six.<|return|>"
    assert parse_any_way("gpt-oss", answer) == Reply(answer)


def test_ids_follow_each_familys_rule():
    assert re.fullmatch("[A-Za-z0-9]{9}", FORMATS["mistral"].call_id("get_tide", 0))
    assert re.fullmatch("call_[0-9a-f]{24}", FORMATS["hermes"].call_id("get_tide", 0))
    assert FORMATS["kimi_k2"].call_id("get_tide", 3) == "functions.get_tide:3"
    assert FORMATS["kimi_k3"].call_id("get_tide", 3) == "get_tide:3"


@pytest.mark.parametrize("name", ["hermes", "pythonic", "gemma4", "qwen3_coder", "minimax-m3"])
def test_nesting_has_no_limit(name):
    depth = 3000
    nested = "[" * depth + "2" + "]" * depth
    written = f"{M3}<item>" * depth + "2" + f"{M3}</item>" * depth if name == "minimax-m3" else nested
    tool = Tool(
        "get_tide", object_of(days={"type": "array", "items": {"$ref": "#/$defs/any"}}) | {"$defs": {"any": {}}}
    )
    output = first_example(name).one.replace("2", written)
    [(_, arguments)] = parse(name, output, [tool], range(0, len(output), 4)).raw_calls
    assert nested in arguments.replace('"2"', "2")


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "", " "),
        ("hermes", "", '<tool_call>{"id": "'),
        ("pythonic", "", "["),
        ("qwen3_coder", "<tool_call><function=get_tide><parameter=port>", "</parameter>\n</function> "),
        ("qwen3_coder", "<tool_call><function=get_tide>", "<parameter=days>1'</parameter>"),
        ("glm47", "<tool_call>get_tide<arg_key>port</arg_key><arg_value></arg_value>", "\n"),
    ],
)
def test_awkward_output_takes_a_linear_number_of_calls(name, start, unit):
    def calls(size, chunk):
        output = start + unit * (size // len(unit))
        with cProfile.Profile() as profile:
            parse(name, output, cuts=range(0, len(output), chunk))
        return sum(entry.callcount for entry in profile.getstats())

    for chunk in (4, 10**6):
        assert calls(20_000, chunk) < 12 * calls(2_000, chunk)


@every_format
def test_the_benchmark_times_a_real_call(name):
    output = benchmark.sample_call(FORMATS[name], "a b")
    assert parse(name, output, [benchmark.TOOL]).calls == [("write", {"text": "a b"})]


def test_the_benchmark_fails_a_superlinear_parser(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "microseconds_per_kb", lambda case, size: 1)
    assert benchmark.main(["--only", "hermes"]) == 0
    monkeypatch.setattr(benchmark, "microseconds_per_kb", lambda case, size: size)
    assert benchmark.main(["--only", "hermes"]) == 1
    assert "Superlinear: tools hermes" in capsys.readouterr().out
