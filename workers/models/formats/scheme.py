"""How a checkpoint's weights are quantised, and which modules that applies to. It needs no torch."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from kvrelay.workers.tensors.shard import Shard, ShardSlice

# The lists in a config may name modules as an older version of transformers did, and not as the files do.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.", "language_model.model.", "backbone.")
_ALIGNMENT = 32  # Of a rank's inputs, where the format has no groups.
_MOST_IMBALANCE = 1.125  # The largest rank's part over the mean, above which groups are split.


@dataclass(frozen=True, slots=True)
class Scheme:
    element: Literal["int8", "int4", "fp8", "fp4"]
    group: int = 0  # The inputs that share a scale. 0: all of them.
    block_rows: int = 1  # The outputs that share one, on disk.
    # torch's name. Stored scales keep their own, so this only tells MXFP4 from NVFP4, and sizes random weights.
    scale_dtype: str = "float32"
    has_zeros: bool = False
    fp8_inputs: bool = False
    packing: Literal["awq", "gptq", "gptq_v2"] | None = None  # Of `qweight`.

    @property
    def bits(self) -> int:
        return 8 if self.element in ("int8", "fp8") else 4

    @property
    def is_nvfp4(self) -> bool:
        return self.scale_dtype == "float8_e4m3fn"


class Modules:
    """A list of modules from a config. A name or a glob also stands for what is inside that module."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry[3:]))
            elif "*" in entry:
                self._patterns.append(re.compile(f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"))
            else:
                self._names.add(_bare(entry))

    def __contains__(self, module: str) -> bool:
        bare = _bare(module)
        # Experts that are stored together are still listed one by one.
        forms = {bare, re.sub(r"\.experts\.(gate|down)(_up)?_proj$", r".experts.0.\1_proj", bare)}
        return any(map(self._has, forms))

    def _has(self, bare: str) -> bool:
        words = bare.split(".")
        runs = (".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2))
        if self._names and not self._names.isdisjoint(runs):
            return True
        return any(pattern.match(prefix + bare) for pattern in self._patterns for prefix in _PREFIXES)


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    rules: list[tuple[Modules, Scheme]]  # The first that has a module applies. Empty if only the KV is quantised.
    skipped: Modules

    def listed(self, module: str) -> Scheme | None:
        """By the lists alone, for a model with no tensors. None: it is plain."""
        return None if module in self.skipped else next((it for names, it in self.rules if module in names), None)

    def stored(self, module: str, fits: Callable[[Scheme], bool]) -> Scheme | None:
        """For a module whose tensors are quantised. The lists count only if several schemes fit the tensors."""
        rules = [(names, scheme) for names, scheme in self.rules if fits(scheme)]
        if len({scheme for _, scheme in rules}) == 1:
            return rules[0][1]
        return next((scheme for names, scheme in rules if module in names), None)

    def cut(self, width: int, shard: Shard) -> ShardSlice:
        """At the edges of groups, or of halves or quarters of them if whole groups would load the ranks unevenly."""
        unit = math.lcm(_ALIGNMENT, *(scheme.group or 1 for _, scheme in self.rules))
        while unit > 1:
            units = math.ceil(width / unit)
            if units >= shard.size and math.ceil(units / shard.size) * unit <= _MOST_IMBALANCE * width / shard.size:
                break
            unit //= 2
        start, stop, _ = shard.slice_of(math.ceil(width / unit)).times(unit)
        return ShardSlice(start, min(stop, width), width)


def _bare(name: str) -> str:
    return re.sub(r"^((model|language_model|backbone)\.)+", "", name)
