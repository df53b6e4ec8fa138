"""A router's real sockets, with the test as its worker."""

import asyncio
from contextlib import suppress

import zmq
import zmq.asyncio

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.membership import Member
from kvrelay.router.connections import Router

NAN = wire.Sample(1, float("nan"))
NOBODY = ("nobody", 0)
JUNK = [b"", b"\xc1", wire.encode(wire.Status())[:-1], b"\x93\xa6Cancel\x92\xa1a\x00" + b"\x91" * 100_000 + b"\x00"]
NONSENSE = [
    wire.Outputs([wire.Output(NOBODY, -1, [wire.Token(1)], "stop"), wire.Output(("first", 9), 0, [wire.Token(1)])]),
    wire.Progress([(NOBODY, -1)]),
    wire.CacheEvents(-1, [b""], [b"never stored"]),
    wire.CacheEvents(2**62, [b"x"], [b"x", b"x"], snapshot=True),
    wire.Submit(wire.Request("first", [], wire.SamplingParams(0))),
    wire.Cancel(("first", 0)),
    wire.Offer(NOBODY, 1, 0, [1]),
    wire.Status(),
    wire.Status(total_blocks=-1),
    wire.Status(total_blocks=8, running=-1),
    wire.Status(total_blocks=8, max_running=0),
    wire.Status(total_blocks=8, prefill=NAN, decode=NAN, link=NAN),
]


def test_junk_and_nonsense_from_a_worker_harm_no_request():
    async def run(worker):
        router, ends = Router(ServeConfig(model="m", worker_timeout_s=600), b"s"), asyncio.Queue()
        address = sockets.listen(worker, "127.0.0.1", b"s")
        router.set_members([Member("w0", "decode", "ready", address=address)])
        frontend, _ = await worker.recv_multipart()
        await worker.send_multipart([frontend, wire.encode(wire.Status(total_blocks=8))])
        while not router.dispatcher.fleet.open["decode"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

        for name in ("first", "second"):
            request = wire.Request(name, [1], wire.SamplingParams(1))
            state = router.dispatcher.submit(request, lambda *end: ends.put_nowait(end), ends.put_nowait)
            answer = wire.Outputs([wire.Output(request.key, 0, [wire.Token(7)], "length", wire.Report(0, 0))])
            for frame in (*JUNK, *map(wire.encode, (*NONSENSE, answer))):
                await worker.send_multipart([frontend, frame])
            assert await ends.get() == ([wire.Token(7)], "length") and state.migrations == 0
            router.dispatcher.tick()
        router.close()

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as worker:
        asyncio.run(asyncio.wait_for(run(worker), 30))


def test_another_program_on_a_dead_workers_port_stops_no_heartbeat_to_the_others():
    async def greet_in_another_protocol(reader, writer):
        writer.write(bytes(64))
        with suppress(ConnectionError):
            await reader.read()
        writer.close()

    async def run(worker):
        async with await asyncio.start_server(greet_in_another_protocol, "127.0.0.1", 0) as other:
            router = Router(ServeConfig(model="m", worker_timeout_s=1), b"s")
            taken = f"tcp://127.0.0.1:{other.sockets[0].getsockname()[1]}"
            addresses = {"dead": taken, "alive": sockets.listen(worker, "127.0.0.1", b"s")}
            members = [Member(name, "decode", "ready", address=address) for name, address in addresses.items()]
            router.set_members(members)
            try:
                for _ in range(4):
                    assert isinstance(wire.decode((await worker.recv_multipart())[1]), wire.Subscribe)
            finally:
                router.close()

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as worker:
        asyncio.run(asyncio.wait_for(run(worker), 20))
