"""Real engines joined in memory, in virtual time. Tests decide when each message, read and step happens."""

import queue
from collections import defaultdict, deque
from copy import copy

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.open_transport import open_transport
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.groups import ALL_FULL
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.tiers.copies import FromDisk, ToDevice, ToDisk, ToHost
from kvrelay.workers.engine.turn import Turn
from kvrelay.workers.sim.runner import ScriptedSequence, SimRunner
from tests.support.toy_model import ToyRunner, toy_embeddings

TIMEOUT_S = 10


class Node:
    """An engine, and the `Ports` of its turn. Every message passes through the real codec."""

    def __init__(
        self,
        rig,
        name,
        runner,
        block_size,
        max_step_tokens,
        max_num_seqs,
        transport,
        fingerprint,
        matchers,
        tiers,
        speculation,
        adapter_slots,
        images,
        fill_slot,
        encode,
    ):
        self.fill_slot, self.encode = fill_slot or getattr(runner, "fill_slot", None), encode or toy_embeddings
        self.name, self.runner, self.matchers = name, runner, matchers
        layout = getattr(runner.pool, "layout", None)  # A real runner's. The others' pools are lists.
        self.memory = runner.pool.blocks if layout else runner.pool
        self.transport = transport and open_transport(transport, self.memory, "127.0.0.1", b"secret", TIMEOUT_S)
        self.pool = BlockPool(len(runner.pool))
        hasher, groups = BlockHasher(b"secret", block_size), getattr(layout or runner, "groups", ALL_FULL)
        self.scheduler = Scheduler(self.pool, hasher, max_num_seqs, max_step_tokens, groups, adapter_slots, images)
        endpoint = self.transport.endpoint if transport else name.encode()
        identity = Identity({"transport": transport or "memory", **fingerprint}, endpoint, block_bytes=2**26)
        sequence_type = ScriptedSequence if isinstance(runner, SimRunner) else Sequence
        self.engine = Engine(self.scheduler, identity, TIMEOUT_S, lambda: rig.now, sequence_type, tiers, speculation)
        self.slots, self.files = {}, {}  # The toy model's blocks in host memory, and on disk by key.
        self.turn = Turn(self.engine, self, async_scheduling=rig.overlap)
        self.pending = deque()  # The steps in flight have run, and `end_step` tells the engine.
        self.steps = []  # Each as (start, end) pairs.
        self.launched = []  # The same, whole.
        self.matchers_behind = deque()  # For the test to answer.
        self.loads, self.encodings = deque(), deque()  # Of adapters and of images, not yet carried out.
        self.stops = 0
        self.prepares = True  # A test that turns this off answers them itself.
        self._rig = rig
        self._matchers_wanted = deque()

    def forward(self, step):
        self.steps.append([(chunk.start, chunk.end) for chunk in step])
        self.launched.append(step)
        self.runner.forward(step)

    def sample(self, step, histories):
        self.pending.append(self.runner.sample(step, histories))

    def reply(self, receiver, message):
        if receiver != b"frontend":
            self._rig.messages.append((self.name, receiver.decode(), wire.decode(wire.encode(message))))
        elif isinstance(message, wire.Outputs):
            for output in wire.decode(wire.encode(message)).outputs:
                self._rig.take_output(output)
        return True

    def send(self, peer, message):
        self.reply(peer.id.encode(), message)

    def read(self, read):
        self._rig.reads.append((self, read))

    def copy(self, order):
        self._rig.copies.append((self, order))

    def carry_out(self, order, *, is_full=False):
        """A file that is not there is a miss."""
        failed = []
        match order:
            case ToHost(_, blocks, slots):
                self.slots |= {slot: copy(self.memory[block]) for block, slot in zip(blocks, slots, strict=True)}
            case ToDevice(_, slots, blocks):
                for slot, block in zip(slots, blocks, strict=True):
                    self.memory[block] = copy(self.slots[slot])
            case ToDisk(_, files, dropped):
                for file in dropped:
                    self.files.pop(file.key, None)
                self.files |= {it.key: self.files.pop(it.key) for it in order.touched if it.key in self.files}
                failed = list(range(len(files))) if is_full else []
                self.files |= {} if is_full else {it.key: [self.slots[slot] for slot in it.slots] for it in files}
            case FromDisk(_, files):
                failed = [index for index, file in enumerate(files) if file.key not in self.files]
                for file in files:
                    self.slots |= zip(file.slots, self.files.get(file.key, ()), strict=False)
        self.engine.copy_ended(order.id, failed)

    def forget(self, endpoint):
        pass

    def load_adapter(self, load):
        self.loads.append(load)

    def encode_image(self, image):
        self.encodings.append(image)

    def stop_encoding(self):
        self.stops += 1

    def end_load(self, error=None):
        load = self.loads.popleft()
        if not error:
            self.fill_slot(*load)
        self.engine.adapter_loaded(load.slot, error)

    def end_encoding(self, failure=None):
        image = self.encodings.popleft()
        self.engine.image_encoded(failure or self.encode(image))

    def prepare(self):
        if prepared := self.prepares and bool(self.loads or self.encodings):
            self.end_load() if self.loads else self.end_encoding()
        return prepared

    def make_matcher(self, sequence):
        self._matchers_wanted.append(sequence)

    def advance_matcher(self, sequence, token):
        self.matchers_behind.append((sequence, token))

    def drop_matcher(self, sequence):
        pass

    def begin_step(self):
        self.turn.schedule()

    def end_step(self):
        if ended := bool(self.pending):
            self.engine.finish_step(self.pending.popleft().wait())
        return ended

    def make_matchers(self):
        """A node with no `matchers` leaves its grammars compiling."""
        made = bool(self.matchers and self._matchers_wanted)
        while self.matchers and self._matchers_wanted:
            sequence = self._matchers_wanted.popleft()
            self.engine.matcher_made(sequence, self.matchers.make(sequence.request))
        return made

    def step(self):
        self.turn.send()
        made = self.make_matchers() | self.prepare()
        self.begin_step()
        is_preparing = self.scheduler.adapters.loads or (self.scheduler.images and self.scheduler.images.wanted)
        return self.end_step() or made or bool(is_preparing or (self.prepares and (self.loads or self.encodings)))


class Rig:
    def __init__(self, overlap=True):
        self.overlap = overlap
        self.now = 0.0
        self.nodes = {}
        self.messages = deque()  # (sender, receiver, message), not yet delivered.
        self.reads = deque()  # (reader, read), not yet carried out.
        self.copies = deque()  # Likewise, between a node's tiers.
        self.tokens = defaultdict(list)
        self.sampled = defaultdict(list)  # The tokens that came from the engines, with their log probabilities.
        self.reports, self.finishes, self.errors, self.prompt_scores = {}, {}, {}, {}

    def add(
        self,
        name,
        runner=None,
        *,
        blocks=64,
        block_size=4,
        step_tokens=16,
        seqs=8,
        transport=None,
        fingerprint=None,
        matchers=None,
        tiers=None,
        speculation=None,
        adapter_slots=0,
        images=None,
        fill_slot=None,
        encode=None,
    ):
        runner = runner or ToyRunner(blocks, block_size)
        self.nodes[name] = Node(
            self,
            name,
            runner,
            block_size,
            step_tokens,
            seqs,
            transport,
            fingerprint or {},
            matchers,
            tiers,
            speculation,
            adapter_slots,
            images,
            fill_slot,
            encode,
        )
        return self.nodes[name]

    def submit(
        self, name, prompt, max_tokens, *, to="decode", via=None, output=(), salt="", order=(), marks=(), **params
    ):
        """`order` is the group, the choice's index and the age. A `donor` is asked for the whole prefix."""
        donor, token_s = params.pop("donor", None), params.pop("token_s", 0.0)
        plan = wire.FetchPlan(len(prompt) + len(output) if donor else 0, token_s, donor and wire.Peer(donor, donor))
        prediction = params.pop("prediction", ())
        adapter, images = params.pop("adapter", None), tuple(params.pop("images", ()))
        plan = replace(plan, is_decoder=donor == to)
        request = wire.Request(name, list(prompt), wire.SamplingParams(max_tokens, **params), list(output), 0, salt)
        request.order, request.resume_marks = wire.Order(*order), list(marks)
        request.prediction, request.adapter, request.images = list(prediction), adapter, images
        self.tokens[name] = list(output)
        self.nodes[to].engine.receive(b"frontend", wire.Submit(request, via and wire.Peer(via, via), plan))

    def cancel(self, name, to="decode"):
        self.nodes[to].engine.receive(b"frontend", wire.Cancel((name, 0)))

    def collect(self):
        """Empties the engines' outboxes."""
        for node in self.nodes.values():
            node.turn.send()

    def take_output(self, output):
        request = output.key[0]
        assert request not in self.finishes and output.position == len(self.tokens[request])
        self.tokens[request] += [token.id for token in output.tokens]
        self.sampled[request] += output.tokens
        self.reports[request] = output.report or self.reports.get(request)
        if output.prompt_scores:
            self.prompt_scores[request] = output.prompt_scores
        if output.finish:
            self.finishes[request] = output.finish
        if output.error:
            self.errors[request] = output.error

    def deliver(self, sender, receiver, message):
        engine = self.nodes[receiver].engine
        if isinstance(message, wire.ToExporter):
            engine.receive(sender.encode(), message)
        else:
            engine.receive_from_peer(wire.Peer(sender, sender), message)

    def deliver_all(self, drop=()):
        self.collect()
        delivered = bool(self.messages)
        while self.messages:
            if not isinstance((envelope := self.messages.popleft())[2], drop):
                self.deliver(*envelope)
            self.collect()
        return delivered

    def carry_out(self, node, read, error=None):
        if node.transport:
            ended = queue.Queue()
            node.transport.read(read, ended.put)
            error = ended.get(timeout=30)
        else:
            source = self.nodes[read.endpoint.decode()].memory
            for remote, local in zip(read.remote, read.local, strict=True):
                node.memory[local] = ["torn"] * len(source[remote]) if error else copy(source[remote])
        node.engine.read_ended(read.id, error)

    def run(self, *, reads=True, drop=(), hold=(), until=lambda: False):
        """Runs until nothing more happens without time passing. Copies of the types in `hold` stay open."""
        for _ in range(10_000):
            busy = False
            for node in self.nodes.values():
                busy |= node.step() | self.deliver_all(drop)
                if until():
                    return
            while reads and self.reads:
                self.carry_out(*self.reads.popleft())
                busy = True
            for node, order in [it for it in self.copies if not isinstance(it[1], hold)]:
                self.copies.remove((node, order))
                node.carry_out(order)
                busy = True
            if not busy:
                return
        raise AssertionError("the engines never settled")

    def wait(self, seconds):
        self.now += seconds
        for node in self.nodes.values():
            node.engine.tick()

    def assert_idle(self):
        for node in self.nodes.values():
            node.pool.check()
            status = node.engine.status()
            assert (status.running, status.waiting, status.pinned_blocks) == (0, 0, 0)

    def close(self):
        for node in self.nodes.values():
            if node.transport:
                node.transport.close()
