"""One request with a scripted reply, on a connection of its own, and the verdict on what came back.

It uses the shared parser on a bare socket. `Endpoint` takes about twice the CPU time when each request has a new
connection, and then cannot offer ten times a cluster's capacity on a busy machine.
"""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import httptools
import msgspec

from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError, server_message

# left: the client went away on purpose. error: the server said so. broken: the connection ended with no error message.
Verdict = Literal["right", "left", "error", "broken", "wrong", "hung"]

_LETTERS = "abcdefghijklmnopqrstuvwxyz      é字"
_PREFIXES = [f"System prompt {index}. " * 6 for index in range(8)]


def http_post(path: str, body: bytes) -> bytes:
    return b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (path.encode(), len(body), body)


@dataclass(slots=True)
class Call:
    """The reply must be `script`. The model's tokens are bytes, so the right token counts are known too."""

    prompt: str
    script: str
    leave_after_s: float | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # More fields for the request's body.

    verdict: Verdict = "broken"
    detail: str = ""
    reply: Reply = field(default_factory=Reply)
    status: int | None = None
    local_port: int = 0
    began_at: float = 0.0
    ended_at: float = 0.0

    @classmethod
    def random(cls, rng: random.Random) -> "Call":
        prefix = rng.choice(_PREFIXES) if rng.random() < 0.5 else ""
        prompt = prefix + rng.randbytes(rng.randint(4, 100)).hex()
        return cls(prompt, "".join(rng.choices(_LETTERS, k=rng.randint(8, 64))))

    async def send(self, port: int, hang_s: float) -> "Call":
        self.began_at = time.monotonic()
        response = _Response(self)
        try:
            async with asyncio.timeout(hang_s if self.leave_after_s is None else self.leave_after_s):
                await self._exchange(port, response)
            self.verdict, self.detail = self._judge(response)
        except TimeoutError:
            self.verdict = "hung" if self.leave_after_s is None else "left"
        except (OSError, httptools.HttpParserError) as error:
            self.verdict, self.detail = "broken", type(error).__name__
        if not self.script.startswith(self.reply.text):
            self.verdict, self.detail = "wrong", f"{self.reply.text!r} for {self.script!r}"
        self.ended_at = time.monotonic()
        return self

    async def _exchange(self, port: int, response: "_Response") -> None:
        fields = {"prompt": self.prompt, "sim_output": self.script, "max_tokens": 256} | self.fields
        body = msgspec.json.encode(fields | {"stream": True, "stream_options": {"include_usage": True}})
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            self.local_port = writer.get_extra_info("sockname")[1]
            writer.write(http_post("/v1/completions", body))
            parser = httptools.HttpResponseParser(response)
            while not response.complete and (data := await reader.read(2**16)):
                parser.feed_data(data)
                self.status = parser.get_status_code() or None
                response.pass_on()
        finally:
            writer.close()

    def _judge(self, response: "_Response") -> tuple[Verdict, str]:
        reply = self.reply
        if response.error:
            return "error", response.error
        if not response.complete:
            return "broken", "closed early"
        if self.status == 429 and not response.has_retry_after:
            return "wrong", "429 with no Retry-After"
        if self.status != 200:
            return "error", f"{self.status} {server_message(response.body)}"
        got = reply.text, reply.finish_reason, reply.done, reply.usage.prompt_tokens, reply.usage.completion_tokens
        due = self.script, "stop", True, len(self.prompt.encode()), len(self.script.encode())
        return ("right", "") if got == due else ("wrong", f"{got} for {due}")


class _Response:
    """Takes httptools' callbacks."""

    def __init__(self, call: Call) -> None:
        self.body = b""
        self.error = ""
        self.complete = self.has_retry_after = False
        self._call = call

    def on_header(self, name: bytes, _: bytes) -> None:
        self.has_retry_after |= name.lower() == b"retry-after"

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True

    def pass_on(self) -> None:
        if self._call.status == 200:
            data, self.body = self.body, b""
            try:
                self._call.reply.feed(data, time.monotonic())
            except ReplyError as error:
                self.error = str(error)
