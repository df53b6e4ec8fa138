"""A model's files on disk, and the facts in them that need no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.core.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    path: Path
    revision: str  # The hub's commit. Empty for a folder.
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def from_folder(
        cls, path: Path, name: str | None = None, revision: str = "", *, needs_config: bool = True
    ) -> "Checkpoint":
        name, config = name or str(path), path / "config.json"
        if needs_config and not config.is_file():
            raise StartupError(f"{name} has no config.json, so it is not a transformers checkpoint.")
        generation = path / "generation_config.json"
        generation_config = read_json(generation) if generation.is_file() else {}
        return cls(name, path, revision, read_json(config) if config.is_file() else {}, generation_config)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint nests."""
        return self.config | (self.config.get("text_config") or {})

    @property
    def stop_token_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for source in (self.generation_config, self.config, self.text_config):
            value = source.get("eos_token_id")
            ids.update(i for i in (value if isinstance(value, list) else [value]) if type(i) is int)
        return frozenset(ids)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The publisher's values for the sampling fields that a request leaves out."""
        config = self.generation_config
        defaults: dict[str, Any] = {}
        for key, (lowest, highest) in _SAMPLING_RANGES.items():
            if (value := config.get(key)) is None:
                continue
            if not (isinstance(value, int | float) and lowest <= value <= highest):
                raise StartupError(f"generation_config.json of {self.name} has an impossible {key}: {value!r}.")
            defaults[key] = int(value) if key == "top_k" else float(value)
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        return defaults

    def weight_files(self) -> list[str]:
        """The safetensors files that make up the model. Some repositories hold a second copy beside them."""
        if (self.path / WEIGHTS_INDEX).is_file():
            return sorted(set(read_json(self.path / WEIGHTS_INDEX).get("weight_map", {}).values()))
        return [WEIGHTS_FILE]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"Cannot read {file}: it does not hold a JSON object.")
    return content
