"""`kvrelay chat`. Replies go to standard output, and reasoning, timings and errors to standard error."""

import asyncio
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError
from kvrelay.cli.commands.chat_images import image_part, pasted_paths
from kvrelay.cli.flags.chat_settings import ChatSettings
from kvrelay.cli.terminal.safe_text import one_line, printable
from kvrelay.core.errors import StartupError

_PROMPT = "> "
_STAGES = ("frontend", "queue", "prefill", "transfer", "decode")


class _Screen:
    """Writes with no markup, and keeps reasoning, text and notes on lines of their own."""

    def __init__(self) -> None:
        self._dims = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._open_line: str | None = None  # The kind of output that the cursor is at the end of.

    def show(self, reasoning: str, text: str) -> None:
        for kind, output in (("reasoning", reasoning), ("text", text)):
            if output:
                if self._open_line != kind:
                    self.end_line()
                self._write(kind, printable(output))
                self._open_line = None if output.endswith("\n") else kind

    def end_line(self) -> None:
        if self._open_line:
            self._write(self._open_line, "\n")
        self._open_line = None

    def note(self, line: str) -> None:
        self.end_line()
        self._write("note", one_line(line) + "\n")

    def error(self, message: str) -> None:
        self.end_line()
        print(one_line(f"error: {message}"), file=sys.stderr)

    def _write(self, kind: str, text: str) -> None:
        if kind == "text":
            print(text, end="", flush=True)
        else:
            print(f"\x1b[2m{text}\x1b[0m" if self._dims else text, end="", file=sys.stderr, flush=True)


class _Chat:
    def __init__(self, settings: ChatSettings, screen: _Screen) -> None:
        self._settings = settings
        self._screen = screen
        self._messages: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # The parts that go with the next message.
        self._with_usage = True
        self.clear()
        self.attach(settings.image or [])
        self.model = asyncio.run(self._find_model())

    def clear(self) -> None:
        prompt = self._settings.system_prompt
        self._messages = [] if prompt is None else [{"role": "system", "content": prompt}]
        self._images = []

    def attach(self, sources: list[str]) -> None:
        self._images += [image_part(source) for source in sources]

    @property
    def attached(self) -> str:
        return f"{len(self._images)} image{'s' * (len(self._images) > 1)}" if self._images else ""

    def say(self, message: str) -> None:
        """A failed turn is forgotten, with its images. A cancelled one keeps the text that was shown."""
        content = [*self._images, {"type": "text", "text": message}] if self._images else message
        messages, reply = [*self._messages, {"role": "user", "content": content}], Reply(self._screen.show)
        self._images = []
        try:
            started, ended = asyncio.run(self._ask(messages, reply))
        except KeyboardInterrupt:
            if reply.text:
                self._messages = [*messages, {"role": "assistant", "content": reply.text}]
            raise
        self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        self._screen.note(_measured(reply, started, ended, self._settings.max_tokens))
        if reply.report:
            self._screen.note(_reported(reply.report))

    async def _find_model(self) -> str:
        async with Endpoint(self._settings) as endpoint:
            return await endpoint.find_model()

    async def _ask(self, messages: list[dict[str, Any]], reply: Reply) -> tuple[float, float]:
        body = {"model": self.model, "messages": messages} | self._settings.sampling()
        if self._with_usage:
            body["stream_options"] = {"include_usage": True}
        try:
            async with Endpoint(self._settings) as endpoint:
                return time.perf_counter(), await endpoint.stream("chat/completions", endpoint.encode(body), reply)
        except ReplyError as error:
            if not (self._with_usage and error.status in (400, 422) and "stream_options" in str(error)):
                raise
        self._with_usage = False
        return await self._ask(messages, reply)


def run_chat(settings: ChatSettings) -> int:
    """Returns the exit status. At a terminal a failed reply leaves the chat open, and elsewhere it ends it."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    screen = _Screen()
    try:
        chat = _Chat(settings, screen)
        if settings.quick is not None:
            chat.say(settings.quick)
        elif sys.stdin.isatty():
            _converse(chat, screen)
        else:
            for line in sys.stdin:
                _take(chat, screen, line.removeprefix("\ufeff").rstrip("\r\n"))
    except ReplyError as error:
        screen.end_line()
        raise StartupError(str(error)) from None
    except KeyboardInterrupt:
        screen.end_line()
        return 130
    return 0


def _converse(chat: _Chat, screen: _Screen) -> None:
    commands = "/image PATH attaches a picture, /clear starts afresh"
    screen.note(f"Chatting with {chat.model}. Ctrl-C cancels a reply, {commands}, Ctrl-D leaves.")
    for line in _typed_lines():
        attached = chat.attached
        try:
            _take(chat, screen, line)
        except StartupError as error:
            screen.error(str(error))
        except ReplyError as error:
            screen.error(str(error))
            if attached:
                screen.note(f"[{attached} dropped with the message]")
        except KeyboardInterrupt:
            screen.note("[cancelled]")


def _take(chat: _Chat, screen: _Screen, line: str) -> None:
    if command := re.fullmatch(r"/image(\s.*)?", line.strip(), re.DOTALL):
        if not command[1]:
            raise StartupError("/image needs a path, as in /image ~/screenshot.png.")
        chat.attach(pasted_paths(command[1].strip()))
        screen.note(f"[{chat.attached} attached to the next message]")
    elif line.strip() == "/clear":
        chat.clear()
        screen.note("[cleared]")
    elif line.strip():
        chat.say(line)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # Importing it gives `input` editing and history.

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted text is one message.
    while True:
        try:
            # `input` would write its prompt into a redirected output.
            print("" if sys.stdout.isatty() else _PROMPT, end="", file=sys.stderr, flush=True)
            line = input(_PROMPT if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _measured(reply: Reply, started: float, ended: float, limit: int | None) -> str:
    tokens, usage, parts = reply.count_output_tokens(limit), reply.usage, []
    if reply.first_at is not None:
        parts.append(f"first token {(reply.first_at - started) * 1000:,.0f} ms")
    parts.append(f"{'about ' * (usage.completion_tokens is None)}{tokens:,} tokens in {ended - started:.2f} s")
    if reply.first_at is not None and reply.last_at is not None and reply.last_at > reply.first_at:
        parts.append(f"{(tokens - 1) / (reply.last_at - reply.first_at):,.1f} tokens/s")
    if usage.prompt_tokens is not None:
        cached = "" if usage.cached_tokens is None else f" ({usage.cached_tokens:,} cached{_sources(reply)})"
        parts.append(f"prompt {usage.prompt_tokens:,}{cached}")
    if reply.finish_reason not in (None, "stop"):
        parts.append(f"ended by {reply.finish_reason}")
    return f"[{', '.join(parts)}]"


def _sources(reply: Reply) -> str:
    """Nothing if all the cached tokens were on the device."""
    found = {source: tokens for source, tokens in (reply.cached_from or {}).items() if tokens}
    if found.keys() <= {"device"}:
        return ""
    return ": " + ", ".join(f"{tokens:,} from {source}" for source, tokens in found.items())


def _reported(report: dict[str, Any]) -> str:
    """The reply's `kvrelay` object."""
    path = str(report.get("decode_worker", "server"))
    if report.get("prefill_worker"):
        moved = f"{report.get('transferred_tokens')} tokens by {report.get('transport')}"
        path = f"{report['prefill_worker']} -> {path}, {moved}"
    parts = [f"{stage} {ms:,.0f} ms" for stage in _STAGES if isinstance(ms := report.get(f"{stage}_ms"), int | float)]
    if report.get("migrations"):
        parts.append(f"moved {report['migrations']} time(s)")
    return f"[{path}: {', '.join(parts)}]"
