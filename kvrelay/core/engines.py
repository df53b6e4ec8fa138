"""The engines that `--engine` can name, and what each can do. Other code reads these abilities, and never the name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineAbilities:
    worker: str  # Its `WorkerInterface`, as "module:class". Only a worker's own process imports it.
    process_bytes: int  # What one of its processes takes for its libraries and a small tokenizer.
    loads_model: bool  # It needs a config.json, and the weights.
    is_native: bool  # It runs kvrelay's own model code, in the actors' processes.
    uses_devices: bool  # It computes on a GPU or on cores, which Ray must reserve.
    follower: str  # Its `FollowerInterface`, for each device after a worker's first. Empty: one actor holds them all.
    moves_kv: bool  # Its hand-offs go through kvrelay's own transports, whose speed can be measured.
    changes_role: bool  # A worker can move to the other pool without a restart.
    takes_scripts: bool  # It generates what a request's `sim_output` says.
    tier_fields: tuple[str, ...]  # The settings of the host and disk tiers that it takes.
    tier_advice: str = ""  # For a user who gives another.

    @property
    def has_rank_actors(self) -> bool:
        return bool(self.follower)


ENGINES = {
    "torch": EngineAbilities(
        "kvrelay.workers.startup.worker:Worker",
        process_bytes=280 * 2**20,
        loads_model=True,
        is_native=True,
        uses_devices=True,
        follower="kvrelay.workers.startup.follower:Follower",
        moves_kv=True,
        changes_role=True,
        takes_scripts=False,
        tier_fields=("kv_host_gb", "kv_host_blocks", "kv_disk_dir", "kv_disk_gb"),
    ),
    "sim": EngineAbilities(
        "kvrelay.workers.sim.worker:SimWorker",
        process_bytes=130 * 2**20,
        loads_model=False,
        is_native=False,
        uses_devices=False,
        follower="",
        moves_kv=False,
        changes_role=True,
        takes_scripts=True,
        tier_fields=("kv_host_blocks",),
        tier_advice="Its blocks have no bytes, so it takes only --kv-host-blocks.",
    ),
    "vllm": EngineAbilities(
        "kvrelay.workers.vllm.worker:VllmWorker",
        process_bytes=1500 * 2**20,  # With vLLM's own processes.
        loads_model=True,
        is_native=False,
        uses_devices=True,
        follower="kvrelay.workers.vllm.follower:VllmFollower",
        moves_kv=False,
        changes_role=False,
        takes_scripts=False,
        tier_fields=(),
        tier_advice="For vLLM's own offloading, give --disagg never, and --kv-offloading-size in --vllm-args.",
    ),
}
