"""The one request that every API is parsed into, and the checks that it passes before it is scheduled."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.errors import ContextLengthError, InvalidRequestError
from kvrelay.core.wire import Limits, SamplingParams
from kvrelay.frontend.tokenizer import Tokenizer

MAX_CHOICES = 128


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[dict[str, str]]
    template_kwargs: dict[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt = Chat | str | list[int]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompts: list[Prompt]
    sampling: dict[str, Any]  # The fields of `SamplingParams` that the client set, but for those below.
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # Unlike `max_tokens`, it gives way to the context length.
    n: int = 1
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    # The API's names for two fields, for its error messages.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"


@dataclass(frozen=True, slots=True)
class Job:
    """One choice: what a worker is asked for."""

    prompt_index: int
    prompt: list[int]
    params: SamplingParams


class JobPlanner:
    """Tokenises a request, fills in the checkpoint's defaults, and refuses what no worker could run."""

    def __init__(self, tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer
        self._defaults: dict[str, Any] = {"temperature": 1.0} | checkpoint.sampling_defaults
        self._eos_ids = [i for i in {*checkpoint.stop_token_ids, tokenizer.eos_token_id} if i is not None]

    def plan(self, request: GenerationRequest, limits: Limits) -> list[Job]:
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"{len(request.prompts)} prompt(s) times n={request.n} is more than {MAX_CHOICES} choices.",
                param="n",
            )
        _check_ids(request.stop_token_ids, limits, "stop_token_ids")
        _check_ids(list(request.sampling.get("logit_bias", ())), limits, "logit_bias")
        eos_ids = [] if request.ignore_eos else [i for i in self._eos_ids if 0 <= i < limits.vocab_size]
        sampling = self._defaults | request.sampling
        sampling["top_k"] = min(max(sampling.get("top_k", 0), 0), limits.vocab_size)
        shared = SamplingParams(0, stop_token_ids=frozenset(eos_ids + request.stop_token_ids), **sampling)

        jobs = []
        for index, prompt in enumerate(request.prompts):
            ids = self._tokenize(prompt, request.prompt_field, limits)
            max_tokens = _output_limit(len(ids), request, limits.max_model_len)
            if shared.min_tokens > max_tokens:
                raise InvalidRequestError(
                    f"min_tokens is {shared.min_tokens}, and at most {max_tokens} tokens can be generated.",
                    param="min_tokens",
                )
            # Every choice has a seed, so that any worker would continue it in the same way.
            seed = secrets.randbits(64) if request.seed is None else request.seed
            seeds = [(seed + choice) % 2**64 for choice in range(request.n)]
            jobs += [Job(index, ids, replace(shared, max_tokens=max_tokens, seed=own)) for own in seeds]
        return jobs

    def _tokenize(self, prompt: Prompt, param: str, limits: Limits) -> list[int]:
        from_template = isinstance(prompt, Chat)  # A template writes its own special tokens.
        if isinstance(prompt, Chat):
            prompt = self._tokenizer.render_chat(
                prompt.messages,
                prompt.template_kwargs,
                add_generation_prompt=prompt.add_generation_prompt,
                continue_final_message=prompt.continue_final_message,
            )
        if isinstance(prompt, str):
            # Tokenising megabytes only to refuse them would take seconds.
            fewest = len(prompt) // self._tokenizer.max_token_chars
            if len(prompt) > 2**20 and fewest > limits.max_model_len:
                raise _prompt_too_long(f"at least {fewest}", limits.max_model_len, param)
            prompt = self._tokenizer.encode(prompt, add_special_tokens=not from_template)
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param=param)
        if len(prompt) >= limits.max_model_len:
            raise _prompt_too_long(str(len(prompt)), limits.max_model_len, param)
        _check_ids(prompt, limits, param)
        return prompt


def _prompt_too_long(tokens: str, max_model_len: int, param: str) -> ContextLengthError:
    return ContextLengthError(
        f"This model's maximum context length is {max_model_len} tokens, and the prompt has {tokens}, "
        "which leaves no room for a reply. Shorten the prompt.",
        param=param,
    )


def _output_limit(prompt_tokens: int, request: GenerationRequest, max_model_len: int) -> int:
    room = max_model_len - prompt_tokens
    if request.max_tokens is None:
        wanted = max(request.default_max_tokens or room, request.sampling.get("min_tokens", 0))
        return int(min(room, wanted))
    if request.max_tokens > room:
        name = request.max_tokens_field
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, and the request needs "
            f"{prompt_tokens + request.max_tokens}: {prompt_tokens} in the prompt and {request.max_tokens} "
            f"for {name}. Shorten the prompt, or lower {name} to {room}.",
            param=name,
        )
    return request.max_tokens


def _check_ids(ids: list[int], limits: Limits, param: str) -> None:
    for token_id in (min(ids), max(ids)) if ids else ():
        if not 0 <= token_id < limits.vocab_size:
            raise InvalidRequestError(
                f"{param} holds the token id {token_id}, and the model's ids run from 0 to {limits.vocab_size - 1}.",
                param=param,
            )
