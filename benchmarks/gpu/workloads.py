"""What the GPU benchmark asks of a server, and how each result is set beside its floor."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from statistics import median

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.harness.client.stream import Recording
from kvrelay.benchmarks.harness.load import Workload, run_streams
from kvrelay.benchmarks.harness.server import Server

TURN_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Figure:
    value: float  # Seconds, or for memory reads bytes a second.
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Sizes:
    one: Workload
    many: Workload
    first_token: Workload
    context_tokens: int  # Of the long stream, and of the cached prefix.
    short: Workload  # The streams beside the long one.
    predicted: Workload

    @classmethod
    def of(cls, setup: Setup) -> "Sizes":
        first_token = Workload(1, setup.long_prompt_tokens, 1)
        if setup.on_gpu:
            one = Workload(1, 256, 256)
            return cls(one, Workload(256, 1024, 128), first_token, 64_000, Workload(127, 256, 256), one)
        return cls(Workload(1, 16, 8), Workload(4, 32, 4), first_token, 1024, Workload(3, 16, 128), Workload(1, 16, 96))

    @property
    def with_floors(self) -> list[Workload]:
        return list(dict.fromkeys((self.one, self.many, self.first_token, self.predicted)))


@dataclass(frozen=True, slots=True)
class Floors:
    """Only the floors that were measured. None counts sampling, or attention's arithmetic."""

    bursts: dict[Workload, float]
    matmuls: dict[tuple[int, int], float]  # Of a step, by its rows and its sampled rows.
    kv_seconds_a_token: float

    def of_burst(self, work: Workload) -> float | None:
        return self.bursts.get(replace(work, top_p=False))

    def of_step(self, rows: int, sampled_rows: int, context_tokens: float) -> float | None:
        matmuls = self.matmuls.get((rows, sampled_rows))
        return matmuls and matmuls + context_tokens * self.kv_seconds_a_token


@dataclass(frozen=True, slots=True)
class SteadyDecode:
    """The time in which every stream has its first token, and none its last."""

    step_s: float
    steps: float
    generated: float  # The tokens that all the streams together had gained, on average over that time.

    @classmethod
    def of(cls, token_times: list[list[float]]) -> "SteadyDecode | None":
        start, end = max(times[0] for times in token_times), min(times[-1] for times in token_times)
        before, after = (sum(bisect_right(times, moment) for times in token_times) for moment in (start, end))
        if after <= before:
            return None
        steps = (after - before) / len(token_times)
        return cls((end - start) / steps, steps, (before + after) / 2)


def describe_burst(work: Workload, seconds: float, floors: Floors) -> str:
    floor = floors.of_burst(work)
    if work.output_tokens == 1:
        return f"{seconds * 1000:,.1f} ms{_times(seconds, floor)}"
    return f"{work.rate(seconds):,.1f} tokens/s" + (f", {floor / seconds:.1%} of the floor" if floor else "")


def measure_burst(setup: Setup, server: Server, work: Workload, floors: Floors, rounds: int) -> Figure:
    burst = sorted(setup.bursts(server, work, rounds), key=lambda it: it.seconds)[rounds // 2]
    text = describe_burst(work, burst.seconds, floors)
    if steady := SteadyDecode.of([reply.token_times() for reply in burst.replies]):
        floor = floors.of_step(work.streams, work.streams, work.streams * work.input_tokens + steady.generated)
        text += f"; while all decode, {steady.step_s * 1000:.2f} ms a step{_times(steady.step_s, floor)}"
    return Figure(burst.seconds, f"{text}; the client took {burst.client_cpu_s / burst.seconds:.0%} of a core")


def measure_long_among_short(setup: Setup, server: Server, floors: Floors, rounds: int) -> Figure:
    sizes, runs = Sizes.of(setup), []
    short, streams = sizes.short, sizes.short.streams + 1
    long = _cached_context(setup, server)
    for number in range(rounds):
        prompts = [long, *setup.prompts(f"short {number}", short.streams, short.input_tokens)]
        replies = run_streams(server.url, prompts, short.output_tokens).replies
        replies[0].check(len(long), short.output_tokens, cached_tokens=None)
        for reply in replies[1:]:
            reply.check(short.input_tokens, short.output_tokens)
        steady = SteadyDecode.of([reply.token_times() for reply in replies])
        assert steady and steady.steps > short.output_tokens / 4, f"the streams hardly ran together: {steady}"
        runs.append(steady)
    steady = sorted(runs, key=lambda it: it.step_s)[rounds // 2]
    floor = floors.of_step(streams, streams, len(long) + short.streams * short.input_tokens + steady.generated)
    share = f", {floor / steady.step_s:.1%} of the floor's speed ({floor * 1000:.2f} ms)" if floor else ""
    return Figure(steady.step_s, f"{steady.step_s * 1000:.2f} ms a step over {steady.steps:.0f} steps{share}")


def measure_turn(setup: Setup, server: Server, floors: Floors) -> Figure:
    """From sending the request to its first token, so reading and hashing the whole prompt count too."""
    prefix, replies = _cached_context(setup, server), []
    for turn in setup.prompts("turns", 7, TURN_TOKENS):
        replies += run_streams(server.url, [prefix + turn], 1).replies
        replies[-1].check(len(prefix) + TURN_TOKENS, 1, cached_tokens=len(prefix))
    seconds = median(map(first_token_s, replies))
    computing = median(reply.report()["prefill_ms"] for reply in replies) / 1000
    floor = floors.of_step(TURN_TOKENS, 1, len(prefix) + TURN_TOKENS)
    text = f"{seconds * 1000:.1f} ms to the first token{_times(seconds, floor)}"
    return Figure(seconds, f"{text}; its step took {computing * 1000:.1f} ms{_times(computing, floor)}")


def first_token_s(reply: Recording) -> float:
    return reply.token_times()[0] - reply.sent_at


def second_token_s(reply: Recording) -> float:
    first, second, *_ = reply.token_times()
    return second - first


def _cached_context(setup: Setup, server: Server) -> list[int]:
    """The same prompt at each call, so it is computed once."""
    (prompt,) = setup.prompts("context", 1, Sizes.of(setup).context_tokens)
    run_streams(server.url, [prompt], 1).replies[0].check(len(prompt), 1, cached_tokens=None)
    return prompt


def _times(seconds: float, floor: float | None) -> str:
    return f", {seconds / floor:.2f} times the floor's {floor * 1000:,.2f} ms" if floor else ""
