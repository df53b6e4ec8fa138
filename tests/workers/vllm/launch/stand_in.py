"""Runs in place of vLLM, with the child's real connections. It leaves notes in the folder `STAND_IN_NOTES`.

A file `last-words-N` there makes node N print it and exit. While there is a file `slow`, it does not report.
"""

import json
import mmap
import os
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import msgspec
import zmq

from kvrelay.core.protocol.membership import Limits
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.link import connect
from kvrelay.workers.vllm.child.reporter import Reporter


def number(flag, default):
    return int(sys.argv[sys.argv.index(flag) + 1]) if flag in sys.argv else default


def wait_while(condition):
    while not (words := notes / f"last-words-{node}").exists():
        if not condition():
            return
        time.sleep(0.01)
    sys.exit(words.read_text())


notes, node = Path(os.environ["STAND_IN_NOTES"]), number("--node-rank", 0)
stubborn = Popen(["sh", "-c", "trap '' TERM; sleep 100 & echo $!; wait"], stdout=PIPE, stderr=DEVNULL)
pids = [os.getpid(), stubborn.pid, int(stubborn.stdout.readline())]
if name := os.environ.get("STAND_IN_SHARED_MEMORY"):
    Path(name).write_bytes(b"kv")
    with Path(name).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
facts = {"pids": pids, "folder": str(Path.cwd()), "words": sys.argv[1:], "environment": dict(os.environ)}
(draft := notes / f"draft-{node}").write_text(json.dumps(facts))
draft.rename(notes / f"node-{node}")

print("Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:01<00:01,  1.00it/s]")
wait_while((notes / "slow").exists)
if messages.ADDRESS_VARIABLE in os.environ:
    count = number("--data-parallel-size", 1) // number("--nnodes", 1)
    for rank in reversed(range(node * count, (node + 1) * count)):
        limits = Limits(100, 256, 32, takes_adapters="--enable-lora" in sys.argv)
        Reporter(messages.Ready(rank, limits, 20 - rank, 1024, 8, os.environ.get("STAND_IN_DEVICE", "cpu")))
    if not node:
        front = connect(zmq.Context().socket(zmq.DEALER), messages.FRONT)
        started = messages.Started({"dtype": "float32", "cache_dtype": "fp8"})
        front.send(msgspec.msgpack.encode(started))
wait_while(lambda: True)
