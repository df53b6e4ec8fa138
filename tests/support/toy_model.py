"""A toy model whose KV can be checked, toy grammars, and what an undisturbed request must produce.

A slot of KV is a digest of the salt, the adapter, and every token and image embedding up to it, so each position has
one right value. The next token is a digest of all the slots, so any wrong KV shows. Python's `hash` of integers is the
same in every process.

With several groups of layers, each keeps the slots in its own way, and a group that differs spoils the result.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from types import SimpleNamespace

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.groups import ALL_FULL, FULL
from kvrelay.workers.engine.step import NO_ADAPTER, STOP, Finish, SamplerOutput, StepResult

VOCAB_SIZE = 1000
GRAMMARS = ("ends", "runs dry", "gives up", "does not compile")
_GAVE_UP = Finish("error", "The grammar gave up.")
_DID_NOT_COMPILE = Finish("error", "The grammar did not compile.")


def _root(salt):
    return int.from_bytes(salt.encode(), "big")


def toy_embeddings(image):
    return [hash((_root(image.digest.hex()), at)) for at in range(image.num_tokens)]


def _next_slot(slot, embedding, weights):
    """`weights` are an adapter's, and 0 for the base model."""
    return hash((slot, embedding, weights) if weights else (slot, embedding))


def right_slots(tokens, salt, adapter=None, images=()):
    embeddings, weights = list(tokens), _root(adapter.digest) if adapter else 0
    for image in images:
        embeddings[image.start : image.end] = toy_embeddings(image)
    return list(accumulate(embeddings[: len(tokens)], partial(_next_slot, weights=weights), initial=_root(salt)))[1:]


def block_of(slots, group, part=0):
    """What a block holds: some slots of an attention group, or one slot as a part of a recurrent state."""
    return [(group, part, slot) for slot in slots] if group else list(slots)


def draw(slots, params, state, vocab_size):
    return hash((*slots, params.seed, state)) % vocab_size


def score(slot, token):
    return wire.Token(token, -float(slot % 1000))


class ToyMatcher:
    """`kind:length`. Its state bends every token, so a matcher that missed one, or took one twice, shows."""

    forced = ()

    def __init__(self, grammar):
        self._kind, _, length = grammar.partition(":")
        self._left = int(length)
        self._is_uneven = self._left % 2
        self.state = 1

    @property
    def seconds(self):
        """Grammars of an odd length have stretches of slow masks."""
        return self._is_uneven * (self.state % 3 > 0)

    @property
    def accepting(self):
        return self._left == 0

    @property
    def complete(self):
        return self._kind == "ends" and self.accepting

    def mask(self):
        return STOP if self.accepting and self._kind != "gives up" else None

    def advance(self, token):
        if self._left == 0:
            return _GAVE_UP
        self._left, self.state = self._left - 1, hash((self.state, token))
        return None

    def along(self, drafts):
        """Now and then it stops for no reason, as a real one does when it runs out of time."""
        states, state = [], self
        for token in drafts:
            if state.mask() or (state := copy(state)).advance(token) or state.complete or state.state % 7 == 0:
                break
            states.append(state)
        return states


def make_matcher(request):
    if request.params.grammar.startswith("does not compile"):
        return _DID_NOT_COMPILE
    matcher = ToyMatcher(request.params.grammar)
    for token in request.output:
        matcher.advance(token)
    return matcher


@dataclass(slots=True)
class Truth:
    tokens: list[int]
    finish: Finish
    slots: list[int]  # Of the prompt and the output.
    scores: list[wire.Token]


def undisturbed(request, vocab_size=VOCAB_SIZE, window=FULL):
    """Generates with no engine, no blocks and no cache. `window` is the model's first group's."""
    params, slots = request.params, right_slots(request.prompt, request.cache_salt, request.adapter, request.images)
    scores = list(map(score, slots, request.prompt[1:]))
    kind, _, length = (params.grammar or ":-1").partition(":")
    tokens, state = [], 1 if kind else 0
    finish = _DID_NOT_COMPILE if kind == "does not compile" else None
    while finish is None:
        token, is_whole = (
            draw(slots[window.first_seen(len(slots) - 1) :], params, state, vocab_size),
            len(tokens) == int(length),
        )
        if is_whole and kind != "gives up":
            finish = STOP
        elif is_whole and token not in params.stop_token_ids:
            finish = _GAVE_UP
        else:
            tokens.append(token)
            slots.append(_next_slot(slots[-1], token, _root(request.adapter.digest) if request.adapter else 0))
            state = hash((state, token)) if kind else 0
            if token in params.stop_token_ids or (kind == "ends" and len(tokens) == int(length)):
                finish = STOP
            elif len(tokens) == params.max_tokens:
                finish = Finish("length")
    return Truth(tokens, finish, slots, scores)


def toy_output(prompt, count, **inputs):
    """What `ToyRunner` must generate for a request with no options but an adapter and images."""
    return undisturbed(wire.Request("", list(prompt), wire.SamplingParams(count), **inputs)).tokens if count else []


class ToyRunner:
    """The model as a `StepRunner`. It obeys only toy grammars. Its first group must see the token before a query."""

    def __init__(self, num_blocks, block_size, vocab_size=VOCAB_SIZE, groups=ALL_FULL):
        self.block_size, self.groups = block_size, groups
        self.pool = [[None] * block_size for _ in range(num_blocks)]
        self._vocab_size = vocab_size
        self._sampled = {}  # By row, in the last step.
        self._rejected = {}  # Likewise.
        self._chunks = {}  # By row: its last one, as it ran.
        self._slots = {}  # By row: those that its last chunk wrote, by position.
        self.adapters = {NO_ADAPTER: 0}  # The weights in each slot.

    def fill_slot(self, slot, adapter):
        self.adapters[slot] = _root(adapter.digest)

    def forward(self, step):
        for chunk in step:
            self.compute(chunk)

    def compute(self, chunk):
        """Returns the chunk as it ran: with its drafts, and moved back by this runner's count of rejected ones."""
        if chunk.slack:
            back = self._rejected[chunk.row]
            assert back <= chunk.slack
            chunk = replace(chunk, start=chunk.start - back, end=chunk.end - back)
        size, slots = self.block_size, {}
        context = self._read(chunk, chunk.start, self._state(chunk, 0)) if chunk.start else ()
        slot = context[-1] if context else _root(chunk.request.cache_salt)
        tokens = [*(chunk.tokens or [self._sampled[chunk.row]]), *chunk.drafts]
        pictured = {it.start + at: value for it, values in chunk.images for at, value in enumerate(values)}
        for at in range(chunk.start, chunk.end + chunk.lookahead):
            if at - chunk.start == len(tokens):
                tokens.append(self._propose(chunk, [*context, *slots.values()], at))
            slots[at] = slot = _next_slot(
                slot, pictured.get(at, tokens[at - chunk.start]), self.adapters[chunk.adapter_slot]
            )
            for group, table in enumerate(chunk.tables[: len(self.groups.windows)]):
                self.pool[table[at // size]][at % size] = block_of([slot], group)[0]
        for part, block in enumerate(self._state(chunk, 1)):
            self.pool[block] = block_of([slot] * size, len(self.groups.windows), part)
        if chunk.lookahead:
            chunk = replace(chunk, drafts=tuple(tokens[1:]))
        self._slots[chunk.row], self._chunks[chunk.row] = slots, chunk
        return chunk

    def sample(self, step, histories):
        self._sampled, self._rejected = {}, {}
        matchers = {row: it.matcher for row, it in histories.items() if isinstance(it.matcher, ToyMatcher)}
        result = StepResult(tuple(self._sample(chunk, matchers.get(chunk.row)) for chunk in step))
        return SimpleNamespace(wait=lambda: result)

    def _sample(self, told, matcher):
        chunk = self._chunks[told.row]
        slots = self._read(chunk, chunk.end, self._state(chunk, 1))  # Once more, as a later layer would.
        scores = tuple(score(self._slots[chunk.row][at], chunk.request.prompt[at + 1]) for at in chunk.scored)
        if not chunk.samples:
            return SamplerOutput(scores=scores)
        tokens, states = [], [matcher, *(matcher.along(chunk.drafts) if matcher else [None] * chunk.lookahead)]
        for index, state in enumerate(states):
            if index:
                slots = self._read_drafts(chunk, index, is_masked=matcher is not None)
            token = self._draw(chunk, slots, chunk.end + index, state.state if state else 0)
            self._sampled[chunk.row], self._rejected[chunk.row] = token, chunk.lookahead - index
            if finish := state and state.mask():
                break
            # The real noise is that of the position which the engine names, wherever the chunk ran.
            tokens.append(wire.Token((token + told.end - chunk.end) % self._vocab_size))
            if chunk.drafts[index : index + 1] != (token,):
                break
        return SamplerOutput(tuple(tokens), finish, scores)

    def _draw(self, chunk, slots, position, state):
        in_view = position - self.groups.windows[0].first_seen(position - 1)
        return draw(slots[-in_view:], chunk.request.params, state, self._vocab_size)

    def _propose(self, chunk, slots, position):
        """As a draft model that knows no grammar, and errs at every fifth token."""
        return self._draw(chunk, slots, position, slots[-1] % 5 == 0)

    def _read_drafts(self, chunk, accepted, *, is_masked):
        return self._read(chunk, chunk.end + accepted, ())

    def _state(self, chunk, which):
        """The blocks that it reads (0), or writes (1)."""
        return chunk.tables[-1][which::2] if self.groups.state_blocks else ()

    def _in_view(self, chunk, length):
        """By attention group: the first position that the chunk sees, and what is stored from there up to `length`."""
        size = self.block_size
        for window, table in zip(self.groups.windows, chunk.tables, strict=False):
            first = window.first_seen(chunk.start)
            stored = list(chain.from_iterable(map(self.pool.__getitem__, table[first // size :])))
            yield first, stored[first % size :][: length - first]

    def _read(self, chunk, length, state):
        """The first group's slots up to `length`, which are spoilt if another group disagrees."""
        seen = list(self._in_view(chunk, length))
        slots = seen[0][1]
        is_right = all(
            it[-len(slots) :] == block_of(slots[-len(it) :], group) for group, (_, it) in enumerate(seen) if it
        )
        for part, block in enumerate(state):
            is_right &= self.pool[block] == block_of(slots[-1:] * self.block_size, len(seen), part)
        return slots if is_right else [0] * len(slots)
