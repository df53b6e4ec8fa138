"""What speculative decoding gains and costs on the CPU, through HTTP, as ratios to `--speculative-method off`.

    python -m kvrelay.benchmarks.speculation [--only rewrite sampled draft-model]

rewrite      One stream writes a text back with small changes. The aim is 3 times the speed.
sampled      Stories at temperature 1, which no draft can guess, at 1 and 16 streams. The aim is 97% of the speed.
draft-model  A large model on chat and on code, with drafts from the context and then from a small model.

Two float32 servers are up at a time, and take turns on the same requests. It fails if their replies differ, if a
greedy reply falls into a loop, or if a rewrite is not a small edit. A missed aim is only reported.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.harness.chats import Chat, chat, count_drafts, run_chats
from kvrelay.benchmarks.harness.server import serve
from kvrelay.benchmarks.speculation import prompts
from kvrelay.benchmarks.speculation.comparison import Comparison, median_interval
from kvrelay.benchmarks.speculation.validity import UnfitReplyError, describe_edit

_FLAGS = "--device cpu --dtype float32 --prefill 0 --max-model-len 2048 --kv-blocks 256"
_START_S = 1800  # With the download.
_REWRITE_AIM, _SAMPLED_AIM = 3.0, 0.97
_RESOLVED = 0.03  # The width of an interval that tells a loss of 3% from none.
_FEWEST_TO_RESOLVE = 12
_STREAMS = 16
_CHAT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}

console = Console(markup=False, highlight=False, width=150)


@dataclass(slots=True)
class Report:
    rounds: int | None  # The user's, in place of each workload's own.
    rows: list[list[str]] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def measure(
        self, name: str, urls: tuple[str, str], chats: Callable[[int], list[Chat]], rounds: int, aim: float = 0
    ) -> Comparison:
        """`chats` gives each round's. It stops early once the ratio is resolved, whatever its value."""
        comparison, before = Comparison(*urls), count_drafts(urls[1])
        interval = None
        for number in range(self.rounds or rounds):
            comparison.add_round(chats(number))
            interval = median_interval(comparison.ratios)
            if interval and number + 1 >= _FEWEST_TO_RESOLVE and interval[1] - interval[0] <= _RESOLVED:
                break
        proposed, accepted = (now - then for now, then in zip(count_drafts(urls[1]), before, strict=True))
        ratio, decode_ratio = median(comparison.ratios), comparison.decode_ratio
        row = [
            name,
            str(len(comparison.rounds)),
            *(f"{rate:.1f}" for rate in comparison.rates),
            f"{ratio:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else ""),
            f"{decode_ratio:.3f}" if decode_ratio else "",
            f"{accepted} of {proposed} ({accepted / proposed:.0%})" if proposed else "none proposed",
            f"{aim:g}: {'met' if ratio >= aim else 'MISSED'}" if aim else "",
        ]
        self.rows.append(row)
        self.differences += [f"{name}: {line}" for line in comparison.differences()]
        console.print(f"{name}: {ratio:.3f} times the speed; load {os.getloadavg()[0]:.1f}")
        return comparison

    def table(self) -> Table:
        speeds = "Off, tokens/s", "On, tokens/s", "Ratio (95% interval)", "After the first token"
        table = Table("Workload", "Rounds", *speeds, "Drafts accepted", "Aim")
        for row in self.rows:
            table.add_row(*row)
        return table


@contextmanager
def _server(model: str, method: str, *flags: str) -> Iterator[str]:
    """Its URL, after a first request."""
    with serve(model, *_FLAGS.split(), "--speculative-method", method, *flags, timeout_s=_START_S) as server:
        run_chats(server.url, [chat("Say hello.", 8)])
        yield server.url


def _streams(texts: list[str], count: int, max_tokens: int, sampling: dict[str, float], number: int) -> list[Chat]:
    """A round's chats. Each round goes on in `texts`, with new seeds."""
    indices = range(number * count, (number + 1) * count)
    return [chat(texts[it % len(texts)], max_tokens, {**sampling, "seed": it} if sampling else {}) for it in indices]


def _edit_chats(edit: prompts.Edit, predicts: bool, _: int) -> list[Chat]:
    return [chat(edit.prompt, 1024, {"prediction": {"type": "content", "content": edit.text}} if predicts else {})]


def measure_rewrite(report: Report, args: argparse.Namespace) -> None:
    for edit in prompts.edits():
        model = args.model or edit.model
        with _server(model, "off") as off, _server(model, "ngram") as on:
            name = f"{Path(model).name}: {edit.name}"
            [reply] = run_chats(off, _edit_chats(edit, False, 0)).replies
            console.print(f"{name}: a reply of {len(reply.token_ids)} tokens, {describe_edit(edit.text, reply.text)}")
            for predicts in (False, True):
                chats = partial(_edit_chats, edit, predicts)
                report.measure(name + ", with a prediction" * predicts, (off, on), chats, 3, _REWRITE_AIM)


def measure_sampled(report: Report, args: argparse.Namespace) -> None:
    model = args.model or prompts.SMALL
    with _server(model, "off") as off, _server(model, "ngram") as on:
        for count, most_rounds in (1, 100), (_STREAMS, 40):
            chats = partial(_streams, prompts.STORIES, count, args.max_tokens, {"temperature": 1.0})
            name = f"{Path(model).name}: sampled stories, {count} stream(s)"
            report.measure(name, (off, on), chats, most_rounds, _SAMPLED_AIM)


def measure_draft_model(report: Report, args: argparse.Namespace) -> None:
    """A third server of this size would not fit beside the two."""
    model = args.model or prompts.LARGE
    workloads = {
        f"{subject}, {kind}": (partial(_streams, texts, 1, args.max_tokens, sampling), 5)
        for subject, texts in (("chat", prompts.CHAT), ("code", prompts.CODE))
        for kind, sampling in (("greedy", {}), ("sampled", _CHAT_SAMPLING))
    }
    both = partial(_streams, prompts.CHAT + prompts.CODE, _STREAMS, args.max_tokens, _CHAT_SAMPLING)
    workloads[f"both, sampled, {_STREAMS} streams"] = both, 3
    with _server(model, "off") as off:
        for method, flags in ("ngram", ()), ("draft", ("--speculative-model", args.speculative_model)):
            with _server(model, method, *flags) as on:
                for name, (chats, rounds) in workloads.items():
                    report.measure(f"{Path(model).name}, {method}: {name}", (off, on), chats, rounds)


_PARTS = {"rewrite": measure_rewrite, "sampled": measure_sampled, "draft-model": measure_draft_model}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--model", help="In place of each part's own size of SmolLM2.")
    parser.add_argument("--speculative-model", default=prompts.SMALL, help="The drafter in draft-model.")
    parser.add_argument("--rounds", type=int, help="At most, in place of each workload's own. Medians are reported.")
    parser.add_argument("--max-tokens", type=int, default=64, help="Of each reply, except a rewrite.")
    args = parser.parse_args()
    if not 2 <= args.max_tokens <= 192 or (args.rounds is not None and args.rounds < 1):
        parser.error("--max-tokens must be from 2 to 192, and --rounds at least 1")
    return args


def main() -> None:
    args = _arguments()
    report, problems = Report(args.rounds), []
    for name in (name for name in _PARTS if name in args.only):
        try:
            _PARTS[name](report, args)
        except UnfitReplyError as error:
            problems.append(f"{name}: {error}")
    console.print(f"float32, {os.cpu_count()} CPU cores. Speeds include the prompt's time.", report.table())
    if problems := problems + report.differences:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    console.print("Every reply was the same as with speculation off.")


if __name__ == "__main__":
    main()
