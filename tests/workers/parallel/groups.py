"""Workers of several ranks, with no Ray. Each driver rank is in this process, and each other rank has its own."""

import multiprocessing
import os
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import zmq

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import sockets, wire
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.startup.follower import Follower
from kvrelay.workers.startup.interface import SetIdentity
from kvrelay.workers.startup.worker import Worker
from kvrelay.workers.tensors.shard import Shard
from tests.support.clients import wait_for

HOST, SECRET = "127.0.0.1", b"secret"
FLAGS = {"model": "tiny", "device": "cpu", "kv_blocks": 64, "block_size": 4, "max_num_batched_tokens": 16}

# Forks of one process that has imported torch start in a moment.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "transformers.models.auto.configuration_auto", "transformers.activations"])


def follow(config, checkpoint, shard, address, prepare=None):
    torch.set_num_threads(1)
    if prepare:
        prepare()
    try:
        Follower(config, checkpoint, None, shard).run(address, HOST, SECRET)
    except Exception:
        os._exit(1)  # Its model's thread may be stuck.


def lead(config, checkpoint, pipe):
    worker = Worker(config, checkpoint, size=2)
    pipe.send(worker.open_group(HOST, SECRET))
    worker.load()
    pipe.send("loaded")
    pipe.recv()


def store_late():
    """Makes the last layer's KV wait for longer than a --worker-timeout-s of 3."""
    kernels = fastest_cpu_kernels(torch.float32)
    store = kernels.rope_store

    def late(qkv, pool, layer, *others):
        time.sleep(5 * (layer == pool.shape[2] - 1))
        return store(qkv, pool, layer, *others)

    kernels.rope_store = late


def fail_in_attention():
    def fail(*_):
        raise ArithmeticError("the device broke")

    fastest_cpu_kernels(torch.float32).attend = fail


class Group:
    """`followers` changes the other ranks' settings, and `prepare` runs first in each of their processes."""

    def __init__(self, model, size, followers=None, prepare=None, **flags):
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.from_folder(model)
        config = ServeConfig(**FLAGS | flags)
        draft = config.speculative_model and Checkpoint.from_folder(Path(config.speculative_model))
        self.worker = Worker(config, checkpoint, size=size, draft=draft)
        self.processes, self.running = [], None
        self._beat_at = 0.0
        self._exits = ExitStack()
        self._exits.callback(self.worker.close)
        address = self.worker.open_group(HOST, SECRET) if size > 1 else None
        for rank in range(1, size):
            arguments = config.model_copy(update=followers), checkpoint, Shard(rank, size), address
            process = PROCESSES.Process(target=follow, args=arguments, kwargs={"prepare": prepare}, daemon=True)
            process.start()
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.close()
        finally:
            for process in self.processes:
                process.kill()
                process.join()

    def close(self):
        self._exits.close()

    def serve(self, model_digest=""):
        worker = self.worker
        worker.check_room(1)
        worker.load()
        blocks, limits = worker.size_pool(1)
        worker.start(blocks, HOST, SECRET, SetIdentity(limits.hash_key, model_digest))
        self.running = self._exits.enter_context(ThreadPoolExecutor(1)).submit(worker.loop.run)
        self._exits.callback(worker.loop.stop)
        self.link = self._exits.enter_context(self._exits.enter_context(zmq.Context()).socket(zmq.DEALER))
        sockets.connect(self.link, worker.loop.address, SECRET)
        return self

    def exit_codes(self):
        for process in self.processes:
            process.join(60)
        return [process.exitcode for process in self.processes]

    def submit(self, prompt, max_tokens, via=None, **params):
        name = uuid.uuid4().hex  # Also its salt, so that it finds nothing in a prefix cache.
        request = wire.Request(name, list(prompt), wire.SamplingParams(max_tokens, **params), cache_salt=name)
        self.link.send(wire.encode(wire.Submit(request, via and wire.Peer("prefill", via.worker.loop.address))))
        return name

    def ask(self, prompt, max_tokens, salt="", donor=None):
        """Returns the reply's token ids, and its cached tokens by source."""
        request = wire.Request(uuid.uuid4().hex, list(prompt), wire.SamplingParams(max_tokens), cache_salt=salt)
        plan = wire.FetchPlan(len(prompt), donor=donor and wire.Peer("donor", donor.worker.loop.address))
        self.link.send(wire.encode(wire.Submit(request, None, plan)))
        parts = self.receive(wire.Outputs).outputs
        while not parts[-1].finish:
            parts += self.receive(wire.Outputs).outputs
        report = parts[0].report
        return [token.id for part in parts for token in part.tokens], report.fetched.by_source(report.cached_tokens)

    def on_loop(self, action):
        """Calls it with the engine, on the thread that owns that."""
        loop, result = self.worker.loop, Future()
        loop._call_soon(lambda: result.set_result(action(loop._engine)))
        return result.result(60)

    def wait_for_copies(self):
        wait_for(lambda: self.on_loop(lambda engine: self.worker.loop._turn.send() or not len(engine.tiers.copies)), 60)

    def receive(self, kind):
        deadline = time.monotonic() + 60
        while (now := time.monotonic()) < deadline:
            if now >= self._beat_at:
                self._beat_at = now + 0.2
                self.link.send(wire.encode(wire.Subscribe()))  # Without heartbeats, a frontend's requests are dropped.
            if self.link.poll(200) and isinstance(message := wire.decode(self.link.recv()), kind):
                return message
        raise TimeoutError(self.running)

    def outputs(self, prompts, max_tokens, via=None, **params):
        """Runs the prompts together, and returns each one's messages. With `via`, all its KV must come from there."""
        outputs = {self.submit(prompt, max_tokens, via, **params): [] for prompt in prompts}
        while not all(parts and parts[-1].finish for parts in outputs.values()):
            for output in self.receive(wire.Outputs).outputs:
                assert output.error is None, output.error
                outputs[output.key[0]].append(output)
        for prompt, parts in zip(prompts, outputs.values(), strict=True) if via else ():
            report = [part.report for part in parts if part.report][-1]
            assert (report.transport, report.transferred_tokens) == (via.worker.transport.name, len(prompt))
        return list(outputs.values())

    def generate(self, *arguments, **params):
        """Each prompt's tokens."""
        return [[token for part in parts for token in part.tokens] for parts in self.outputs(*arguments, **params)]


@contextmanager
def serving(model, *sizes, **flags):
    with ExitStack() as stack:
        groups = [stack.enter_context(Group(model, size, **flags)) for size in sizes]
        yield [group.serve() for group in groups]


def assert_same(actual, expected):
    """The same tokens, with the same log probabilities but for rounding."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert [token.id for token in ours] == [token.id for token in theirs]
        logprobs = ([token.logprob for token in tokens] for tokens in (ours, theirs))
        torch.testing.assert_close(*logprobs, atol=1e-3, rtol=0)
