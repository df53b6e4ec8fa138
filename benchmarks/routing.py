"""The time of a routing decision, and the size of the index behind it.

    python -m kvrelay.benchmarks.routing

Each decision is a whole `Dispatcher.submit`: hashing, the index, the costs and the load accounting. The workers'
pools are full, all hold one system prompt, and each prompt continues a conversation that some worker has half of.
"""

import argparse
import gc
import random
import time
from collections import defaultdict

import psutil

from kvrelay.benchmarks.records.results import Distribution
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash, BlockHasher
from kvrelay.core.protocol.membership import Member
from kvrelay.router.dispatch import Dispatcher

_SYSTEM_TOKENS = 1024
_VOCABULARY = range(128_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prefill", type=int, default=64)
    parser.add_argument("--decode", type=int, default=192)
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--kv-blocks", type=int, default=7168)
    parser.add_argument("--decisions", type=int, default=1000)
    args = parser.parse_args()

    rng, hasher = random.Random(0), BlockHasher(b"benchmark", args.block_size)
    dispatcher = Dispatcher(ServeConfig(model="none"), hasher, lambda *_: None, lambda: 0.0, rng)
    members = [Member(f"p{index}", "prefill", "ready") for index in range(args.prefill)]
    members += [Member(f"d{index}", "decode", "ready") for index in range(args.decode)]
    system = rng.choices(_VOCABULARY, k=_SYSTEM_TOKENS)
    prompts = [system + rng.choices(_VOCABULARY, k=args.prompt_tokens - len(system)) for _ in range(args.decisions)]
    held: defaultdict[str, set[BlockHash]] = defaultdict(set)
    for index, prompt in enumerate(prompts):
        block_hashes: list[BlockHash] = []
        hasher.extend(block_hashes, prompt[: len(prompt) // 2])
        held[members[index % len(members)].id].update(block_hashes)

    gc.freeze()  # So that garbage collection is timed for the index, and not for the benchmark's own prompts.
    dispatcher.set_members(members)
    before = psutil.Process().memory_info().rss
    for member in members:
        pool = [*held[member.id], *(rng.randbytes(16) for _ in range(args.kv_blocks))][: args.kv_blocks]
        dispatcher.receive(member.id, wire.CacheEvents(0, pool, [], snapshot=True))
        status = wire.Status(rng.randrange(32), total_blocks=args.kv_blocks, max_running=256, pulls=wire.PullStatus())
        dispatcher.receive(member.id, status)
    index_bytes, size = psutil.Process().memory_info().rss - before, len(dispatcher.fleet.index)

    times = []
    for index, prompt in enumerate(prompts):
        request, started = wire.Request(str(index), prompt, wire.SamplingParams(1)), time.perf_counter()
        dispatcher.submit(request, lambda *_: None, print)
        times.append((time.perf_counter() - started) * 1000)
    for state in list(dispatcher.states.values()):
        dispatcher.cancel(state)

    spread = Distribution.of(times)
    assert spread is not None
    print(f"{len(members)} workers, {args.prompt_tokens} tokens in blocks of {args.block_size}")
    print(f"decision: mean {spread.mean:.3f} ms, median {spread.p50:.3f}, p99 {spread.p99:.3f}, most {spread.max:.1f}")
    print(
        f"index: {size} block hashes for "
        f"{len(members) * args.kv_blocks} blocks; {index_bytes / 2**20:.0f} MiB, {index_bytes / size:.0f} bytes a hash"
    )


if __name__ == "__main__":
    main()
