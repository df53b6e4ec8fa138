"""Checks that every tool and reasoning parser takes linear time on output that comes a few characters at a time.

Run it as `python -m kvrelay.benchmarks.parsers`. It exits with 1 if a parser is superlinear.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.frontend.constraints import AnyOrder, Constraint, Json, OneOf, Regex, Repeat, Series, Until
from kvrelay.frontend.families.registry import load_registry
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.reasoning import ReasoningState
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import Tool, ToolFormat

CHUNK = 4
KB = 1000
# Of the time per KB, at ten times the size. Linear gives 1 and quadratic up to 10. The rest is room for noise.
MAX_RATIO = 2.5
TOOL = Tool("write", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})
_PROSE = "High water at Brest is at six, and the range is 7 m.\n"


@dataclass(frozen=True, slots=True)
class Case:
    parser_name: str
    output_name: str
    parser: Callable[[], StreamParser[Any]]
    output: Callable[[int], str]  # Of about this many characters.


def sample_call(tool_format: ToolFormat, text: str) -> str:
    """A call to `TOOL`. It is read off the format's constraint, so that a plug-in's format needs nothing more."""

    def write(part: Constraint) -> str:
        match part:
            case str():
                return part
            case Json(schema):
                return json.dumps(text if schema.get("type") == "string" else {"text": text})
            case Until(marker):
                return text + marker
            case Regex(pattern):
                return next((short for short in ("", "1", "a") if re.fullmatch(pattern, short)), "")
            case Series():
                return "".join(map(write, part.parts))
            case OneOf():
                return write(part.parts[0])
            case Repeat():
                return write(part.part) * part.least
            case AnyOrder():
                return part.separator.join(map(write, part.required))
            case _:
                raise ValueError(f"Cannot write a sample of {part!r}")

    return write(tool_format.calls([TOOL], parallel=False))


def _filled(unit: str, size: int) -> str:
    return unit * (size // len(unit) + 1)


def _near_misses(markers: Sequence[str]) -> str:
    """Each marker, short of its last character."""
    return "".join(marker[:-1] + "~" for marker in markers) + "[x] "


def _long_call(tool_format: ToolFormat, unit: str, size: int) -> str:
    return sample_call(tool_format, _filled(unit, size))


def cases() -> Iterator[Case]:
    registry = load_registry()
    for name, tool_format in (registry.tool_formats | {PLAIN_JSON.name: PLAIN_JSON}).items():
        case = partial(Case, f"tools {name}", parser=partial(tool_format.parser, [TOOL]))
        yield case("long argument", output=partial(_long_call, tool_format, _PROSE))
        yield case("plain text", output=partial(_filled, _PROSE))
        yield case("near misses", output=partial(_filled, _near_misses(tool_format.markers)))
    for name, parser in registry.reasoning_parsers.items():
        splitter = partial(parser.splitter, parser, ReasoningState(on=True, inside=True))
        yield Case(f"reasoning {name}", "plain text", splitter, partial(_filled, _PROSE))
        yield Case(f"reasoning {name}", "near misses", splitter, partial(_filled, _near_misses(parser.markers)))


def microseconds_per_kb(case: Case, size: int) -> float:
    """CPU time, so that other work on the machine counts for little."""
    output, parser = case.output(size), case.parser()
    started = time.process_time()
    for start in range(0, len(output), CHUNK):
        parser.push(output[start : start + CHUNK])
    parser.finish()
    return (time.process_time() - started) * 1e6 / (len(output) / KB)


def main(argv: Sequence[str] | None = None) -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--kb", type=int, default=1000, help="the larger output's size; the smaller is a tenth of it")
    options.add_argument("--only", default="", help="time only the parsers whose name holds this")
    arguments = options.parse_args(argv)
    sizes = arguments.kb * KB // 10, arguments.kb * KB

    print(f"Microseconds per KB, in chunks of {CHUNK} characters")
    print(f"{'parser':32}{'output':15}{f'{sizes[0] // KB} KB':>9}{f'{sizes[1] // KB} KB':>9}{'ratio':>7}")
    superlinear = []
    for case in cases():
        if arguments.only not in case.parser_name:
            continue
        for _ in range(2):  # Noise does not repeat.
            small, large = (microseconds_per_kb(case, size) for size in sizes)
            if large <= MAX_RATIO * small:
                break
        else:
            superlinear.append(f"{case.parser_name} ({case.output_name})")
        print(f"{case.parser_name:32}{case.output_name:15}{small:9.0f}{large:9.0f}{large / small:7.2f}", flush=True)
    if superlinear:
        print("Superlinear: " + ", ".join(superlinear))
    return 1 if superlinear else 0


if __name__ == "__main__":
    sys.exit(main())
