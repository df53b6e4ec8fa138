"""Builds the outputs and reports of one request that a frontend is waiting on."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass

from kvrelay.core.protocol.wire import FirstToken, Output, Peer, Report, Token, Work
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Finish


@dataclass(slots=True)
class Stream:
    sequence: Sequence
    work: Work  # The worker's totals, which count its first token.
    clock: Callable[[], float]
    report: Report | None = None  # Known from the first token on.
    first_token_at: float = 0.0

    def take(self, tokens: Iterable[Token], report: Report | None, then: Finish | None = None) -> Output:
        """Appends the tokens up to the one that ends the request. If none does, `then` may."""
        sequence, finish = self.sequence, None
        taken = []
        for token in tokens:
            if (finish := sequence.append(token.id)) and finish.error:
                sequence.tokens.pop()
            else:
                taken.append(token)
            if finish:
                break
        return self.output(taken, report, finish or then)

    def output(self, tokens: list[Token], report: Report | None, finish: Finish | None = None) -> Output:
        """`tokens` must already be at the end of the sequence."""
        sequence = self.sequence
        output = Output(sequence.request.key, sequence.num_output - len(tokens), tokens, None, report and copy(report))
        if finish:
            output.finish, output.error, output.is_invalid = finish.reason, finish.error, finish.is_invalid
        if output.position == 0 and sequence.request.params.score_prompt:
            output.prompt_scores = sequence.prompt_scores
        return output

    def report_local_prompt(self) -> Report | None:
        """The report to send with a token that was sampled on this worker. None if it has not changed."""
        if self.report is None:
            return self._open_report(self.sequence.running_ms(self.clock()))
        if self.report.cached_tokens == self.sequence.cached_tokens:
            return None
        self.report.cached_tokens = self.sequence.cached_tokens  # A preemption cost it some cached tokens.
        self.report.fetched = self.report.fetched.within(self.report.cached_tokens)
        return self.report

    def report_remote_prompt(self, first: FirstToken, peer: Peer, transport: str | None) -> Report:
        self.sequence.cached_tokens, self.sequence.prompt_scores = first.cached_tokens, first.prompt_scores
        self.sequence.fetched = first.fetched
        report = self._open_report(first.prefill_ms)
        report.prefill_worker, report.transport = peer.id, transport
        return report

    def report_transfer(self) -> Report:
        """Call it when the import is confirmed, before the scheduler hears of that."""
        assert self.report is not None
        self.report.transferred_tokens = len(self.sequence.tokens) - 1 - self.sequence.num_computed
        self.report.transfer_ms = (self.clock() - self.first_token_at) * 1000
        return self.report

    def _open_report(self, prefill_ms: float) -> Report:
        self.first_token_at = self.clock()
        if not self.sequence.num_output:  # Otherwise it migrated here, or had its first token before a failed hand-off.
            self.work.first_tokens += 1
            self.work.first_token_s += self.first_token_at - self.sequence.arrived_at
        cached_tokens = self.sequence.cached_tokens
        self.report = Report(cached_tokens, prefill_ms, fetched=self.sequence.fetched.within(cached_tokens))
        return self.report
