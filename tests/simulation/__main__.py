"""Runs many seeds and counts the paths that they reach, or traces one."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.run import simulate


def _attempt(seed):
    try:
        return simulate(seed), None
    except Exception as error:
        return Counter(), f"seed {seed}: {type(error).__name__}: {error}"


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=_positive, default=300, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=_positive, default=1, help="processes to run them in")
    parser.add_argument("--seed", type=int, help="run only this seed, and print its events")
    args = parser.parse_args()
    if args.seed is not None:
        simulate(args.seed, print)
        return 0

    began, counts, seeds_reaching, failures = time.monotonic(), Counter(), Counter(), 0
    with ProcessPoolExecutor(args.jobs) as pool:
        run_all = map if args.jobs == 1 else partial(pool.map, chunksize=20)
        for reached, failure in run_all(_attempt, range(args.first, args.first + args.seeds)):
            counts.update(reached)
            seeds_reaching.update(reached.keys())
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{'times':>9} {'seeds':>7}")
    for path in sorted(counts):
        print(f"{counts[path]:9} {seeds_reaching[path]:7}  {path}")
    seconds = time.monotonic() - began
    print(f"{args.seeds - failures} of {args.seeds} seeds passed in {seconds:.0f} s.")
    if failures:
        print("Trace one with --seed N.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
