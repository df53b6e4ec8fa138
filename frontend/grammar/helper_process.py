"""The program that `helper_pool` runs: it compiles grammars and checks replies, within limits on time and memory."""

import os
import pickle
import resource
import signal
import sys
import threading
from contextlib import suppress

import psutil
from llguidance import LLTokenizer

from kvrelay.core.grammars import GrammarError, start_grammar, text_tokenizer
from kvrelay.frontend.constraints import Checked, Compiled, Constraint, Sample
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.frontend.grammar.reply_validation import judge

MAX_COMPILE_BYTES = 2**28  # Beyond what a process needs for the vocabulary. Only Linux enforces it.
_STACK_BYTES = 2**20


def _limit_memory() -> None:
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = psutil.Process().memory_info().data + MAX_COMPILE_BYTES
        limit = wanted if soft == resource.RLIM_INFINITY else min(soft, wanted)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _compile(tokenizer: LLTokenizer, constraint: Constraint) -> Compiled:
    started = start_grammar(tokenizer, grammar := to_grammar(constraint))
    for expectation in constraint.expectations if isinstance(constraint, Checked) else ():
        judge(expectation)
    return Compiled(grammar, None if started.matcher.is_accepting() else started.first_bits)


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        spellings, compile_s, check_s = pickle.load(sys.stdin.buffer)
        tokenizer = text_tokenizer(spellings)
        _limit_memory()
        while True:
            task = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, compile_s)  # Its signal kills.
            answer: Compiled | str | GrammarError
            try:
                if isinstance(task, Sample):
                    find_fault = judge(task.expectation)
                    signal.setitimer(signal.ITIMER_PROF, check_s)
                    answer = find_fault(task.text)
                else:
                    answer = _compile(tokenizer, task)
            except GrammarError as error:
                answer = error
            except MemoryError:
                os.abort()  # As llguidance does.
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_serve)).start()
    thread.join()
