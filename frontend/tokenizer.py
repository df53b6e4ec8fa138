"""A checkpoint's tokenizer and chat template.

It runs the checkpoint's own tokenizer.json. `AutoTokenizer` would import torch, and for some
families it rebuilds the pipeline and splits text differently from the publisher's.
"""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.frontend.detokenizer import Vocabulary

# As template variables these would replace checked input, or the template itself.
_RESERVED_KWARGS = {
    "messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt",
    "continue_final_message", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs",
}  # fmt: skip


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._wrapper: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # `tokenizers` raises bare exceptions.
            raise StartupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self._backend = self._wrapper.backend_tokenizer
        self._backend.no_truncation()  # A saved setting would silently cut prompts.
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self.eos_token_id: int | None = self._wrapper.eos_token_id
        self.has_chat_template = self._wrapper.chat_template is not None
        self.max_token_chars = max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL and skips the offsets.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def render_chat(
        self,
        messages: list[dict[str, str]],
        kwargs: dict[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if not self.has_chat_template:
            raise InvalidRequestError("This model has no chat template. Use /v1/completions.", param="messages")
        if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs may not set {', '.join(reserved)}.", param="chat_template_kwargs"
            )
        if "developer" not in str(self._wrapper.chat_template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text: str = self._wrapper.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **kwargs,
            )
        except Exception as error:  # A template is a program, and the messages are its input.
            raise InvalidRequestError(f"The chat template refused the messages: {error}", param="messages") from error
        return text
