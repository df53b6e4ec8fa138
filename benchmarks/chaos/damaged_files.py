"""Damages a disk tier's files under a running cluster. It touches only the folder that the run itself has made."""

import asyncio
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

_SHARE = 0.05  # Of the files, in each round. A prefix needs all of its own, so more would leave the disk no hit.
_WEIGHTS = {"changed": 8, "cut": 4, "deleted": 4, "swapped": 4, "cleared": 1}


async def keep_damaging(folder: Path, mean_interval_s: float, rng: random.Random, done: Counter[str]) -> None:
    """Until it is cancelled."""
    while True:
        await asyncio.sleep(rng.expovariate(1 / mean_interval_s))
        (fault,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        done[f"file {fault}"] += await asyncio.to_thread(damage, folder, fault, rng)


def damage(folder: Path, fault: str, rng: random.Random) -> int:
    """Returns how many files it reached. `cleared` removes all of one worker's, with their folder."""
    # Unlike `glob`, `walk` passes over what goes meanwhile. The key and the locks have no dash in their names.
    files = [Path(top, name) for top, _, names in os.walk(folder) for name in names if "-" in name]
    if not files:
        return 0
    if fault == "cleared":
        shutil.rmtree(store := rng.choice(files).parent, ignore_errors=True)
        return sum(file.parent == store for file in files)
    count = 0
    for file in rng.sample(files, max(1, int(_SHARE * len(files)))):
        with suppress(FileNotFoundError), file.open("r+b") as opened:  # Its worker may have dropped it.
            size = os.fstat(opened.fileno()).st_size
            if fault == "changed":  # Enough of it to change a token, if it were used.
                opened.seek(size // 2)
                opened.write(rng.randbytes(size - size // 2))
            elif fault == "cut":
                opened.truncate(int(size * rng.random()))
            elif fault == "swapped":  # Whole and well formed, but of another block.
                opened.write(rng.choice(files).read_bytes())
            else:
                file.unlink()
            count += 1
    return count
