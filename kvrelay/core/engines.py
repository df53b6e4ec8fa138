"""The engines that `--engine` can name, and what each can do. Other code reads these abilities, and never the name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineAbilities:
    worker: str  # Its `WorkerInterface`, as "module:class". Only a worker's own process imports it.
    process_bytes: int  # What one of its processes takes for its libraries and a small tokenizer.
    loads_model: bool  # It needs a config.json of a supported architecture, and the weights.
    uses_devices: bool  # It computes on a GPU or on cores, which Ray must reserve.
    has_rank_actors: bool  # Each device of a worker has an actor. Otherwise one actor holds them all.
    moves_kv: bool  # Its hand-offs carry KV over a real link, whose speed can be measured.
    takes_scripts: bool  # It generates what a request's `sim_output` says.


ENGINES = {
    "torch": EngineAbilities(
        "kvrelay.workers.startup.worker:Worker",
        process_bytes=280 * 2**20,
        loads_model=True,
        uses_devices=True,
        has_rank_actors=True,
        moves_kv=True,
        takes_scripts=False,
    ),
    "sim": EngineAbilities(
        "kvrelay.workers.sim.worker:SimWorker",
        process_bytes=130 * 2**20,
        loads_model=False,
        uses_devices=False,
        has_rank_actors=False,
        moves_kv=False,
        takes_scripts=True,
    ),
}
