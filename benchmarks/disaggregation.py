"""Goodput of `--disagg auto` and `always` at every split, and of aggregated serving, in replay.

    python -m kvrelay.benchmarks.disaggregation

Arrivals are Poisson, at a rate near what the devices can serve. Lengths are log-normal.
"""

import argparse
import math
import random
from dataclasses import dataclass

from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.records.traces import TraceRequest
from kvrelay.benchmarks.replay.sweep import ranked, sweep
from kvrelay.benchmarks.replay.timing import Rates
from kvrelay.core.config import ServeConfig

_TIMING = Rates(token_ms=8, prefill_tokens_per_s=40_000)


@dataclass(frozen=True, slots=True)
class Mix:
    input_tokens: int  # The means.
    output_tokens: int
    requests_per_s: float
    targets: Targets

    def trace(self, count: int, seed: int) -> list[TraceRequest]:
        rng, now_ms, requests = random.Random(seed), 0.0, []
        for _ in range(count):
            now_ms += rng.expovariate(self.requests_per_s) * 1000
            requests.append(TraceRequest(now_ms, _length(rng, self.input_tokens), _length(rng, self.output_tokens), ()))
        return requests


# A mix, with the devices that serve it and the number of its requests.
_CASES = {
    "prefill-heavy": (Mix(8000, 200, 30, Targets(ttft_ms=1000, itl_ms=20)), 8, 2000),
    "short chat": (Mix(200, 100, 360, Targets(ttft_ms=200, itl_ms=15)), 4, 6000),
}


def _length(rng: random.Random, mean: int, sigma: float = 0.6) -> int:
    return max(2, round(rng.lognormvariate(math.log(mean) - sigma**2 / 2, sigma)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=_CASES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in [args.only] if args.only else _CASES:
        mix, devices, requests = _CASES[name]
        trace = mix.trace(requests, args.seed)
        print(f"{name}: goodput in requests/s, and the share on target")
        for disagg in ("auto", "always"):
            config = ServeConfig(model="replay", disagg=disagg, block_size=64, kv_blocks=7168)
            cells = (
                f"{split.prefill}:{split.decode} {split.summary.goodput_per_s:.2f} ({split.summary.good_ratio:.1%})"
                for split in ranked(list(sweep(trace, _TIMING, mix.targets, config, devices)))
            )
            print(f"  {disagg:6}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
