"""What further rows, a draft model's passes and a wait for the host add to a step's time.

A step's own time moves with its contexts and with whatever else the machine does. So only ratios are measured, between
steps that follow one another with the same sequences and different numbers of rows.
"""

from math import exp, log, log2, sqrt

from kvrelay.workers.engine.step import Step, StepResult

_DOUBLINGS = 16
_PRIOR_VARIANCE = 0.3**2  # Of a slope.
_NOISE_VARIANCE = 0.1**2  # Of log2 of the ratio of two steps' times.
_WORST_ERROR = 1.0  # Likewise. A larger one is mostly another cause.
_FADING = (
    1 / 4096
)  # For each step, slopes return this far to their priors, so that rows which were dear are tried again.
# Equal steps give no ratio, so a wrong slope could last. Some steps are planned with slopes that lean by this many
# standard deviations, which matters less and less as those are measured.
_LEANS = (0, 0, 0, 3, 0, 0, 0, 3, 0, 0, 0, 3, 0, 0, 0, -1)
_SMOOTHING = 1 / 16
_GAP_STREAMS = 12  # The host's work for so many streams takes as long as its fixed work for a step.


class StepCosts:
    def __init__(self, free_rows: float) -> None:
        """Until steps are measured, a step is taken to cost as much as its rows and `free_rows` more."""
        # Entry i: from 2**i rows to twice as many, the time grows by 2**slope. That is 0 for free rows, and at most 1.
        self._priors = [log2((2 ** (i + 1) + free_rows) / (2**i + free_rows)) for i in range(_DOUBLINGS)]
        self._slopes = self._priors.copy()
        self._planned = self._slopes  # Those that the next step is planned with.
        self._variances = [_PRIOR_VARIANCE] * _DOUBLINGS
        self._steps_unfaded = 0
        self._last = (0, 0, 0.0, 0.0)  # The sequences, rows and seconds of the step before, and when its result came.
        # These two are shares of a step without drafts.
        self.draft_pass = 0.1
        self.host_gap = 0.05  # The device's idle time before a small step that is not overlapped.

    def idle_share(self, streams: int) -> float:
        """What a step loses by waiting for the result of the one before."""
        return self.host_gap * (1 + streams / _GAP_STREAMS)

    def growth(self, rows: int, more_rows: int) -> float:
        """A step's time with `more_rows`, over its time with `rows`."""
        return _growth(self._planned, rows, more_rows)

    def add_step(self, step: Step, result: StepResult, now: float, *, was_overlapped: bool) -> None:
        last_count, last_rows, last_s, last_at = self._last
        count, rows = len(step), len(step) + sum([chunk.lookahead for chunk in step])
        model_s = result.seconds - result.draft_seconds
        is_usable = model_s > 0 and all(chunk.decodes for chunk in step)
        self._last = count * is_usable, rows, model_s, now
        self._steps_unfaded += 1
        if not is_usable:
            return
        if count == last_count and rows != last_rows:
            (few, few_s), (many, many_s) = sorted([(rows, model_s), (last_rows, last_s)])
            self._add_ratio(few, many, many_s / few_s)
        if self._steps_unfaded >= 64:
            self._fade()
        self._planned = self._slopes
        if lean := _LEANS[self._steps_unfaded % len(_LEANS)]:
            pairs = zip(self._slopes, self._variances, strict=True)
            self._planned = [max(0.0, min(1.0, slope + lean * sqrt(variance))) for slope, variance in pairs]
        plain_s = model_s / _growth(self._slopes, count, rows) if rows > count else model_s
        if result.draft_seconds:
            passes = max(chunk.lookahead for chunk in step if not chunk.drafts)
            self.draft_pass = _smoothed(self.draft_pass, result.draft_seconds / passes / plain_s)
        if count == last_count and not was_overlapped:
            idle_share = (now - last_at - result.seconds) / plain_s
            self.host_gap = _smoothed(self.host_gap, idle_share / (1 + count / _GAP_STREAMS))

    def _add_ratio(self, rows: int, more_rows: int, ratio: float) -> None:
        """A Kalman filter's update, which gives the error mostly to the slopes that are least known."""
        shares = _doublings(rows, more_rows)
        error = max(-_WORST_ERROR, min(_WORST_ERROR, log2(ratio / _growth(self._slopes, rows, more_rows))))
        spread = _NOISE_VARIANCE + sum(self._variances[index] * share**2 for index, share in shares)
        for index, share in shares:
            gain = self._variances[index] * share / spread
            self._slopes[index] = max(0.0, min(1.0, self._slopes[index] + gain * error))
            self._variances[index] *= 1 - gain * share

    def _fade(self) -> None:
        faded, self._steps_unfaded = 1 - exp(-_FADING * self._steps_unfaded), 0
        for index, prior in enumerate(self._priors):
            self._slopes[index] += (prior - self._slopes[index]) * faded
            self._variances[index] += (_PRIOR_VARIANCE - self._variances[index]) * faded
        self.draft_pass *= 1 - faded
        self.host_gap *= 1 - faded


def _growth(slopes: list[float], rows: int, more_rows: int) -> float:
    return float(2 ** sum(slopes[index] * share for index, share in _doublings(rows, more_rows)))


def _doublings(rows: int, more_rows: int) -> list[tuple[int, float]]:
    """Each doubling between the two, and how much of it lies between them."""
    low, high = log2(rows), min(log2(more_rows), _DOUBLINGS - 1)
    return [(index, min(high, index + 1) - max(low, index)) for index in range(int(low), int(high) + 1)]


def _smoothed(old: float, new: float) -> float:
    """One sample can at most triple it or cut it to a third, before its weight."""
    old = max(old, 1e-4)
    return old * exp(log(max(1 / 3, min(3.0, new / old))) * _SMOOTHING)
