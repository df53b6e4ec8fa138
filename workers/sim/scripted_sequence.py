"""A sequence that ends where its request's script does."""

from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import STOP, Finish, GrammarMatcher


class ScriptedSequence(Sequence):
    __slots__ = ()

    def natural_finish(self) -> Finish | None:
        if (script := self.request.params.sim_output) is None:
            return super().natural_finish()
        # A script goes on past a complete grammar, so that the extra text is refused and not dropped.
        return end_of_script(self.matcher) if self.num_output >= len(script) else None


def end_of_script(matcher: GrammarMatcher | None) -> Finish:
    if matcher is None or matcher.accepting:
        return STOP
    return Finish("error", "The grammar forbids the output to end where sim_output does.")
