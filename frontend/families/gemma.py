"""Gemma 4."""

from kvrelay.frontend.constraints import Constraint, Grammar, Series
from kvrelay.frontend.parsing.argument_constraints import NUMBER, ArgumentConstraints, any_of
from kvrelay.frontend.parsing.argument_types import Branch
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.literals import BARE_KEY, Dialect, quote, read_literal
from kvrelay.frontend.parsing.raw_constraints import raw_string
from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError
from kvrelay.frontend.parsing.tools import Tool


class _GemmaSplitter(Splitter):
    """A reply may hold several blocks, and the model writes an empty one even when it is not to think."""

    always_runs = True

    def read(self) -> Reading[None]:
        space = yield from self.scanner.spaces()
        if (yield from self.scanner.accept(self.parser.start)):
            self.inside = True
        else:
            self.emit(space)
        while self.inside or (yield from self.opens_later()):
            yield from self.read_reasoning()
            if self.inside:
                return


GEMMA4 = ReasoningParser(
    name="gemma4",
    start="<|channel>thought\n",
    end="<channel|>",
    splitter=_GemmaSplitter,
    mode="explicit_enable_thinking",
    starts_inside="never",  # The model writes the opener, and goes without one to a call or after a result.
    model_types=("gemma4", "gemma4_text"),
    template_markers=("<|channel>thought", "<channel|>"),
)


_QUOTE = '<|"|>'
_CALL_END = "<tool_call|>"
_DIALECT = Dialect(quotes=(_QUOTE,), escapes=False, bare_keys=True)
# A constraint is a finite tree, so a value that may nest to any depth takes a grammar.
ANY_VALUE = Grammar(
    f"""
    start: value
    value: {quote(_QUOTE)} text | /{NUMBER}/ | "true" | "false" | "null" | "None" | array | object
    array: "[" (value ("," value)*)? "]"
    object: "{{" (member ("," member)*)? "}}"
    member: /[^:,{{}}\\[\\]<\\s"'][^:,{{}}\\[\\]<\\n]*/ ":" value
    text[lazy]: /(?s:.*)/ {quote(_QUOTE)}
    """
)


class Gemma4Calls(CallFormat):
    name = "gemma4"
    model_types = ("gemma4", "gemma4_text")
    opener = "<|tool_call>"
    markers = (opener, _CALL_END, _QUOTE, "<|tool_response>")
    template_markers = (opener, _QUOTE)

    def read_call(self, reply: CallParser) -> Reading[None]:
        yield from reply.tape.expect("call:")
        name = yield from reply.tape.word(NAME)
        yield from reply.tape.spaces()
        if (yield from reply.tape.peek()) != "{":
            raise MalformedError
        reply.start(name)
        yield from read_literal(reply.tape, reply.arguments, _DIALECT)
        yield from reply.close(_CALL_END, "<|tool_response>")

    def call(self, tool: Tool) -> Constraint:
        rules = ArgumentConstraints(tool, self.name, BARE_KEY)

        def nested(schema: object) -> Constraint | None:
            return rules.nested(schema, value, ANY_VALUE)

        def member(key: Constraint, schema: object) -> Constraint | None:
            part = nested(schema)
            return None if part is None else Series(key, ":", part)

        def value(branches: list[Branch]) -> Constraint | None:
            enclosed = [
                (_QUOTE, raw_string(rules, branches, _QUOTE), ""),
                ("[", rules.items(branches, nested, ","), "]"),
                ("{", rules.members(branches, member, ","), "}"),
            ]
            scalars = rules.json([branch for branch in branches if branch["type"] not in ("string", "array", "object")])
            return any_of([*(Series(start, body, end) for start, body, end in enclosed if body is not None), scalars])

        return Series(f"call:{tool.name}{{", rules.arguments(member, ","), "}" + _CALL_END)


GEMMA4_TOOLS = Gemma4Calls()
