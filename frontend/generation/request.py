"""The one request that every API is parsed into, and the child requests that workers get for its choices."""

from dataclasses import dataclass, field

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import DEFAULT_FLOW, Adapter, Flow, Image, SamplingParams
from kvrelay.frontend.chat_request import ChatRequest, Options
from kvrelay.frontend.generation.prediction import Prediction
from kvrelay.frontend.output.reply import ReplyRules

MAX_CHOICES = 128
NO_LIMIT = -1

Prompt = ChatRequest | str | list[int]


@dataclass(slots=True)
class GenerationRequest:
    prompts: list[Prompt]
    options: Options
    max_tokens: int | None = None  # May be `NO_LIMIT`, or 0 to score or echo a prompt alone.
    clamps_max_tokens: bool = False  # It is cut to the room in the context, and not refused.
    default_max_tokens: int | None = None  # The API's. It gives way to the context length.
    n_is_unset: bool = False  # The API has `n`, and the client left it out.
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    keeps_stop: bool = False  # The stop string that ends a reply stays in it.
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # By default they go around a raw text, and not around a template's.
    return_token_ids: bool = False
    continuous_usage: bool = False  # Each chunk of a stream has the usage so far.
    echo: bool = False
    cache_salt: str = ""  # With its tenant's before it.
    flow: Flow = DEFAULT_FLOW
    adapter: Adapter | None = None
    sim_output: str | None = None
    prediction: str | None = None  # What the client expects the reply to resemble.
    # The API's names for two fields, for its error messages.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"


@dataclass(frozen=True, slots=True)
class ChildRequest:
    """One choice: what a worker is asked for, and how its reply is read."""

    prompt_index: int
    prompt: list[int]
    params: SamplingParams
    rules: ReplyRules
    echoed: str | None = None  # The prompt's text, if the reply begins with it.
    block_hashes: list[BlockHash] = field(default_factory=list)  # The prompt's, once known. Its choices share them.
    fills_context: bool = False  # Its token limit is all the room that the context has.
    resume_marks: list[int] = field(default_factory=list)  # As in `wire.Request`.
    prediction: Prediction | None = None  # Empty if the request has one that is ignored. Its choices share it.
    images: tuple[Image, ...] = ()
