"""A cluster on the simulated engine, in threads: real HTTP and real sockets, and no Ray, so it starts in a moment."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace

from kvrelay.core.config import ServeConfig
from kvrelay.core.ports import held_port
from kvrelay.core.protocol.membership import FrontendMember, Member, Membership, Version
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.server.replica import Replica
from kvrelay.frontend.server.uvicorn_host import FrontendServer
from kvrelay.workers.sim.worker import SimWorker


@contextmanager
def sim_cluster(folder, ranks=1, **flags):
    """Yields its `url` and `port`, and its parts for tests that meddle. `flags` are fields of `ServeConfig`.

    Each member has `ranks` of the `workers` behind it, as its data-parallel ranks.
    """
    config = ServeConfig(**{"model": str(folder), "engine": "sim", "port": 0, "sim_token_ms": 0} | flags)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def on_loop(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    with ExitStack() as stack:
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        launch = prepare(stack.enter_context(held_port(config)))
        members, workers = [], []
        for _ in range(ranks * len(launch.roles)):
            worker = SimWorker(launch.worker_config, launch.checkpoint, launch.tokenizer_folder)
            blocks, limits = worker.size_pool(1)
            worker.start(blocks, "127.0.0.1", launch.secret)
            (thread := threading.Thread(target=worker.loop.run)).start()
            for undo in (worker.close, thread.join, worker.loop.stop):
                stack.callback(undo)
            workers.append(worker)
        for index, role in enumerate(launch.roles):
            first, *others = (worker.loop.address for worker in workers[index * ranks : (index + 1) * ranks])
            members.append(Member(f"w{index}", role, "ready", "127.0.0.1", 0, "sim", first, further_addresses=others))
        membership = Membership(members, [], [Version(limits=limits)])

        async def start():
            model = launch.config, launch.checkpoint, launch.tokenizer_folder
            models = [ServedModel(*model, adapters=launch.adapters) for _ in range(config.frontends)]
            replicas = [Replica(f"f{index}", "127.0.0.1", model, launch.secret) for index, model in enumerate(models)]
            seats = [
                FrontendMember(it.name, "127.0.0.1", 0, "ready", 0, it.peer_address, None, it.limits_address)
                for it in replicas
            ]
            membership.frontends = seats
            for replica in replicas:
                replica.set_membership(deepcopy(membership))
                frontends.append(FrontendServer(replica))
                await frontends[-1].wait_until_connected()

        async def publish():
            for frontend in frontends:
                frontend.replica.set_membership(deepcopy(membership))

        def stop_frontends():
            while frontends:
                on_loop(frontends.pop().drain())

        def restart_frontends():
            stop_frontends()
            on_loop(start())

        frontends, port = [], launch.config.port
        stack.callback(stop_frontends)
        restart_frontends()
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{port}",
            port=port,
            restart_frontends=restart_frontends,
            launch=launch,
            workers=workers,
            frontends=frontends,
            on_loop=on_loop,
            membership=membership,
            publish=lambda: on_loop(publish()),  # After a change to `membership`.
        )
