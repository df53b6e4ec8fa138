"""Turns a replay's sizes and speeds in GB into the pool's blocks and their seconds."""

from collections.abc import Callable

from kvrelay.benchmarks.replay.profile import Profile
from kvrelay.benchmarks.replay.settings import DEFAULT_TOKEN_BYTES, ReplaySettings
from kvrelay.benchmarks.replay.timing import Tiers
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.errors import StartupError

_SPEED_FLAGS = ("host_gb_per_s", "disk_gb_per_s", "link_gb_per_s")
_MOST_HOST_BLOCKS = 2**24  # Their books take about 1 GB for each worker, even while they are empty.


def size_tiers(
    settings: ReplaySettings, config: ServeConfig, profile: Profile | None, warn: Callable[[str], None]
) -> Tiers:
    """`--kv-host-blocks` and a token's bytes count every attention layer, which takes `attention_share` blocks."""
    share = profile.attention_share if profile else 1
    state_blocks = profile.layer_groups(config.block_size).state_blocks if profile else 0
    block_bytes = max(1, round(_token_bytes(settings, config, profile, warn) * config.block_size / share))

    def blocks_in(field: str, gb: float | None) -> int:
        blocks = int((gb or 0) * 1e9) // block_bytes
        if gb and blocks <= state_blocks:
            least = (state_blocks + 1) * block_bytes
            raise StartupError(f"{flag_name(field)} {gb:g} is less than the {least:,} bytes of one block of tokens.")
        return blocks

    host_blocks = blocks_in("kv_host_gb", config.kv_host_gb)
    if config.kv_host_blocks:
        host_blocks = int(config.kv_host_blocks * share) + state_blocks
    if host_blocks > _MOST_HOST_BLOCKS:
        raise StartupError(
            f"{flag_name('kv_host_blocks' if config.kv_host_blocks else 'kv_host_gb')} gives each worker "
            f"{host_blocks:,} blocks, and a replay takes at most {_MOST_HOST_BLOCKS:,}. Use fewer and larger blocks."
        )
    disk_blocks = blocks_in("kv_disk_gb", config.kv_disk_gb or config.disk_bytes / 1e9)
    host_s, disk_s = (block_bytes / 1e9 / speed for speed in (settings.host_gb_per_s, settings.disk_gb_per_s))
    link_s = settings.link_gb_per_s and block_bytes / 1e9 / settings.link_gb_per_s
    return Tiers(host_blocks, disk_blocks, block_bytes, host_s, disk_s, link_s)


def _token_bytes(
    settings: ReplaySettings, config: ServeConfig, profile: Profile | None, warn: Callable[[str], None]
) -> int:
    if known := settings.kv_token_bytes or (profile.token_bytes if profile else DEFAULT_TOKEN_BYTES):
        return known
    advice = "Give --kv-token-bytes, or run `kvrelay profile` again."
    in_gb = [name for name in ("kv_host_gb", "kv_disk_gb", "kv_disk_dir") if getattr(config, name)]
    if in_gb := in_gb + [name for name in _SPEED_FLAGS if name in settings.model_fields_set]:
        raise StartupError(f"{flag_name(in_gb[0])} needs a token's KV size, which {settings.profile} lacks. {advice}")
    if config.kv_host_blocks:
        warn(f"{settings.profile} lacks a token's KV size, so the host's copies are timed as Llama 3.1 8B's. {advice}")
    return DEFAULT_TOKEN_BYTES
