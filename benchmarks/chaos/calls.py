"""One request with a scripted reply, on a connection of its own, and the verdict on what came back."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError

# left: the client went away on purpose. error: the server said so. broken: the connection ended with no error message.
Verdict = Literal["right", "left", "error", "broken", "wrong", "hung"]

_LETTERS = "abcdefghijklmnopqrstuvwxyz      é字"
_PREFIXES = [f"System prompt {index}. " * 6 for index in range(8)]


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
        try:
            async with asyncio.timeout(hang_s if self.leave_after_s is None else self.leave_after_s):
                self.verdict, self.detail = await self._exchange(port)
        except TimeoutError:
            self.verdict = "hung" if self.leave_after_s is None else "left"
        if not self.script.startswith(self.reply.text):
            self.verdict, self.detail = "wrong", f"{self.reply.text!r} for {self.script!r}"
        self.ended_at = time.monotonic()
        return self

    async def _exchange(self, port: int) -> tuple[Verdict, str]:
        """It is stricter than `Endpoint.stream`: the response must end properly, even after [DONE] or an error."""
        body = {"prompt": self.prompt, "sim_output": self.script, "max_tokens": 256, "stream": True} | self.fields
        body["stream_options"] = {"include_usage": True}
        reply, error_event = self.reply, ""
        try:
            async with Endpoint.at(f"127.0.0.1:{port}") as to, to.request("completions", to.encode(body)) as answer:
                self.status, self.local_port = answer.status, to.connector.local_port
                async for data in answer.content.iter_any():
                    try:
                        reply.feed(data, time.monotonic())
                    except ReplyError as error:
                        error_event = str(error)
        except ReplyError as error:
            self.status = error.status or self.status
            if error.status == 429 and error.retry_after is None:
                return "wrong", "429 with no Retry-After"
            if not error_event:
                return "error" if error.status else "broken", str(error).removeprefix("HTTP ")
        if error_event:
            return "error", error_event
        got = reply.text, reply.finish_reason, reply.done, reply.usage.prompt_tokens, reply.usage.completion_tokens
        due = self.script, "stop", True, len(self.prompt.encode()), len(self.script.encode())
        return ("right", "") if got == due else ("wrong", f"{got} for {due}")
