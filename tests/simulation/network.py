"""ZeroMQ's DEALER and ROUTER sockets, on a network that may lose, delay and repeat what passes the real codec."""

from itertools import count
from math import inf

from kvrelay.core.protocol import wire

_RECONNECT_S = 0.1


class Network:
    def __init__(self, world, latency_s):
        self.world = world
        self.latency_s = latency_s
        self.listeners = {}  # By address, the workers that are alive.
        self.connections = {}  # By identity, those that are open.
        self.meddle = None  # Given a message, its sender and its receiver, returns an extra delay for each copy.
        self.identities = count()

    def reply(self, identity, message):
        """False if the connection is known to be closed."""
        if connection := self.connections.get(identity):
            connection.carry(message, to_server=False)
        return connection is not None

    def hang_up(self, process, *, linger=False):
        self.listeners.pop(process.address, None)
        for connection in list(self.connections.values()):
            if process in (connection.server, connection.link.owner):
                connection.cut(linger=linger)


class Connection:
    def __init__(self, network, link, server):
        self.link, self.server = link, server
        self.identity = f"{link.owner.name}#{next(network.identities)}".encode()
        self._network, self._world = network, network.world
        self._busy_until = [0.0, 0.0]  # In each direction. Undisturbed messages keep their order.
        self._closes_at = inf
        network.connections[self.identity] = self

    def carry(self, message, *, to_server):
        network, world = self._network, self._world
        arrival = max(self._busy_until[to_server], world.now + network.latency_s * world.rng.random()) + 1e-7
        self._busy_until[to_server] = arrival
        frame = wire.encode(message)
        ends = (self.link.owner, self.server) if to_server else (self.server, self.link.owner)
        for delay in network.meddle(message, *ends) if network.meddle else (0.0,):
            world.after(arrival - world.now + delay, self._arrive, frame, to_server)

    def cut(self, *, linger=False):
        """Some of what is on its way still arrives. With `linger`, all of it does."""
        world = self._world
        if self._closes_at == inf:
            delay = self._network.latency_s * (1.01 if linger else world.rng.random())
            self._closes_at = world.now + delay
            world.after(delay, self._close)

    def _close(self):
        del self._network.connections[self.identity]
        self.link.broke()

    def _arrive(self, frame, to_server):
        if self._world.now >= self._closes_at:
            return
        if to_server:
            self.server.do(self.server.take_request, self.identity, frame)
        else:
            self.link.owner.do(self.link.take, frame)


class Link:
    """A DEALER. It connects again after a break, and the worker then knows it by another identity."""

    def __init__(self, network, owner, address, on_message, on_break, *, reports_refusal=False):
        self.owner, self.address = owner, address
        self._network = network
        self._on_message, self._on_break = on_message, on_break
        self._is_open = True
        self._connection = None
        self._unsent = []
        self._connect()
        if reports_refusal and not self._connection:
            owner.after(network.latency_s, self._report_break)

    def send(self, message):
        if self._connection:
            self._connection.carry(message, to_server=True)
        else:
            self._unsent.append(wire.decode(wire.encode(message)))

    def take(self, frame):
        if self._is_open:
            self._on_message(wire.decode(frame))

    def broke(self):
        self._connection = None
        self.owner.after(0.001, self._report_break)
        self.owner.after(_RECONNECT_S, self._connect)

    def close(self):
        self._is_open = False
        if self._connection:
            self._connection.cut()

    def _report_break(self):
        if self._is_open:
            self._on_break()

    def _connect(self):
        if self._is_open and (server := self._network.listeners.get(self.address)):
            self._connection = Connection(self._network, self, server)
            unsent, self._unsent = self._unsent, []
            for message in unsent:
                self.send(message)


def describe(message):
    """One line for a trace, or None for a heartbeat."""
    match message:
        case wire.Status() | wire.Subscribe(snapshot=False):
            return None
        case wire.Submit(request, peer, plan):
            donor = f" from {plan.donor.id}" if plan.donor else ""
            return f"Submit {_describe_request(request)}" + (f" via {peer.id}" if peer else "") + donor
        case wire.Pull(key, _, first_block):
            return f"Pull {key} from block {first_block}"
        case wire.Prefill(request, first_block):
            return f"Prefill {_describe_request(request)} from block {first_block}"
        case wire.Outputs(outputs):
            parts = (f"{o.key} at {o.position} {[t.id for t in o.tokens]} {o.finish or ''}".strip() for o in outputs)
            return f"Outputs {'; '.join(parts)}"
        case wire.CacheEvents(number, stored, removed, snapshot):
            return f"{'Snapshot' if snapshot else 'CacheEvents'} {number} +{len(stored)} -{len(removed)}"
        case wire.Offer(key, lease, first_block, blocks, first):
            return f"Offer {key} lease {lease} from block {first_block} {blocks}" + (" and a token" if first else "")
        case wire.Hello() | wire.Welcome():
            return type(message).__name__
    return repr(message)


def _describe_request(request):
    return f"{request.key} of {len(request.prompt)}+{len(request.output)} tokens"
