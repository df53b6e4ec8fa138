"""Chooses the pools' sizes from what the workers measure.

The measured latency and queues say when to act. Where to go follows from the demand, which is the same at any split,
so one change can move several workers and does not bring on the next.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.wire import Status
from kvrelay.deploy.autoscaling.demand import LONGEST_WINDOW_S, Demand, Gauge
from kvrelay.deploy.autoscaling.resizing import ROLES, Sizes, pool_of
from kvrelay.deploy.autoscaling.utilisation import pressure_of, utilisation_of

OBSERVE_INTERVAL_S = 1.0

# Levels of utilisation.
_TIGHT = 0.9  # Above this at the best split, devices are added.
_EASY = 0.75  # Devices are added or removed to come to this.
_GAIN = 0.92  # Another split must bring the utilisation down to this share.
_GAIN_TO_TURN = 0.85  # Or to this, if it would reverse the last change.

_MOST_CAUTION = 2.0
_CAUTION_HALF_LIFE_S = 1800.0

_WINDOW_S = 10.0
_RESTART_WINDOW_S = 40.0  # If a change of role is a restart.
_REGRET_S = 120.0  # A change that is undone sooner than this counts as flapping.
_CALM_S = 300.0  # Before devices are given up or asked for again, and before a lengthened window is halved.
_QUICK_DRAIN_S = 5.0
_ABSENT_S = 30.0  # A worker that has not served for this long is left out of the split.


def keeps_workers(config: ServeConfig) -> bool:
    """Whether any worker can change its role without a restart."""
    prefill = config.devices_of("prefill"), config.prefill_resources, config.prefill_labels
    decode = config.devices_of("decode"), config.decode_resources, config.decode_labels
    return config.abilities.changes_role and prefill == decode


class Planner:
    def __init__(self, config: ServeConfig, clock: Callable[[], float]) -> None:
        self._config = config
        self._clock = clock
        self._gauge = Gauge()
        self._window_s = self._least_window_s = _WINDOW_S if keeps_workers(config) else _RESTART_WINDOW_S
        self._observed_at = self._window_set_at = self._all_needed_at = clock()
        self._most_needed = 0  # The most devices that were needed since `_all_needed_at`.
        self._caution = 1.0  # A factor on the utilisation, raised when targets are missed below 1.
        self._asked = 0  # The devices that the last change asked for.
        self._refused_at = -inf  # When a new worker last failed to join.
        self._absent_since: dict[str, float] = {}
        self._wished: tuple[float, tuple[int, ...]] | None = None  # Since when, and each pool's direction.
        self._changed: tuple[float, tuple[int, ...]] = -inf, (0, 0)

    def observe(self, workers: Sequence[tuple[Member, Status]], load_s: float = 0.0) -> Sizes | None:
        """Takes every member with its latest status, each `OBSERVE_INTERVAL_S`. Returns new sizes, or None.

        `load_s` is how long a worker takes to load.
        """
        now, (fewest, most) = self._clock(), self._config.device_bounds
        self._caution **= 0.5 ** ((now - self._observed_at) / _CAUTION_HALF_LIFE_S)
        self._observed_at = now
        self._gauge.read(now, workers)
        self._absent_since = {
            member.id: self._absent_since.get(member.id, now)
            for member, _ in workers
            if member.state in ("starting", "lost")
        }
        if now - self._window_set_at >= max(_CALM_S, 4 * self._window_s):
            self._window_s, self._window_set_at = max(self._least_window_s, self._window_s / 2), now
        members = [member for member, _ in workers]
        sizes, demand = _count(members), self._gauge.demand(self._window_s)
        devices = self._config.count_devices(*sizes)
        if devices < self._asked:  # A new worker was dropped. One that only restarts would still count.
            self._asked, self._refused_at = devices, now
        if not (fewest <= devices <= most and self._has_minimums(sizes)):
            demand = demand or Demand()
            return self._best(demand, sizes, min(max(devices, fewest), most)) or self._best(demand, sizes, most)
        return self._confirm(sizes, self._wish(demand, members, sizes) if demand else None, load_s)

    def _wish(self, demand: Demand, members: list[Member], sizes: Sizes) -> Sizes | None:
        now, config = self._observed_at, self._config
        devices = config.count_devices(*sizes)
        pressure, utilisation = pressure_of(demand, config), utilisation_of(demand, config, sizes)
        settled_for_s = now - self._changed[0] if all(member.state == "ready" for member in members) else 0
        if pressure > 1 and utilisation and settled_for_s > _REGRET_S:
            self._caution = max(self._caution, min(_MOST_CAUTION, 1 / utilisation))
        # What is served cannot exceed the capacity. The growth of the queues shows the rest.
        scale = self._caution * (1 + min(demand.unserved, 3))
        needed = self._devices_for(demand, sizes, _EASY / scale)
        if pressure > 0.5 or needed >= devices:
            self._all_needed_at, self._most_needed = now, 0
        else:
            self._most_needed = max(self._most_needed, needed)
        if now - self._all_needed_at >= _CALM_S:
            return self._best(demand, sizes, self._most_needed)
        if pressure <= 0.5:
            return None
        best = self._best(demand, sizes, devices) or sizes
        may_grow = now - self._refused_at >= _CALM_S
        if may_grow and needed > devices and utilisation_of(demand, config, best) * scale > _TIGHT:
            return self._best(demand, sizes, needed)
        absent = [member for member in members if now - self._absent_since.get(member.id, now) >= _ABSENT_S]
        moving = _count([member for member in members if member.next_role])
        if absent and keeps_workers(config):
            return None if any(moving) else self._around(demand, sizes, _count(absent))
        directions = _directions(sizes, best)
        gain = _GAIN_TO_TURN if _opposed(directions, self._changed[1]) else _GAIN
        # While workers drain, the figures show a smaller cluster, which is no reason to turn back.
        if utilisation_of(demand, config, best) >= gain * utilisation or _opposed(directions, moving):
            return None
        return self._step(demand, sizes, best, sum(moving))

    def _step(self, demand: Demand, sizes: Sizes, best: Sizes, moving: int) -> Sizes:
        """Limits a move towards `best` to the decode workers that are spare, since their drain may be long."""
        config = self._config
        if config.disagg != "auto" or config.drain_timeout_s <= _QUICK_DRAIN_S or not keeps_workers(config):
            return best
        spare = int(sum(sizes) - moving - demand.prompts - demand.streams - demand.room)
        decode = max(best.decode, sizes.decode - max(0 if moving else 1, spare))
        return Sizes(sum(best) - decode, decode)

    def _around(self, demand: Demand, sizes: Sizes, absent: Sizes) -> Sizes | None:
        """Splits the workers that serve. A pool gives up its absent ones first, so they go to the one that grows."""
        config, serving = self._config, Sizes(sizes.prefill - absent.prefill, sizes.decode - absent.decode)
        best = self._best(demand, serving, config.count_devices(*serving), fewest=0)
        present = utilisation_of(demand, config, serving)
        if best is None or utilisation_of(demand, config, best) >= _GAIN * present:
            return None
        if best.prefill > serving.prefill:
            return Sizes(best.prefill + sum(absent), best.decode)
        return Sizes(best.prefill, best.decode + sum(absent))

    def _confirm(self, sizes: Sizes, wish: Sizes | None, load_s: float) -> Sizes | None:
        """Accepts sizes that were wanted for a quarter of the window. Undoing a recent change doubles it first."""
        now = self._observed_at
        if wish is None or wish == sizes:
            self._wished = None
            return None
        directions = _directions(sizes, wish)
        if self._wished is None or _opposed(self._wished[1], directions):
            self._wished = now, directions
        config, patience_s = self._config, self._window_s / 4
        # A worker that is given up is missing for a whole load. That pays only if the shift lasts about as long.
        if not config.abilities.changes_role and config.count_devices(*wish) <= config.count_devices(*sizes):
            patience_s = max(patience_s, load_s if min(directions) < 0 else 0)
        if now - self._wished[0] < patience_s:
            return None
        self._wished, (changed_at, last) = None, self._changed
        regrets = _opposed(last, directions) and now - changed_at < max(_REGRET_S, 2 * self._window_s)
        if regrets and self._window_set_at <= changed_at:
            self._window_s, self._window_set_at = min(2 * self._window_s, LONGEST_WINDOW_S), now
            return None
        self._changed, self._window_set_at, self._all_needed_at, self._most_needed = (now, directions), now, now, 0
        self._asked = config.count_devices(*wish)
        return wish

    def _devices_for(self, demand: Demand, sizes: Sizes, utilisation: float) -> int:
        """The fewest devices that reach this utilisation, within the bounds and at most four times as many as now."""
        config = self._config
        fewest, most = config.device_bounds
        counts = range(fewest, min(most, 4 * config.count_devices(*sizes)) + 1)

        def is_enough(devices: int) -> bool:
            best = self._best(demand, sizes, devices)
            return best is not None and utilisation_of(demand, config, best) <= utilisation

        return counts[bisect_left(counts, True, hi=len(counts) - 1, key=is_enough)]

    def _best(self, demand: Demand, sizes: Sizes, devices: int, fewest: int | None = None) -> Sizes | None:
        """The split of up to so many devices with the least utilisation. Among equals, the one most like `sizes`."""
        config = self._config
        fewest = config.device_bounds[0] if fewest is None else fewest
        splits = (
            Sizes(prefill, (devices - config.count_devices(prefill, 0)) // config.devices_of("decode"))
            for prefill in range(devices // config.devices_of("prefill") + 1)
        )
        allowed = (split for split in splits if self._has_minimums(split) and config.count_devices(*split) >= fewest)

        def cost(it: Sizes) -> tuple[float, int]:
            return utilisation_of(demand, config, it), abs(it.prefill * sizes.decode - it.decode * sizes.prefill)

        return min(allowed, key=cost, default=None)

    def _has_minimums(self, sizes: Sizes) -> bool:
        return sizes.prefill >= self._config.min_prefill and sizes.decode >= self._config.min_decode


def _count(members: list[Member]) -> Sizes:
    pools = Counter(map(pool_of, members))
    return Sizes(*(pools[role] for role in ROLES))


def _directions(before: Sizes, after: Sizes) -> tuple[int, ...]:
    return tuple((new > old) - (new < old) for old, new in zip(before, after, strict=True))


def _opposed(these: tuple[int, ...], those: tuple[int, ...]) -> bool:
    return any(this * that < 0 for this, that in zip(these, those, strict=True))
