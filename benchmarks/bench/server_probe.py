"""Learns which request fields a server accepts and how it counts tokens, from a few tiny requests before the run."""

from dataclasses import dataclass, replace
from typing import Any

from kvrelay.benchmarks.bench.prompts import Writer, random_words
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError

_PROBE_WORDS = (4, 36)
_PROBE_OUTPUT_TOKENS = 2


@dataclass(frozen=True, slots=True)
class Dialect:
    model: str
    chat: bool
    ignore_eos: bool = True
    stream_options: bool = True
    limit_field: str = "max_tokens"

    @property
    def route(self) -> str:
        return "chat/completions" if self.chat else "completions"

    def body(self, texts: list[str], output_tokens: int) -> dict[str, Any]:
        """`texts` are the user's and the model's in turn."""
        body: dict[str, Any] = {"model": self.model, self.limit_field: output_tokens}
        if self.chat:
            body["messages"] = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        else:
            body["prompt"] = "".join(f"\n{text}" if i and i % 2 == 0 else text for i, text in enumerate(texts))
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.stream_options:
            body["stream_options"] = {"include_usage": True}
        return body


async def probe(endpoint: Endpoint, settings: BenchSettings) -> tuple[Dialect, Writer]:
    """Raises `ReplyError` if the server cannot be benchmarked at all."""
    few, many = _PROBE_WORDS
    dialect, short = await _negotiate(endpoint, Dialect(await endpoint.find_model(), settings.api == "chat"), few)
    long = await _ask(endpoint, dialect, many)
    writer = Writer(f"{settings.salt} {settings.seed}")
    if short and long and long > short:
        per_word = (long - short) / (many - few)
        writer = replace(writer, tokens_per_word=per_word, template_tokens=round(short - few * per_word))
    return dialect, writer


async def _negotiate(endpoint: Endpoint, wanted: Dialect, words: int) -> tuple[Dialect, int | None]:
    """Refusals need not name the field, so the optional ones are left out in turn."""
    candidates = [
        replace(wanted, ignore_eos=ignore_eos, stream_options=stream_options, limit_field=limit_field)
        for limit_field in ("max_tokens", "max_completion_tokens")[: 1 + wanted.chat]
        for stream_options in (True, False)
        for ignore_eos in (True, False)
    ]
    refusals = []
    for dialect in candidates:
        try:
            return dialect, await _ask(endpoint, dialect, words)
        except ReplyError as error:
            if error.status not in (400, 422):
                raise
            refusals.append(error)
    plainest = refusals[3]  # With no optional field, and the limit under its usual name.
    hint = " For a model with no chat template, pass --api completions." if "template" in str(plainest) else ""
    raise ReplyError(f"{plainest}{hint if wanted.chat else ''}", plainest.status)


async def _ask(endpoint: Endpoint, dialect: Dialect, words: int) -> int | None:
    """The server's count of a prompt of that many words."""
    body, reply = dialect.body([random_words("probe", words)], _PROBE_OUTPUT_TOKENS), Reply()
    await endpoint.stream(dialect.route, endpoint.encode(body), reply)
    return reply.usage.prompt_tokens
