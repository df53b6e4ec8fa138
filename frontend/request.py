"""The one request that every API is parsed into, and the checks that it passes before it is scheduled."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import ContextLengthError, InvalidRequestError
from kvrelay.core.hashing import BlockHash
from kvrelay.core.tokenizer import Tokenizer, TooManyTokensError, plain_token_limit
from kvrelay.core.wire import Limits, SamplingParams
from kvrelay.frontend import enforcement
from kvrelay.frontend.chat_planner import ChatPlanner
from kvrelay.frontend.chat_request import ChatRequest, Options
from kvrelay.frontend.constraints import Constraint
from kvrelay.frontend.family import ModelFamily
from kvrelay.frontend.grammar import GrammarChecker
from kvrelay.frontend.reply import ReplyRules

MAX_CHOICES = 128
_MAX_HELD_LOGPROBS = 2**23  # In a reply that is built whole. Each takes about 100 bytes.
_MAX_BATCH_TOKENS = 2**22  # In all the prompts of a request that has several.
_MAX_ECHOED_BYTES = 2**27

Prompt = ChatRequest | str | list[int]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompts: list[Prompt]
    options: Options
    max_tokens: int | None = None  # May be 0, to score or echo a prompt alone.
    default_max_tokens: int | None = None  # Unlike `max_tokens`, it gives way to the context length.
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    keeps_stop: bool = False  # The stop string that ends a reply stays in it.
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    continuous_usage: bool = False  # Each chunk of a stream has the usage so far.
    echo: bool = False
    cache_salt: str = ""
    sim_output: str | None = None
    # The API's names for two fields, for its error messages.
    prompt_field: str = "prompt"
    max_tokens_field: str = "max_tokens"


@dataclass(frozen=True, slots=True)
class Job:
    """One choice: what a worker is asked for, and how its reply is read."""

    prompt_index: int
    prompt: list[int]
    params: SamplingParams
    rules: ReplyRules
    echoed: str | None = None  # The prompt's text, if the reply begins with it.
    names: list[BlockHash] = field(default_factory=list)  # Of the prompt's blocks, once known. Its choices share it.


class JobPlanner:
    """Tokenises a request, fills in the checkpoint's defaults, and refuses what no worker could run."""

    def __init__(self, config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, family: ModelFamily) -> None:
        self._tokenizer = tokenizer
        self._chats = ChatPlanner(config, family, tokenizer)
        self._grammars = GrammarChecker(tokenizer)
        self._simulated = config.engine == "sim"
        self._defaults: dict[str, Any] = {"temperature": 1.0} | checkpoint.sampling_defaults
        named = [i for i, text in tokenizer.vocabulary.added.items() if text in family.extension.stop_tokens]
        self._eos_ids = [i for i in {*checkpoint.stop_token_ids, tokenizer.eos_token_id, *named} if i is not None]

    def plan(self, request: GenerationRequest, limits: Limits) -> list[Job]:
        options = request.options
        if len(request.prompts) * options.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"{len(request.prompts)} prompt(s) times n={options.n} is more than {MAX_CHOICES} choices.", param="n"
            )
        jobs, tokens, echoed_bytes = [], 0, 0
        for index, prompt in enumerate(request.prompts):
            ids, constraint, rules = self._prepare(prompt, request, limits)
            params = self._params(request, constraint, len(ids), limits)
            # Every choice has a seed, so that any worker would continue it in the same way.
            seed = secrets.randbits(64) if request.seed is None else request.seed
            seeded = (msgspec.structs.replace(params, seed=(seed + choice) % 2**64) for choice in range(options.n))
            echoed = self._text_of(prompt, ids) if request.echo else None
            tokens += len(ids)
            echoed_bytes += len(msgspec.json.encode(echoed)) * options.n if echoed else 0
            _check_totals(tokens if index else 0, echoed_bytes)
            names: list[BlockHash] = []
            jobs += [Job(index, ids, own, rules, echoed, names) for own in seeded]
        _check_logprobs(request, jobs)
        return jobs

    def prompt_ids(self, request: GenerationRequest) -> tuple[list[int], int]:
        """The first prompt's tokens, however many, and how many of them usage leaves out."""
        prompt = request.prompts[0]
        if not isinstance(prompt, ChatRequest):
            return self._tokenizer.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt, 0
        chat = self._chats.plan(prompt)
        return chat.prompt.token_ids or self._tokenizer.encode(chat.prompt.text), chat.rules.hidden_prompt_tokens

    def _text_of(self, prompt: Prompt, ids: list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._tokenizer.vocabulary.bytes_of, ids)).decode(errors="replace")

    def _prepare(
        self, prompt: Prompt, request: GenerationRequest, limits: Limits
    ) -> tuple[list[int], Constraint | None, ReplyRules]:
        is_chat = isinstance(prompt, ChatRequest)
        if isinstance(prompt, ChatRequest):
            try:
                with plain_token_limit(most := limits.max_model_len):
                    chat = self._chats.plan(prompt)
            except TooManyTokensError as error:
                if error.unit == "tokens":
                    raise _prompt_too_long(f"at least {most}", most, request.prompt_field) from None
                raise
            prompt, constraint, rules = chat.prompt.token_ids or chat.prompt.text, chat.constraint, chat.rules
        elif output := request.options.output_format:
            enforced = enforcement.for_text(output)
            constraint, rules = enforced.constraint, ReplyRules(check=enforced.check)
        else:
            constraint, rules = None, ReplyRules(self._tokenizer.vocabulary.special_ids)
        if not request.skip_special_tokens:
            rules = replace(rules, skipped_ids=frozenset())
        return self._tokenize(prompt, request, limits, is_chat=is_chat), constraint, rules

    def _params(
        self, request: GenerationRequest, constraint: Constraint | None, prompt_tokens: int, limits: Limits
    ) -> SamplingParams:
        sampling = self._defaults | request.options.sampling
        _check_ids(request.stop_token_ids, limits, "stop_token_ids")
        _check_ids(list(sampling.get("logit_bias", ())), limits, "logit_bias")
        sampling["top_k"] = min(max(sampling.get("top_k", 0), 0), limits.vocab_size)
        eos_ids = [] if request.ignore_eos else [i for i in self._eos_ids if 0 <= i < limits.vocab_size]
        params = SamplingParams(
            _output_limit(prompt_tokens, request, limits.max_model_len),
            stop_token_ids=frozenset(eos_ids + request.stop_token_ids),
            **sampling,
        )
        params.score_prompt = request.echo and params.logprobs is not None
        if params.min_tokens > params.max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {params.min_tokens}, and at most {params.max_tokens} tokens can be generated.",
                param="min_tokens",
            )
        if params.min_tokens and len(params.stop_token_ids) >= limits.vocab_size:
            raise InvalidRequestError("stop_token_ids leaves no token to meet min_tokens with.", param="stop_token_ids")
        params.max_tokens = max(params.max_tokens, 1)  # A worker's request ends with a token. It is dropped later.
        if constraint is not None:
            params.grammar = self._grammars.compile(constraint, _constraint_field(request))
        if request.sim_output is not None:
            if not self._simulated:
                raise InvalidRequestError("sim_output needs a server started with --engine sim.", param="sim_output")
            params.sim_output = (self._tokenizer.encode(request.sim_output) + eos_ids[:1])[: params.max_tokens + 1]
        return params

    def _tokenize(
        self, prompt: str | list[int], request: GenerationRequest, limits: Limits, *, is_chat: bool
    ) -> list[int]:
        param = request.prompt_field
        if isinstance(prompt, str):
            most = limits.max_model_len
            try:
                if is_chat:  # A template writes its own special tokens.
                    prompt = self._tokenizer.encode_chat(prompt, request.cache_salt, most)
                else:
                    prompt = self._tokenizer.encode(prompt, add_special_tokens=True, limit=most)
            except TooManyTokensError as error:
                error.param = param
                if error.unit == "tokens" or len(prompt) >= most * self._tokenizer.max_token_chars:
                    raise _prompt_too_long(f"at least {most}", most, param) from None
                raise
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param=param)
        if len(prompt) >= limits.max_model_len:
            raise _prompt_too_long(str(len(prompt)), limits.max_model_len, param)
        _check_ids(prompt, limits, param)
        return prompt


def _constraint_field(request: GenerationRequest) -> str:
    output = request.options.output_format
    has_tools = any(isinstance(prompt, ChatRequest) and prompt.tools for prompt in request.prompts)
    return "tools" if output is None else f"{output.param} or tools" if has_tools else output.param


def _prompt_too_long(tokens: str, max_model_len: int, param: str) -> ContextLengthError:
    return ContextLengthError(
        f"This model's maximum context length is {max_model_len} tokens, and the prompt has {tokens}, "
        "which leaves no room for a reply. Shorten the prompt.",
        param=param,
    )


def _output_limit(prompt_tokens: int, request: GenerationRequest, max_model_len: int) -> int:
    room = max_model_len - prompt_tokens
    if request.max_tokens is None:
        wanted = max(request.default_max_tokens or room, request.options.sampling.get("min_tokens", 0))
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


def _check_totals(batch_tokens: int, echoed_bytes: int) -> None:
    if batch_tokens > _MAX_BATCH_TOKENS:
        raise InvalidRequestError(
            f"The prompts have more than {_MAX_BATCH_TOKENS} tokens in all. Send fewer at a time.", param="prompt"
        )
    if echoed_bytes > _MAX_ECHOED_BYTES:
        raise InvalidRequestError(
            f"The reply would echo more than {_MAX_ECHOED_BYTES} bytes. Ask for fewer choices.", param="echo"
        )


def _check_logprobs(request: GenerationRequest, jobs: list[Job]) -> None:
    if (alternatives := jobs[0].params.logprobs) is None:
        return
    tokens = sum(len(job.prompt) * request.echo + job.params.max_tokens * (not request.options.stream) for job in jobs)
    if (count := tokens * (alternatives + 1)) > _MAX_HELD_LOGPROBS:
        raise InvalidRequestError(
            f"The reply could hold {count} log probabilities, and the limit is {_MAX_HELD_LOGPROBS}. "
            f"Ask for fewer alternatives or choices, or lower {request.max_tokens_field}.",
            param="logprobs",
        )


def _check_ids(ids: list[int], limits: Limits, param: str) -> None:
    for token_id in (min(ids), max(ids)) if ids else ():
        if not 0 <= token_id < limits.vocab_size:
            raise InvalidRequestError(
                f"{param} holds the token id {token_id}, and the model's ids run from 0 to {limits.vocab_size - 1}.",
                param=param,
            )
