"""Turns a request into one child request for each choice, or refuses it before it is scheduled."""

import secrets
from dataclasses import replace
from functools import partial

import msgspec

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import ContextLengthError, InvalidRequestError
from kvrelay.core.images.layouts import layout_of
from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.wire import Image, SamplingParams
from kvrelay.core.tokenizer import Tokenizer, TooManyTokensError, plain_token_limit
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.generation.prediction import Prediction, encode_prediction
from kvrelay.frontend.generation.request import MAX_CHOICES, NO_LIMIT, ChildRequest, GenerationRequest, Prompt
from kvrelay.frontend.grammar.compile_check import GrammarChecker, check_first_token
from kvrelay.frontend.ignored_fields import note_ignored
from kvrelay.frontend.output.dummy_spaces import encode_reply, prompt_text
from kvrelay.frontend.output.reply import ReplyRules
from kvrelay.frontend.preprocessing import enforcement
from kvrelay.frontend.preprocessing.chat_preprocessor import ChatPreprocessor, ReplySetup
from kvrelay.frontend.preprocessing.images.selection import ImageSelector
from kvrelay.frontend.preprocessing.images.tokens import PromptImages
from kvrelay.frontend.preprocessing.resume_marks import probe_for, resume_marks
from kvrelay.frontend.preprocessing.sampling_limits import check_sampling, has_room_for_bias
from kvrelay.frontend.prompt.model_family import ModelFamily

_RANDOM_SEED = -1
_LOWEST_BIAS = -100.0
_MAX_HELD_LOGPROBS = 2**23  # In a reply that is built whole. Each takes about 100 bytes.
_MAX_BATCH_TOKENS = 2**22  # In all the prompts of a request that has several.
_MAX_ECHOED_BYTES = 2**27
_MAX_COPIED_IMAGE_BYTES = 2**27  # Each further choice takes its own copy of the files to its worker.
_REPLY_ROOM = 1024  # Tokens that older images leave for a reply whose length gives way to the context's.


class Preprocessor:
    """Tokenises a request, fills in the checkpoint's defaults, and refuses what no worker could run."""

    def __init__(self, config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, family: ModelFamily) -> None:
        self._tokenizer = tokenizer
        self._chats = ChatPreprocessor(config, family, tokenizer)
        layout = None if family.extension.renders else layout_of(checkpoint)  # No renderer in code places images.
        self._images = ImageSelector(config, layout, tokenizer)
        self._grammars = GrammarChecker(tokenizer)
        self._clamps = config.clamp_max_tokens
        self._takes_scripts = config.abilities.takes_scripts
        self._generation = checkpoint.generation
        named = [i for i, text in tokenizer.vocabulary.added.items() if text in family.extension.stop_tokens]
        self._eos_ids = [i for i in {*checkpoint.stop_token_ids, tokenizer.eos_token_id, *named} if i is not None]

    def with_defaults(self, request: GenerationRequest) -> GenerationRequest:
        """With the checkpoint's stop strings, seed and number of choices, where the request has none."""
        defaults = self._generation
        if request.n_is_unset:
            request.options.n = defaults.n
        if not defaults.stop and defaults.seed is None:
            return request
        seed = defaults.seed if request.seed is None else request.seed
        return replace(request, stop=request.stop or list(defaults.stop), seed=seed)

    def preprocess(self, request: GenerationRequest, limits: Limits) -> list[ChildRequest]:
        options = request.options
        if len(request.prompts) * options.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"{len(request.prompts)} prompt(s) times n={options.n} is more than {MAX_CHOICES} choices.", param="n"
            )
        children, tokens, echoed_bytes = list[ChildRequest](), 0, 0
        for index, prompt in enumerate(request.prompts):
            probe = shown = None
            if isinstance(prompt, ChatRequest):
                shown = self._images.select(prompt, request.cache_salt, limits)
                probe = probe_for(prompt) if limits.wants_resume_marks else None
            ids, images, reply = self._prepare(prompt, shown, request, limits)
            marks = self._marks(ids, probe, shown, request, limits) if probe else []
            if images:
                _check_copies(images, options.n)
            params = self._params(request, reply, len(ids), limits)
            # Every choice has a seed, so that any worker would continue it in the same way.
            seed = request.seed if params.is_seeded and request.seed is not None else secrets.randbits(64)
            seeded = (msgspec.structs.replace(params, seed=(seed + choice) % 2**64) for choice in range(options.n))
            echoed = None
            if request.echo:
                echoed = prompt if isinstance(prompt, str) else prompt_text(self._tokenizer, ids)
            tokens += len(ids)
            echoed_bytes += len(msgspec.json.encode(echoed)) * options.n if echoed else 0
            _check_totals(tokens if index else 0, echoed_bytes)
            hashes: list[BlockHash] = []  # One list, which all the prompt's choices share.
            fills_context = len(ids) + params.max_tokens == limits.max_model_len
            prediction = self._prediction(request.prediction, reply.rules, limits)
            shared = reply.rules, echoed, hashes, fills_context, marks, prediction, images
            children += (ChildRequest(index, ids, it, *shared) for it in seeded)
        _check_logprobs(request, children)
        return children

    def prompt_ids(self, request: GenerationRequest, limits: Limits) -> tuple[list[int], int]:
        """A conversation's tokens, however many, and how many of them usage leaves out."""
        chat = request.prompts[0]
        assert isinstance(chat, ChatRequest)
        if request.prediction is not None:
            note_ignored("prediction")
        shown = self._images.select(chat, request.cache_salt, limits)
        prompt, reply = self._chats.preprocess(chat)

        def encode(text: str) -> list[int]:
            return self._framed(prompt.token_ids or self._tokenizer.encode(text), request)

        ids = shown.fit(prompt, encode, self._most_tokens(request, limits))[0] if shown else encode(prompt.text)
        return ids, reply.rules.hidden_prompt_tokens

    def _framed(self, chat_ids: list[int], request: GenerationRequest) -> list[int]:
        """A template writes its own special tokens, so the tokenizer's are added only if they are asked for."""
        return self._tokenizer.with_special_tokens(chat_ids) if request.add_special_tokens else chat_ids

    def _prepare(
        self, prompt: Prompt, shown: PromptImages | None, request: GenerationRequest, limits: Limits
    ) -> tuple[list[int], tuple[Image, ...], ReplySetup]:
        is_chat = isinstance(prompt, ChatRequest)
        if isinstance(prompt, ChatRequest):
            try:
                with plain_token_limit(most := limits.max_model_len):
                    rendered, reply = self._chats.preprocess(prompt)
            except TooManyTokensError as error:
                if error.unit == "tokens":
                    raise _prompt_too_long(f"at least {most}", most, request.prompt_field) from None
                raise
            prompt = rendered.token_ids or rendered.text
        elif output := request.options.output_format:
            enforced = enforcement.for_text(output)
            reply = ReplySetup(ReplyRules(check=enforced.check), enforced.constraint)
        else:
            reply = ReplySetup(ReplyRules(self._tokenizer.vocabulary.special_ids))
        if (limit := reply.rules.reasoning_limit) and request.sim_output is not None:
            _, closed, answer = request.sim_output.rpartition(limit.closer)
            script = encode_reply(self._tokenizer, answer if closed else "") + self._eos_ids[: not request.ignore_eos]
            reply = replace(reply, rules=replace(reply.rules, reasoning_limit=replace(limit, sim_answer=script)))
        if not request.skip_special_tokens:
            reply = replace(reply, rules=replace(reply.rules, skipped_ids=frozenset()))
        if shown:
            encode = partial(self._tokenize, request=request, limits=limits, is_chat=True)
            ids, images = shown.fit(rendered, encode, self._most_tokens(request, limits))
        else:
            ids, images = self._tokenize(prompt, request, limits, is_chat=is_chat), ()
        _check_prompt(ids, limits, request.prompt_field)
        return ids, images, reply

    def _most_tokens(self, request: GenerationRequest, limits: Limits) -> int:
        """That a prompt may have before its older images give way to the reply."""
        wanted = None if request.max_tokens == NO_LIMIT else request.max_tokens
        if wanted is None or self._clamps or request.clamps_max_tokens:
            wanted = min(wanted or _REPLY_ROOM, _REPLY_ROOM, limits.max_model_len // 8)
        return limits.max_model_len - max(wanted, 1)

    def _marks(
        self, ids: list[int], probe: ChatRequest, shown: PromptImages | None, request: GenerationRequest, limits: Limits
    ) -> list[int]:
        """A template may refuse the probe, which costs only the marks. A worker then keeps the prompt's end."""
        encode = partial(self._tokenize, request=request, limits=limits, is_chat=True)
        try:
            rendered = self._chats.prompt_alone(probe)
            probe_ids = shown.ids_of(rendered, encode) if shown else encode(rendered.token_ids or rendered.text)
            return resume_marks(ids, probe_ids)
        except InvalidRequestError:
            return []

    def _prediction(self, text: str | None, rules: ReplyRules, limits: Limits) -> Prediction | None:
        if text is None:
            return None
        if not limits.takes_predictions:
            note_ignored("prediction")
            return Prediction([])
        return Prediction(encode_prediction(text, self._tokenizer, rules.dummy_spaces, limits))

    def _params(
        self, request: GenerationRequest, reply: ReplySetup, prompt_tokens: int, limits: Limits
    ) -> SamplingParams:
        sampling, defaults = request.options.sampling, self._generation
        _check_ids(request.stop_token_ids, limits, "stop_token_ids")
        for name in ("logit_bias", "allowed_token_ids"):
            _check_ids(list(sampling.get(name, ())), limits, name)
        eos_ids = [] if request.ignore_eos else [i for i in self._eos_ids if 0 <= i < limits.vocab_size]
        stop_ids = request.stop_token_ids or [i for i in defaults.stop_token_ids if i < limits.vocab_size]
        params = defaults.sampling_params(
            sampling,
            self._output_limit(prompt_tokens, request, limits.max_model_len),
            frozenset(eos_ids + stop_ids),
            prompt_tokens=prompt_tokens,
            vocab_size=limits.vocab_size,
        )
        # This bias is only a hint, so it is left out where it would get the request refused.
        unwanted = reply.discouraged_id
        if unwanted is not None and unwanted < limits.vocab_size and has_room_for_bias(params, limits.sampling):
            params.logit_bias = {unwanted: _LOWEST_BIAS} | params.logit_bias
        params.is_seeded = request.seed not in (None, _RANDOM_SEED)
        params.score_prompt = request.echo and params.logprobs is not None
        if params.min_tokens > params.max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {params.min_tokens}, and at most {params.max_tokens} tokens can be generated.",
                param="min_tokens",
            )
        if params.min_tokens and len(params.stop_token_ids) >= limits.vocab_size:
            raise InvalidRequestError("stop_token_ids leaves no token to meet min_tokens with.", param="stop_token_ids")
        params.max_tokens = max(params.max_tokens, 1)  # A worker's request ends with a token. It is dropped later.
        if reply.constraint is not None:
            compiled = self._grammars.compile(reply.constraint, field := _constraint_field(request))
            check_first_token(compiled, params, field)
            params.grammar = compiled.grammar
        if request.sim_output is not None:
            if not self._takes_scripts:
                raise InvalidRequestError("sim_output needs a server started with --engine sim.", param="sim_output")
            script = encode_reply(self._tokenizer, request.sim_output, reply.rules.dummy_spaces)
            params.sim_output = (script + eos_ids[:1])[: params.max_tokens + 1]
        check_sampling(params, limits.sampling, sampling, _constraint_field(request))
        return params

    def _output_limit(self, prompt_tokens: int, request: GenerationRequest, max_model_len: int) -> int:
        room = max_model_len - prompt_tokens
        if request.max_tokens is None:
            default = self._generation.max_tokens(prompt_tokens) or request.default_max_tokens or room
            wanted = max(default, request.options.sampling.get("min_tokens", 0))
            return int(min(room, wanted))
        if request.max_tokens == NO_LIMIT:
            return room
        if request.max_tokens > room and not (self._clamps or request.clamps_max_tokens):
            name = request.max_tokens_field
            raise ContextLengthError(
                f"This model's maximum context length is {max_model_len} tokens, and the request needs "
                f"{prompt_tokens + request.max_tokens}: {prompt_tokens} in the prompt and {request.max_tokens} "
                f"for {name}. Shorten the prompt, or lower {name} to {room}.",
                param=name,
            )
        return min(request.max_tokens, room)

    def _tokenize(
        self, prompt: str | list[int], request: GenerationRequest, limits: Limits, *, is_chat: bool
    ) -> list[int]:
        param = request.prompt_field
        if isinstance(prompt, str):
            most = limits.max_model_len
            try:
                if is_chat:
                    prompt = self._tokenizer.encode_chat(prompt, request.cache_salt, most)
                else:
                    is_framed = request.add_special_tokens is not False
                    prompt = self._tokenizer.encode(prompt, add_special_tokens=is_framed, limit=most)
            except TooManyTokensError as error:
                error.param = param
                if error.unit == "tokens" or len(prompt) >= most * self._tokenizer.max_token_chars:
                    raise _prompt_too_long(f"at least {most}", most, param) from None
                raise
        return self._framed(prompt, request) if is_chat else prompt


def _check_prompt(ids: list[int], limits: Limits, param: str) -> None:
    if not ids:
        raise InvalidRequestError("The prompt is empty.", param=param)
    if len(ids) >= limits.max_model_len:
        raise _prompt_too_long(str(len(ids)), limits.max_model_len, param)
    _check_ids(ids, limits, param)


def _check_copies(images: tuple[Image, ...], choices: int) -> None:
    if (size := sum(len(image.data) for image in images)) * (choices - 1) > _MAX_COPIED_IMAGE_BYTES:
        most = 1 + _MAX_COPIED_IMAGE_BYTES // size
        raise InvalidRequestError(f"With {size} bytes of images, n may be at most {most}.", param="n")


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


def _check_totals(batch_tokens: int, echoed_bytes: int) -> None:
    if batch_tokens > _MAX_BATCH_TOKENS:
        raise InvalidRequestError(
            f"The prompts have more than {_MAX_BATCH_TOKENS} tokens in all. Send fewer at a time.", param="prompt"
        )
    if echoed_bytes > _MAX_ECHOED_BYTES:
        raise InvalidRequestError(
            f"The reply would echo more than {_MAX_ECHOED_BYTES} bytes. Ask for fewer choices.", param="echo"
        )


def _check_logprobs(request: GenerationRequest, children: list[ChildRequest]) -> None:
    if (alternatives := children[0].params.logprobs) is None:
        return
    tokens = sum(
        len(child.prompt) * request.echo + child.params.max_tokens * (not request.options.stream) for child in children
    )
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
