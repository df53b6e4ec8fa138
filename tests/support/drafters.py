"""Drafters that know the reply, and so can be as right or as wrong as a test wants. Also a policy with no sense."""

from kvrelay.workers.engine.speculation.drafters import Proposal
from kvrelay.workers.engine.step import MOST_DRAFTS, Draft

KINDS = ("right", "mostly right", "right, then wrong", "stops", "wrong")
RUNNERS = "the runner's"  # A further kind, for a runner that proposes drafts itself.


class Guesser:
    """`reply_of` gives a request's true output. `forbidden` are tokens that some request cannot have."""

    def __init__(self, rng, reply_of, vocab_size, kinds=KINDS, forbidden=()):
        self.rng, self.kinds = rng, kinds
        self._reply_of, self._vocab_size, self._forbidden = reply_of, vocab_size, forbidden

    def guess(self, kind, request, position, count):
        """So many tokens from that position of the prompt and the output. Empty if the runner is to find them."""
        if kind == RUNNERS:
            return ()
        rng, first = self.rng, position - len(request.prompt)
        tokens = list(self._reply_of(request)[first : first + count])
        tokens += rng.choices(range(self._vocab_size), k=count - len(tokens))
        places, others = [], range(self._vocab_size)
        if kind == "mostly right":
            places = [at for at in range(count) if rng.random() < 0.2]
        elif kind == "right, then wrong":
            places = range(rng.randint(0, min(count, 4)), count)
        elif kind == "stops":
            places = [at for at in range(count) if rng.random() < 0.3]
            others = [*sorted(request.params.stop_token_ids), *self._forbidden, 0, self._vocab_size - 1]
        elif kind == "wrong":
            places = range(count)
        for at in places:
            tokens[at] = rng.choice(others)
        return tuple(tokens)


class BoastingDrafter:
    """A `Drafter` that is sure of its tokens, however often they were rejected."""

    def __init__(self, guesser, sequence):
        self._guesser, self._sequence = guesser, sequence
        self._kind = guesser.rng.choice(guesser.kinds)
        self.chance = 0.99

    def follow(self, chunk, accepted, budget):
        self.chance = self._guesser.rng.choice([0.0, 0.6, *[0.99] * 6])
        return 0

    def propose(self, most):
        tokens = self._guesser.guess(self._kind, self._sequence.request, len(self._sequence.tokens), most)
        return Proposal("model" if self._kind == RUNNERS else "context", [self.chance] * most, tokens)


def draft_at_random(scheduler, guesser, most_rows):
    """Gives the scheduler every kind of answer that a `Lookahead` may, whatever the real policy would choose."""
    rng = guesser.rng

    def lookahead(sequences):
        if scheduler.in_flight and rng.random() < 0.2:
            return None
        drafts, spare = {}, most_rows - len(sequences)
        for sequence in rng.sample(sequences, len(sequences)):
            if (length := min(spare, rng.choice([0, 1, 1, 2, 3, 5, MOST_DRAFTS]))) > 0 and sequence.num_output:
                # After drafts in flight, it guesses where those will end.
                lowest = min(sequence.num_scheduled, len(sequence.tokens))
                start = rng.choice([lowest, sequence.num_scheduled, rng.randint(lowest, sequence.num_scheduled)])
                tokens = guesser.guess(rng.choice(guesser.kinds), sequence.request, start + 1, length)
                drafts[sequence] = Draft(length, tokens, "context" if tokens else "model")
                spare -= length
        return drafts

    scheduler.lookahead = lookahead
