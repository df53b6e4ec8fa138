"""What vLLM reads of a checkpoint, beyond the files that transformers would."""

import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

MISTRAL_CONFIG = "params.json"
# The weights of a model that has none under transformers' names. The first pattern that matches wins.
WEIGHT_PATTERNS = ("consolidated*.safetensors", "*.safetensors", "pytorch_model*.bin")
NOT_WEIGHTS = ["*/*", "adapter_model*", ".*"]  # Subfolders hold further copies, such as gpt-oss's original/.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # vLLM would load any such file that it found.
# Of quantisation, processors, and the tokenizers that vLLM loads for itself.
SETTINGS_PATTERNS = ["*.json", "*.jinja", "*.model", "tokenizer.model.v*", "*.tiktoken", "vocab.*", "merges.txt"]

_SUBFOLDER = re.compile(r"(?:\./)?(\w[\w.-]*)/?")
_PATH_KEY = re.compile(r"(?!_).*(path|folder|dir)")  # `_name_or_path` only says where the model came from.


def matching_weights(folder: Path, pattern: str) -> list[str]:
    names = (file.name for file in folder.glob(pattern) if file.is_file())
    return sorted(name for name in names if not any(fnmatch(name, other) for other in NOT_WEIGHTS))


def part_patterns(config: dict[str, Any]) -> list[str]:
    """The subfolders that may hold a part of the model: those that its config names, and an audio codec's."""
    return sorted({"*_tokenizer", *_named_folders(config)})


def part_files(folder: Path, config: dict[str, Any]) -> list[str]:
    files = (file for part in part_patterns(config) for file in folder.glob(f"{part}/**/*") if file.is_file())
    names = {file.relative_to(folder) for file in files}
    return sorted(str(name) for name in names if not any(step.startswith((".", "__pycache__")) for step in name.parts))


def _named_folders(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _named_folders(value)
        elif isinstance(value, str) and _PATH_KEY.fullmatch(key) and (match := _SUBFOLDER.fullmatch(value)):
            yield match[1]
