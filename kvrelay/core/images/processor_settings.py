"""The settings of a checkpoint's image processor, from the files in which transformers looks for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kvrelay.core.checkpoints.checkpoint import Checkpoint, read_json
from kvrelay.core.errors import StartupError

PROCESSOR_CONFIG = "processor_config.json"  # Since transformers 5, the image processor's settings are nested in it.
PREPROCESSOR_CONFIG = "preprocessor_config.json"
_TOKEN_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.
_TOKEN_GROUPS = ("extra_special_tokens", "model_specific_special_tokens")


@dataclass(frozen=True, slots=True)
class Settings:
    """One JSON object. Null stands for the default, and a value that cannot be used raises StartupError."""

    values: dict[str, Any]
    file: str

    def count(self, name: str, default: int) -> int:
        value = self.values.get(name)
        return default if value is None else self._positive(name, value)

    def edge(self, name: str, default: int, edge: str = "longest_edge") -> int:
        if (size := self.values.get(name)) is None:
            return default
        return self._positive(name, size.get(edge) if isinstance(size, dict) else None)

    def flag(self, name: str, default: bool) -> bool:
        return default if (value := self.values.get(name)) is None else bool(value)

    def require(self, name: str, default: bool) -> None:
        if self.flag(name, default) != default:
            self.refuse(name)

    def token(self, name: str, default: str) -> str:
        if (value := self.values.get(name)) is None:
            return default
        text = value.get("content") if isinstance(value, dict) else value
        return text if text and isinstance(text, str) else self.refuse(name)

    def refuse(self, name: str) -> NoReturn:
        raise StartupError(f"{self.file} sets `{name}` to {self.values[name]!r}, which is not supported.")

    def _positive(self, name: str, value: Any) -> int:
        return value if type(value) is int and value > 0 else self.refuse(name)


@dataclass(frozen=True, slots=True)
class ProcessorSettings:
    image: Settings  # The image processor's.
    processor: Settings  # Of the processor that joins it to the tokenizer.
    tokens: Settings  # The tokenizer's named tokens.
    model: Settings
    text_model: Settings

    @classmethod
    def read(cls, checkpoint: Checkpoint, known_classes: Sequence[str]) -> "ProcessorSettings":
        processor = _file(checkpoint, PROCESSOR_CONFIG)
        if isinstance(nested := processor.values.get("image_processor"), dict):
            image = Settings(nested, PROCESSOR_CONFIG)
        elif (checkpoint.path / PREPROCESSOR_CONFIG).is_file():
            image = _file(checkpoint, PREPROCESSOR_CONFIG)
        else:
            raise StartupError(f"It has no {PREPROCESSOR_CONFIG}, and no image processor in a {PROCESSOR_CONFIG}.")
        named_class = image.values.get("image_processor_type")
        if named_class and re.sub("(Fast|Pil)$", "", str(named_class)) not in known_classes:
            image.refuse("image_processor_type")
        return cls(
            image,
            processor,
            _named_tokens(checkpoint),
            Settings(checkpoint.config, "config.json"),
            Settings(checkpoint.text_config, "config.json"),
        )


def _file(checkpoint: Checkpoint, name: str) -> Settings:
    path = checkpoint.path / name
    return Settings(read_json(path) if path.is_file() else {}, name)


def _named_tokens(checkpoint: Checkpoint) -> Settings:
    tokens: dict[str, Any] = {}
    for name in _TOKEN_FILES:
        values = _file(checkpoint, name).values
        for group in (values, *map(values.get, _TOKEN_GROUPS)):
            if isinstance(group, dict):
                tokens |= {key: value for key, value in group.items() if key.endswith("_token")}
    return Settings(tokens, _TOKEN_FILES[-1])
