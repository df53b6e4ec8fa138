"""Whether this machine's memory holds more processes. On a private Ray, nothing else bounds their number."""

from collections.abc import Sequence

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.ram import free_ram, gib, own_bytes
from kvrelay.core.protocol.membership import Member

_PLAIN_BYTES = 130 * 2**20  # What a process without torch takes for its libraries and a small tokenizer.


def check_headroom(config: ServeConfig) -> None:
    """Before the start, when there is no process to measure. Workers check the room for their weights themselves."""
    workers = config.prefill + config.decode
    processes = config.count_devices(config.prefill, config.decode) if config.abilities.has_rank_actors else workers
    needed = processes * config.abilities.process_bytes + config.frontends * _PLAIN_BYTES
    if needed > (free := free_ram()):
        raise StartupError(
            f"Too little memory for {workers} worker(s) and {config.frontends} frontend(s): their processes take "
            f"about {gib(needed)}, and {gib(free)} is free on this machine. Lower --prefill, --decode or --frontends."
        )


def lack_of_memory(serving: Sequence[Member], coming: int) -> str | None:
    """For that many more workers, each as large as the smallest that serves."""
    sizes = (sum(map(own_bytes, [it.pid, *it.rank_pids])) for it in serving)
    each = min(filter(None, sizes), default=_PLAIN_BYTES)
    if coming * each <= (free := free_ram()):
        return None
    return (
        f"Too little memory for {coming} more worker(s): each takes about {gib(each)}, "
        f"and {gib(free)} is free on this machine. Nothing was changed."
    )
