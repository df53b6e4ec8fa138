"""The guard on `chat_template_kwargs`: a misspelt switch must not pass for one that worked."""

import logging
from collections.abc import Set
from functools import lru_cache

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.ignored_fields import note_ignored

logger = logging.getLogger(__name__)

# These would replace checked input, or get round the permission to bring a template.
_FORBIDDEN = {"chat_template", "tokenize", "messages", "tools"}
_SWITCHES = {"enable_thinking", "thinking", "force_nonempty_content"}
_ALWAYS_ACCEPTED = {  # The standard inputs of transformers' renderer.
    "documents", "add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "additional_special_tokens",
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
}  # fmt: skip


def check_kwargs(sent: Set[str], read: Set[str] | None, *, only_warn: bool) -> None:
    """`read` is None where there is no telling what is read."""
    if forbidden := sent & _FORBIDDEN:
        raise InvalidRequestError(
            f"chat_template_kwargs may not set {_listed(forbidden)}.", param="chat_template_kwargs"
        )
    if read is None:
        return
    for key in sorted(idle := sent - read - _SWITCHES):
        note_ignored(f"chat_template_kwargs.{key}")
    if (unread := idle - _ALWAYS_ACCEPTED) and not only_warn:
        raise InvalidRequestError(
            f"chat_template_kwargs has keys that this model's template never reads: {_listed(unread)}.",
            param="chat_template_kwargs",
        )
    for key in sorted(unread)[:20]:
        _warn_once(key[:100])


def _listed(keys: Set[str]) -> str:
    return ", ".join(sorted(keys))[:1000]


@lru_cache(maxsize=1024)
def _warn_once(key: str) -> None:
    logger.warning("The chat template never reads the kwarg %r.", key)
