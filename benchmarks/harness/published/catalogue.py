"""Reads the YAML files beside it. They owe nothing to kvrelay's loader, as they are the check on it.

They were transcribed by a model, and a comment gives each entry's sources. An entry has:

    config            config.json, less some fields that only training or a vision tower reads. A list with an item for
                      each layer is given as the pattern that repeats.
    hf_quant_config   That file, if there is one.
    processor         The image processor's files, by name, with only the settings that sizes depend on. An entry that
                      has them is served with its vision tower.
    tensors           Names, which nest, down to a dtype and a shape. `(a|b)` is each of them, `(0-9)` each of those
                      numbers, `(1-9/4)` every fourth from 1, and `(0-9 but 1-9/4)` the others.
    totals            The source's count of tensors, or of their values, which the list must add up to.
    ranks             A tensor-parallel size at which it fits H100s.
    kept_layers       A few layers that have every kind. The last one's MLP sees only the rows that are sampled.
    when_cut          What else changes in the text model's config, and in `tensors_when_cut`, if only those are left.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

_BY_LAYER = ("layer_types", "attn_type_list")
_CHOICE = re.compile(r"\(([^()]*)\)")
_RANGE = re.compile(r"(\d+)-(\d+)(?:/(\d+))?")
_TEXT_LAYER = re.compile(r"((?:(?:model|language_model|backbone)\.)+layers\.)(\d+)(.*)")
_EXPERTS = re.compile(r"(?<=experts\.)(\(?)0-\d+")


class Header(NamedTuple):
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Files:
    """What a checkpoint's folder holds."""

    config: dict[str, Any]
    tensors: dict[str, Header] | None = None  # None: the weights are random.
    hf_quant_config: dict[str, Any] | None = None
    processor: dict[str, Any] = field(default_factory=dict)

    @property
    def text_config(self) -> dict[str, Any]:
        text: dict[str, Any] = self.config.get("text_config", self.config)
        return text


@dataclass(frozen=True, slots=True)
class Published:
    config: dict[str, Any]
    tensors: dict[str, Any]
    kept_layers: list[int]
    hf_quant_config: dict[str, Any] | None = None
    processor: dict[str, Any] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    ranks: int = 1
    when_cut: dict[str, Any] = field(default_factory=dict)
    tensors_when_cut: dict[str, Any] = field(default_factory=dict)

    def whole(self, *, one_expert: bool = False) -> Files:
        """`one_expert`: of the experts that are stored apart, only each layer's first is listed."""
        rows = [(_EXPERTS.sub(r"\g<1>0", name) if one_expert else name, it) for name, it in _rows(self.tensors)]
        layers = range(Files(self.config).text_config["num_hidden_layers"])
        return Files(self._config_of(list(layers), {}), _expanded(rows), self.hf_quant_config)

    def cut(self) -> Files:
        """With only `kept_layers`, numbered from 0."""
        tensors, places = {}, {str(layer): place for place, layer in enumerate(self.kept_layers)}
        for name, header in _expanded([*_rows(self.tensors), *_rows(self.tensors_when_cut)]).items():
            if not (layer := _TEXT_LAYER.match(name)):
                tensors[name] = header
            elif layer[2] in places:
                tensors[f"{layer[1]}{places[layer[2]]}{layer[3]}"] = header
        return Files(self._config_of(self.kept_layers, self.when_cut), tensors, self.hf_quant_config, self.processor)

    def _config_of(self, layers: list[int], changes: dict[str, Any]) -> dict[str, Any]:
        text = Files(self.config).text_config
        lists = {key: [text[key][layer % len(text[key])] for layer in layers] for key in _BY_LAYER if key in text}
        text = {**text, **lists, "num_hidden_layers": len(layers), **changes}
        return self.config | {"text_config": text} if "text_config" in self.config else text


@cache
def catalogue() -> dict[str, Published]:
    files = (yaml.safe_load(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.yaml")))
    return {name: Published(**entry) for file in files for name, entry in file.items()}


def _rows(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Header]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{key}.")
        else:
            dtype, *shape = value.split()
            yield prefix + key, Header(dtype, tuple(map(int, shape)))


def _expanded(rows: Iterable[tuple[str, Header]]) -> dict[str, Header]:
    tensors = {}
    for pattern, header in rows:
        parts = [_choices(part) if index % 2 else [part] for index, part in enumerate(_CHOICE.split(pattern))]
        tensors.update(dict.fromkeys(map("".join, product(*parts)), header))
    return tensors


def _choices(text: str) -> list[str]:
    wanted, _, others = text.partition(" but ")
    names = []
    for choice in wanted.split("|"):
        if found := _RANGE.search(choice):
            numbers = range(int(found[1]), int(found[2]) + 1, int(found[3] or 1))
            names += [choice.replace(found[0], str(number)) for number in numbers]
        else:
            names.append(choice)
    left_out = _choices(others) if others else []
    return [name for name in names if name not in left_out]
