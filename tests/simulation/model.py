"""A toy model whose KV can be checked, toy grammars, and what an undisturbed request must produce.

A slot of KV is a digest of the salt and of every token up to it, so each position has one right value.
Python's `hash` of integers is the same in every process.
"""

from dataclasses import dataclass
from itertools import chain

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.block_pool import BlockPool
from kvrelay.workers.engine.step import STOP, Finish, SamplerOutput, StepResult
from tests.simulation.world import ViolationError

VOCABULARY = 48
GRAMMARS = ("ends", "runs dry", "gives up", "does not compile")
_GAVE_UP = Finish("error", "The grammar gave up.")
_DID_NOT_COMPILE = Finish("error", "The grammar did not compile.")


def _root(salt):
    return int.from_bytes(salt.encode(), "big")


def _draw(slot, params, state):
    return hash((slot, params.seed, state)) % VOCABULARY


def _score(slot, token):
    return wire.Token(token, -float(slot % 1000))


class ToyGuide:
    """`kind:length`. Its state bends every token, so a guide that missed one, or took one twice, shows."""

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


def make_matcher(request):
    if request.params.grammar.startswith("does not compile"):
        return _DID_NOT_COMPILE
    matcher = ToyGuide(request.params.grammar)
    for token in request.output:
        matcher.advance(token)
    return matcher


@dataclass(slots=True)
class Truth:
    tokens: list[int]
    finish: Finish
    slots: list[int]  # Of the prompt and the output.
    scores: list[wire.Token]


def undisturbed(request):
    """Generates with no engine, no blocks and no cache."""
    params, slots = request.params, [_root(request.cache_salt)]
    for token in request.prompt:
        slots.append(hash((slots[-1], token)))
    scores = list(map(_score, slots[1:], request.prompt[1:]))
    kind, _, length = (params.grammar or ":-1").partition(":")
    tokens, state = [], 1 if kind else 0
    finish = _DID_NOT_COMPILE if kind == "does not compile" else None
    while finish is None:
        token, is_whole = _draw(slots[-1], params, state), len(tokens) == int(length)
        if is_whole and kind != "gives up":
            finish = STOP
        elif is_whole and token not in params.stop_token_ids:
            finish = _GAVE_UP
        else:
            tokens.append(token)
            slots.append(hash((slots[-1], token)))
            state = hash((state, token)) if kind else 0
            if token in params.stop_token_ids or (kind == "ends" and len(tokens) == int(length)):
                finish = STOP
            elif len(tokens) == params.max_tokens:
                finish = Finish("length")
    return Truth(tokens, finish, slots[1:], scores)


class CheckedPool(BlockPool):
    """The real books, with the memory that they describe. A block that has a name must hold what the name says."""

    def __init__(self, num_blocks, block_size, truths, contents):
        super().__init__(num_blocks)
        self.memory = [[None] * block_size for _ in range(num_blocks)]
        self._block_size = block_size
        self._truths = truths  # By request id.
        self._contents = contents  # By block name.
        self._sampled = {}  # By row, in the last step.
        self._unguided = frozenset()  # Likewise, the rows whose masks were late.

    @property
    def block_hashes(self):
        return set(self._block_of)

    @property
    def pinned(self):
        return {block for block, holders in enumerate(self._holders) if holders}

    def cache_full_block(self, block, name):
        super().cache_full_block(block, name)
        self._check_name(block)

    def overwrite(self, block, slots):
        self.memory[block] = list(slots)
        self._check_name(block)

    def compute(self, chunk):
        size = self._block_size
        context = self._context(chunk, chunk.start)
        slot = context[-1] if context else _root(chunk.request.cache_salt)
        for at, token in enumerate(chunk.tokens or [self._sampled[chunk.row]], chunk.start):
            self.memory[chunk.blocks[at // size]][at % size] = slot = hash((slot, token))
        for block in chunk.blocks[chunk.start // size : (chunk.end - 1) // size + 1]:
            self._check_name(block)

    def conclude(self, step, histories, late_rows):
        """Reads the KV once more, as a later layer would, and returns the step's result."""
        histories = {row: history for row, history in histories.items() if row not in late_rows}
        outcomes, self._sampled = [], {}
        for chunk in step:
            matcher = histories[chunk.row].matcher if chunk.row in histories else None
            # A step that was planned ahead may have one position past the request's end, which has no right KV.
            is_past_end = not chunk.tokens and chunk.start == len(self._truths[chunk.request.id].slots)
            # Nor has a token that was sampled without its mask, and whose chunk is dropped.
            is_unguided = not chunk.tokens and chunk.row in self._unguided
            slots = self._context(chunk, chunk.end - (is_past_end or is_unguided))
            scores = tuple(_score(slots[at], chunk.request.prompt[at + 1]) for at in chunk.scored)
            if not chunk.samples:
                outcomes.append(SamplerOutput(scores=scores))
                continue
            self._sampled[chunk.row] = token = _draw(slots[-1], chunk.request.params, matcher.state if matcher else 0)
            finish = matcher and matcher.mask()
            outcomes.append(SamplerOutput(() if finish else (wire.Token(token),), finish, scores))
        self._unguided = late_rows
        return StepResult(tuple(outcomes), late_rows=late_rows)

    def _context(self, chunk, length):
        slots = list(chain.from_iterable(map(self.memory.__getitem__, chunk.blocks)))[:length]
        if slots != self._truths[chunk.request.id].slots[:length]:
            raise ViolationError(f"wrong KV: a step of {chunk.request.key} read it from blocks {chunk.blocks}")
        return slots

    def _check_name(self, block):
        if (name := self._hash_of.get(block)) and self.memory[block] != self._contents.get(name):
            raise ViolationError(f"wrong KV: block {block} is in a prefix cache, and is not what its name says")
