"""Records real vLLM for the tests beside this file: `python -m tests.workers.vllm.record --vllm-python PATH`.

It starts vLLM a dozen times, on a CPU, and takes several minutes and 8 GB.
"""

import argparse
import json
import re
import socket
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import zmq
from msgspec.structs import replace

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import StartupError
from kvrelay.core.process.background import start_thread
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.vllm.environment import check_vllm
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.follower import VllmFollower
from kvrelay.workers.vllm.launch import process
from kvrelay.workers.vllm.launch.child_log import ChildLog
from kvrelay.workers.vllm.worker import VllmWorker
from tests.conftest import SMOLLM, SMOLLM_REVISION
from tests.support.clients import wait_for
from tests.support.paths import ROOT
from tests.workers.vllm import script
from tests.workers.vllm.recording import BLOCK_SIZE, PREFILL, RANK_0, RANK_1, RECORDINGS, TIMEOUT_S, Entry, save_traffic
from tests.workers.vllm.setups import HOST, SECRET, make_setup

_SCENE_S = 120


class KeptLog(ChildLog):
    def __init__(self):
        super().__init__()
        self.lines = []

    def take(self, printed):
        self.lines.append(printed)
        return super().take(printed)


class KillingLog(KeptLog):
    """Does what the kernel would, if memory ran out."""

    def take(self, printed):
        if loading := re.search(r"pid=(\d+)\).*Starting to load model", printed):
            psutil.Process(int(loading[1])).kill()
        return super().take(printed)


class Frontend:
    """Talks to the workers over their sockets, and notes what their adapters take and give."""

    def __init__(self, prefill, decode):
        self.entries, self.tokens = [], defaultdict(list)
        self._prefill, self._scene, self._began, self._hold = prefill, "start", time.monotonic(), None
        self._is_lost = None
        self._context, self._poller, self._links = zmq.Context(), zmq.Poller(), {}
        self._open, self._addresses, self._loads, self._empty, self._numbers = {}, {}, {}, {}, defaultdict(int)
        for worker, targets in ((prefill, [PREFILL]), (decode, [RANK_0, RANK_1])):
            self._tap(worker, targets)
            self._addresses |= zip(targets, worker.loop.addresses, strict=True)
        for target, address in self._addresses.items():
            self._links[target] = link = self._context.socket(zmq.DEALER)
            sockets.connect(link, address, SECRET)
            self._poller.register(link, zmq.POLLIN)

    @contextmanager
    def scene(self, name):
        print(f"Scene: {name}", flush=True)
        self._scene = name
        yield
        quiet_at = time.monotonic() + 1
        self._wait(lambda: not self._open and time.monotonic() > max(quiet_at, self._began + self.entries[-1].at + 1))
        self._wait(lambda: all(self._loads[it].free_blocks == count for it, count in self._empty.items()))

    @contextmanager
    def held_at(self, is_wanted):
        """Holds a worker's loop at that message until the block's end. Yields a function that waits for it."""
        reached, released = threading.Event(), threading.Event()
        self._hold = is_wanted, reached, released
        try:
            yield lambda: self._wait(reached.is_set)
            time.sleep(0.2)  # For what was sent to arrive.
        finally:
            self._hold = None
            released.set()

    def lose_next(self, is_wanted):
        """That step of vLLM's reaches neither the adapter nor the recording."""
        self._is_lost = is_wanted

    def submit(self, name, target, prompt, via=None, output=(), salt="", **params):
        request = wire.Request(name, prompt, wire.SamplingParams(**{"max_tokens": 5} | params), list(output), 0, salt)
        self._open[name] = target
        self._links[target].send(wire.encode(wire.Submit(request, via and wire.Peer(via, self._addresses[via]))))

    def cancel(self, name):
        self._links[self._open.pop(name)].send(wire.encode(wire.Cancel((name, 0))))

    def kill_prefill_engine(self):
        """Its adapter is kept from noticing, so that the decode worker's vLLM is the one to find out."""
        self._prefill._closing.set()
        del self._empty[PREFILL]
        family = psutil.Process(self._prefill._nodes._process._process.pid).children()
        (core := max(family, key=lambda it: it.memory_info().rss)).kill()
        psutil.wait_procs([core], 3)

    def close(self):
        self._context.destroy(linger=0)

    def _wait(self, condition):
        deadline = time.monotonic() + _SCENE_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The scene {self._scene!r} did not end: {self._open}, {self._loads}")
            for link in self._links.values():
                link.send(wire.encode(wire.Subscribe()))
            time.sleep(0.05)
            while ready := self._poller.poll(0):
                for output in getattr(wire.decode(ready[0][0].recv()), "outputs", ()):
                    self.tokens[output.key[0]] += [token.id for token in output.tokens]
                    if output.finish:
                        self._open.pop(output.key[0], None)

    def _tap(self, worker, targets):
        receive, send = worker._hub.receive, worker._hub.send

        def noting_receive():
            for message in receive():
                if self._is_lost and self._is_lost(message):
                    self._is_lost = None
                    self._numbers[targets[message.rank]] += 1
                    continue
                self._note(targets[message.rank], message)
                yield message

        def noting_send(rank, order):
            self._note(targets[rank], order)
            send(rank, order)

        def tap_adapter(target, adapter, take):
            def noting_take(sender, message):
                if isinstance(message, wire.Submit | wire.Cancel):
                    self._note(target, message)
                take(sender, message)

            adapter.receive = noting_take

        worker._hub.receive, worker._hub.send = noting_receive, noting_send
        for target, ready, adapter in zip(targets, worker._replicas, worker.loop._adapters, strict=True):
            self._note(target, ready)
            self._empty[target], self._loads[target] = ready.num_blocks, messages.Load(free_blocks=ready.num_blocks)
            tap_adapter(target, adapter, adapter.receive)

    def _note(self, target, message):
        if isinstance(message, messages.Step):
            has_news = message.chunks or message.decodes or message.outputs or message.events
            if not has_news and message.load == self._loads[target]:
                return
            self._loads[target] = message.load
            self._numbers[target] += 1
            message = replace(message, number=self._numbers[target])  # As if the beats had not been sent.
        self.entries.append(Entry(self._scene, time.monotonic() - self._began, target, message))
        if (hold := self._hold) and hold[0](message):
            hold[1].set()
            hold[2].wait()


def small_setup(python, checkpoint, role, rank=0, **flags):
    usual = {"vllm_python": python, "vllm_args": "--enforce-eager", "device": "cpu", "dtype": "float32"}
    usual |= {"kv_blocks": script.KV_BLOCKS, "block_size": BLOCK_SIZE, "max_model_len": script.MAX_MODEL_LEN}
    return make_setup(checkpoint, role, rank, worker_timeout_s=TIMEOUT_S, **usual | flags)


def record_traffic(python, checkpoint, folder):
    ranks = {"decode_vllm_args": "--data-parallel-size 2"}
    prefill = VllmWorker(small_setup(python, checkpoint, "prefill"))
    decode = VllmWorker(small_setup(python, checkpoint, "decode", **ranks))
    follower = VllmFollower(small_setup(python, checkpoint, "decode", 1, **ranks))
    with ExitStack() as stack:
        address = decode.open_group(HOST, SECRET)
        start_thread("follower", lambda: follower.run(address, HOST, SECRET))
        for worker in (prefill, decode):
            stack.callback(worker.close)
            worker.load()
        lines = prefill._nodes._process.log.lines
        save_log(folder, "good", lines)
        for worker in (prefill, decode):
            worker.start(0, HOST, SECRET)
        stack.callback((frontend := Frontend(prefill, decode)).close)
        for worker in (prefill, decode):
            stack.callback(start_thread("loop", worker.loop.run).join)
            stack.callback(worker.loop.drain, 0)
        lines.clear()
        try:
            script.play(frontend, Tokenizer(checkpoint.path))
        finally:
            save_traffic(folder, frontend.entries)  # It also shows why a scene did not end.
        wait_for(prefill._nodes.problem, _SCENE_S)
        save_log(folder, "engine-killed", lines)
    record_truths(checkpoint, frontend.entries, folder)


def record_truths(checkpoint, entries, folder):
    """What transformers makes of each request: its greedy tokens, and the log probabilities if it asks for any."""
    import torch
    from transformers import AutoModelForCausalLM

    model, truths = AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32), {}
    for request in (it.message.request for it in entries if isinstance(it.message, wire.Submit)):
        if (params := request.params).grammar:
            continue
        ids, count = torch.tensor([request.prompt]), min(params.max_tokens, 8)
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        truths[request.id] = truth = {"tokens": ids[0, len(request.prompt) :].tolist()}
        if params.logprobs is not None:  # From the prompt's second token on.
            scores = model(ids).logits[0, :-1].log_softmax(-1)
            truth["logprobs"] = [round(it, 4) for it in scores.gather(1, ids[0, 1:, None])[:, 0].tolist()]
            truth["top"] = scores.topk(params.logprobs).indices.tolist()
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(truth)}" for name, truth in truths.items())
    (folder / "transformers.json").write_text(f"{{\n{rows}\n}}\n")


def record_failed_start(python, checkpoint, folder, name):
    flags, files = script.FAILED_STARTS[name]
    with tempfile.TemporaryDirectory() as copy:
        for file in checkpoint.path.iterdir():
            if file.name in files:
                Path(copy, file.name).write_bytes(files[file.name](file.read_bytes()))
            else:
                Path(copy, file.name).symlink_to(file)
        worker = VllmWorker(small_setup(python, Checkpoint.from_folder(Path(copy)), "decode", disagg="never", **flags))
        try:
            worker.load()
        except StartupError as error:
            print(f"{name}: {error}", flush=True)
        else:
            raise SystemExit(f"vLLM has started with {flags or files}.")
        finally:
            worker.close()
    save_log(folder, name, worker._nodes._process.log.lines)


def save_log(folder, name, lines):
    """Without this machine's paths and name, and without the ends of lines that list a whole config."""
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", "".join(lines).replace(str(ROOT), "/src"))
    text = re.sub(r"/[^\s\"']*/(python3[\d.]*|site-packages)/", "/lib/", text)
    text = re.sub(r"/tmp/[\w-]+", "/tmp/x", text).replace(f"{Path.home()}/", "~/")
    (folder / f"{name}.log").write_text("".join(f"{line[:1000].rstrip()}\n" for line in text.splitlines()))


def main():
    parts = ["traffic", *script.FAILED_STARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    python, checkpoint = options.vllm_python, hub.fetch_checkpoint(SMOLLM, SMOLLM_REVISION)
    hub.fetch_weights(checkpoint)
    folder = RECORDINGS / check_vllm(python, needs_nixl=True).partition("+")[0]
    folder.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        with patch.object(process, "ChildLog", KillingLog if part == script.KILLED_START else KeptLog):
            if part == "traffic":
                record_traffic(python, checkpoint, folder)
            else:
                record_failed_start(python, checkpoint, folder, part)


if __name__ == "__main__":
    main()
