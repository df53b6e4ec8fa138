"""A model's files on disk, and the facts in them that need no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.core.checkpoints import other_formats
from kvrelay.core.checkpoints.generation_config import MODEL_CONFIG_FIELDS, GenerationConfig
from kvrelay.core.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
QUANT_CONFIG = "hf_quant_config.json"  # modelopt's, which may be all that declares a format.

_NESTING_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_MERGE_ADVICE = "To serve the adapter, give its base model and --lora-modules NAME=PATH."


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    path: Path
    revision: str  # The hub's commit. Empty for a folder.
    config: dict[str, Any]
    generation_config: dict[str, Any] | None  # None if there is no such file.
    takes_other_formats: bool = False  # Its engine is vLLM, which also reads what `other_formats` lists.
    has_mistral_config: bool = False  # `config` is from params.json, as there is no config.json.

    @classmethod
    def from_folder(
        cls,
        path: Path,
        name: str | None = None,
        revision: str = "",
        *,
        needs_config: bool = True,
        takes_other_formats: bool = False,
    ) -> "Checkpoint":
        name, config, mistral_config = name or str(path), path / "config.json", path / other_formats.MISTRAL_CONFIG
        settings = read_json(config) if config.is_file() else {}
        if is_mistrals := not config.is_file() and mistral_config.is_file():
            settings = {"model_type": "mistral"} | read_json(mistral_config)
        elif needs_config and not config.is_file():
            if (path / ADAPTER_CONFIG).is_file():
                raise StartupError(f"{name} is a PEFT adapter, and not a whole model. {_MERGE_ADVICE}")
            raise StartupError(f"{name} has no config.json, so it is not a transformers checkpoint.")
        generation = path / GENERATION_CONFIG
        generation_config = read_json(generation) if generation.is_file() else None
        return cls(name, path, revision, settings, generation_config, takes_other_formats, is_mistrals)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint nests."""
        return {key: value for level in self._levels for key, value in level.items()}

    @property
    def model_types(self) -> list[str]:
        """The whole model's first, and then that of the language model inside it."""
        return [kind for level in self._levels if isinstance(kind := level.get("model_type"), str)]

    @property
    def stop_token_ids(self) -> frozenset[int]:
        """config.json's ids may be stale, so they are used only if generation_config.json has none."""
        return _eos_ids(self.generation_config or {}) or frozenset().union(*map(_eos_ids, self._levels))

    @property
    def generation(self) -> GenerationConfig:
        """As in transformers, config.json stands in for a generation_config.json that is absent."""
        settings = self.generation_config
        if settings is None:
            merged = self.text_config | {key: value for key, value in self.config.items() if value is not None}
            settings = {key: value for key, value in merged.items() if key in MODEL_CONFIG_FIELDS}
        return GenerationConfig.parse(settings, self.stop_token_ids, self._generation_source)

    def warnings(self) -> list[str]:
        """One sentence for each part of the checkpoint that kvrelay ignores."""
        warnings = []
        if ignored := self.generation.ignored:
            warnings.append(f"These settings in {self._generation_source} have no effect: {', '.join(ignored)}.")
        if (self.path / ADAPTER_CONFIG).is_file():
            warnings.append(f"{self.name} is served without the PEFT adapter beside its weights. {_MERGE_ADVICE}")
        return warnings

    @property
    def named_weights(self) -> str | None:
        """The weights' file or index, if config.json names one."""
        name = self.config.get("transformers_weights")
        return None if name is None else self._inside(name, "config.json")

    def weights_index(self) -> str | None:
        """For transformers a whole file wins, since saving one leaves an old index behind. For vLLM the index does."""
        if name := self.named_weights:
            return name if name.endswith(".index.json") else None
        is_whole = not self.takes_other_formats and (self.path / WEIGHTS_FILE).is_file()
        return WEIGHTS_INDEX if (self.path / WEIGHTS_INDEX).is_file() and not is_whole else None

    @property
    def lacks_standard_weights(self) -> bool:
        """Whether it has nothing under transformers' names for safetensors files."""
        return not (self.named_weights or self.weights_index() or (self.path / WEIGHTS_FILE).is_file())

    def weight_files(self) -> list[str]:
        """The files that make up the model. Some repositories hold a second copy beside them."""
        if not self.takes_other_formats:
            return self._standard_weights()
        patterns = other_formats.WEIGHT_PATTERNS if self.lacks_standard_weights else ()
        others = next(filter(None, (other_formats.matching_weights(self.path, it) for it in patterns)), None)
        files = [*(others or self._standard_weights()), *other_formats.part_files(self.path, self.config)]
        return list(dict.fromkeys(files))

    def _standard_weights(self) -> list[str]:
        if (index := self.weights_index()) is None:
            return [self.named_weights or WEIGHTS_FILE]
        weight_map = read_json(self.path / index).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict)):
            raise StartupError(f"{index} of {self.name} has no weight_map.")
        return [self._inside(file, index) for file in sorted(set(map(str, weight_map.values())))]

    @property
    def _levels(self) -> list[dict[str, Any]]:
        """The config, and each that is nested in the one before, down to the language model's."""
        levels = [self.config]
        while nested := next((it for it in map(levels[-1].get, _NESTING_KEYS) if it and isinstance(it, dict)), None):
            levels.append(nested)
        return levels

    @property
    def _generation_source(self) -> str:
        return f"{'config.json' if self.generation_config is None else GENERATION_CONFIG} of {self.name}"

    def _inside(self, file: Any, source: str) -> str:
        path = Path(str(file))
        if path.anchor or ".." in path.parts or not path.name.endswith((".safetensors", ".safetensors.index.json")):
            raise StartupError(
                f"{source} of {self.name} names {file!r}, which is not a safetensors file in its folder."
            )
        return str(path)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"Cannot read {file}: it does not hold a JSON object.")
    return content


def _eos_ids(settings: dict[str, Any]) -> frozenset[int]:
    value = settings.get("eos_token_id")
    return frozenset(i for i in (value if isinstance(value, list) else [value]) if type(i) is int)
