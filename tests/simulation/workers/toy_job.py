"""One of vLLM's requests, on the toy model. It knows only what its `Add` says, so a wrong `Add` gives wrong tokens."""

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.step import LENGTH, STOP, Finish
from kvrelay.workers.vllm import messages
from tests.simulation.scenario import VOCABULARY
from tests.support import toy_model


class ToyJob:
    def __init__(self, add, now):
        self.add, self.number, self.arrival = add, add.job, now - add.age_s
        self.state = "waiting"  # Or compiling, loading, received, running, ended.
        self.ticket = add.ticket  # Until its load begins.
        self.tokens = list(add.tokens)
        self.slots = toy_model.right_slots(
            add.tokens, add.cache_salt, add.adapter, add.images
        )  # What its KV should be.
        self.router_hashes = []
        self.blocks = []
        self.num_computed = 0
        self.num_cached = 0  # Blocks.
        self.hits = None
        self.is_copying = False
        self._weights = toy_model._root(add.adapter.digest) if add.adapter else 0
        self._params = wire.SamplingParams(add.sampling["max_tokens"], seed=add.sampling.get("seed") or 0)
        self._matcher = toy_model.make_matcher(add.constraint) if add.constraint else None

    @property
    def wants_scores(self):
        return self.add.sampling.get("prompt_logprobs") is not None and self.tokens == self.add.tokens

    def sample(self):
        generated = messages.Generated(self.number, [])
        if self.tokens == self.add.tokens:
            generated.hits = self.hits
        if self.wants_scores:
            generated.prompt_scores = list(map(toy_model.score, self.slots, self.tokens[1:]))
        matcher = self._matcher
        generated.finish = matcher if isinstance(matcher, Finish) else matcher and matcher.mask()
        if generated.finish:
            return generated
        token = toy_model.draw(self.slots, self._params, matcher.state if matcher else 0, VOCABULARY)
        if token in self.add.sampling.get("stop_token_ids", ()):
            generated.finish = STOP
        elif matcher and (failure := matcher.advance(token)):
            generated.finish = failure
            return generated
        elif matcher and matcher.complete:
            generated.finish = STOP
        elif len(self.tokens) + 1 == len(self.add.tokens) + self._params.max_tokens:
            generated.finish = LENGTH
        self.tokens.append(token)
        self.slots.append(toy_model._next_slot(self.slots[-1], token, self._weights))
        generated.tokens.append(wire.Token(token))
        return generated
