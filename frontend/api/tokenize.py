"""POST /tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.json_input import load_object
from kvrelay.core.process.cancellation import declare_large, stop_if_cancelled
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import MAX_TOKENS, Tokenizer, TooManyTokensError
from kvrelay.frontend.api.fields.bodies import Body
from kvrelay.frontend.api.openai.chat import ChatBody

MAX_TEXT_BYTES = 2**25  # Of /detokenize's answer. One token can stand for a hundred bytes.

_LARGE_TEXT_BYTES = 2**21


class TokenizeTextBody(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    """Any chat request. Its tokens are those that /v1/chat/completions would give the model."""

    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Annotated[int, Field(ge=0)]] = Field(max_length=MAX_TOKENS)


def parse_tokenize(raw: bytes) -> TokenizeTextBody | TokenizeChatBody:
    data = load_object(raw)
    if (is_chat := data.get("messages") is not None) == (data.get("prompt") is not None):
        raise InvalidRequestError("Send exactly one of prompt and messages.", param="prompt")
    return TokenizeChatBody.from_object(data) if is_chat else TokenizeTextBody.from_object(data)


def tokenize(
    body: TokenizeTextBody | TokenizeChatBody,
    tokenizer: Tokenizer,
    chat_ids: Callable[[TokenizeChatBody], list[int]],
    limits: Limits,
) -> dict[str, Any]:
    if isinstance(body, TokenizeChatBody):
        ids = chat_ids(body)
    else:
        ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    if len(ids) > MAX_TOKENS:
        raise TooManyTokensError(MAX_TOKENS)
    spellings = tokenizer.spell(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": limits.max_model_len, "tokens": ids, "token_strs": spellings}


def detokenize(body: DetokenizeBody, tokenizer: Tokenizer, limits: Limits) -> dict[str, Any]:
    size = max(tokenizer.size, limits.vocab_size)
    if (highest := max(body.tokens, default=0)) >= size:
        raise InvalidRequestError(
            f"tokens holds the token id {highest}, and the ids run from 0 to {size - 1}.", param="tokens"
        )
    known = [i for i in body.tokens if i < tokenizer.size]  # A model's padding stands for no text.
    if (text_bytes := sum(len(tokenizer.vocabulary.bytes_of(i)) for i in known)) > MAX_TEXT_BYTES:
        raise InvalidRequestError(f"tokens stands for more than {MAX_TEXT_BYTES} bytes of text.", param="tokens")
    if text_bytes > _LARGE_TEXT_BYTES:
        declare_large()
    stop_if_cancelled()
    return {"prompt": tokenizer.decode(known)}
