"""Any arguments, written as each family's template writes them."""

import json

from tests.frontend.families.tool_examples import FORMATS, M3, first_example

_K3_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _gemma(value):
    match value:
        case str():
            return f'<|"|>{value}<|"|>'
        case list():
            return f"[{','.join(map(_gemma, value))}]"
        case dict():
            return "{" + ",".join(f"{key}:{_gemma(member)}" for key, member in value.items()) + "}"
    return "None" if value is None else _json(value)


def _m3(value):
    if not isinstance(value, list | dict):
        return _raw(value)
    children = value.items() if isinstance(value, dict) else (("item", item) for item in value)
    return "".join(f"{M3}<{tag}>{_m3(child)}{M3}</{tag}>" for tag, child in children)


def _arguments(name, arguments):
    """What stands in a call for its arguments."""

    def each(write, separator=""):
        return separator.join(write(key, value) for key, value in arguments.items())

    syntax = FORMATS[name]
    match name:
        case "qwen3_coder":  # Its template writes scalars as Python does.
            return each(
                lambda k, v: f"<parameter={k}>\n{_json(v) if isinstance(v, list | dict) else v}\n</parameter>\n"
            )
        case "glm45" | "glm47":
            gap = syntax.newline
            return each(lambda k, v: f"<arg_key>{k}</arg_key>{gap}<arg_value>{_raw(v)}</arg_value>{gap}")
        case "minimax-m2":
            return each(lambda k, v: f'<parameter name="{k}">{_raw(v)}</parameter>\n')
        case "deepseekv32" | "deepseekv4" | "deepseekv41":
            start, end = syntax.key_opener, syntax.value_closer
            return each(lambda k, v: f'{start}{k}" string="{_json(isinstance(v, str))}">{_raw(v)}{end}\n')
        case "kimi_k3":
            start, end = syntax.key_opener, syntax.value_closer
            return each(lambda k, v: f'{start} key="{k}" type="{_K3_TYPES.get(type(v), "null")}"<|sep|>{_raw(v)}{end}')
        case "pythonic":
            return each(lambda k, v: f"{k}={_json(v)}", ", ")
        case "gemma4":
            return _gemma(arguments)
        case "minimax-m3":
            return _m3(arguments)
    return _json(arguments)


def written(name, arguments):
    """A reply that calls the tool `f`."""
    example = first_example(name)
    call, old = example.moon.removesuffix("<|call|>"), _arguments(name, {"zone": "UTC"})
    if name == "kimi_k3":
        old = '<|open|>json type="object"<|sep|>{"zone": "UTC"}<|close|>json<|sep|>'
    assert old in call
    return example.start + call.replace("get_moon", "f").replace(old, _arguments(name, arguments)) + example.end
