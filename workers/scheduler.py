"""Decides what each step computes.

There are no phases. A sequence has computed some of its tokens, and one budget a step closes the
gap. That covers chunked prefill, decoding, prefix hits, imported KV and recomputation.
"""

from bisect import insort
from itertools import chain, count
from operator import attrgetter

from kvrelay.core.hashing import BlockHasher
from kvrelay.workers.block_pool import BlockPool
from kvrelay.workers.sequence import Chunk, Sequence, Step

_by_order = attrgetter("order")
_MAX_SCORED = 256  # Prompt positions in a step. Each needs logits for the whole vocabulary.


class Scheduler:
    def __init__(self, pool: BlockPool, hasher: BlockHasher, max_num_seqs: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.block_size = hasher.block_size
        self.waiting: list[Sequence] = []  # Oldest first, as is `running`.
        self.running: list[Sequence] = []
        self.importing: list[Sequence] = []  # These hold blocks that another worker's KV will fill.
        self.computed_tokens = 0
        self.preemptions = 0
        self._hasher = hasher
        self._max_step_tokens = max_step_tokens
        self.max_num_seqs = min(max_num_seqs, max_step_tokens)  # Each running sequence gets a token a step.
        self._orders = count()
        self._in_step: set[Sequence] = set()
        self._spare_scored = 0

    def add(self, sequence: Sequence) -> None:
        sequence.order = next(self._orders)
        request = sequence.request
        sequence.hashes = self._hasher.unpack(request.names, request.prompt, request.cache_salt)
        sequence.expected_hit = len(self._match(sequence)) * self.block_size
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. If the current step writes to its blocks, they are freed when that ends."""
        if sequence in self.importing:
            self.importing.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence in self._in_step:
            self._in_step.remove(sequence)
        else:
            self._free(sequence)

    def schedule(self) -> Step:
        """Plans the next step. A step that is not empty must be passed to `update` before the next."""
        step: Step = []
        preemptions = self.preemptions
        self._grow_running()
        spare, self._spare_scored = self._max_step_tokens - len(self.running), _MAX_SCORED
        for sequence in self.running:
            step.append(self._chunk(sequence, spare + 1))
            spare -= step[-1].end - step[-1].start - 1
        # Admitting right after a preemption would only preempt again.
        while spare and self.preemptions == preemptions and (admitted := self._admit(remote=False)):
            admitted.cached_tokens = min(admitted.cached_tokens, admitted.num_computed)
            insort(self.running, admitted, key=_by_order)
            step.append(self._chunk(admitted, spare))
            spare -= step[-1].end - step[-1].start
        step.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        self._in_step = {chunk.sequence for chunk in step}
        return step

    def update(self, step: Step) -> Step:
        """Records that `step` has run, and returns its chunks whose sequences are still wanted."""
        live = []
        for chunk in step:
            self.computed_tokens += chunk.end - chunk.start
            if chunk.sequence in self._in_step:
                self._advance(chunk.sequence, chunk.end)
                chunk.sequence.prompt_scores += chunk.scores
                live.append(chunk)
            else:
                self._free(chunk.sequence)
        self._in_step = set()
        return live

    def skip_ahead(self, sequences: list[Sequence]) -> None:
        """For simulations, between steps: takes all but the last token of these running sequences as computed."""
        self._grow_running()
        for sequence in sequences:
            if sequence.blocks:
                self.computed_tokens += len(sequence.tokens) - 1 - sequence.num_computed
                self._advance(sequence, len(sequence.tokens) - 1)

    def backlog(self) -> tuple[int, int]:
        """The prompt tokens that it has yet to compute, and the blocks that the waiting sequences need."""
        tokens = sum(len(sequence.tokens) - 1 - sequence.num_computed for sequence in self.running)
        tokens += sum(len(s.tokens) - s.expected_hit for s in self.waiting if not (s.source or s.leader))
        return tokens, sum(len(s.tokens) // self.block_size + 1 for s in self.waiting)

    def share_in_use(self) -> float:
        """Of its places or its blocks, by the running sequences. An import's wait is the prefill pool's doing."""
        blocks = self.pool.num_pinned - sum(len(s.blocks) - s.num_published for s in self.importing)
        return max(len(self.running) / self.max_num_seqs, blocks / self.pool.num_blocks)

    def reserve_import(self) -> Sequence | None:
        """Takes blocks for the oldest waiting sequence, if another worker is to compute its prompt."""
        if sequence := self._admit(remote=True):
            self.importing.append(sequence)
        return sequence

    def finish_import(self, sequence: Sequence) -> None:
        """The KV of all but its last token has arrived, and can be trusted."""
        self.importing.remove(sequence)
        sequence.source = None
        self._advance(sequence, len(sequence.tokens) - 1)
        insort(self.running, sequence, key=_by_order)

    def abandon_import(self, sequence: Sequence) -> None:
        """Computes the prompt here instead, in other blocks, as a read may still land in the old ones."""
        self.importing.remove(sequence)
        sequence.source = None
        self._requeue(sequence)

    def _grow_running(self) -> None:
        """Gives each running sequence room for its newest token, at the expense of the newest sequences."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) <= len(sequence.blocks) * self.block_size:
                index += 1
            elif blocks := self.pool.allocate(1):
                sequence.blocks += blocks
            else:
                self.preemptions += 1
                self._requeue(self.running.pop())

    def _admit(self, *, remote: bool) -> Sequence | None:
        """Takes the oldest waiting sequence if it is of that kind and the tokens that it has now fit.

        One that waits for a leader is passed over.
        """
        if len(self.running) + len(self.importing) >= self.max_num_seqs:
            return None
        for sequence in self.waiting:
            if sequence.leader and sequence.leader[0].blocks and sequence.leader[0].num_published <= sequence.leader[1]:
                continue
            if remote != (sequence.source is not None):
                return None
            prefix = self._match(sequence)
            if self._find_leader(sequence, len(prefix)):
                continue
            blocks = self.pool.allocate(-(-len(sequence.tokens) // self.block_size) - len(prefix), prefix)
            if blocks is None:
                return None
            sequence.blocks, sequence.leader = blocks, None
            sequence.num_published = len(prefix)
            sequence.num_computed = len(prefix) * self.block_size
            self.waiting.remove(sequence)
            return sequence
        return None

    def _match(self, sequence: Sequence) -> list[int]:
        """The cached blocks that it can use. A position whose logits are wanted must be computed."""
        self._hasher.extend(sequence.hashes, sequence.tokens, sequence.request.cache_salt)
        first_needed = (
            sequence.unscored.start if sequence.unscored and not sequence.source else len(sequence.tokens) - 1
        )
        return self.pool.match(sequence.hashes[: first_needed // self.block_size])

    def _find_leader(self, sequence: Sequence, num_matched: int) -> bool:
        """Looks for a sequence that is about to cache half or more of the blocks that this one lacks.

        This is how the choices of one request, or a burst with one system prompt, share a prefill.
        """
        num_full = (len(sequence.tokens) - 1) // self.block_size
        if num_matched == num_full or sequence.unscored:
            return False
        middle = (num_matched + num_full) // 2
        # An import that ends with its first token caches nothing, so followers must not queue behind each in turn.
        for other in self.running if sequence.leader else chain(self.running, self.importing):
            if other.num_published <= middle < len(other.hashes) and other.hashes[middle] == sequence.hashes[middle]:
                sequence.leader = other, middle
                return True
        return False

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed
        end = min(len(sequence.tokens), start + budget)
        if not sequence.request.params.score_prompt:
            return Chunk(sequence, start, end, samples=end == len(sequence.tokens))
        if unscored := sequence.unscored:
            end = min(end, unscored.start + max(1, self._spare_scored))
        scored = range(unscored.start, min(end, unscored.stop))
        self._spare_scored -= len(scored)
        return Chunk(sequence, start, end, end == len(sequence.tokens), scored)

    def _advance(self, sequence: Sequence, num_computed: int) -> None:
        sequence.num_computed = num_computed
        num_full = num_computed // self.block_size
        if num_full > sequence.num_published:
            self._hasher.extend(sequence.hashes, sequence.tokens, sequence.request.cache_salt)
            for index in range(sequence.num_published, num_full):
                self.pool.publish(sequence.blocks[index], sequence.hashes[index])
            sequence.num_published = num_full

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        insort(self.waiting, sequence, key=_by_order)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = 0
