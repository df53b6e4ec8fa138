"""Loads a checkpoint's tokenizer from whichever files it has, without importing torch.

A byte-level tokenizer.json runs as it was published: for some families `AutoTokenizer` rebuilds the pipeline, and
splits text differently from the publisher's. In other folders the settings and the tokenizer's class decide the ids, so
`AutoTokenizer` converts them. It imports torch, and so runs in another process.
"""

import codecs
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvrelay.core.checkpoints.checkpoint import read_json
from kvrelay.core.errors import StartupError

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json")
_TEXTS = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "config.json")
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CONVERTER = Path(__file__).with_name("converter.py")


def check_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> None:
    """Refuses, without loading anything, a folder that has no tokenizer that may be run."""
    if class_in_code(folder):
        if not (trust_remote_code or (folder / "tokenizer.json").is_file()):
            raise StartupError(f"The tokenizer of {name} is Python code, which runs only with --trust-remote-code.")
    elif not has_vocabulary(folder):
        raise StartupError(
            f"{name} has no tokenizer.json, tokenizer.model or vocab.json. Name a model that has one with --tokenizer."
        )


def has_vocabulary(folder: Path) -> bool:
    return any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))


def class_in_code(folder: Path) -> str | None:
    """The tokenizer class that the checkpoint ships, as `module.Class`."""
    auto_map = _settings(folder).get("auto_map")
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return classes if isinstance(classes, str) else next((name for name in reversed(classes or ()) if name), None)


def load_code(folder: Path, reference: str) -> Any:
    # Imported here, as it takes a second that a failing command should not wait for.
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    with _locked(folder):  # It copies the code into a cache, where another process could import half a file.
        shipped: Any = get_class_from_dynamic_module(reference, folder)
    return shipped.from_pretrained(folder, trust_remote_code=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def load_files(folder: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    with TemporaryDirectory(prefix="kvrelay-tokenizer-") as scratch:
        folder = _without_byte_order_marks(folder, Path(scratch, "unmarked"))
        published = None
        if (folder / "tokenizer.json").is_file():
            published = PreTrainedTokenizerFast.from_pretrained(folder)
            if not _depends_on_class(folder, published.backend_tokenizer):
                return _with_the_models_tokens(published, folder)
        converted = Path(scratch, "converted")
        command = [sys.executable, "-P", str(_CONVERTER), str(folder), str(converted)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ValueError(f"its conversion ended with status {done.returncode}. {done.stderr[-300:]}")
        if converted.is_dir():
            return PreTrainedTokenizerFast.from_pretrained(converted)
        if published is None:
            raise ValueError(done.stdout.strip())
        return published  # transformers knows no class for it.


def _with_the_models_tokens(tokenizer: Any, folder: Path) -> Any:
    """Old folders, such as GPT-2's, leave BOS and EOS to the tokenizer's class. Their config has them too."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for name in ("bos_token", "eos_token"):
        token_id = config.get(f"{name}_id")
        added = tokenizer.added_tokens_decoder.get(token_id) if type(token_id) is int else None
        if added and added.special and getattr(tokenizer, name) is None and name not in _settings(folder):
            setattr(tokenizer, name, added.content)
    return tokenizer


def _depends_on_class(folder: Path, backend: Any) -> bool:
    """A family's class builds a SentencePiece pipeline anew, from `legacy` and `add_prefix_space`."""
    settings = _settings(folder)
    if settings.get("tokenizer_class") in _GENERIC_CLASSES or class_in_code(folder):
        return False
    stages = (backend.normalizer, backend.pre_tokenizer)
    is_sentencepiece = any("▁".encode() in stage.__getstate__() for stage in stages if stage is not None)
    return is_sentencepiece or bool(settings.get("add_prefix_space"))


def _without_byte_order_marks(folder: Path, copy: Path) -> Path:
    """The folder, or a `copy` without the marks that Windows editors write, which transformers cannot read."""
    texts = (file for pattern in _TEXTS for file in folder.glob(pattern) if file.is_file())
    if not (marked := {file for file in texts if file.read_bytes().startswith(codecs.BOM_UTF8)}):
        return folder
    copy.mkdir()
    for file in folder.iterdir():
        if file in marked:
            (copy / file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        else:
            (copy / file.name).symlink_to(file.absolute())
    return copy


def _settings(folder: Path) -> dict[str, Any]:
    file = folder / "tokenizer_config.json"
    return read_json(file) if file.is_file() else {}
