"""Which template a request gets: an explicit one, then the processor's, then the tokenizer's."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from kvrelay.core.checkpoints.checkpoint import read_json
from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.prompt.templates.template import ChatTemplate


class Templates:
    def __init__(self, tokenizer: Tokenizer, flag: str | None) -> None:
        self._special_tokens = tokenizer.special_tokens
        self._tools_variable = tokenizer.tools_variable
        self._from_request = lru_cache(maxsize=16)(lambda source: self._compile(source, "the request's"))
        self._named: dict[str, ChatTemplate] = {}
        self._explicit = self._processor = None
        try:
            own = _by_name(tokenizer.wrapped.chat_template)
            if flag is None:
                self._named = {name: self._compile(source, "the tokenizer's") for name, source in own.items()}
                if source := _processor_template(tokenizer.folder):
                    self._processor = self._compile(source, "the processor's")
            elif flag != "none":
                self._explicit = self._compile(own.get(flag) or _read_flag(flag), "from --chat-template")
        except TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja: {error.message} (line {error.lineno}). "
                "Name another with --chat-template, or none."
            ) from None
        self._own_sources = own

    def choose(self, requested: str | None = None, *, with_tools: bool = False) -> ChatTemplate | None:
        if requested:
            try:
                return self._from_request(self._own_sources.get(requested, requested))
            except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
                raise InvalidRequestError(f"chat_template is not valid Jinja: {error}", param="chat_template") from None
        default = self._named.get("default")
        if with_tools:
            return self._explicit or self._named.get("tool_use") or default or self._processor
        return self._explicit or self._processor or default

    def _compile(self, source: str, origin: str) -> ChatTemplate:
        return ChatTemplate(source, origin, self._special_tokens, self._tools_variable)


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) and templates else dict(templates or {})


def _processor_template(folder: Path) -> str | None:
    """None too for a processor that has no template, which must not hide the tokenizer's."""
    if (folder / "chat_template.jinja").is_file():  # The two then share it.
        return None
    for name in ("chat_template.json", "processor_config.json"):
        if (folder / name).is_file() and (found := _by_name(read_json(folder / name).get("chat_template"))):
            return found.get("default")
    return None


def _read_flag(flag: str) -> str:
    if "{{" in flag or "{%" in flag:
        return flag
    try:
        return Path(flag).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"--chat-template {flag} is not Jinja text, one of the tokenizer's templates, or a UTF-8 file: {error}"
        ) from None
